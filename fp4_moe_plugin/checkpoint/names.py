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
# The matrices that vLLM quantizes as the config says in every family, each with the module that it fuses them into.
FUSED_LINEARS = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
    "o_proj": "o_proj",
    "down_proj": "down_proj",
}
_NAME = re.compile(
    rf"(?P<layer>(?:.*\.)?experts|.*\.block_sparse_moe(?=\.\w+put_linear)|.*\.moe(?=\.\w+_proj))"
    rf"(?:\.(?P<expert>\d+))?\.(?P<stored>{'|'.join(sorted(_PROJECTIONS, key=len, reverse=True))})"
    r"(?:[._](?P<suffix>.+))?"
)
_NUMBER_LAST = re.compile(r"\.experts\.((?:gate|up|down)_proj)\.(\d+)\.")


@dataclass(frozen=True)
class ExpertName:
    """A tensor's name in parts, as in `model.layers.0.mlp.experts` . `3` . `w1` . `weight_scale`.

    expert: None for a stack, whose first axis runs over all the experts.
    stored: the checkpoint's own word for the projection.
    """

    layer: str
    expert: int | None
    stored: str
    suffix: str

    @property
    def projection(self) -> str:
        """Our word for it: "gate", "up", "down", or "gate_up" for the first two in one tensor."""
        return _PROJECTIONS[self.stored]

    @property
    def projections(self) -> tuple[str, ...]:
        """Each projection that the tensor holds."""
        return ("gate", "up") if self.projection == "gate_up" else (self.projection,)

    @property
    def matrix(self) -> "ExpertName":
        """The name of the matrix that this tensor is a part of."""
        return ExpertName(self.layer, self.expert, self.stored, suffix="weight")


@dataclass(frozen=True)
class Stacking:
    transposed: bool = False  # stacked matrices are [inputs, outputs]
    interleaved: bool = False  # gate and up rows alternate, instead of gate's coming first


def usual_name(name: str) -> str:
    """`experts.0.gate_proj.weight` for `experts.gate_proj.0.weight`, which ModelOpt writes in some families."""
    return _NUMBER_LAST.sub(r".experts.\2.\1.", name) if "_proj." in name else name


def parse(name: str) -> ExpertName | None:
    """The parts of a tensor's name, or None if it is not a routed expert's."""
    match = _NAME.fullmatch(usual_name(name))
    if match is None:
        return None
    layer = match["layer"]
    if "." in layer and not layer.endswith(".experts"):
        layer += ".experts"
    expert = None if match["expert"] is None else int(match["expert"])
    return ExpertName(layer=layer, expert=expert, stored=match["stored"], suffix=match["suffix"] or "weight")


def split_projections(name: ExpertName, tensor: Tensor, stacking: Stacking) -> Iterator[tuple[str, Tensor]]:
    """Splits one expert's share of a tensor. Yields each projection's name with a view that has its outputs first."""
    if name.suffix == "blocks" and tensor.ndim == 3:
        tensor = tensor.flatten(1)
    if stacking.transposed and name.expert is None and tensor.ndim == 2:
        tensor = tensor.T
    if name.projection != "gate_up":
        yield name.projection, tensor
    elif tensor.numel() == 1:  # one scale for both
        yield "gate", tensor
        yield "up", tensor
    elif stacking.interleaved:
        yield "gate", tensor[0::2]
        yield "up", tensor[1::2]
    else:
        half = len(tensor) // 2
        yield "gate", tensor[:half]
        yield "up", tensor[half:]
