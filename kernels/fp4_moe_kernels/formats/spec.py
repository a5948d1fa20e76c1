"""The named formats that rows of activations or weights can take."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp4_moe_kernels.formats.codes import E2M1, E4M3, Minifloat, decode_e8m0

NVFP4_RANGE = E2M1.largest * E4M3.largest


@dataclass(frozen=True)
class Format:
    """value = element * block scale * row scale. A format may lack any of the three.

    element: the type of the codes; None for unquantized rows.
    block: the values that share a block scale, or 0.
    scale: the block scale's encoding: "e4m3", "e8m0" or "".
    row_scale: where the row scale comes from: "dynamic" (the row's maximum), "static" (the caller) or "".
    scale_rule: how a block scale is chosen; one of `SCALE_RULES`, or "".
    """

    name: str
    element: Minifloat | None = None
    block: int = 0
    scale: str = ""
    row_scale: str = ""
    scale_rule: str = ""

    @property
    def row_scale_type(self) -> torch.dtype | None:
        """The type of the scale that each row carries; None if rows carry none."""
        if self.row_scale != "dynamic":
            return None
        return torch.bfloat16 if self.block else torch.float32

    @property
    def row_range(self) -> float:
        """What per-token NVFP4 scales a row's maximum to. 256 * 6 leaves room for the larger scales of a trial."""
        return 1536.0 if self.trials else NVFP4_RANGE

    @property
    def trials(self) -> tuple[float, ...]:
        """NVFP4 scales a block's maximum to 6. It also tries each of these, and keeps the first with least error."""
        if self.scale_rule == "4/6":
            return (4.0,)
        if self.scale_rule == "search":
            return (4.0, 6.5, 5.75, 3.75, 4.25)
        return ()

    @property
    def layouts(self) -> tuple[str, ...]:
        """The layouts that its block scales can take. AMD's tensor cores read E8M0 scales only."""
        if self.scale == "e8m0":
            return ("rows", "interleaved", "cdna4")
        if self.scale == "e4m3":
            return ("rows", "interleaved")
        return ("rows",)

    def require_layout(self, layout: str) -> None:
        if layout not in self.layouts:
            raise ValueError(f"{self.name} has no scale layout {layout!r}. Use one of: {', '.join(self.layouts)}.")

    @property
    def scale_type(self) -> Minifloat | None:
        return E4M3 if self.scale == "e4m3" else None

    @property
    def exponent_carry(self) -> int:
        """Added to the FP32 bits of a block's maximum, it carries into the exponent as the rule asks."""
        assert self.element is not None
        if self.scale_rule == "rceil":  # any mantissa above the largest element's
            top = self.element.largest / 2**self.element.max_exponent
            return int((2 - top) * (1 << 23)) - 1
        if self.scale_rule == "even":  # a mantissa from 1.75 up
            return 1 << 21
        return 0

    def decode_scales(self, codes: Tensor) -> Tensor:
        """uint8 block scales to FP32."""
        return self.scale_type.decode(codes) if self.scale_type else decode_e8m0(codes)


FORMATS = {
    format.name: format
    for format in (
        Format("nvfp4", E2M1, block=16, scale="e4m3", row_scale="dynamic", scale_rule="max"),
        Format("nvfp4_static", E2M1, block=16, scale="e4m3", row_scale="static", scale_rule="max"),
        Format("mxfp4", E2M1, block=32, scale="e8m0", scale_rule="rceil"),
        Format("mxfp8", E4M3, block=32, scale="e8m0", scale_rule="rceil"),
        Format("fp8", E4M3, row_scale="dynamic"),
        Format("bf16"),
    )
}
WEIGHT_FORMATS = ("nvfp4", "mxfp4")
SCALE_RULES = {
    "nvfp4": ("max", "4/6", "search"),
    "nvfp4_static": ("max", "4/6", "search"),
    "mxfp4": ("rceil", "floor", "even"),
    "mxfp8": ("rceil", "floor"),
}


def get_format(name: str, scale_rule: str | None = None) -> Format:
    """The name may carry the rule, as in `nvfp4:4/6` or `mxfp4:even`."""
    name, _, named_rule = str(name).partition(":")
    scale_rule = scale_rule or named_rule or None
    if name not in FORMATS:
        raise ValueError(f"Unknown format {name!r}. Use one of: {', '.join(FORMATS)}.")
    if scale_rule is None:
        return FORMATS[name]
    rules = SCALE_RULES.get(name, ())
    if scale_rule not in rules:
        remedy = f"Use one of: {', '.join(rules)}." if rules else "It has no block scales; leave it out."
        raise ValueError(f"{name} has no scale rule {scale_rule!r}. {remedy}")
    return replace(FORMATS[name], scale_rule=scale_rule)


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
