"""Checking a whole model as an engine loads it. With a quantization method, engines let a tensor be missing.

Before the load, the files' names and shapes are held against the architecture. After it, each parameter must have
been filled, and must be finite. That runs on the device, so no weight is read from the disk a second time.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp4_moe_plugin.audit import Audit, refuse
from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.files import Checkpoint, read_json
from fp4_moe_plugin.checkpoint.names import usual_name
from fp4_moe_plugin.checkpoint.values import is_finite
from fp4_moe_plugin.errors import CheckpointError, InputError, LayoutError

_MUST_BE_LOADED = ("weight", "weight_packed", "weight_scale", "weight_scale_inv")
_LOADER_ERRORS = (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, ValueError)


class LoadCheck:
    """An engine calls `before_load`, loads from `follow(weights)` inside `explaining_errors`, then calls the rest.

    folder: where the model's safetensors and config.json are, or None if the engine reads something else.
    overrides: the user's changes to that config.
    """

    def __init__(self, folder: str | None, overrides: Mapping[str, Any]) -> None:
        self._audit = None if folder is None else _audit_of(Path(folder), overrides)
        self._has_overrides = bool(overrides)
        self._has_every_matrix = False  # whether the files are known to
        self._loading: str | None = None  # the name and shape of the tensor that the engine is working on

    def before_load(self) -> list[str]:
        """Refuses files with a tensor missing, extra or misshapen. Returns what could not be checked, in words."""
        if self._audit is None:
            return []
        findings = self._audit.shapes()
        surplus = [] if self._has_overrides else self._audit.surplus_layers()  # overrides may cut a model short
        refuse(findings.problems + surplus)
        self._has_every_matrix = not findings.unchecked
        return findings.unchecked

    def follow(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The checkpoint's (name, tensor) pairs, under the names that engines expect."""
        for name, tensor in weights:
            self._loading = f"{name} {list(tensor.shape)}"
            yield usual_name(name), tensor
        self._loading = None

    @contextmanager
    def explaining_errors(self, engine: str) -> Iterator[None]:
        """A failure in the engine's own loading code becomes a `CheckpointError` that names the tensor."""
        try:
            yield
        except (InputError, torch.OutOfMemoryError):
            raise
        except _LOADER_ERRORS as error:
            self._refuse_wrong_declarations()
            if self._loading is None:
                raise
            raise CheckpointError(
                f"{engine}'s code for this model stopped at {self._loading} "
                f"({type(error).__name__}: {str(error)[:300]}). Check that config.json belongs to these weights."
            ) from error

    def refuse_unfilled(self, names: list[str]) -> None:
        """`names` are those of the parameters that nothing seems to have filled."""
        if self._has_every_matrix:  # so only a scale that the config calls for can be absent
            names = [name for name in names if "scale" in name]
        if names:
            self._refuse_wrong_declarations()
            refuse(f"{name} is missing: nothing in the checkpoint filled it" for name in names)

    def refuse_non_finite(self, model: nn.Module, exempt: Collection[str]) -> None:
        """`exempt` names the parameters that are filled later."""
        parameters = model.named_parameters()
        suspects = [name for name, tensor in parameters if not tensor.is_meta and not is_finite(tensor.data)]
        if not suspects:
            return
        if self._audit is not None:  # by the checkpoint's names, since engines fuse and rename
            refuse(self._audit.non_finite())
        else:
            matrices = [name for name in suspects if name.endswith(".weight") and name not in exempt]
            refuse(f"{name} holds NaN or infinity" for name in matrices)

    def _refuse_wrong_declarations(self) -> None:
        """A quantization config that contradicts the tensors is the likeliest cause of a bad load."""
        if self._audit is not None:
            refuse(self._audit.declarations().problems)


class FillWatch:
    """Made before a load, it tells afterwards which of the model's matrices and scales were never written.

    exempt: the names of parameters that are checked elsewhere, or filled later.
    """

    def __init__(self, model: nn.Module, exempt: Collection[str]) -> None:
        self._parameters = {}
        for name, parameter in model.named_parameters():
            must_be_loaded = name.rpartition(".")[2] in _MUST_BE_LOADED and name not in exempt
            if must_be_loaded and parameter.numel() and not parameter.is_meta:
                self._parameters[name] = parameter
        self._before = {name: _first_bytes(parameter) for name, parameter in self._parameters.items()}

    def unfilled(self, reported: Collection[str]) -> list[str]:
        """Some models leave names out of what they report as loaded, so the first values must be unchanged too."""
        return [
            name
            for name, parameter in self._parameters.items()
            if name not in reported and _first_bytes(parameter) == self._before[name]
        ]


def _first_bytes(parameter: Tensor) -> list[int]:
    first_row = parameter.data[(0,) * (parameter.ndim - 1)].reshape(-1)
    return first_row[:16].contiguous().view(torch.uint8).tolist()


def _audit_of(folder: Path, overrides: Mapping[str, Any]) -> Audit | None:
    config_file = folder / "config.json"
    if not config_file.is_file():
        return None
    try:
        return Audit(Checkpoint(folder, overridden(read_json(config_file), overrides)))
    except LayoutError:  # the engine's code for the model may still hand the experts over one by one
        return None


def overridden(config: Json, overrides: Mapping[str, Any]) -> Json:
    """A config.json with the user's changes, which may be nested."""
    result = dict(config)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(config.get(key), dict)
        result[key] = overridden(config[key], value) if is_nested else value
    return result
