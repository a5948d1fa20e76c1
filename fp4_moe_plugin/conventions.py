"""Settling what names and shapes cannot show: the order of an expert's rows, and its activation.

They come from the model's own code in Transformers, or from the table of known families. Nothing is guessed.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from fp4_moe_kernels import Activation
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.families import KNOWN, family_of, known_activation
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.errors import LayoutError

if TYPE_CHECKING:
    from fp4_moe_plugin.modeling.skeleton import Skeleton


def settle(config: Json, layers: list[StoredLayer], skeleton: "Skeleton | None") -> list[StoredLayer]:
    """The layers with their conventions. An activation stays None where there is no code to learn it from."""
    modules = skeleton.experts_of(layers) if skeleton else {}
    settled = []
    for layer in layers:
        if from_table := _from_table(config, layer):
            settled.append(from_table)
        elif skeleton and layer.layout.name in modules:
            from fp4_moe_plugin.modeling.proof import prove

            settled.append(prove(skeleton, modules[layer.layout.name], layer))
        elif layer.is_draft or _is_unambiguous(config, layer):
            settled.append(layer)
        else:
            raise LayoutError(
                f"{layer.layout.name} is stacked in a way whose rows could be read in more than one order, and "
                f"Transformers has no code for such {family_of(config)} experts to tell which. "
                "Use a release with a tensor for each projection of each expert."
            )
    return settled


def settle_one(config: Json, layer: StoredLayer) -> StoredLayer:
    """One layer with its conventions. Transformers is imported only for a family that is not in the table."""
    if from_table := _from_table(config, layer):
        return from_table
    from fp4_moe_plugin.modeling.skeleton import Skeleton, UnknownModel

    try:
        skeleton = Skeleton(config)
    except UnknownModel:
        skeleton = None
    return settle(config, [layer], skeleton)[0]


def activation_of(layer: StoredLayer) -> Activation:
    if layer.activation is None:
        raise LayoutError(
            f"The activation of {layer.layout.name} cannot be told, since neither fp4_moe nor Transformers has code "
            "for this model. vLLM serves it with its own code; to load_experts, pass activation=."
        )
    return layer.activation


def _from_table(config: Json, layer: StoredLayer) -> StoredLayer | None:
    """The layer with its conventions, or None if the table of known families does not settle them."""
    activation = known_activation(config, layer.index)
    if activation is None or any(name.stored == "w13" for name in layer.matrices):
        return None
    return replace(layer, activation=replace(activation, gated=layer.layout.gated))


def _is_unambiguous(config: Json, layer: StoredLayer) -> bool:
    """Whether names and shapes alone show the order of the rows, and which way round the matrices are."""
    if any(name.projection == "gate_up" for name in layer.matrices):
        return family_of(config) in KNOWN and all(name.stored != "w13" for name in layer.matrices)
    is_stacked = any(name.expert is None for name in layer.matrices)
    return not is_stacked or layer.is_packed or layer.layout.hidden != layer.layout.intermediate
