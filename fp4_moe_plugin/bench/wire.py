"""Timing the quantizer and the packing of messages. Their floor is a copy of the bytes that they move."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fp4_moe_kernels import TokenFormat, pack_messages, quantize
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError
from fp4_moe_kernels.formats.spec import get_format
from fp4_moe_plugin.bench.report import Timing
from fp4_moe_plugin.bench.shapes import Shape
from fp4_moe_plugin.bench.timing import Machine, microseconds

_COLD_BYTES = 2**28  # inputs that are cycled through, several times any GPU's cache


def time_wire(
    name: str, shape: Shape, formats: Sequence[str], tokens: Sequence[int], machine: Machine, device: torch.device
) -> Iterator[Timing]:
    for activations in formats:
        format = TokenFormat.of(get_format(activations), shape.hidden, shape.top_k)
        for count in tokens:
            copies = min(16, 1 + _COLD_BYTES // (2 * count * shape.hidden))
            generator = torch.Generator(device).manual_seed(0)
            inputs = torch.randn(copies, count, shape.hidden, generator=generator, device=device, dtype=torch.bfloat16)
            ids = torch.randint(shape.experts, (count, shape.top_k), generator=generator, device=device).int()
            operations: dict[str, tuple[Callable[..., Any], int]] = {}  # each with the bytes that it writes
            if format.spec.element:
                written = format.payload_size + format.num_scales + format.row_scale_size
                operations["quantize"] = functools.partial(quantize, format=activations), written
            operations["pack"] = functools.partial(pack_messages, format, topk_ids=ids), format.msg_size
            for label, (operation, written) in operations.items():
                results = (operation(inputs[0], backend=backend) for backend in ("auto", "torch"))
                got, want = (result if label == "pack" else result.dequantize() for result in results)
                if not torch.equal(got, want):
                    raise KernelMismatchError(f"{label} differs from the reference for {activations}")
                us = microseconds([functools.partial(operation, x) for x in inputs], device)
                floor = count * (2 * shape.hidden + written) / machine.bytes_per_us
                yield Timing(name, f"{label}-{activations}", count, us, floor)
