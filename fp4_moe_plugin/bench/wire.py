"""Timing the quantizer and the packing of messages. Their floor is a copy of the bytes that they move."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4_moe_kernels import Quantized, TokenFormat, pack_messages, quantize
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError
from fp4_moe_kernels.formats.spec import get_format
from fp4_moe_plugin.bench.report import Timing
from fp4_moe_plugin.bench.shapes import Shape
from fp4_moe_plugin.bench.timing import Machine, microseconds

_COLD_BYTES = 2**28  # inputs that are cycled through, several times any GPU's cache


class _Operation(NamedTuple):
    """run: takes BF16 tokens [tokens, hidden], and perhaps `backend`. bytes_written: for each token."""

    name: str
    run: Callable[..., Any]
    bytes_written: int


def time_wire(
    name: str, shape: Shape, formats: Sequence[str], tokens: Sequence[int], machine: Machine, device: torch.device
) -> Iterator[Timing]:
    """One timing for each format, batch size and operation, once its result has matched the reference's."""
    for activations in formats:
        format = TokenFormat.of(get_format(activations), shape.hidden, shape.top_k)
        for count in tokens:
            copies = min(16, 1 + _COLD_BYTES // (2 * count * shape.hidden))
            generator = torch.Generator(device).manual_seed(0)
            inputs = torch.randn(copies, count, shape.hidden, generator=generator, device=device, dtype=torch.bfloat16)
            ids = torch.randint(shape.experts, (count, shape.top_k), generator=generator, device=device).int()
            for operation in _operations(activations, format, ids):
                if not _matches_reference(operation, inputs[0]):
                    raise KernelMismatchError(f"{operation.name} differs from the reference for {activations}")
                us = microseconds([functools.partial(operation.run, x) for x in inputs], device)
                floor = count * (2 * shape.hidden + operation.bytes_written) / machine.bytes_per_us
                yield Timing(name, f"{operation.name}-{activations}", count, us, floor)


def _operations(activations: str, format: TokenFormat, topk_ids: Tensor) -> Iterator[_Operation]:
    if format.spec.element is not None:
        quantized_size = format.payload_size + format.num_scales + format.row_scale_size
        yield _Operation("quantize", functools.partial(quantize, format=activations), quantized_size)
    yield _Operation("pack", functools.partial(pack_messages, format, topk_ids=topk_ids), format.msg_size)


def _matches_reference(operation: _Operation, x: Tensor) -> bool:
    got = operation.run(x, backend="auto")
    want = operation.run(x, backend="torch")
    if isinstance(got, Quantized):
        return torch.equal(got.dequantize(), want.dequantize())
    return torch.equal(got, want)
