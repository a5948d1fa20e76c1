"""A checkpoint's architecture as Transformers builds it, on the meta device, where it takes no memory."""

import contextlib
import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from fp4_moe_plugin.checkpoint.config import text_config
from fp4_moe_plugin.checkpoint.dialects.base import Json, layer_key
from fp4_moe_plugin.checkpoint.layers import StoredLayer
from fp4_moe_plugin.errors import CheckpointError, LayoutError

_MODELS_BY_TYPE = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)


class UnknownModel(CheckpointError):
    """Transformers has no code for this config."""


@dataclass
class Placement:
    """Where a checkpoint's tensors go in the model."""

    values: dict[str, Tensor] = field(default_factory=dict)  # by the model's name for each
    sources: dict[str, list[str]] = field(default_factory=dict)  # the checkpoint's names, by the model's
    unplaced: dict[str, str] = field(default_factory=dict)  # the model's would-be name, by the checkpoint's
    unfit: list[list[str]] = field(default_factory=list)  # tensors that should be joined or split, and cannot be


@dataclass(frozen=True)
class Sizes:
    num_experts: int
    hidden: int
    intermediate: int

    def __str__(self) -> str:
        return f"{self.num_experts} experts of {self.hidden} by {self.intermediate}"


def class_and_config(config: Json) -> tuple[Any, Any]:
    """Transformers' model class, and its config without the quantization."""
    kind = config.get("model_type")
    # By name, since vLLM puts config classes of its own in Transformers' tables.
    names = [*(config.get("architectures") or ()), *(table.get(kind) for table in _MODELS_BY_TYPE)]
    classes: list[Any] = [getattr(transformers, str(name), None) for name in names]
    classes = [each for each in classes if getattr(each, "config_class", None)]
    if kind in CONFIG_MAPPING_NAMES:  # an unknown type may still name a known class, as Kimi-K2 does
        classes = [each for each in classes if each.config_class.__name__ == CONFIG_MAPPING_NAMES[kind]]
    if not classes:
        raise UnknownModel(f"Transformers {transformers.__version__} has no {kind or 'such'} model")
    model_class = classes[0]
    config_class = model_class.config_class
    settings = config_class._decode_special_floats(config)  # a copy
    for section in (settings, settings.get("text_config") or {}):
        for key in ("quantization_config", "compression_config", "transformers_weights"):
            section.pop(key, None)
    with _building(kind):
        return model_class, config_class.from_dict(settings)


@contextlib.contextmanager
def _building(kind: object) -> Iterator[None]:
    """Silences a family's code, and turns whatever it raises at an unexpected config into `UnknownModel`."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise UnknownModel(f"Transformers cannot build a {kind} model from this config ({reason})") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


class Skeleton:
    """model: the Transformers model, without weights. state: its tensors on the meta device, by name."""

    def __init__(self, config: Json) -> None:
        if not config.get("architectures") and "hidden_size" not in text_config(config):
            raise UnknownModel("config.json names no architecture and no sizes")
        model_class, settings = class_and_config(config)
        with _building(config.get("model_type")), torch.device("meta"):
            self.model = model_class._from_config(settings, attn_implementation="eager", experts_implementation="eager")
        self.state: dict[str, Tensor] = self.model.state_dict()
        self._transforms = get_model_conversion_mapping(self.model)
        self._renamings = [each for each in self._transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in self._transforms if isinstance(each, WeightConverter)]

    def _rename(self, name: str) -> tuple[str, Any]:
        """The model's name for a tensor, and the pattern of the converter that it must pass, if any."""
        prefix = self.model.base_model_prefix
        target, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self.state)
        if target not in self.state and name in self.state:
            return name, None
        return target, pattern

    def place(self, tensors: Mapping[str, Tensor]) -> Placement:
        """Renames, joins and splits a checkpoint's tensors as `from_pretrained` would."""
        placement = Placement()
        converters: dict[str, Any] = {}
        sources: dict[str, list[str]] = defaultdict(list)
        for name in sorted(tensors, key=dot_natural_key):
            target, pattern = self._rename(name)
            if target not in self.state:
                placement.unplaced[name] = target
            elif pattern is None:
                placement.values[target] = tensors[name]
                placement.sources[target] = [name]
            else:
                if target not in converters:
                    converter = next(each for each in self._converters if pattern in each.source_patterns)
                    converters[target] = copy.deepcopy(converter)
                converters[target].add_tensor(target, name, pattern, tensors[name])
                sources[target].append(name)
        for first, converter in converters.items():
            try:
                results = converter.convert(first, model=self.model, config=self.model.config)
            except Exception:  # whatever the family's own operations raise at a shape that they do not expect
                placement.unfit.append(sources[first])
                placement.sources[first] = sources[first]
                continue
            for target, value in results.items():
                placement.values[target] = value[0] if isinstance(value, list) else value
                placement.sources[target] = sources[first]
        return placement

    def stored_name(self, name: str) -> str:
        """How a checkpoint like those that were placed would name this tensor of the model."""
        self.model._weight_conversions = [each for each in self._transforms if each.was_used()]
        with contextlib.suppress(Exception):  # a tensor that is stored joined to others has no name of its own
            return next(iter(revert_weight_conversion(self.model, {name: self.state[name]})))
        return name

    def experts_of(self, layers: list[StoredLayer]) -> dict[str, str]:
        """The name of the module that runs each layer's experts, by the layer's name. A draft layer has none."""
        modules = [name for name, module in self.model.named_modules() if is_experts(name, module)]
        found = {}
        for layer in layers:
            down = next((name for name in layer.matrices if name.projection == "down"), None)
            spellings = [f"{layer.layout.name}.down_proj", layer.layout.label("down", 0, "weight")]
            if down:
                spellings += [tensor.name for tensor in layer.matrices[down].values()]
            candidates = [self._rename(spelling)[0].rpartition(".")[0] for spelling in spellings]
            alike = [name for name in modules if layer_key(name) == layer_key(layer.layout.name)]
            if len(alike) == 1 and not layer.is_draft:
                candidates += alike
            if module := next((name for name in candidates if name in modules), None):
                found[layer.layout.name] = module
        layers_left = {_layer_of(module) for module in set(modules) - set(found.values())}
        for name, module in found.items():
            if _layer_of(module) in layers_left:
                raise LayoutError(
                    f"{name} holds several sets of experts in one list, a layout that fp4_moe cannot read by itself. "
                    "Serve the model as it is."
                )
        return found


def _layer_of(module: str) -> str:
    """The numbered layer that a module lies in."""
    return re.sub(r"(\.\d+)\.\D*$", r"\1", module)


def is_experts(name: str, module: nn.Module) -> bool:
    down = getattr(module, "down_proj", None)
    return re.search(r"(^|\.)experts$", name) is not None and isinstance(down, Tensor) and down.ndim == 3


def is_transposed(experts: Any) -> bool:
    """Whether the module keeps its matrices as [inputs, outputs]. Llama 4's does, and does not say so."""
    return bool(getattr(experts, "is_transposed", type(experts).__name__ == "Llama4TextExperts"))


def sizes_of(experts: Any) -> Sizes:
    """The sizes of a Transformers module that runs a layer's experts."""
    count, rows, columns = experts.down_proj.shape
    if is_transposed(experts):
        return Sizes(num_experts=count, hidden=columns, intermediate=rows)
    return Sizes(num_experts=count, hidden=rows, intermediate=columns)
