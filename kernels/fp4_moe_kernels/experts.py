"""`Fp4Experts`: the weights of one layer and its forward pass, on whichever kernels suit the device."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp4_moe_kernels.activation import SWIGLU, Activation
from fp4_moe_kernels.backends.base import Layer
from fp4_moe_kernels.backends.gpu.layer import TritonLayer
from fp4_moe_kernels.backends.gpu.schedule import Batch, LayerShape, check_tiles
from fp4_moe_kernels.backends.reference import ReferenceLayer
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError, Usage, find_cpu_fault, find_fault
from fp4_moe_kernels.deltas import Deltas
from fp4_moe_kernels.formats.message import Messages, TokenFormat
from fp4_moe_kernels.formats.spec import FORMATS, Format, get_format
from fp4_moe_kernels.formats.weights import ExpertWeights
from fp4_moe_kernels.gemm.base import GroupedGemm
from fp4_moe_kernels.gemm.blackwell import BlackwellGemm
from fp4_moe_kernels.gemm.block_scaled import BlockScaledGemm
from fp4_moe_kernels.gemm.cdna4 import Cdna4Gemm
from fp4_moe_kernels.gemm.hopper import HopperGemm
from fp4_moe_kernels.gemm.mma import MmaGemm
from fp4_moe_kernels.gemm.portable import PortableGemm
from fp4_moe_kernels.gemm.tcgen05 import Tcgen05Gemm
from fp4_moe_kernels.gemm.tiles import Tiles
from fp4_moe_kernels.ops.launch import aligned
from fp4_moe_kernels.ops.quantize import MAX_WIDTH
from fp4_moe_kernels.target import Target, launching_on, target_of, uses_triton

GEMMS = ("auto", "mma", "portable")
MAX_EXPERTS = 1024
MAX_TOP_K = 32
_ENCODING_BYTES = 64


class Fp4Experts(nn.Module):
    """The routed experts of one MoE layer, with weights in four bits, on the device of `weights`.

    activations: the format that the inputs of both GEMMs are quantized to, perhaps with a scale rule: `nvfp4:4/6`.
    activation: the function between the GEMMs.
    backend: `triton`, `cpu`, `torch` (the slow reference), or `auto` for `triton` on a GPU and `cpu` on a CPU.
    gemm: `mma` or `portable` passes over the GEMM that is written for this GPU.
    tiles: for ranges of token counts, the `Tiles` to use in place of that GEMM's defaults.
    usage: the calls that the self-check should rehearse.
    batch_invariant: a token gets the same bytes in any batch, at some cost to the smallest batches.
    weights_inputs: the router's weight scales an expert's input instead of its output, as in Llama 4.
    """

    def __init__(
        self,
        weights: ExpertWeights,
        activations: str = "bf16",
        *,
        activation: Activation = SWIGLU,
        backend: str = "auto",
        gemm: str = "auto",
        tiles: Mapping[range, Tiles] | None = None,
        usage: Usage | None = None,
        batch_invariant: bool = False,
        weights_inputs: bool = False,
    ) -> None:
        super().__init__()
        format = get_format(activations)
        target = target_of(weights.device, backend)
        usage = usage or Usage()
        _check_layer(weights, activation, gemm, usage.top_k)
        self.weight_format = weights.format
        self.activations = activations
        self.activation_format = format
        self.num_experts = weights.num_experts
        self.hidden = weights.hidden
        self.intermediate = weights.intermediate
        self.gated = activation.gated
        self.device = weights.device
        self.weights_inputs = weights_inputs
        self.layer: Layer
        if uses_triton(backend, target):
            shape = LayerShape(
                gemm=best_gemm(target, FORMATS[weights.format], format, gemm),
                hidden=self.hidden,
                intermediate=self.intermediate,
                num_experts=self.num_experts,
                activation=activation,
                batch_invariant=batch_invariant,
                tiles=tuple((tiles or {}).items()),
            )
            check_tiles(shape, Batch(tokens=1, top_k=usage.top_k, num_ids=self.num_experts, dtype=usage.dtype))
            with launching_on(self.device):
                self.layer = TritonLayer(weights, _checked(shape, usage, weights))
        elif tiles:
            raise ValueError("Tiles are for the triton backend, on a GPU. Leave them out.")
        elif _uses_cpu_kernels(backend, weights, format, activation, usage):
            from fp4_moe_kernels.backends.cpu.layer import CpuLayer  # a GPU's server need not import Numba

            self.layer = CpuLayer(weights, activation, format)
        else:
            self.layer = ReferenceLayer(weights, activation, format, batch_invariant)
        self.input_types = self.layer.input_types
        encoding = f"{weights.format} weights, {format.name} activations, the {self.kernel} kernel"
        encoding_bytes = list(encoding.encode().ljust(_ENCODING_BYTES))
        self.register_buffer("encoding", torch.tensor(encoding_bytes, dtype=torch.uint8, device=self.device))

    @property
    def kernel(self) -> str:
        """`hopper`, `tcgen05`, `blackwell`, `cdna4`, `mma`, `portable`, `cpu` or `torch`."""
        return self.layer.name

    @property
    def input_scale(self) -> Tensor | None:
        """The global scale that tokens are quantized with: an FP32 scalar for `nvfp4_static`, and otherwise None."""
        return self.layer.input_scale

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts} x {self.hidden} x {self.intermediate}"
        return f"{sizes}, weights={self.weight_format}, activations={self.activations}, kernel={self.kernel}"

    def forward(
        self,
        x: Tensor | Messages,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None = None,
        deltas: Deltas | None = None,
    ) -> Tensor:
        """Each token's weighted sum over its experts, shaped and typed like x.

        x: BF16 or FP16 [tokens, hidden]. topk_weights: [tokens, top_k]. topk_ids: integers, likewise.
        expert_map: for each id, the expert that this layer holds it as, or -1.
        An id that is negative, too large or mapped to -1 adds nothing, whatever its weight.
        deltas: what to add to each pair's gate and up sums, and where to leave its activated row.

        x may also be the `Messages` of an exchange, whose senders have called `move_weights_to_inputs`.
        """
        self._check_call(x, topk_weights, topk_ids, expert_map)
        if deltas is not None:
            self._check_deltas(deltas, topk_ids, x.dtype)
        if not topk_ids.numel():
            return torch.zeros(len(topk_ids), self.hidden, dtype=x.dtype, device=self.device)
        if topk_weights.dtype != torch.float32 or topk_weights.requires_grad:
            topk_weights = topk_weights.detach().float()
        if isinstance(x, Tensor):
            x, topk_weights = self.move_weights_to_inputs(x.detach() if x.requires_grad else x, topk_weights)
        return self.layer.forward(x, topk_weights, topk_ids, expert_map, deltas)

    def move_weights_to_inputs(self, x: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor]:
        if not self.weights_inputs:
            return x, topk_weights
        if topk_weights.shape[1] > 1:
            raise ValueError(f"Router weights on the input need one expert to a token, not {topk_weights.shape[1]}.")
        return x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)

    def token_format(self, top_k: int) -> TokenFormat:
        """The messages that an `Exchange` must send to these experts."""
        return TokenFormat.of(self.activation_format, self.hidden, top_k)

    def _check_call(
        self, x: Tensor | Messages, topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None
    ) -> None:
        shape = topk_ids.shape
        if isinstance(x, Messages):
            self._check_messages(x)
            rows = x.slots
            width = x.format.slot_size
        else:
            rows = x
            width = self.hidden
        if len(shape) != 2 or rows.shape != (shape[0], width) or topk_weights.shape != shape:
            raise ValueError(
                f"Expected x [tokens, {width}], and topk_weights and topk_ids [tokens, top_k]; "
                f"got {list(rows.shape)}, {list(topk_weights.shape)} and {list(shape)}."
            )
        check_sizes(self.num_experts, self.hidden, self.intermediate, shape[1])
        if topk_ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"topk_ids must be int32 or int64, not {topk_ids.dtype}.")
        if expert_map is not None and (expert_map.ndim != 1 or expert_map.dtype not in (torch.int32, torch.int64)):
            raise ValueError(
                f"expert_map must be int32 or int64 [ids], not {expert_map.dtype} {list(expert_map.shape)}."
            )
        if x.dtype not in self.input_types:
            raise ValueError(f"x must be bfloat16 or float16, not {x.dtype}.")
        for tensor in (rows, topk_weights, topk_ids, expert_map):
            if tensor is not None and tensor.device != self.device:
                raise ValueError(
                    f"An input is on {tensor.device}, but the experts were built for {self.device}. "
                    "Move the input, or load the experts on its device."
                )

    def _check_deltas(self, deltas: Deltas, topk_ids: Tensor, dtype: torch.dtype) -> None:
        widths = (2 * self.intermediate if self.gated else self.intermediate, self.intermediate)
        for name, tensor, width in zip(Deltas._fields, deltas, widths, strict=True):
            shape = (*topk_ids.shape, width)
            if tensor.shape != shape or tensor.dtype != dtype or tensor.device != self.device:
                raise ValueError(
                    f"deltas.{name} must be {dtype} {list(shape)} on {self.device}, "
                    f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}."
                )
            if aligned(tensor) is not tensor:
                raise ValueError(f"deltas.{name} must be contiguous, and start on a 16-byte boundary.")

    def _check_messages(self, messages: Messages) -> None:
        format = messages.format
        if format.spec != self.activation_format or format.hidden != self.hidden:
            raise ValueError(f"These experts ({self.extra_repr()}) cannot read {format}. Use their token_format.")
        if messages.slots.dtype != torch.uint8 or messages.dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(
                f"Messages are uint8 and hold bfloat16 or float16 tokens, not {messages.slots.dtype} "
                f"and {messages.dtype}."
            )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Other formats and kernels encode the same weights in other bytes, often of the very same shape."""
        if any(name.startswith(prefix) for name in state):
            ours = _text(self.get_buffer("encoding"))
            theirs = _text(state[f"{prefix}encoding"]) if f"{prefix}encoding" in state else "something unknown"
            if theirs != ours:
                raise ValueError(
                    f"This state is encoded for {theirs}, but these experts for {ours}. "
                    "Build them from the checkpoint's weights instead."
                )
        super()._load_from_state_dict(state, prefix, *arguments)

    def _apply(self, fn, recurse=True):  # type: ignore[no-untyped-def]
        """Encoded weights suit one device, and `.half()` would round their scales: leave them as they are."""
        return self


