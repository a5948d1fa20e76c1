"""Running the kernels against the reference before they are trusted."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp4_moe_kernels.activation import Activation
from fp4_moe_kernels.backends.base import Layer, local_experts
from fp4_moe_kernels.backends.gpu.layer import TritonLayer
from fp4_moe_kernels.backends.gpu.schedule import LayerShape, distinct_batches, schedule_for
from fp4_moe_kernels.backends.reference import ReferenceLayer
from fp4_moe_kernels.formats.message import Messages, TokenFormat, pack_torch
from fp4_moe_kernels.formats.spec import NVFP4_RANGE, Format
from fp4_moe_kernels.formats.weights import ExpertWeights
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


def compare(
    layer: Layer,
    reference: ReferenceLayer,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None = None,
    tokens: Tensor | slice = slice(None),
    message: TokenFormat | None = None,
) -> Tensor:
    """Run the layer, check each half of it on `tokens`, and return its output. With `message`, x goes in packed.

    The second half starts from the kernels' own activations. End to end, a last bit's difference before
    requantizing grows to a few percent, which would hide real faults.
    """
    source: Tensor | Messages = x
    if message is not None:
        packed = pack_torch(message, x, topk_ids, layer.input_scale)
        source = Messages(message, pad(packed, (0, message.slot_size - message.msg_size)), x.dtype)
    hidden, out = layer.halves(source, topk_weights, topk_ids, expert_map, tokens)
    experts = local_experts(topk_ids[tokens], layer.num_experts, expert_map)
    live = experts.flatten() >= 0
    hidden = hidden.where(live[:, None], 0.0)
    slack = _FP8_SLACK if x.is_cuda and reference.activations.name == "fp8" else 1
    require_close("first", hidden[live], reference.hidden(x[tokens], experts)[live], slack)
    require_close("second", out[tokens], reference.output(hidden, topk_weights[tokens], experts), slack)
    return out


def require_close(half: str, got: Tensor, want: Tensor, slack: float) -> None:
    error, size = (got.double() - want.double()).norm(dim=1), want.double().norm(dim=1)
    if not ((error <= slack * WORST_ROW * size).all() and error.norm() <= slack * ALL_ROWS * size.norm()):
        raise KernelMismatchError(
            f"the {half} half of the layer is off by {error.norm() / size.norm():.2%}, "
            f"and by {(error / size.clamp(min=1e-300)).max():.2%} in its worst row"
        )


@functools.cache
def find_fault(shape: LayerShape, usage: Usage, bias: torch.dtype | None, device: torch.device) -> str | None:
    """Why this layer's kernels cannot be used, or None.

    The layer has the real shape, so these are the very kernels that will serve. Only its first few
    experts exist, with random weights, and no pair is routed to the others.
    """
    gemm, generator = shape.gemm, torch.Generator(device).manual_seed(0)
    sizes = min(_EXPERTS, shape.num_experts), shape.hidden, shape.intermediate
    weights = _trial_weights(gemm.weights.name, sizes, shape.activation, bias, generator)
    reference = ReferenceLayer(weights, shape.activation, gemm.activations)
    call = usage.top_k, usage.num_ids or shape.num_experts, usage.dtype
    batches = [1, 17] if usage.max_tokens is None else distinct_batches(shape, usage.max_tokens, *call)
    tile_rows = {tokens: schedule_for(shape, tokens, *call).dispatch.tile_rows for tokens in batches}
    return _rehearse(TritonLayer(weights, shape), reference, weights, tile_rows, usage, generator)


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
    tile_rows = dict.fromkeys([1, 2 * TILE_ROWS // usage.top_k], TILE_ROWS)
    return _rehearse(layer, reference, weights, tile_rows, usage, generator)


def _trial_weights(
    format: str,
    sizes: tuple[int, int, int],
    activation: Activation,
    bias: torch.dtype | None,
    generator: torch.Generator,
) -> ExpertWeights:
    """sizes: experts, hidden and intermediate."""
    input_scales = NVFP4_RANGE / 8, NVFP4_RANGE / 64
    return random_weights(format, *sizes, generator, gated=activation.gated, bias=bias, input_scales=input_scales)


def _rehearse(
    layer: Layer,
    reference: ReferenceLayer,
    weights: ExpertWeights,
    tile_rows: dict[int, int],
    usage: Usage,
    generator: torch.Generator,
) -> str | None:
    """The first fault, or None. `tile_rows` holds each batch size to try, with the rows of its tiles."""
    expert_map = None
    if usage.num_ids is not None:
        expert_map = torch.arange(usage.num_ids, dtype=torch.int32, device=weights.device)
        expert_map[layer.num_experts :] = -1
    message = TokenFormat.of(reference.activations, weights.hidden, usage.top_k) if usage.from_exchange else None
    for tokens, rows in tile_rows.items():
        x, topk_weights, ids = _case(weights, tokens, rows, usage, generator)
        try:
            compare(layer, reference, x, topk_weights, ids, expert_map, (ids >= 0).any(1), message)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler can fail in any way
            return f"with a batch of {tokens}, {type(error).__name__}: {error}"
    return None


def _case(
    weights: ExpertWeights, tokens: int, tile_rows: int, usage: Usage, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """As far as the batch allows, its experts get a full, a half, a quarter and a one-row tile."""
    device, pairs = weights.device, tokens * usage.top_k
    counts = torch.tensor([1, tile_rows // 4, tile_rows // 2, tile_rows + 3][-weights.num_experts :], device=device)
    chosen = torch.repeat_interleave(counts)[:pairs].int()
    ids = torch.full((pairs,), -1, dtype=torch.int32, device=device)
    ids[torch.randperm(pairs, generator=generator, device=device)[: len(chosen)]] = chosen
    x = torch.randn(tokens, weights.hidden, generator=generator, dtype=usage.dtype, device=device)
    topk_weights = 0.5 + torch.rand(tokens, usage.top_k, generator=generator, dtype=torch.float32, device=device)
    return x, topk_weights, ids.view(tokens, -1)
