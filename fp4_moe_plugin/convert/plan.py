"""Which tensor goes in which file of the result. It is all settled before anything is written."""

from collections.abc import Collection, Mapping

from torch import Tensor

from fp4_moe_plugin.checkpoint.dense import is_plain, other_tensors
from fp4_moe_plugin.checkpoint.encodings import Parts
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.convert import passthrough
from fp4_moe_plugin.convert.card import SOURCE_CARD
from fp4_moe_plugin.convert.inventory import Inventory
from fp4_moe_plugin.convert.side_files import side_files

Outline = dict[str, Tensor]  # a file's tensors by name, on the meta device
_HEADER_BYTES = 96  # no less than a tensor's entry in a file's header takes, beside its name


def bytes_in_a_file(outline: Outline) -> int:
    """The most that these tensors add to a file."""
    return sum(tensor.nbytes + len(name) + _HEADER_BYTES for name, tensor in outline.items())


class FilePlan:
    """The result's files. Each converted layer has a shard of its own, after the shards of all the other tensors.

    others: the tensors outside the converted layers and the side files, as `other_tensors` gives them.
    shards: the outline of each shard, by file name. `other_shards` and `shard_of_layer` divide those names.
    other_shards: by file name, the names of the `others` that each holds.
    indexed: the same, with the side files that the index lists.
    copies: the path in the source of each file that is copied as it is, by its name in the result.
    kept: the modules whose matrices are not converted.
    widened: the parts of those among them that the source had quantized, and that become BF16.
    """

    def __init__(
        self,
        source: Checkpoint,
        inventory: Inventory,
        converted: Mapping[str, StoredLayer],
        layer_outlines: Mapping[str, Outline],
        fp8_linears: Collection[str] = (),
    ) -> None:
        """converted, layer_outlines: the layers to convert and their tensors once converted, by layer name.

        fp8_linears: the names of those `others` that become FP8.
        """
        self.fp8_linears = set(fp8_linears)
        self.side_files = side_files(source, inventory, converted)
        in_side_files = {name for side in self.side_files if side.is_read for name in side.tensors}
        others = other_tensors(source, set(converted))
        self.others: dict[str, Parts] = {name: parts for name, parts in others.items() if name not in in_side_files}

        self.copies = {str(name): source.folder / name for name in inventory.support}
        if inventory.card is not None:
            self.copies[SOURCE_CARD] = source.folder / inventory.card

        unconverted = [(name, parts) for name, parts in self.others.items() if name not in self.fp8_linears]
        for side in self.side_files:
            unconverted += side.tensors.items()
        passthrough.require_self_contained(name for name, _ in unconverted)
        matrices = [name for name, parts in unconverted if passthrough.outline_of(name, parts).ndim >= 2]
        self.kept = list(dict.fromkeys(name.removesuffix(".weight") for name in matrices))
        self.widened = [parts for _, parts in unconverted if not is_plain(parts)]

        other_names = passthrough.into_shards(self.others)
        outlines = [*map(self._outline_of, other_names), *layer_outlines.values()]
        names = [f"model-{number:05}-of-{len(outlines):05}.safetensors" for number in range(1, len(outlines) + 1)]
        self.shards = dict(zip(names, outlines, strict=True))
        self.other_shards = dict(zip(names, other_names, strict=False))
        self.shard_of_layer = dict(zip(layer_outlines, names[len(other_names) :], strict=True))
        self.indexed = self.shards | {side.name: side.outline for side in self.side_files if side.is_read}

    def _outline_of(self, names: list[str]) -> Outline:
        outline: Outline = {}
        for name in names:
            outline |= passthrough.outlines_of(name, self.others[name], as_fp8=name in self.fp8_linears)
        return outline

    @property
    def weight_files(self) -> list[str]:
        return [*self.shards, *(side.name for side in self.side_files)]

    @property
    def result_bytes(self) -> int:
        return sum(tensor.nbytes for outline in self.indexed.values() for tensor in outline.values())

    @property
    def weight_map(self) -> dict[str, str]:
        """The file of each tensor, sorted by the tensor's name."""
        return dict(sorted((name, file) for file, outline in self.indexed.items() for name in outline))