def _text(encoding: Tensor) -> str:
    return bytes(encoding.tolist()).decode().rstrip()


def best_gemm(target: Target, weight_format: Format, input_format: Format, choice: str = "auto") -> GroupedGemm:
    """The fastest that this GPU can run on these formats, from `choice` down."""
    if choice == "auto" and target.is_hopper:
        return HopperGemm(target, weight_format, input_format)
    if (
        choice == "auto"
        and target.has_cores_for(weight_format.name)
        and BlockScaledGemm.takes(weight_format, input_format)
    ):
        if target.is_cdna4:
            return Cdna4Gemm(target, weight_format, input_format)
        kind = Tcgen05Gemm if target.has_tensor_memory else BlackwellGemm
        return kind(target, weight_format, input_format)
    if choice != "portable" and MmaGemm.takes(target, input_format):
        return MmaGemm(target, weight_format, input_format)
    return PortableGemm(target, weight_format, input_format)


def cpu_kernel_for(activations: Format) -> str:
    """`fp8` rounds each weight to E4M3, which integer dot products cannot do."""
    return "torch" if activations.name == "fp8" else "cpu"


def _uses_cpu_kernels(
    backend: str, weights: ExpertWeights, activations: Format, activation: Activation, usage: Usage
) -> bool:
    """Whether they are asked for, take this format, and pass the self-check."""
    if backend == "torch":
        return False
    if weights.device.type != "cpu":
        raise ValueError(f"The cpu backend needs its weights on the CPU, not on {weights.device}. Use backend auto.")
    if cpu_kernel_for(activations) != "cpu":
        return False
    bias = None if weights.up.bias is None else weights.up.bias.dtype
    fault = find_cpu_fault(weights.format, activations, activation, usage, bias)
    if fault is not None:
        warnings.warn(
            f"The cpu kernels failed their self-check, so the far slower reference is used: {fault}",
            RuntimeWarning,
            stacklevel=1,
        )
    return fault is None


