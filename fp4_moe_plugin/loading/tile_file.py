"""The file of tuned tiles that `fp4-moe bench --tune` writes, and that the option `tiles` names."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import pydantic
import torch

from fp4_moe_kernels import ExpertWeights, Tiles
from fp4_moe_kernels.gemm.base import GroupedGemm
from fp4_moe_plugin.errors import InputError

_MOST_BYTES = 2**20
_REMEDY = "Write one with fp4-moe bench --tune FILE."


@dataclass(frozen=True)
class TunedShape:
    """What tiles are tuned for. The sizes are those of one rank's share of a layer."""

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    weights: str
    activations: str
    kernel: str

    @classmethod
    def of(cls, weights: ExpertWeights, top_k: int, gemm: GroupedGemm) -> "TunedShape":
        return cls(
            hidden=weights.hidden,
            intermediate=weights.intermediate,
            experts=weights.num_experts,
            top_k=top_k,
            weights=weights.format,
            activations=gemm.input_format.name,
            kernel=gemm.name,
        )

    def __str__(self) -> str:
        return f"{self.sizes} ({self.weights} weights, {self.activations} activations, the {self.kernel} kernel)"

    @property
    def sizes(self) -> str:
        """As `--shape` takes them."""
        return f"{self.hidden},{self.intermediate},{self.experts},{self.top_k}"


@dataclass(frozen=True)
class Winner:
    """Tiles that beat the defaults. They serve batches from `least_tokens` to `most_tokens`."""

    least_tokens: pydantic.PositiveInt
    most_tokens: pydantic.PositiveInt
    tiles: Tiles


@dataclass(frozen=True)
class TunedLayer:
    shape: TunedShape
    winners: tuple[Winner, ...]


@dataclass(frozen=True)
class TileFile:
    __pydantic_config__ = pydantic.ConfigDict(extra="forbid")  # a misspelt field would silently take its default

    gpu: str
    layers: tuple[TunedLayer, ...] = ()

    @classmethod
    def read(cls, path: Path, gpu: str) -> "TileFile":
        """Refuses a file that was written on another GPU than `gpu`."""
        if not path.is_file():
            raise InputError(f"There is no file of tiles at {path}. {_REMEDY}")
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is over {_MOST_BYTES // 2**20} MiB, so it is no file of tiles. {_REMEDY}")
        try:
            file = pydantic.TypeAdapter(cls).validate_python(json.loads(path.read_bytes()))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the top"
            raise InputError(f"{path} is no file of tiles: at {place}, {first['msg']}. {_REMEDY}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON: {error}. {_REMEDY}") from None
        if file.gpu != gpu:
            raise InputError(f"{path} was tuned on {file.gpu}, but this is {gpu}. Tune another file on this GPU.")
        return file

    def write(self, path: Path) -> None:
        unfinished = path.with_name(f"{path.name}.partial")
        unfinished.write_text(json.dumps(asdict(self), indent=2) + "\n")
        unfinished.replace(path)

    def with_layer(self, layer: TunedLayer) -> "TileFile":
        """It takes the place of what was tuned for its shape before."""
        return TileFile(self.gpu, (*(old for old in self.layers if old.shape != layer.shape), layer))


def gpu_name(device: torch.device) -> str:
    """Triton's interpreter runs its kernels on a CPU."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"


def read_tiles(path: Path, gpu: str, shape: TunedShape, num_ids: int) -> dict[range, Tiles]:
    """The argument `tiles` of `Fp4Experts`, for a layer whose router chooses among `num_ids` experts on all ranks."""
    layers = {layer.shape: layer for layer in TileFile.read(path, gpu).layers}
    if shape not in layers:
        raise InputError(
            f"{path} has tiles for {'; '.join(map(str, layers)) or 'no layer'}, but this layer is {shape}. Add it with "
            f"fp4-moe bench --tune FILE --shape {shape.sizes} --weights {shape.weights} "
            f"--activations {shape.activations}."
        )

    def end_after(tokens: int) -> int:
        """With more ranks, it takes as many more tokens to give each expert the same work."""
        return tokens * num_ids // shape.experts + 1

    return {
        range(end_after(winner.least_tokens - 1), end_after(winner.most_tokens)): winner.tiles
        for winner in layers[shape].winners
    }
