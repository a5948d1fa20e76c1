"""Which tensors belong to routed experts, and how tensors that hold many of them come apart."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

_PROJECTIONS = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "gate_up_proj": "gate_up",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
    "w13": "gate_up",
    "input_linear": "gate_up",
    "output_linear": "down",
}
_NAME = re.compile(
    rf"(?P<layer>(?:.*\.)?experts|.*\.block_sparse_moe(?=\.\w+put_linear)|.*\.moe(?=\.\w+_proj))"
    rf"(?:\.(?P<expert>\d+))?\.(?P<stored>{'|'.join(sorted(_PROJECTIONS, key=len, reverse=True))})"
    r"(?:[._](?P<suffix>.+))?"
)
_NUMBER_LAST = re.compile(r"\.experts\.((?:gate|up|down)_proj)\.(\d+)\.")


@dataclass(frozen=True)
class ExpertName:
    """`layer.expert.stored.suffix`. With no `expert`, the tensor's first axis runs over all of them."""

    layer: str
    expert: int | None
    stored: str
    suffix: str

    @property
    def projection(self) -> str:
        return _PROJECTIONS[self.stored]


@dataclass(frozen=True)
class Stacking:
    transposed: bool = False  # stacked matrices are [inputs, outputs]
    interleaved: bool = False  # gate and up rows alternate, instead of gate's coming first


def usual_name(name: str) -> str:
    """ModelOpt writes `experts.gate_proj.0.weight` for `experts.0.gate_proj.weight` in some families."""
    return _NUMBER_LAST.sub(r".experts.\2.\1.", name) if "_proj." in name else name


def parse(name: str) -> ExpertName | None:
    if not (match := _NAME.fullmatch(usual_name(name))):
        return None
    layer = match["layer"].removesuffix(".experts") + ".experts" if "." in match["layer"] else match["layer"]
    expert = None if match["expert"] is None else int(match["expert"])
    return ExpertName(layer, expert, match["stored"], match["suffix"] or "weight")


def split_projections(name: ExpertName, tensor: Tensor, stacking: Stacking) -> Iterator[tuple[str, Tensor]]:
    """One expert's share of a tensor, as (projection, view) with outputs first."""
    if name.suffix == "blocks" and tensor.ndim == 3:
        tensor = tensor.flatten(1)
    if stacking.transposed and name.expert is None and tensor.ndim == 2:
        tensor = tensor.T
    if name.projection != "gate_up":
        yield name.projection, tensor
    elif tensor.numel() == 1:  # one scale for both
        yield from (("gate", tensor), ("up", tensor))
    else:
        half = len(tensor) // 2
        yield "gate", tensor[0::2] if stacking.interleaved else tensor[:half]
        yield "up", tensor[1::2] if stacking.interleaved else tensor[half:]
