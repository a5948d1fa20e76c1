"""What the layer asks of a grouped GEMM."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.formats.spec import Format
from fp4_moe_kernels.gemm.tiles import STEP, Tile, split_to_fill
from fp4_moe_kernels.matrix import Matrix
from fp4_moe_kernels.ops.launch import Buffer, Launch
from fp4_moe_kernels.ops.quantize import GemmInput, RowCoding
from fp4_moe_kernels.ops.route import Router, Routing, most_tiles
from fp4_moe_kernels.target import Features, Target

PANEL_ROWS = 64


@dataclass(frozen=True)
class Problem:
    """One GEMM at one class of batch size: [pairs, k] against each expert's [n, k].

    The first GEMM is the one with an activation. It gathers its input rows by token, and applies their
    row scales and its bias. The second reads sorted rows, and leaves both to combine.
    """

    n: int
    k: int
    block: int  # weights to a scale
    router: Router
    activation: Activation | None
    direct: bool  # nothing is sorted: each pair is a tile
    feeds_gemm: bool  # unless K is split, no kernel runs between this GEMM and the next
    features: Features
    has_deltas: bool = field(default=False, kw_only=True)  # the next kernel adds them, and then activates


@dataclass(frozen=True)
class GemmPlan(Problem):
    """All that is compiled into a GEMM's kernel."""

    tile: Tile

    @property
    def strips(self) -> int:
        """How many runs of `tile.weight_rows` cover the matrix. On Hopper the last may be half empty."""
        return math.ceil(self.n / self.tile.weight_rows)

    @property
    def leaves_sums(self) -> bool:
        """Whether it writes FP32 sums, not activated, for the next kernel to finish."""
        return self.tile.split > 1 or self.has_deltas

    @property
    def hand_over(self) -> bool:
        """Whether the next kernel may start early. A GEMM that starts beside another spreads badly over the SMs."""
        return not self.feeds_gemm or self.leaves_sums


@dataclass(frozen=True)
class Workload:
    """What the choice of a tile may depend on without being compiled into the kernel."""

    tile_pairs: int
    tiles: int  # expected at most
    pairs_per_expert: float
    may_split: bool


class GemmTensors(NamedTuple):
    """The arguments of every GEMM's kernel, with None for those that it has no use for.

    x, x_block_scales, x_row_scales: a `GemmInput`. codes, scales, row_scales, bias: a `Matrix`. y: the result.
    """

    x: Buffer
    x_block_scales: Buffer
    x_row_scales: Buffer
    codes: Buffer
    scales: Buffer
    row_scales: Buffer
    bias: Buffer
    y: Buffer


@dataclass(frozen=True)
class Product:
    """A planned GEMM, whose launch holds a `GemmPlan`. Only a persistent kernel has `most_programs`."""

    launch: Launch
    most_programs: int | None = None

    @property
    def tile(self) -> Tile:
        return self.launch.plan.tile

    def units_of_work(self, pairs: int) -> int:
        """At most, since the count of tiles stays on the device."""
        plan = self.launch.plan
        return most_tiles(pairs, plan.router.num_local, plan.tile.pairs, plan.direct) * plan.strips * plan.tile.split

    def __call__(self, x: GemmInput, matrix: Matrix, routing: Routing, dtype: torch.dtype) -> Tensor:
        """Sorted rows [pairs, width] of `dtype`; or FP32 [pairs, split, n], if the plan `leaves_sums`."""
        plan = self.launch.plan
        pairs = routing.ids.numel()
        is_first = plan.activation is not None
        if plan.leaves_sums:
            y = torch.empty(pairs, plan.tile.split, plan.n, dtype=torch.float32, device=x.data.device)
        else:
            width = plan.n // 2 if is_first and plan.activation.gated else plan.n
            y = torch.empty(pairs, width, dtype=dtype, device=x.data.device)
        tensors = GemmTensors(
            x=x.data,
            x_block_scales=x.block_scales,
            x_row_scales=x.row_scales if is_first else None,
            codes=matrix.codes,
            scales=matrix.scales,
            row_scales=matrix.row_scales,
            bias=matrix.bias if is_first else None,
            y=y,
        )
        programs = self.units_of_work(pairs)
        if self.most_programs is not None:
            programs = min(programs, self.most_programs)
        self.launch(programs, tensors, routing, pairs)
        return y


@dataclass(frozen=True)
class GroupedGemm(ABC):
    """A kernel, with its weight encoding and its tiles. Its choices are pure functions: serving times nothing."""

    target: Target
    weight_format: Format
    input_format: Format

    name: ClassVar[str]

    @property
    def features(self) -> Features:
        """What this GEMM, and the kernels around it, may use."""
        return self.target.features

    @abstractmethod
    def coding(self, width: int, dtype: torch.dtype) -> RowCoding:
        """How its input [rows, width] must be written, in a model whose type is `dtype`."""

    @abstractmethod
    def encode(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The `Encoder` of its weights."""

    @abstractmethod
    def tile_pairs(self, pairs_per_expert: float, shortest_k: int, batch_invariant: bool) -> int:
        """The default pairs to a tile, for both GEMMs of a layer."""

    @abstractmethod
    def default_tile(self, problem: Problem, workload: Workload) -> Tile:
        """One of `tiles`, with `workload.tile_pairs` pairs, and perhaps with a split or a group."""

    @abstractmethod
    def tiles(self, problem: Problem) -> Iterator[Tile]:
        """Every tile that its kernel can take for this problem. Each may also be split or grouped."""

    @abstractmethod
    def product(self, plan: GemmPlan) -> Product:
        """Its kernel, ready to launch."""

    def value_type(self, dtype: torch.dtype) -> torch.dtype:
        """BF16 holds every element times its block scale exactly, whatever the model's type."""
        return dtype if self.input_format.element is None else torch.bfloat16

    def split_for(self, problem: Problem, workload: Workload, tile: Tile, programs_per_sm: int = 1) -> int:
        """The parts of K that give each SM so many programs."""
        if not workload.may_split:
            return 1
        programs = workload.tiles * math.ceil(problem.n / tile.weight_rows)
        return split_to_fill(programs_per_sm * self.target.processors, programs, problem.k // tile.step)


def group_for(problem: Problem, workload: Workload) -> int:
    """Tiles go in groups of 1,024 pairs where an expert has many, and its matrix is too large to stay in L2."""
    if workload.pairs_per_expert >= 512 and problem.n * problem.k > 2**25:
        return 1024 // workload.tile_pairs
    return 1


def to_panels(tensor: Tensor, k: int) -> Tensor:
    """[experts, N, bytes] to [experts, N / 64, K / 128, 64, bytes of 128 values]: a step's load is one run."""
    experts, n = tensor.shape[:2]
    return tensor.reshape(experts, n // PANEL_ROWS, PANEL_ROWS, k // STEP, -1).transpose(2, 3)
