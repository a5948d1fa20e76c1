"""The way back of a one-sided exchange: a rank returns a row only for a token that chose one of its experts.

Each rank has a return buffer, [capacity, rows_per_token, width]. A token's sender knows from its ids which of the
token's rows were written, and reads no others.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.exchange.send import load_owners
from fp4_moe_kernels.ops.launch import aligned, bind
from fp4_moe_kernels.ops.numerics import narrow, widen

COLUMNS = tl.constexpr(4096)  # to a program
_WARPS = 8  # so that each thread takes 32 bytes


@dataclass(frozen=True)
class ReturnPlan:
    """row_per_choice: a token gets a row for each of its choices, instead of one sum from each rank."""

    width: int
    top_k: int
    row_per_choice: bool
    num_experts: int
    num_ranks: int
    rank: int
    capacity: int

    @property
    def rows_per_token(self) -> int:
        return self.top_k if self.row_per_choice else self.num_ranks

    @property
    def programs_per_row(self) -> int:
        return triton.cdiv(self.width, COLUMNS.value)


@triton.jit
def _write_kernel(
    rows_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    origins_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    returned_ptr: tl.tensor,
    peer_offsets_ptr: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    row = (tl.program_id(0) // PLAN.programs_per_row).to(tl.int64)
    column = tl.program_id(0) % PLAN.programs_per_row * COLUMNS + tl.arange(0, COLUMNS)
    slot = row // PLAN.top_k if PLAN.row_per_choice else row
    is_here = load_owners(ids_ptr, owners_ptr, slot, True, PLAN) == PLAN.rank
    if PLAN.row_per_choice:
        row_of_token = row % PLAN.top_k
        is_here &= tl.arange(0, is_here.shape[0]) == row_of_token
    else:
        row_of_token = PLAN.rank
    mask = (tl.max(is_here.to(tl.int32)) > 0) & (column < PLAN.width)

    origin = tl.load(origins_ptr + slot).to(tl.int64)
    sender = origin // PLAN.capacity
    token = origin % PLAN.capacity
    buffer = returned_ptr + tl.multiple_of(tl.load(peer_offsets_ptr + sender) // 2, 8)  # in 16-bit values
    values = tl.load(rows_ptr + row * PLAN.width + column, mask=mask)
    tl.store(buffer + (token * PLAN.rows_per_token + row_of_token) * PLAN.width + column, values, mask=mask)


def write_returned_rows(
    plan: ReturnPlan,
    rows: Tensor,
    topk_ids: Tensor,
    origins: Tensor,
    owners: Tensor,
    returned: Tensor,
    peer_offsets: Tensor,
) -> None:
    """Copy each row that this rank's experts added to into the return buffer of its token's sender.

    rows: as `Transport.send_back` takes them.
    topk_ids: [slots, top_k], of the inbox. origins: [slots], from `Transport.origins`.
    returned: this rank's return buffer. peer_offsets: int64 [ranks], how many bytes past it each rank's lies.
    """
    programs = rows.numel() // plan.width * plan.programs_per_row
    if programs:
        launch = bind(_write_kernel, plan, num_warps=_WARPS)
        launch(programs, aligned(rows), aligned(topk_ids), origins, owners, returned, peer_offsets)


@triton.jit
def _sum_kernel(
    returned_ptr: tl.tensor, ids_ptr: tl.tensor, owners_ptr: tl.tensor, out_ptr: tl.tensor, PLAN: tl.constexpr
) -> None:
    token = (tl.program_id(0) // PLAN.programs_per_row).to(tl.int64)
    column = tl.program_id(0) % PLAN.programs_per_row * COLUMNS + tl.arange(0, COLUMNS)
    owners = load_owners(ids_ptr, owners_ptr, token, True, PLAN)
    total = tl.zeros(column.shape, tl.float32)
    for rank in range(PLAN.num_ranks):
        was_written = tl.max((owners == rank).to(tl.int32)) > 0
        row_ptr = returned_ptr + (token * PLAN.num_ranks + rank) * PLAN.width
        total += widen(tl.load(row_ptr + column, mask=was_written & (column < PLAN.width), other=0.0))
    tl.store(out_ptr + token * PLAN.width + column, narrow(total, out_ptr.dtype.element_ty), mask=column < PLAN.width)


def sum_returned_rows(plan: ReturnPlan, returned: Tensor, topk_ids: Tensor, owners: Tensor) -> Tensor:
    """[tokens, width]: the rows that came back for each of this rank's tokens, summed in FP32 in rank order."""
    out = returned.new_empty(len(topk_ids), plan.width)
    if len(out):
        launch = bind(_sum_kernel, plan, num_warps=_WARPS)
        launch(len(out) * plan.programs_per_row, returned, aligned(topk_ids), owners, out)
    return out
