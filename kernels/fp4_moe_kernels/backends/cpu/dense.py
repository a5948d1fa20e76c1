"""`linear` on 16-bit weights, for the rest of a model that runs on a CPU.

Without BF16 instructions, PyTorch's own is seven times slower than in FP32.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fp4_moe_kernels.backends.cpu.compiler import entry, inlined, outlined
from fp4_moe_kernels.backends.cpu.floats import BF16, load_typed, round_to_type
from fp4_moe_kernels.backends.cpu.team import GOVERNOR, Progress, new_progress, run_in_team, seconds_worked, share_out
from fp4_moe_kernels.backends.cpu.vectors import (
    LANES,
    Floats,
    bits_of,
    floats,
    keep_loop_rolled,
    load_one_float,
    multiply_add,
    prefetch,
    store_one_uint16,
    total_of,
)

_FEW_ROWS = 32  # up to here, reading the weights is most of the work, and a matrix library is slower
_WIDENED_VALUES = 2**20  # of the weights at once
_PREFETCH_BYTES = 1024


def has_instructions_for(dtype: torch.dtype) -> bool:
    """Whether this processor multiplies matrices of this type about as fast as FP32 ones."""
    features = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("avx512_fp16", "amx_fp16")}
    if dtype not in features:
        return True
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features[dtype])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear` on a CPU: summed in FP32, and rounded once."""
    if weight.ndim != 2 or x.dtype != weight.dtype or x.shape[-1] != weight.shape[1] or not x.numel():
        return functional.linear(x, weight, bias)
    outputs, inputs = weight.shape
    rows = x.numel() // inputs
    if rows <= _FEW_ROWS and x.dtype == torch.bfloat16 and inputs % LANES == 0 and weight.is_contiguous():
        x = x.contiguous()
        bias = None if bias is None else bias.expand(outputs).float().contiguous()
        out = x.new_empty(*x.shape[:-1], outputs)
        product = _Product(
            x=x.data_ptr(),
            weights=weight.data_ptr(),
            bias=0 if bias is None else bias.data_ptr(),
            out=out.data_ptr(),
            rows=rows,
            inputs=inputs,
            outputs=outputs,
        )
        GOVERNOR.run(_multiply, product)
        return out
    if has_instructions_for(x.dtype):
        return functional.linear(x, weight, bias)
    out = _widened_product(x.reshape(rows, inputs).float(), weight).view(*x.shape[:-1], outputs)
    if bias is not None:
        out += bias
    return out.to(x.dtype)


def _widened_product(rows: Tensor, weight: Tensor) -> Tensor:
    """FP32 rows [rows, inputs] times 16-bit weights [outputs, inputs], widened in parts that stay in the cache."""
    step = max(1, _WIDENED_VALUES // weight.shape[1])
    out = rows.new_empty(len(rows), len(weight))
    widened = rows.new_empty(min(step, len(weight)), weight.shape[1])
    for part, result in zip(weight.split(step), out.split(step, dim=1), strict=True):
        torch.mm(rows, widened[: len(part)].copy_(part).T, out=result)
    return out


class _Product(NamedTuple):
    """Addresses: BF16 x [rows, inputs], weights [outputs, inputs] and out [rows, outputs]; an FP32 bias, or 0."""

    x: int
    weights: int
    bias: int
    out: int
    rows: int
    inputs: int
    outputs: int


@entry
def _multiply(product: _Product, threads: int) -> float:
    progress = new_progress()
    run_in_team(_work, (product, progress), threads)
    return seconds_worked(progress)


@outlined
def _work(job: tuple[_Product, Progress]) -> None:
    product, progress = job
    num_items = _quarter(product)
    share_out(_multiply_items, product, num_items, num_items, progress)


@inlined
def _quarter(product: _Product) -> int:
    return (product.outputs + 3) // 4


@inlined
def _multiply_items(product: _Product, items: range) -> None:
    """An item is four outputs, a quarter of the matrix apart: memory serves several long streams faster than one."""
    quarter = _quarter(product)
    last = product.outputs - 1
    for item in items:
        outputs = (item, min(item + quarter, last), min(item + 2 * quarter, last), min(item + 3 * quarter, last))
        for row in range(product.rows):
            _four_outputs(product, row, outputs)


@inlined
def _four_outputs(product: _Product, row: int, outputs: tuple[int, int, int, int]) -> None:
    a = b = c = d = floats(0)
    for column in range(0, product.inputs, LANES):
        keep_loop_rolled()
        x = load_typed(product.x, row * product.inputs + column, BF16)
        a = multiply_add(_load_weights(product, outputs[0], column), x, a)
        b = multiply_add(_load_weights(product, outputs[1], column), x, b)
        c = multiply_add(_load_weights(product, outputs[2], column), x, c)
        d = multiply_add(_load_weights(product, outputs[3], column), x, d)
    for index, sums in enumerate((a, b, c, d)):
        result = floats(total_of(sums))
        if product.bias:
            result = result + load_one_float(product.bias, 4 * outputs[index])
        element = row * product.outputs + outputs[index]
        store_one_uint16(product.out, 2 * element, bits_of(round_to_type(result, BF16)) >> 16)


@inlined
def _load_weights(product: _Product, output: int, column: int) -> Floats:
    index = output * product.inputs + column
    prefetch(product.weights, 2 * index + _PREFETCH_BYTES)
    return load_typed(product.weights, index, BF16)
