"""What the layer asks of a grouped GEMM, and the parts that all of them share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_kernels.matrix import Matrix
from fp4_moe_kernels.ops.activation import activate_tile
from fp4_moe_kernels.ops.launch import Launch
from fp4_moe_kernels.ops.quantize import Operand, RowCoding
from fp4_moe_kernels.ops.route import Experts, Routing, most_tiles
from fp4_moe_kernels.target import Target

ALIGNMENT = 128  # N and K are padded to it
PANEL_ROWS = 64


@dataclass(frozen=True)
class Problem:
    """One GEMM at one class of batch size. Each GEMM's plan adds its own tiling to these fields.

    The first GEMM is the one with an activation. It gathers its input rows by token, and applies their
    row scales and its bias. The second reads sorted rows, and leaves both to combine.
    """

    n: int
    k: int
    block: int  # weights to a scale
    experts: Experts
    activation: Activation | None
    tile_rows: int
    direct: bool  # nothing is sorted: each pair is a tile


@dataclass(frozen=True)
class Workload:
    """What a plan may depend on without being compiled into it."""

    tiles: int  # expected at most
    rows_per_expert: float
    operand: torch.dtype
    may_split: bool
    feeds_gemm: bool  # no kernel runs between this GEMM and the next


@dataclass(frozen=True)
class Product:
    """A planned GEMM. Its plan has the fields of `Problem`, and `columns` and `split`."""

    launch: Launch
    most_programs: int = 2**31 - 1

    def __call__(self, x: Operand, matrix: Matrix, routing: Routing, dtype: torch.dtype) -> Tensor:
        """Sorted rows [pairs, width] of `dtype`; or FP32 [pairs, split, n], not activated, if K is split."""
        plan, pairs = self.launch.plan, routing.ids.numel()
        data, scales, row_scales = x
        first = plan.activation is not None
        if plan.split > 1:
            y = torch.empty(pairs, plan.split, plan.n, dtype=torch.float32, device=data.device)
        else:
            width = plan.n // 2 if first and plan.activation.gated else plan.n
            y = torch.empty(pairs, width, dtype=dtype, device=data.device)
        work = most_tiles(pairs, plan.experts.local, plan.tile_rows, plan.direct) * plan.columns * plan.split
        self.launch(
            min(work, self.most_programs), data, scales, row_scales if first else None,
            matrix.codes, matrix.scales, matrix.row_scales, matrix.bias if first else None, y,
            routing.pair_of_row if first else None, routing.ids if plan.direct else routing.tiles,
            routing.expert_map if plan.direct else None, pairs,
        )  # fmt: skip
        return y


@dataclass(frozen=True)
class GroupedGemm(ABC):
    target: Target
    weights: Format
    activations: Format

    name: ClassVar[str]

    @property
    def native(self) -> bool:
        """Whether the kernels around this GEMM may use the instructions of sm_90 and later."""
        return self.target.native

    @abstractmethod
    def coding(self, width: int, dtype: torch.dtype) -> RowCoding:
        """How it wants the rows of a model of `dtype`."""

    @abstractmethod
    def encode(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The `Encoder` of its weights."""

    @abstractmethod
    def tile_rows(self, rows_per_expert: float, shortest_k: int) -> int:
        """Pairs to a tile, in both GEMMs."""

    @abstractmethod
    def plan(self, problem: Problem, workload: Workload) -> Product:
        """A pure function of its arguments: nothing is timed while serving."""

    def value_type(self, dtype: torch.dtype) -> torch.dtype:
        """BF16 holds every element times its block scale exactly, whatever the model's type."""
        return dtype if self.activations.element is None else torch.bfloat16


def to_panels(tensor: Tensor, k: int) -> Tensor:
    """[experts, N, bytes] to [experts, N / 64, K / 128, 64, bytes of 128 values]: a step's load is one run."""
    experts, n = tensor.shape[:2]
    return tensor.reshape(experts, n // PANEL_ROWS, PANEL_ROWS, k // ALIGNMENT, -1).transpose(2, 3)


@triton.jit
def finish_tile(z: tl.tensor, P: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    """Scaled sums [weight rows, pairs] to what is stored, [pairs, columns]."""
    A: tl.constexpr = P.activation
    if A is not None and P.split == 1:
        z = activate_tile(z, A, FAST)
    return z.permute(1, 0)
