"""Launching the layer's kernels at little cost to the host."""

from typing import Any

import torch
from torch import Tensor
from triton.runtime import JITFunction

from fp4_moe_kernels.sources import source_digest

# A field of a named tuple that is passed to kernels: a tensor or None on the host, and a pointer or None there.
Buffer = Any


class Launch:
    """A kernel with its plan, which is its last argument, and its launch options.

    Triton's own dispatch inspects every argument and hashes the plan on each call. The layer's kernels
    specialize on no integer, and its tensors are all aligned to 16 bytes, so the argument types and the
    device are enough to find the compiled code again. On AMD, Triton also specializes on whether each buffer
    is small enough for 32-bit offsets.
    """

    def __init__(self, kernel: Any, plan: Any, options: dict[str, Any]) -> None:
        self.kernel = kernel
        self.plan = plan
        self.options = options
        self._compiled: dict[tuple[object, ...], Any] = {}
        self._is_amd = False

    def __call__(self, programs: int, *args: Tensor | int | tuple | None) -> None:
        """A named tuple of tensors reaches the kernel as such, with a pointer for each tensor."""
        compiled = self._compiled.get(self._key(args))
        if compiled is not None:
            compiled[programs, 1, 1](*args, self.plan)
            return
        _key_on_all_sources(self.kernel)
        compiled = self.kernel[(programs,)](*args, self.plan, **self.options)
        if compiled is not None:  # the interpreter compiles nothing
            self._is_amd = compiled.metadata.target.backend == "hip"
            self._compiled[self._key(args)] = compiled

    def _key(self, args: tuple[Any, ...]) -> tuple[object, ...]:
        values: list[Any] = []
        for arg in args:
            if isinstance(arg, tuple):
                values.extend(arg)
            else:
                values.append(arg)
        key = (values[0].device, *[getattr(value, "dtype", value is None) for value in values])
        if self._is_amd:
            key += tuple(value.untyped_storage().size() < 2**31 for value in values if isinstance(value, Tensor))
        return key


def _key_on_all_sources(kernel: Any) -> None:
    """Triton's cache sees a plan's `repr`, but not the code of its properties."""
    if isinstance(kernel, JITFunction) and not kernel.cache_key.endswith(source_digest()):
        kernel.hash = kernel.cache_key + source_digest()


LAUNCHES: dict[tuple[object, ...], Launch] = {}


def bind(kernel: Any, plan: Any, *, dependent: bool = False, **options: int) -> Launch:
    """The one `Launch` of these settings. `dependent` lets it start before the previous kernel ends."""
    if dependent:
        options["launch_pdl"] = True
    key = (id(kernel), plan, *options.items())  # hashing a kernel would parse all its source
    return LAUNCHES.setdefault(key, Launch(kernel, plan, options))


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary, as a `Launch` needs every tensor."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
