"""The layer written out naively, on dense weights. It shares only the quantizer with the product."""

import torch

from fp4_moe_kernels import SWIGLU, quantize

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def block_scales(projection, format):
    raw = projection.scales.cpu()
    return raw.view(torch.float8_e4m3fn).double() if format == "nvfp4" else torch.exp2(raw.double() - 127)


def dense(projection, format, fp8=False):
    """FP64 [experts, outputs, inputs]."""
    codes, scales = projection.codes.cpu().long(), block_scales(projection, format)
    values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(2)]
    weights = values * scales.repeat_interleave(values.shape[2] // scales.shape[2], 2)
    if fp8:
        unit = torch.exp2(torch.log2(scales.amax(2, keepdim=True).clamp(min=1e-60) / 72).ceil())
        weights = (weights / unit).float().to(torch.float8_e4m3fn).double() * unit
    return weights * projection.global_scales.cpu().double()[:, None, None]


def moe(weights, activations, x, topk_weights, topk_ids, activation=SWIGLU):
    matrices = {name: dense(p, weights.format, activations == "fp8") for name, p in weights.projections.items()}

    def linear(name, rows, expert):
        if name not in matrices:
            return None
        if activations != "bf16":
            scale = weights.input_scales[int(name == "down")].item() if activations == "nvfp4_static" else None
            padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % 32))
            rows = quantize(padded, activations, global_scale=scale).dequantize()[:, : rows.shape[1]]
        bias = weights.projections[name].bias
        return rows.double() @ matrices[name][expert].T + (0 if bias is None else bias[expert].cpu().double())

    x, topk_weights, topk_ids = x.cpu(), topk_weights.cpu(), topk_ids.cpu()
    out = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(weights.num_experts):
        token, slot = (topk_ids == expert).nonzero(as_tuple=True)
        hidden = activation(linear("gate", x[token], expert), linear("up", x[token], expert)).to(x.dtype)
        out.index_add_(0, token, linear("down", hidden, expert) * topk_weights[token, slot, None])
    return out


def row_errors(got, want):
    got, want = got.cpu().double(), want.cpu().double()
    return (got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-300)


def assert_rows_close(got, want, tolerance=0.005):
    errors = row_errors(got, want)
    assert (errors <= tolerance).all(), f"row {errors.argmax()} is off by {errors.max():.2%}"
