"""Running the kernels against the reference before they are trusted."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.backends.base import Halves, Layer, local_experts
from fp4_moe_kernels.backends.gpu.layer import TritonLayer
from fp4_moe_kernels.backends.gpu.schedule import Batch, LayerShape, Schedule, distinct_batches, schedule_for
from fp4_moe_kernels.backends.reference import ReferenceLayer
from fp4_moe_kernels.deltas import Deltas
from fp4_moe_kernels.formats.message import Messages, TokenFormat, pack_torch
from fp4_moe_kernels.formats.spec import NVFP4_RANGE, Format
from fp4_moe_kernels.formats.weights import ExpertWeights
from fp4_moe_kernels.gemm.base import Product
from fp4_moe_kernels.synthetic import random_weights

# Relative to the norm of each row, and of all rows. Rounding to BF16 alone gives about 0.002.
WORST_ROW = 0.02
ALL_ROWS = 0.006
_FP8_SLACK = 2  # FP8 tensor cores add with fewer bits than FP32, which shows when K is long
_EXPERTS = 4


class KernelMismatchError(RuntimeError):
    pass


@dataclass(frozen=True)
class Usage:
    """How a layer will be called. `num_ids` counts the experts of all ranks, if an expert map is used.

    With `max_tokens`, every kernel that a batch up to that size can need is compiled and checked, so that
    none compiles while serving. Without it, two small batches are checked.
    """

    top_k: int = 2
    dtype: torch.dtype = torch.bfloat16
    num_ids: int | None = None
    max_tokens: int | None = None
    from_exchange: bool = False  # the tokens will come as messages
    with_deltas: bool = False  # some calls will bring `Deltas`, which on a GPU take kernels of their own


def compare(
    layer: Layer,
    reference: ReferenceLayer,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None = None,
    tokens: Tensor | slice = slice(None),
    message: TokenFormat | None = None,
    deltas: Deltas | None = None,
) -> Tensor:
    """Run the layer, check each half of it on `tokens`, and return its output. With `message`, x goes in packed."""
    source = x if message is None else _as_messages(message, x, topk_ids, layer)
    halves = _run_halves(layer, source, topk_weights, topk_ids, expert_map, tokens, deltas)
    experts = local_experts(topk_ids[tokens], layer.num_experts, expert_map)
    _check_halves(halves, reference, x, topk_weights, experts, tokens, deltas)
    return halves.output


def _run_halves(
    layer: Layer,
    x: Tensor | Messages,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    sample: Tensor | slice,
    deltas: Deltas | None,
) -> Halves:
    if deltas is None:
        return layer.halves(x, topk_weights, topk_ids, expert_map, sample)
    output = layer.forward(x, topk_weights, topk_ids, expert_map, deltas)
    return Halves(deltas.activated[sample].flatten(0, 1), output)


def _as_messages(format: TokenFormat, x: Tensor, topk_ids: Tensor, layer: Layer) -> Messages:
    packed = pack_torch(format, x, topk_ids, layer.input_scale)
    return Messages(format, pad(packed, (0, format.slot_size - format.msg_size)), x.dtype)


def _check_halves(
    halves: Halves,
    reference: ReferenceLayer,
    x: Tensor,
    topk_weights: Tensor,
    experts: Tensor,
    tokens: Tensor | slice,
    deltas: Deltas | None,
) -> None:
    """experts: [sampled tokens, top_k], as the reference numbers them.

    The second half starts from the kernels' own activations. End to end, a last bit's difference before
    requantizing grows to a few percent, which would hide real faults.
    """
    live = experts.flatten() >= 0
    hidden = halves.hidden.where(live[:, None], 0.0)
    slack = _FP8_SLACK if x.is_cuda and reference.activations.name == "fp8" else 1
    want = reference.hidden(x[tokens], experts, None if deltas is None else deltas.of_tokens(tokens))
    require_close("first", hidden[live], want[live], slack)
    require_close("second", halves.output[tokens], reference.output(hidden, topk_weights[tokens], experts), slack)


def require_close(half: str, got: Tensor, want: Tensor, slack: float) -> None:
    """Both are [rows, columns]."""
    error = (got.double() - want.double()).norm(dim=1)
    size = want.double().norm(dim=1)
    if not ((error <= slack * WORST_ROW * size).all() and error.norm() <= slack * ALL_ROWS * size.norm()):
        raise KernelMismatchError(
            f"the {half} half of the layer is off by {error.norm() / size.norm():.2%}, "
            f"and by {(error / size.clamp(min=1e-300)).max():.2%} in its worst row"
        )


class _TrialLayer(TritonLayer):
    """A layer of the real shape, so that these are the very kernels that will serve, with only a few experts filled in.

    While `crowded`, a persistent kernel gets so few programs that each takes several units of every tile.
    """

    crowded = False

    def __init__(self, weights: ExpertWeights, shape: LayerShape, places: Tensor) -> None:
        super().__init__(weights, shape)
        for parameter in self.parameters():
            few = parameter.data
            parameter.data = few.new_empty(shape.num_experts, *few.shape[1:])
            parameter.data[places] = few

    def schedule(
        self, x: Tensor | Messages, topk_ids: Tensor, expert_map: Tensor | None, has_deltas: bool = False
    ) -> Schedule:
        schedule = super().schedule(x, topk_ids, expert_map, has_deltas)
        if not self.crowded or schedule.first.most_programs is None:
            return schedule
        return replace(schedule, first=_crowd(schedule.first), second=_crowd(schedule.second))


def _crowd(product: Product) -> Product:
    assert product.most_programs is not None
    units_of_a_tile = product.launch.plan.strips * product.tile.split
    return replace(product, most_programs=max(1, min(product.most_programs, units_of_a_tile // 3)))


@dataclass(frozen=True)
class _Trial:
    """A layer and its reference on a few random experts. places: [those experts], where the layer holds each."""

    layer: Layer
    reference: ReferenceLayer
    weights: ExpertWeights
    places: Tensor
    usage: Usage
    generator: torch.Generator

    def first_fault(self, tile_pairs: dict[int, int]) -> str | None:
        """`tile_pairs` holds each count of tokens to try, with the pairs of its tiles."""
        for tokens, pairs in tile_pairs.items():
            try:
                self._check(tokens, pairs, has_deltas=False)
                if self.usage.with_deltas:
                    self._check(tokens, pairs, has_deltas=True)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a compiler can fail in any way
                return f"with a batch of {tokens}, {type(error).__name__}: {error}"
        return None

    def _check(self, tokens: int, tile_pairs: int, has_deltas: bool) -> None:
        usage = self.usage
        x, topk_weights, trial_ids = self._batch(tokens, tile_pairs)
        ids = self.places[trial_ids].where(trial_ids >= 0, -1)
        expert_map = None
        if usage.num_ids is not None:
            expert_map = torch.arange(usage.num_ids, dtype=torch.int32, device=x.device)
            expert_map[self.layer.num_experts :] = -1
        source: Tensor | Messages = x
        if usage.from_exchange:
            message = TokenFormat.of(self.reference.activations, self.weights.hidden, usage.top_k)
            source = _as_messages(message, x, ids, self.layer)
        sample = (ids >= 0).any(1)
        deltas = self._deltas(tokens) if has_deltas else None
        self._set_crowded(True)
        halves = _run_halves(self.layer, source, topk_weights, ids, expert_map, sample, deltas)
        _check_halves(halves, self.reference, x, topk_weights, trial_ids[sample].long(), sample, deltas)
        self._set_crowded(False)
        if not torch.equal(self.layer.forward(source, topk_weights, ids, expert_map, deltas), halves.output):
            raise KernelMismatchError("two runs gave different bytes")

    def _deltas(self, tokens: int) -> Deltas:
        """About as large as the sums that they are added to."""
        shape = (tokens, self.usage.top_k, self.weights.intermediate)
        activated = torch.zeros(shape, dtype=self.usage.dtype, device=self.weights.device)
        gate_up = activated.repeat(1, 1, 1 if self.weights.gate is None else 2).normal_(generator=self.generator)
        return Deltas(gate_up, activated)

    def _set_crowded(self, crowded: bool) -> None:
        if isinstance(self.layer, _TrialLayer):
            self.layer.crowded = crowded

    def _batch(self, tokens: int, tile_pairs: int) -> tuple[Tensor, Tensor, Tensor]:
        """As far as the batch allows, its experts get one row, a quarter, a half, and a full tile and a bit."""
        device = self.weights.device
        top_k = self.usage.top_k
        random: dict[str, Any] = {"generator": self.generator, "device": device}
        counts = torch.tensor([1, tile_pairs // 4, tile_pairs // 2, tile_pairs + 3], device=device)
        chosen = torch.repeat_interleave(counts[-self.weights.num_experts :])[: tokens * top_k].int()
        ids = torch.full((tokens * top_k,), -1, dtype=torch.int32, device=device)
        ids[torch.randperm(len(ids), **random)[: len(chosen)]] = chosen
        x = torch.randn(tokens, self.weights.hidden, dtype=self.usage.dtype, **random)
        topk_weights = 0.5 + torch.rand(tokens, top_k, dtype=torch.float32, **random)
        return x, topk_weights, ids.view(tokens, top_k)


@functools.cache
def find_fault(shape: LayerShape, usage: Usage, bias: torch.dtype | None, device: torch.device) -> str | None:
    """Why this layer's kernels cannot be used, or None. Every batch reaches the layer's last expert."""
    generator = torch.Generator(device).manual_seed(0)
    count = min(_EXPERTS, shape.num_experts)
    sizes = (count, shape.hidden, shape.intermediate)
    weights = _trial_weights(shape.gemm.weight_format.name, sizes, shape.activation, bias, generator)
    places = torch.tensor([shape.num_experts - 1, *range(count - 1)], dtype=torch.int32, device=device)
    reference = ReferenceLayer(weights, shape.activation, shape.gemm.input_format)
    trial = _Trial(_TrialLayer(weights, shape, places), reference, weights, places, usage, generator)

    largest = Batch(usage.max_tokens or 1, usage.top_k, usage.num_ids or shape.num_experts, usage.dtype)
    if usage.max_tokens is None:
        counts = [1, 17, *(tokens.start for tokens, _ in shape.tiles if tokens.start > 0)]
        batches = [largest._replace(tokens=tokens) for tokens in counts]
    else:
        batches = distinct_batches(shape, largest)
        if usage.with_deltas:
            batches += distinct_batches(shape, largest._replace(has_deltas=True))
    return trial.first_fault({batch.tokens: schedule_for(shape, batch).first.tile.pairs for batch in batches})


@functools.cache
def find_cpu_fault(
    weight_format: str, activations: Format, activation: Activation, usage: Usage, bias: torch.dtype | None
) -> str | None:
    """Why the `cpu` backend cannot be used for such a layer, or None.

    One compiled kernel serves every shape and batch, so a small layer runs the very code that will serve.
    """
    from fp4_moe_kernels.backends.cpu.layer import CpuLayer  # a GPU's server need not import Numba
    from fp4_moe_kernels.backends.cpu.product import TILE_ROWS

    generator = torch.Generator("cpu").manual_seed(0)
    weights = _trial_weights(weight_format, (_EXPERTS, 160, 96), activation, bias, generator)
    layer = CpuLayer(weights, activation, activations)
    reference = ReferenceLayer(weights, activation, activations)
    places = torch.arange(_EXPERTS, dtype=torch.int32, device="cpu")
    trial = _Trial(layer, reference, weights, places, usage, generator)
    return trial.first_fault(dict.fromkeys([1, 2 * TILE_ROWS // usage.top_k], TILE_ROWS))


def _trial_weights(
    format: str,
    sizes: tuple[int, int, int],
    activation: Activation,
    bias: torch.dtype | None,
    generator: torch.Generator,
) -> ExpertWeights:
    """sizes: experts, hidden and intermediate."""
    input_scales = (NVFP4_RANGE / 8, NVFP4_RANGE / 64)
    return random_weights(format, *sizes, generator, gated=activation.gated, bias=bias, input_scales=input_scales)
