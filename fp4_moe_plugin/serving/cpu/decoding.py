"""On a CPU the engines have no kernels for quantized layers, so all but FP4 experts become floats as they load."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from fp4_moe_plugin.checkpoint import validate
from fp4_moe_plugin.checkpoint.encodings import CODES, PART_SUFFIXES, ScaleBlock, decode, first_present, holds_fp4
from fp4_moe_plugin.checkpoint.names import parse
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.collector import is_unquantized

NOTE = "on a CPU, quantized layers that are not FP4 experts are decoded to 16 bits."


def decoded(
    weights: Iterable[tuple[str, Tensor]],
    block: ScaleBlock,
    log: Callable[[str], None],
    is_ours: Callable[[str], bool] = lambda _name: False,
) -> Iterator[tuple[str, Tensor]]:
    """A loader's (name, tensor) pairs, with each quantized matrix as one FP32 `weight`. Those of `is_ours` stay.

    Such matrices come last, since nothing tells how many parts one has until all have come.
    """
    held: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by module and suffix
    for name, tensor in weights:
        module, _, suffix = name.rpartition(".")
        if is_ours(name):
            yield name, tensor
        elif suffix in PART_SUFFIXES and suffix != "bias" and not is_unquantized(suffix, tensor):
            held[module][suffix] = tensor.clone()  # a loader may reuse its buffer
        elif tensor.dtype in validate.FP8:
            raise InputError(f"{name} is FP8 in a form that cannot be decoded on a CPU. Serve this model on a GPU.")
        else:
            yield name, tensor
    for module in list(held):
        parts = held.pop(module)
        is_fp4_expert = holds_fp4(parts) and parse(f"{module}.weight")  # which the config contradicts, or none needs
        if first_present(CODES, parts) and not is_fp4_expert:
            log(NOTE)
            yield f"{module}.weight", decode(module, parts, block)
        else:
            yield from ((f"{module}.{suffix}", tensor) for suffix, tensor in parts.items())
