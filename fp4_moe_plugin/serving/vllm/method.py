"""The vLLM method for one layer's routed experts."""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from fp4_moe_kernels import Exchange, ExpertWeights, Fp4Experts, Usage
from fp4_moe_kernels.experts import check_sizes
from fp4_moe_kernels.synthetic import random_weights
from fp4_moe_kernels.target import target_of
from fp4_moe_plugin.checkpoint.config import SUFFIXES, Declaration
from fp4_moe_plugin.checkpoint.dialects.base import LayerKey, Role, layer_key
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, parse
from fp4_moe_plugin.checkpoint.validate import WIDE_FLOATS
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.collector import Collector, Share
from fp4_moe_plugin.loading.options import Options, choose_activations
from fp4_moe_plugin.rounding.search import loading_quantizer
from fp4_moe_plugin.serving.vllm import expert_parallel, internals, modular

logger = init_logger("vllm.fp4_moe")

# By (takeover, layer): a draft model may have a takeover of its own.
_METHODS: "weakref.WeakValueDictionary[tuple[str, LayerKey | None], Fp4MoeMethod]" = weakref.WeakValueDictionary()


class Fp4MoeMethod(FusedMoEMethodBase):
    """vLLM routes, runs the shared experts and reduces across ranks; this gives the rank's weighted sum.

    Between data-parallel ranks it also moves the tokens, once they are routed: a router may need what only a
    token's own rank has, such as its id.
    """

    supports_eplb = True
    topk_indices_dtype = torch.int32

    def __init__(self, moe: Any, declaration: Declaration, all2all_backend: str | None, takeover: str) -> None:
        super().__init__(moe)
        config = get_current_vllm_config()
        self.options = Options.from_additional_config(config.additional_config)
        _refuse_conflicts(config, moe)
        check_sizes(moe.num_local_experts, moe.hidden_dim, moe.intermediate_size_per_partition, moe.experts_per_token)
        self.declaration, self.activation = declaration, internals.activation_of(moe)
        self.takeover = takeover
        self.load_format = config.load_config.load_format
        self.model_config = config.model_config
        self.uses_exchange = expert_parallel.uses_exchange(moe, self.options, all2all_backend)
        self.exchange: Exchange | None = None
        batch_limit = config.scheduler_config.max_num_batched_tokens
        if self.uses_exchange:
            self.capacity = expert_parallel.capacity_of(moe, batch_limit)
            self.max_tokens = self.capacity * internals.exchange_group(moe).world_size
        else:  # data- and context-parallel ranks gather each other's tokens
            self.max_tokens = batch_limit * moe.dp_size * moe.pcp_size

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: torch.dtype, moe_parallel_config: Any
    ) -> tuple[int, int]:
        return hidden_size, Share((), 0, self.moe.tp_size).width(internals.stored_intermediate(self.moe))

    def create_weights(self, layer: Any, **_sizes: Any) -> None:
        self.layer, self.device = weakref.proxy(layer), torch.empty(0).device
        self.experts: Fp4Experts | None = None
        self.tensors_of_an_update = 0
        self.failed_update: str | None = None
        self.collector = self._new_collector()
        internals.add_loading_ports(layer, self.receive)
        internals.call_after_reload(layer, lambda: self.process_weights_after_loading(self.layer))
        _METHODS[self.takeover, layer_key(layer.layer_name)] = self

    def _new_collector(self) -> Collector:
        layout, share = internals.layout_of(self.layer), internals.share_of(self.layer)
        quantizer = None if self.declaration.dialect else loading_quantizer(self.device)
        return Collector(layout, self.declaration, self.device, share, quantizer)

    def receive(self, projection: str, expert: int, suffix: str, tensor: Tensor) -> bool:
        """One projection of one expert. False if it is another rank's."""
        if not self._admit(suffix, tensor):
            return True
        is_local = self.collector.add(projection, expert, suffix, tensor)
        self._finish_a_whole_update()
        return is_local

    def receive_stored(self, label: str, name: ExpertName, tensor: Tensor, stacking: Stacking) -> None:
        if self._admit(name.suffix, tensor):
            self.collector.add_stored(label, name, tensor, stacking)
            self._finish_a_whole_update()

    def _admit(self, suffix: str, tensor: Tensor) -> bool:
        """Whether to collect this tensor. An update in 16 bits is quantized to the running format."""
        if tensor.is_meta:
            internals.ask_for_the_data(tensor)
            return False
        if self.experts is None or suffix not in SUFFIXES:
            return True
        role = SUFFIXES[suffix].role
        if role is Role.CODES and tensor.dtype in WIDE_FLOATS and not self.collector.quantizer:
            self.collector.quantizer = loading_quantizer(self.device, self.experts.weight_format)
            internals.accept_other_ports(self.model_config)
        return role is not Role.INPUT or _is_static(self.experts.activations)

    def _finish_a_whole_update(self) -> None:
        """An update takes effect layer by layer, so that it never holds a second copy of the model."""
        if 0 < self.tensors_of_an_update <= len(self.collector) and not self.collector.problems(self._needs_inputs()):
            self.process_weights_after_loading(self.layer)

    def _needs_inputs(self) -> bool:
        """Whether an update must bring static input scales."""
        return self.experts is not None and _is_static(self.experts.activations)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.experts is None:
            self._start(layer)
        elif len(self.collector):
            try:
                self._update(layer, self.experts)
                self.failed_update = None
            except InputError as error:  # other layers may have their new weights already
                self.failed_update = str(error)
                raise
        self.collector = self._new_collector()

    def _start(self, layer: Any) -> None:
        scheme = self.declaration.scheme(layer.layer_name)
        scheme = replace(scheme, weights=self.collector.format or scheme.weights)
        target = target_of(self.device, self.options.backend)
        activations, reason = choose_activations(self.options.activations, scheme, target)
        if len(self.collector):
            weights = self.collector.finish(_is_static(activations), self.moe.in_dtype)
        elif self.load_format == "dummy":
            weights = self._dummy_weights(scheme.weights)
        else:
            raise InputError(
                f"No tensor of {layer.layer_name} was loaded, with --load-format {self.load_format}. "
                "fp4_moe needs the checkpoint's own safetensors: run fp4-moe check on it."
            )
        self.experts = layer.fp4_experts = self._build(layer, weights, activations)
        per_projection = 3 if weights.format == "nvfp4" else 2  # codes, block scales, and NVFP4's global scale
        per_expert = sum(per_projection + (part.bias is not None) for part in weights.projections.values())
        self.tensors_of_an_update = weights.num_experts * per_expert
        if self.uses_exchange:
            self.exchange = expert_parallel.exchange_for(layer, self.experts, self.capacity, self.options)
        self.moe_kernel = modular.modular_kernel(self.moe, self.experts, self.exchange)
        self._announce(self.experts, reason)
        internals.exempt_from_layerwise_reload(layer)

    def _update(self, layer: Any, running: Fp4Experts) -> None:
        collector, self.collector = self.collector, self._new_collector()  # so that a retry starts afresh
        weights = collector.finish(self._needs_inputs(), self.moe.in_dtype)
        experts = self._build(layer, weights, running.activations)
        if repr(experts) != repr(running) or experts.state_dict().keys() != running.state_dict().keys():
            raise InputError(
                f"The new weights of {layer.layer_name} ({experts.extra_repr()}) differ in format or biases from the "
                f"running ones ({running.extra_repr()}). Restart the server to change those."
            )
        running.load_state_dict(experts.state_dict())  # in place, since CUDA graphs hold the addresses

    def _build(self, layer: Any, weights: ExpertWeights, activations: str) -> Fp4Experts:
        target = target_of(self.device, self.options.backend)
        max_tokens = self.max_tokens if target.is_gpu else None  # the interpreter compiles nothing
        num_ids = None if layer.expert_map is None else len(layer.expert_map)
        return Fp4Experts(
            weights,
            activations,
            activation=self.activation,
            backend=self.options.backend,
            gemm=self.options.gemm,
            usage=Usage(layer.top_k, self.moe.in_dtype, num_ids, max_tokens, self.uses_exchange),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            weights_inputs=layer.apply_router_weight_on_input,
        )

    def _announce(self, experts: Fp4Experts, reason: str) -> None:
        source = self.declaration.dialect.name if self.declaration.dialect else "quantized at load"
        line = f"weights {experts.weight_format} ({source}), activations {experts.activations} ({reason})"
        line += f", kernel {experts.kernel}"
        if self.exchange is not None:
            line += f", between ranks {expert_parallel.describe(self.exchange, self.options)}"
        elif self.moe.dp_size > 1:
            line += ", between ranks vLLM's allgather_reducescatter"
        logger.info_once(f"fp4_moe: {line}.")

    def _dummy_weights(self, format: str) -> ExpertWeights:
        """For `--load-format dummy`."""
        moe = self.moe
        return random_weights(
            format, moe.num_local_experts, moe.hidden_dim, moe.intermediate_size_per_partition,
            torch.Generator(self.device).manual_seed(0), gated=moe.is_act_and_mul,
            bias=moe.in_dtype if moe.has_bias else None, input_scales=(1.0, 1.0),
        )  # fmt: skip

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        assert self.experts is not None
        if self.failed_update is not None:
            raise RuntimeError(f"A weight update failed halfway, so answers would be wrong: {self.failed_update}")
        return modular.run_kernel(self.moe_kernel, layer, x, topk_weights, topk_ids)


def _is_static(activations: str) -> bool:
    return activations.startswith("nvfp4_static")


def deliver_stacked(takeover: str, name: str, tensor: Tensor, transposed: bool, interleaved: bool) -> bool:
    """Take a tensor under its checkpoint name, if it is an expert's and its layer is ours and on this rank."""
    parsed = parse(name)
    if parsed is None or (method := _METHODS.get((takeover, layer_key(parsed.layer)))) is None:
        return False
    method.receive_stored(name, parsed, tensor, Stacking(transposed, interleaved))
    return True


def _refuse_conflicts(config: Any, moe: Any) -> None:
    """Settings that the plugin would otherwise ignore."""
    offload = config.offload_config
    for conflict, remedy in (
        (moe.moe_backend != "auto", f"--moe-backend {moe.moe_backend} picks other kernels for the experts"),
        (moe.is_lora_enabled, "--enable-lora would need LoRA on the experts"),
        (
            "sharded" in config.load_config.load_format,
            f"--load-format {config.load_config.load_format} reads weights that were laid out for other kernels",
        ),
        (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "offloading to the CPU would not reach the experts",
        ),
    ):
        if conflict:
            raise InputError(f"fp4_moe cannot start: {remedy}. Drop that option, or drop --quantization fp4_moe.")
