"""Weights that keep a file of their own, because engines look for them by its name."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from fp4_moe_plugin.checkpoint.dense import is_plain, other_tensors
from fp4_moe_plugin.checkpoint.encodings import Parts
from fp4_moe_plugin.checkpoint.files import Checkpoint, read_header
from fp4_moe_plugin.checkpoint.layers import StoredLayer, find_layers
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.checkpoint.names import parse
from fp4_moe_plugin.convert.inventory import Inventory
from fp4_moe_plugin.convert.passthrough import outline_of


@dataclass(frozen=True)
class SideFile:
    """One such file. A sub-model's file or a pickle is never opened, so only its name is filled in.

    is_read: whether loading the source reads it, so that the new index must list it.
    tensors: as the source holds them. outline: as the result will, on the meta device.
    layouts: its expert layers, which stay unquantized.
    """

    name: str
    is_read: bool = False
    tensors: dict[str, Parts] = field(default_factory=dict)
    outline: dict[str, Tensor] = field(default_factory=dict)
    layouts: list[LayerLayout] = field(default_factory=list)

    @property
    def is_widened(self) -> bool:
        """Whether it has quantized matrices, which become BF16. If not, it is copied byte for byte."""
        return any(not is_plain(parts) for parts in self.tensors.values())


def side_files(source: Checkpoint, inventory: Inventory, converted: Mapping[str, StoredLayer]) -> list[SideFile]:
    """A file is left out, and its tensors go into the shards, if it holds converted experts or a part of a matrix."""
    read = {tensor.path for tensor in source.tensors.values()}
    merged = {tensor.path for layer in converted.values() for _, tensor in layer.entries}
    for parts in other_tensors(source, set(converted)).values():
        paths = {part.path for part in parts.values()}
        if len(paths) > 1:  # a matrix here, and its scales there
            merged |= paths
    files = [SideFile(str(name)) for name in inventory.side_weights]
    for name in inventory.side_tensors:
        path = source.folder / name
        if path in merged:
            continue
        one_file = copy.copy(source)
        one_file.tensors = {tensor.name: tensor for tensor in read_header(path)}
        tensors: dict[str, Parts] = dict(other_tensors(one_file, set()))
        has_other_layers = path not in read and any(map(parse, one_file.tensors))
        files.append(
            SideFile(
                str(name),
                is_read=path in read,
                tensors=tensors,
                outline={key: outline_of(key, parts) for key, parts in tensors.items()},
                layouts=[layer.layout for layer in find_layers(one_file)] if has_other_layers else [],
            )
        )
    return files
