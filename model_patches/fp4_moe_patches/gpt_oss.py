"""gpt-oss in vLLM.

Its loader reshapes and slices the stacked expert tensors before a quantization method sees them. A
misshapen tensor is then trimmed in silence or fails without its name, and experts can only be spread
evenly and in order. So those tensors bypass it. This can go once the loader hands them over whole.
"""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor


def divert_experts(
    weights: Iterable[tuple[str, Tensor]], deliver: Callable[[str, Tensor], bool]
) -> Iterator[tuple[str, Tensor]]:
    """The weights that `deliver` does not take."""
    return ((name, tensor) for name, tensor in weights if not (".experts." in name and deliver(name, tensor)))
