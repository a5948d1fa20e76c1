"""Which kernels a batch runs, and with which tiles: a pure function of the layer's shape and the target."""

import functools
from dataclasses import dataclass, replace

import torch

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.formats.message import TokenFormat
from fp4_moe_kernels.formats.spec import round_up
from fp4_moe_kernels.gemm.base import ALIGNMENT, GroupedGemm, Problem, Product, Workload
from fp4_moe_kernels.ops.combine import Combine, plan_combine
from fp4_moe_kernels.ops.dispatch import Dispatch, plan_dispatch
from fp4_moe_kernels.ops.requantize import Requantize, plan_requantize
from fp4_moe_kernels.ops.route import Experts, most_tiles, plan_route


@dataclass(frozen=True)
class LayerShape:
    """All that decides a layer's kernels, but for the batch."""

    gemm: GroupedGemm
    hidden: int
    intermediate: int
    num_experts: int
    activation: Activation
    batch_invariant: bool = False

    @property
    def padded_hidden(self) -> int:
        return round_up(self.hidden, ALIGNMENT)

    @property
    def padded_intermediate(self) -> int:
        """K of the second GEMM."""
        return round_up(self.intermediate, ALIGNMENT)

    @property
    def presorted(self) -> bool:
        """Whether gate and up rows are stored so that the first GEMM writes in the second's column order.

        That saves `bf16` a pass. It would scatter the blocks of a block-scaled format, and it needs gate
        and up padded to 128 rows, which is accepted while it costs under 4%.
        """
        return not self.gemm.activations.block and self.padded_intermediate <= 1.04 * self.intermediate

    @property
    def activated_width(self) -> int:
        """Columns that the first GEMM writes."""
        if self.presorted or not self.activation.gated:
            return self.padded_intermediate
        return round_up(self.intermediate, ALIGNMENT // 2)


@dataclass(frozen=True)
class Schedule:
    dispatch: Dispatch
    first: Product
    requantize: Requantize | None
    second: Product
    combine: Combine
    output_type: torch.dtype  # of the second GEMM


@functools.lru_cache(maxsize=1024)
def schedule_for(
    shape: LayerShape, tokens: int, top_k: int, num_ids: int, dtype: torch.dtype, message: TokenFormat | None = None
) -> Schedule:
    """`num_ids` counts the experts of all ranks. With `message`, the tokens arrive quantized from an exchange."""
    gemm, pairs = shape.gemm, tokens * top_k
    experts, rows_per_expert = Experts(shape.num_experts, num_ids, top_k), pairs / num_ids
    route = plan_route(experts, pairs, gemm.native)
    direct = route.method == "direct"
    tile_rows = gemm.tile_rows(rows_per_expert, min(shape.padded_hidden, shape.padded_intermediate))
    tokens_coding = gemm.coding(shape.padded_hidden, dtype)
    hidden_coding = gemm.coding(shape.padded_intermediate, dtype)
    ready = shape.presorted and gemm.activations.element is None  # the second GEMM can read the first's rows

    local_pairs = -(pairs * experts.local // -num_ids)
    tiles = most_tiles(local_pairs, experts.local, tile_rows, direct)
    workload = Workload(tiles, rows_per_expert, tokens_coding.dtype, not shape.batch_invariant, feeds_gemm=False)
    n = shape.activated_width * (2 if shape.activation.gated else 1)
    problem = Problem(n, shape.padded_hidden, gemm.weights.block, experts, shape.activation, tile_rows, direct)
    first = gemm.plan(problem, replace(workload, feeds_gemm=ready))
    problem = replace(problem, n=shape.padded_hidden, k=shape.padded_intermediate, activation=None)
    second = gemm.plan(problem, workload)

    requantize, split = None, first.launch.plan.split
    if not ready or split > 1:
        coding = replace(hidden_coding, run=0) if shape.presorted else hidden_coding
        requantize = plan_requantize(coding, shape.activated_width, split, shape.activation, dtype, pairs, direct)
    combine = plan_combine(
        experts, shape.hidden, shape.padded_hidden, second.launch.plan.split, tokens, dtype, gemm.native
    )
    dispatch = plan_dispatch(route, tokens_coding, shape.hidden, tile_rows, message)
    return Schedule(dispatch, first, requantize, second, combine, gemm.value_type(dtype))


def distinct_batches(shape: LayerShape, most: int, top_k: int, num_ids: int, dtype: torch.dtype) -> list[int]:
    """The least token count of every schedule that a batch of up to `most` tokens can get."""
    least: dict[Schedule, int] = {}
    for tokens in range(1, most + 1):
        least.setdefault(schedule_for(shape, tokens, top_k, num_ids, dtype), tokens)
    return list(least.values())
