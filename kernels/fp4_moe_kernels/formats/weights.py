"""The weights of one layer's routed experts, whichever checkpoint they came from."""

from dataclasses import dataclass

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
    """`gate` is None where the activation has no gate.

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
        block, inner, outer = FORMATS[self.format].block, self.intermediate, self.hidden
        if inner % block or outer % block:
            raise ValueError(
                f"{self.format} needs sizes that are multiples of {block}, "
                f"but the experts are {outer} wide with an intermediate size of {inner}."
            )
        for name, projection in self.projections.items():
            n, k = (outer, inner) if name == "down" else (inner, outer)
            for field, sizes, dtype in (
                ("codes", (n, k // 2), torch.uint8),
                ("scales", (n, k // block), torch.uint8),
                ("global_scales", (), torch.float32),
                ("bias", (n,), None),
            ):
                tensor, shape = getattr(projection, field), (self.num_experts, *sizes)
                if tensor is not None and (tensor.shape != shape or dtype not in (None, tensor.dtype)):
                    raise ValueError(
                        f"{name}.{field} is {tensor.dtype} {list(tensor.shape)}, "
                        f"but should be {dtype or 'floating-point'} {list(shape)}."
                    )

    @property
    def projections(self) -> dict[str, Projection]:
        return ({} if self.gate is None else {"gate": self.gate}) | {"up": self.up, "down": self.down}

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

    def static_scales(self, activations: Format) -> list[Tensor | None]:
        """Each GEMM's G as a scalar beside the weights, where the activations' format needs one."""
        if activations.row_scale != "static":
            return [None, None]
        if self.input_scales is None:
            raise ValueError("nvfp4_static needs calibrated input scales, and these experts have none. Use nvfp4.")
        return [scale.to(self.device, copy=True) for scale in self.input_scales]
