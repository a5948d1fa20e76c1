"""Between a PEFT adapter's file and vLLM's LoRA layers: every weight for the experts is applied, or else refused.

PEFT writes a layer's experts in one of two forms:

- per expert: `experts.N.<projection>`, with A [rank, inputs] and B [outputs, rank];
- stacked: `experts.base_layer` for gate and up and `experts` for down, with A [experts * rank, inputs] and
  B [outputs, rank * experts]. If only one of the two was trained, it is `experts`.

vLLM takes one form for each model, and only with every projection. It drops weights whose layer is not among its
targets, and pads those that are too small. `manager` is its `LoRAModelManager`, and `layer` a `FusedMoEWithLoRA`.
"""

import functools
import re
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_pp_group
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import MoERunner

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving.vllm import internals
from fp4_moe_plugin.serving.vllm.config import NAME

# A layer's entries in an adapter, by what follows the layer's name.
Entries = dict[str, LoRALayerWeights]
_STACKED_GATE_UP = ".base_layer"
_STACKED_DOWN = ""


class Size(NamedTuple):
    """Of one expert's projection, before any rank takes its share."""

    outputs: int
    inputs: int


@functools.cache
def fit_every_adapter() -> None:
    """From now on in this process, for models under the flag. vLLM publishes no hook for either change."""
    initialize = WorkerLoRAManager.__init__
    stock_shard_size = FusedMoEWithLoRA._tp_shard_size.fget

    @functools.wraps(initialize)
    def initialize_fitting(worker: Any, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        initialize(worker, vllm_config, *arguments, **options)
        if vllm_config.model_config.quantization == NAME:
            worker._lora_model_cls = _fitting_class(worker)

    def shard_size(layer: Any) -> int:
        """The plugin cuts experts between scale blocks, where vLLM would cut their adapters evenly."""
        if hasattr(layer.base_layer.routed_experts, "fp4_experts"):
            return layer.intermediate_size_per_partition
        return stock_shard_size(layer)

    WorkerLoRAManager.__init__ = initialize_fitting
    FusedMoEWithLoRA._tp_shard_size = property(shard_size)


def _fitting_class(worker: Any) -> type:
    class FittedAdapter(LoRAModel):
        @classmethod
        def from_lora_tensors(cls, *arguments: Any, peft_helper: Any, **options: Any) -> Any:
            adapter = super().from_lora_tensors(*arguments, peft_helper=peft_helper, **options)
            adapter.loras = _fit(worker._adapter_manager, adapter.loras, peft_helper)
            return adapter

    return FittedAdapter


def _fit(manager: Any, loras: dict[str, LoRALayerWeights], peft_helper: Any) -> dict[str, LoRALayerWeights]:
    """An adapter's weights by module name, with those of the experts in the form that their layers take."""
    rest = dict(loras)
    fitted: dict[str, LoRALayerWeights] = {}
    for name, layer in _expert_layers(manager.model).items():
        entries = _take_entries(manager, name, rest)
        if not entries:
            continue
        if not isinstance(layer, FusedMoEWithLoRA):
            raise InputError(
                f"The adapter has weights for {name}, which --lora-target-modules leaves out. "
                f"Add `{name.rpartition('.')[2]}` to that option, or drop it."
            )
        if not layer.enable_moe_shared_loras:  # that option has a form of its own
            entries = _fit_layer(manager, name, layer, entries, peft_helper)
        fitted |= {name + suffix: entry for suffix, entry in entries.items()}
    strays = [name for name in rest if "experts" in name.split(".")]
    if strays and get_pp_group().world_size == 1:  # or else they may be another stage's
        raise InputError(
            f"The adapter has weights for {strays[0]}, which this model lacks. Use the adapter's own model."
        )
    return rest | fitted


def _expert_layers(model: torch.nn.Module) -> dict[str, Any]:
    """By name, each `FusedMoEWithLoRA`, and each `MoERunner` that is in none."""
    layers: dict[str, Any] = {}
    for name, module in model.named_modules():
        if isinstance(module, FusedMoEWithLoRA | MoERunner) and name.rpartition(".")[0] not in layers:
            layers[name] = module
    return layers


def _take_entries(manager: Any, name: str, loras: dict[str, LoRALayerWeights]) -> Entries:
    """Remove a layer's entries from `loras`, under any of the names that vLLM accepts for it."""
    spellings = [name, *manager._get_text_lora_names(name)]
    if manager.is_pooling_model:
        spellings.append(name.removeprefix("model."))
    pattern = re.compile(rf"(?:{'|'.join(map(re.escape, spellings))})((?:\..*)?)")
    matches = [match for key in loras if (match := pattern.fullmatch(key))]
    return {match[1]: loras.pop(match[0]) for match in matches}


def _fit_layer(manager: Any, name: str, layer: Any, entries: Entries, peft_helper: Any) -> Entries:
    moe_config = layer.moe_config
    num_experts = layer.global_num_experts
    up = Size(outputs=internals.stored_intermediate(moe_config), inputs=moe_config.hidden_dim_unpadded)
    down = Size(outputs=up.inputs, inputs=up.outputs)
    takes_stacked = isinstance(layer, FusedMoE3DWithLoRA)
    is_stacked = takes_stacked or _STACKED_GATE_UP in entries or _STACKED_DOWN in entries
    if is_stacked:
        gate_up = up._replace(outputs=2 * up.outputs) if moe_config.is_act_and_mul else up
        sizes = {_STACKED_GATE_UP: gate_up, _STACKED_DOWN: down}
        entries = _name_lone_entry(name, entries, sizes, peft_helper)
        _check(name, entries, sizes, experts_per_entry=num_experts)
        entries |= _zeros_for_the_rest(entries, sizes, like=next(iter(entries.values())))
        if takes_stacked:
            return entries

    # vLLM lists each expert's projections in turn: gate, down and up; or with no gate, up and down.
    suffixes = [module.removeprefix(name) for module in manager.packed_modules[name]]
    expert_sizes = [up, down, up] if moe_config.is_act_and_mul else [up, down]
    if is_stacked:
        unstacked = [entry for expert in range(num_experts) for entry in _unstack(entries, expert, layer)]
        return dict(zip(suffixes, unstacked, strict=True))
    _check(name, entries, dict(zip(suffixes, expert_sizes * num_experts, strict=True)), experts_per_entry=1)
    for index, size in enumerate(expert_sizes):
        projections = suffixes[index :: len(expert_sizes)]
        trained = [entries[suffix] for suffix in projections if suffix in entries] or list(entries.values())
        entries |= _zeros_for_the_rest(entries, dict.fromkeys(projections, size), like=trained[0])
    return entries


def _name_lone_entry(name: str, entries: Entries, sizes: dict[str, Size], peft_helper: Any) -> Entries:
    """If only one stacked parameter was trained, its shape alone says which."""
    entry = entries.get(_STACKED_DOWN)
    if len(entries) > 1 or entry is None or _size_of(entry) != sizes[_STACKED_GATE_UP]:
        return entries
    if sizes[_STACKED_GATE_UP] == sizes[_STACKED_DOWN]:
        raise InputError(f"The adapter's weights for {name} could be for up or for down. Train it on both.")
    entry.rank, entry.scaling = peft_helper.get_rank_and_scaling(name + _STACKED_GATE_UP)
    return {_STACKED_GATE_UP: entry}


def _size_of(entry: LoRALayerWeights) -> Size | None:
    """None unless it has both of its matrices."""
    if entry.lora_a is None or entry.lora_b is None:
        return None
    return Size(outputs=entry.lora_b.shape[0], inputs=entry.lora_a.shape[-1])


def _check(name: str, entries: Entries, sizes: dict[str, Size], experts_per_entry: int) -> None:
    for suffix, entry in entries.items():
        if suffix not in sizes:
            raise InputError(
                f"The adapter has weights for {name}{suffix}, which fit none of that layer's projections. "
                "Use the adapter's own model."
            )
        rank = entry.rank * experts_per_entry
        want = [[rank, sizes[suffix].inputs], [sizes[suffix].outputs, rank]]
        got = [None if matrix is None else list(matrix.shape) for matrix in (entry.lora_a, entry.lora_b)]
        if got != want:
            raise InputError(
                f"The adapter's lora_A and lora_B for {name}{suffix} are {got[0]} and {got[1]}, but at rank "
                f"{entry.rank} this model needs {want[0]} and {want[1]}. Use the adapter's own model and config."
            )


def _zeros_for_the_rest(entries: Entries, sizes: dict[str, Size], like: LoRALayerWeights) -> Entries:
    """Entries that add nothing, of the same rank as `like`, for the projections that were not trained."""
    rows = len(like.lora_a)
    return {
        suffix: _entry(like, like.lora_a.new_zeros(rows, size.inputs), like.lora_b.new_zeros(size.outputs, rows))
        for suffix, size in sizes.items()
        if suffix not in entries
    }


def _unstack(entries: Entries, expert: int, layer: Any) -> list[LoRALayerWeights]:
    """One expert's part of the stacked entries, in vLLM's order of projections."""

    def part(entry: LoRALayerWeights, rows: slice) -> LoRALayerWeights:
        lora_a = entry.lora_a.unflatten(0, (-1, entry.rank))[expert]
        lora_b = entry.lora_b.unflatten(1, (entry.rank, -1))[rows, :, expert]
        return _entry(entry, lora_a, lora_b)

    gate_up = entries[_STACKED_GATE_UP]
    down = part(entries[_STACKED_DOWN], slice(None))
    if not layer.moe_config.is_act_and_mul:
        return [part(gate_up, slice(None)), down]
    if internals.interleaves_gate_and_up(layer.moe_config):
        return [part(gate_up, slice(0, None, 2)), down, part(gate_up, slice(1, None, 2))]
    half = len(gate_up.lora_b) // 2
    return [part(gate_up, slice(None, half)), down, part(gate_up, slice(half, None))]


def _entry(like: LoRALayerWeights, lora_a: torch.Tensor, lora_b: torch.Tensor) -> LoRALayerWeights:
    return LoRALayerWeights(like.module_name, like.rank, like.lora_alpha, lora_a, lora_b, like.scaling)
