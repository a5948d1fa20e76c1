"""Combine: each token's expert outputs, weighted and summed in FP32 in slot order."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.ops.launch import Launch, bind
from fp4_moe_kernels.ops.numerics import follow_previous_kernel, narrow, widen
from fp4_moe_kernels.ops.route import Experts, Routing, local_expert


@dataclass(frozen=True)
class CombinePlan:
    experts: Experts
    hidden: int
    width: int  # of the second GEMM's rows
    split: int
    chunk: int  # columns to a program
    native: bool


@triton.jit
def _combine_kernel(
    y_ptr: tl.tensor, row_scales_ptr: tl.tensor, bias_ptr: tl.tensor, weights_ptr: tl.tensor,
    ids_ptr: tl.tensor, map_ptr: tl.tensor, row_of_pair_ptr: tl.tensor, out_ptr: tl.tensor, P: tl.constexpr,
) -> None:  # fmt: skip
    """The second GEMM leaves its input's row scales and its bias to this kernel."""
    CHUNKS: tl.constexpr = (P.hidden + P.chunk - 1) // P.chunk
    token = (tl.program_id(0) // CHUNKS).to(tl.int64)
    column = tl.program_id(0) % CHUNKS * P.chunk + tl.arange(0, P.chunk)
    slots = ()  # type: tl.tuple
    for slot in tl.static_range(tl.constexpr(P.experts.top_k)):
        pair = token * P.experts.top_k + slot
        expert = local_expert(tl.load(ids_ptr + pair), map_ptr, P)
        row = pair if row_of_pair_ptr is None else tl.load(row_of_pair_ptr + pair).to(tl.int64)
        slots += ((expert, row, tl.where(expert < P.experts.local, tl.load(weights_ptr + pair), 0.0)),)
    follow_previous_kernel(True, P.native)  # the rows were placed before the second GEMM let this grid start
    total = tl.zeros(column.shape, tl.float32)
    for slot in tl.static_range(tl.constexpr(P.experts.top_k)):
        expert, row, weight = slots[slot]
        ok = expert < P.experts.local
        mask = ok & (column < P.hidden)
        if bias_ptr is not None:
            total += weight * widen(tl.load(bias_ptr + expert * P.width + column, mask, 0.0))
        if row_scales_ptr is not None:
            weight *= tl.load(row_scales_ptr + row, ok, 0.0)
        for part in tl.static_range(tl.constexpr(P.split)):
            total += weight * widen(tl.load(y_ptr + (row * P.split + part) * P.width + column, mask, 0.0))
    tl.store(out_ptr + token * P.hidden + column, narrow(total, out_ptr.dtype.element_ty), column < P.hidden)


@dataclass(frozen=True)
class Combine:
    launch: Launch
    dtype: torch.dtype

    def __call__(
        self, y: Tensor, row_scales: Tensor | None, bias: Tensor | None, weights: Tensor, routing: Routing
    ) -> Tensor:
        plan, tokens = self.launch.plan, weights.shape[0]
        out = torch.empty(tokens, plan.hidden, dtype=self.dtype, device=y.device)
        programs = tokens * -(plan.hidden // -plan.chunk)
        self.launch(programs, y, row_scales, bias, weights, routing.ids, routing.expert_map, routing.row_of_pair, out)
        return out


def plan_combine(
    experts: Experts, hidden: int, width: int, split: int, tokens: int, dtype: torch.dtype, native: bool
) -> Combine:
    chunk, warps = (1024, 4) if tokens > 16 else (256, 2)
    plan = CombinePlan(experts, hidden, width, split, chunk, native)
    return Combine(bind(_combine_kernel, plan, native, num_warps=warps), dtype)
