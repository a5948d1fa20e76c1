"""The weights of one layer's routed experts, whichever checkpoint they came from."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp4_moe_kernels.formats.spec import FORMATS, WEIGHT_FORMATS, Format


@dataclass(frozen=True)
class Projection:
    """One matrix of every expert: weight = code * block scale * global scale.

    codes: uint8 [experts, outputs, inputs / 2], E2M1 with the even element in the low nibble.
    scales: uint8 [experts, outputs, inputs / block], E4M3 for NVFP4 and E8M0 for MXFP4.
    global_scales: FP32 [experts]; ones for MXFP4.
    bias: [experts, outputs], or None.
    """

    codes: Tensor
    scales: Tensor
    global_scales: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class ExpertWeights:
    """The weights of one layer's routed experts. Their shapes and types are checked here.

    format: `nvfp4` or `mxfp4`.
    gate, up: `hidden` inputs and `intermediate` outputs. `gate` is None where the activation has no gate.
    down: `intermediate` inputs and `hidden` outputs.
    input_scales: FP32 [2], the static encode multipliers G of the two GEMMs' inputs, if calibrated.
    """

    format: str
    gate: Projection | None
    up: Projection
    down: Projection
    input_scales: Tensor | None = None

    def __post_init__(self) -> None:
        if self.format not in WEIGHT_FORMATS:
            raise ValueError(f"Unknown weight format {self.format!r}. Use {' or '.join(WEIGHT_FORMATS)}.")
        block = FORMATS[self.format].block
        if self.intermediate % block or self.hidden % block:
            raise ValueError(
                f"{self.format} needs sizes that are multiples of {block}, "
                f"but the experts are {self.hidden} wide with an intermediate size of {self.intermediate}."
            )
        for name, projection in self.projections.items():
            outputs = self.hidden if name == "down" else self.intermediate
            inputs = self.intermediate if name == "down" else self.hidden
            rows = (self.num_experts, outputs)
            _check(f"{name}.codes", projection.codes, (*rows, inputs // 2), torch.uint8)
            _check(f"{name}.scales", projection.scales, (*rows, inputs // block), torch.uint8)
            _check(f"{name}.global_scales", projection.global_scales, (self.num_experts,), torch.float32)
            _check(f"{name}.bias", projection.bias, rows, dtype=None)

    @property
    def projections(self) -> dict[str, Projection]:
        """By name, in the order gate, up, down."""
        if self.gate is None:
            return {"up": self.up, "down": self.down}
        return {"gate": self.gate, "up": self.up, "down": self.down}

    @property
    def num_experts(self) -> int:
        return self.up.codes.shape[0]

    @property
    def intermediate(self) -> int:
        return self.up.codes.shape[1]

    @property
    def hidden(self) -> int:
        return self.down.codes.shape[1]

    @property
    def device(self) -> torch.device:
        return self.up.codes.device

    def to(self, device: torch.device) -> "ExpertWeights":
        def moved(tensor: Tensor | None) -> Any:
            return None if tensor is None else tensor.to(device)

        projections: dict[str, Any] = {
            name: Projection(*map(moved, vars(part).values())) for name, part in self.projections.items()
        }
        return replace(self, **projections, input_scales=moved(self.input_scales))

    def static_scales(self, activations: Format) -> list[Tensor | None]:
        """The global scale of each GEMM's input, as an FP32 scalar on this device; None unless `nvfp4_static`."""
        if activations.row_scale != "static":
            return [None, None]
        if self.input_scales is None:
            raise ValueError("nvfp4_static needs calibrated input scales, and these experts have none. Use nvfp4.")
        return [scale.to(self.device, copy=True) for scale in self.input_scales]


def _check(name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype | None) -> None:
    """A `dtype` of None allows any."""
    if tensor is None:
        return
    if tensor.shape != shape or (dtype is not None and tensor.dtype != dtype):
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, but should be {dtype or 'floating-point'} {list(shape)}."
        )
