"""Launching the layer's kernels at little cost to the host."""

from typing import Any

import torch
from torch import Tensor


class Launch:
    """A kernel with its plan, which is its last argument, and its launch options.

    Triton's own dispatch inspects every argument and hashes the plan on each call. The layer's kernels
    specialize on no integer, and its tensors are all aligned to 16 bytes, so the argument types and the
    device are enough to find the compiled code again.
    """

    def __init__(self, kernel: Any, plan: Any, options: dict[str, Any]) -> None:
        self.kernel, self.plan, self.options = kernel, plan, options
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, programs: int, *args: Tensor | int | None) -> None:
        key = (args[0].device, *[getattr(arg, "dtype", arg is None) for arg in args])  # type: ignore[union-attr]
        if (compiled := self._compiled.get(key)) is not None:
            compiled[programs, 1, 1](*args, self.plan)
        else:  # the interpreter returns None, and so comes here every time
            self._compiled[key] = self.kernel[(programs,)](*args, self.plan, **self.options)


LAUNCHES: dict[tuple[object, ...], Launch] = {}


def bind(kernel: Any, plan: Any, dependent: bool, **options: int) -> Launch:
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