def _checked(shape: LayerShape, usage: Usage, weights: ExpertWeights) -> LayerShape:
    """`shape` if its kernels pass the self-check; otherwise the same on the portable GEMM, which must."""
    gemm = shape.gemm
    bias = weights.up.bias
    fault = find_fault(shape, usage, None if bias is None else bias.dtype, weights.device)
    if fault is None:
        return shape
    if gemm.name == PortableGemm.name:
        raise KernelMismatchError(
            f"The portable kernels failed their self-check on {weights.device}: {fault}\n"
            "Results would be wrong. Serve without fp4_moe, and report this with your GPU and Triton version."
        )
    warnings.warn(
        f"The {gemm.name} kernels failed their self-check, so the slower portable ones are used: {fault}",
        RuntimeWarning,
        stacklevel=1,
    )
    portable = PortableGemm(gemm.target, gemm.weight_format, gemm.input_format)
    return _checked(replace(shape, gemm=portable, tiles=()), usage, weights)


def _check_layer(weights: ExpertWeights, activation: Activation, gemm: str, top_k: int) -> None:
    if gemm not in GEMMS:
        raise ValueError(f"Unknown gemm {gemm!r}. Use one of: {', '.join(GEMMS)}.")
    if activation.gated != (weights.gate is not None):
        raise ValueError(
            f"The experts have {'no' if activation.gated else 'a'} gate projection, "
            f"so they need an activation with gated={not activation.gated}."
        )
    check_sizes(weights.num_experts, weights.hidden, weights.intermediate, top_k)


def check_sizes(num_experts: int, hidden: int, intermediate: int, top_k: int) -> None:
    if not 0 < num_experts <= MAX_EXPERTS:
        raise ValueError(
            f"A rank may hold 1 to {MAX_EXPERTS} experts of a layer, not {num_experts}. "
            "Spread them with expert parallelism."
        )
    if not (0 < hidden <= MAX_WIDTH and 0 < intermediate <= MAX_WIDTH):
        raise ValueError(
            f"The hidden and intermediate sizes may be up to {MAX_WIDTH}, not {hidden} and {intermediate}."
        )
    if top_k > MAX_TOP_K:
        raise ValueError(f"A token may choose up to {MAX_TOP_K} experts, not {top_k}.")
