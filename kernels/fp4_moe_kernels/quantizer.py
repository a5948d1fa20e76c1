"""`quantize`: the checked entry to the PyTorch and Triton quantizers."""

import torch
from torch import Tensor

from fp4_moe_kernels.formats.codes import FP32_LEAST_NORMAL
from fp4_moe_kernels.formats.rows import Quantized, quantize_torch
from fp4_moe_kernels.formats.spec import get_format
from fp4_moe_kernels.ops.quantize import quantize_triton
from fp4_moe_kernels.target import launching_on, target_of, uses_triton


def quantize(
    x: Tensor,
    format: str,
    *,
    global_scale: float | Tensor | None = None,
    scale_rule: str | None = None,
    backend: str = "auto",
) -> Quantized:
    """Quantize the rows of a BF16, FP16 or FP32 matrix.

    format: `nvfp4`, `nvfp4_static`, `mxfp4`, `mxfp8` or `fp8`.
    global_scale: makes NVFP4 static. It is the encode multiplier G, usually 2688 / (largest value).
    scale_rule: `rceil` (the default), `floor` or `even` for the MX formats.
    """
    if format == "nvfp4" and global_scale is not None:
        format = "nvfp4_static"
    spec = get_format(format, scale_rule)
    if spec.element is None:
        raise ValueError("bf16 means unquantized. Use nvfp4, mxfp4, mxfp8 or fp8.")
    if x.ndim != 2 or not x.shape[1] or x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"Expected a BF16, FP16 or FP32 matrix [rows, columns], not {x.dtype} {list(x.shape)}.")
    multiple = {"e4m3": 8, "e8m0": 32, "": 1}[spec.scale]
    if x.shape[1] % multiple:
        raise ValueError(f"{format} needs a multiple of {multiple} columns, not {x.shape[1]}. Pad the rows.")
    multiplier = None
    if spec.row_scale == "static":
        multiplier = _multiplier(1.0 if global_scale is None else global_scale, x.device)
    elif global_scale is not None:
        raise ValueError(f"{format} has no global scale. Leave global_scale out, or use nvfp4.")
    target = target_of(x.device)
    if not uses_triton(backend, target):
        return quantize_torch(x.detach(), spec, multiplier)
    with launching_on(x.device):
        return quantize_triton(x, spec, multiplier, target.native)


def _multiplier(value: float | Tensor, device: torch.device) -> Tensor:
    scale = torch.as_tensor(value, dtype=torch.float32)
    # Reading a value that is already on the GPU would stall the stream, so only its size is checked.
    if scale.numel() != 1 or (scale.is_cpu and not FP32_LEAST_NORMAL <= scale.item() < torch.inf):
        raise ValueError(f"global_scale must be one positive, finite number, not {value}.")
    return scale.reshape(()).to(device)
