"""`quantize`: the checked entry to the PyTorch and Triton quantizers."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp4_moe_kernels.formats.codes import FP32_LEAST_NORMAL, FP32_MAX
from fp4_moe_kernels.formats.layouts import ScaleLayout
from fp4_moe_kernels.formats.rows import Quantized, quantize_torch
from fp4_moe_kernels.formats.spec import Format, get_format, round_up
from fp4_moe_kernels.ops.quantize import quantize_triton
from fp4_moe_kernels.target import launching_on, target_of, uses_triton

_COLUMN_MULTIPLES = {"e4m3": 8, "e8m0": 32, "": 1}  # by block scale. NVFP4 fills half a block with zeros


def quantize(
    x: Tensor,
    format: str,
    *,
    global_scale: float | Tensor | None = None,
    scale_rule: str | None = None,
    layout: str = "rows",
    padded_columns: int | None = None,
    backend: str = "auto",
) -> Quantized:
    """Quantize the rows of a BF16, FP16 or FP32 matrix.

    format: `nvfp4`, `nvfp4_static`, `mxfp4`, `mxfp8` or `fp8`.
    global_scale: makes NVFP4 static. It is the encode multiplier G, usually 2688 / (largest value).
    scale_rule: `rceil` (the default), `floor` or `even` for MX; `max` (the default), `4/6` or `search` for NVFP4.
    layout: of the scales. `interleaved` is flat and padded with zeros, as cuBLAS and `torch._scaled_mm` take it.
    padded_columns: widens the result with zeros, to a multiple of the block size.
    """
    spec = get_format(format, scale_rule)
    if spec.name == "nvfp4" and global_scale is not None:
        spec = get_format("nvfp4_static", spec.scale_rule)
    spec.require_layout(layout)
    if spec.element is None:
        raise ValueError("bf16 means unquantized. Use nvfp4, mxfp4, mxfp8 or fp8.")
    if x.ndim != 2 or not x.shape[1] or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"Expected a BF16, FP16 or FP32 matrix [rows, columns], not {x.dtype} {list(x.shape)}.")
    multiple = _COLUMN_MULTIPLES[spec.scale]
    if x.shape[1] % multiple:
        raise ValueError(f"{format} needs a multiple of {multiple} columns, not {x.shape[1]}. Pad the rows.")
    width = round_up(x.shape[1], spec.block or 1) if padded_columns is None else padded_columns
    if width < x.shape[1] or width % (spec.block or 1):
        raise ValueError(f"padded_columns must be a multiple of {spec.block or 1} from {x.shape[1]} up, not {width}.")
    multiplier = static_multiplier(spec, global_scale, x.device)
    target = target_of(x.device, backend)
    scale_layout = ScaleLayout(layout, width // spec.block if spec.block else 0)
    if uses_triton(backend, target):
        with launching_on(x.device):
            return quantize_triton(x, spec, multiplier, width, scale_layout, target.features)
    rows = quantize_torch(pad(x.detach(), (0, width - x.shape[1])), spec, multiplier)
    if rows.scales is None or layout == "rows":
        return rows
    return replace(rows, scales=scale_layout.arrange(rows.scales), layout=layout)


def static_multiplier(format: Format, value: float | Tensor | None, device: torch.device) -> Tensor | None:
    """The global scale as an FP32 scalar for `nvfp4_static`, where it defaults to 1; None for every other format."""
    if format.row_scale != "static":
        if value is not None:
            raise ValueError(f"{format.name} has no global scale. Leave global_scale out, or use nvfp4_static.")
        return None
    if value is None:
        value = 1.0
    if isinstance(value, float | int) and FP32_LEAST_NORMAL <= value <= FP32_MAX:
        # Filled on the device, so that a graph can capture it.
        return torch.full((), value, dtype=torch.float32, device=device)
    scale = torch.as_tensor(value, dtype=torch.float32)
    # Reading a value that is already on the GPU would stall the stream, so only its size is checked.
    if scale.numel() != 1 or (scale.is_cpu and not FP32_LEAST_NORMAL <= scale.item() < torch.inf):
        raise ValueError(f"global_scale must be one positive, finite number, not {value}.")
    return scale.reshape(()).to(device, copy=True)
