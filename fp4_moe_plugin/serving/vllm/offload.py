"""`--cpu-offload-gb` for the experts: vLLM's offloader keeps them in pinned host memory, which the GPU reads in place.

The offloader visits a layer as it is created, when its experts do not exist yet. So they book their part of its
budget then, and are handed to it once they are built.
"""

import copy
from dataclasses import dataclass
from typing import Any

from torch import nn
from vllm.model_executor.offloader import UVAOffloader, get_offloader

from fp4_moe_kernels import Fp4Experts
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.share import Share, width_per_rank


@dataclass(frozen=True)
class Offload:
    """matrices: which of a layer's two are offloaded, by the names that vLLM gives its own."""

    layer_name: str
    matrices: tuple[str, ...]

    def apply(self, experts: Fp4Experts) -> None:
        layer: Any = experts.layer
        ours = {"w13_weight": layer.first, "w2_weight": layer.second}
        booked = copy.copy(get_offloader())
        booked.cpu_offload_bytes = 0
        booked.cpu_offload_max_bytes = sum(parameter.nbytes for parameter in experts.parameters())
        booked.wrap_modules(iter([nn.ModuleDict({name: ours[name] for name in self.matrices})]), self.layer_name)


def book_offload(layout: LayerLayout, share: Share, weight_format: str, backend: str) -> Offload | None:
    """Take from the offloader's budget for this rank's share of a layer. None if nothing of it is offloaded."""
    offloader = get_offloader()
    if not isinstance(offloader, UVAOffloader):
        return None
    values = share.num_local * layout.hidden * width_per_rank(layout.intermediate, share.tp_size)
    matrix_bytes = values // 2 + values // FORMATS[weight_format].block
    matrices = []
    for name, size in (("w13_weight", (len(layout.projections) - 1) * matrix_bytes), ("w2_weight", matrix_bytes)):
        if offloader.cpu_offload_bytes < offloader.cpu_offload_max_bytes and offloader.targets(f"{layout.name}.{name}"):
            offloader.cpu_offload_bytes += size
            matrices.append(name)
    if not matrices:
        return None
    if not offloader.uva_offloading or backend not in ("auto", "triton"):
        raise InputError(
            "--cpu-offload-gb reaches the experts only with the triton backend, on a GPU that can read host memory in "
            """place (UVA). Use --additional-config '{"fp4_moe": {"host_layers": N}}' instead."""
        )
    return Offload(layout.name, tuple(matrices))
