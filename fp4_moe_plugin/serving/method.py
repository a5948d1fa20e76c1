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
from fp4_moe_plugin.checkpoint.collector import Collector, Share
from fp4_moe_plugin.checkpoint.config import Declaration
from fp4_moe_plugin.checkpoint.dialect import LayerKey, layer_key
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, parse
from fp4_moe_plugin.convert.rounding import loading_quantizer
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.options import Options, choose_activations
from fp4_moe_plugin.serving import expert_parallel, internals

logger = init_logger("vllm.fp4_moe")

# By (id of the quantization config, layer): a draft model has a config of its own.
_METHODS: "weakref.WeakValueDictionary[tuple[int, LayerKey | None], Fp4MoeMethod]" = weakref.WeakValueDictionary()


class Fp4MoeMethod(FusedMoEMethodBase):
    """vLLM routes, runs the shared experts and reduces across ranks; this gives the rank's weighted sum.

    Under the plugin's exchange it also dispatches the tokens and combines the results.
    """

    supports_eplb = True
    topk_indices_dtype = torch.int32

    def __init__(self, moe: Any, declaration: Declaration, all2all_backend: str | None) -> None:
        super().__init__(moe)
        config = get_current_vllm_config()
        self.options = Options.from_additional_config(config.additional_config)
        _refuse_conflicts(config, moe)
        check_sizes(moe.num_local_experts, moe.hidden_dim, moe.intermediate_size_per_partition, moe.experts_per_token)
        self.declaration, self.activation = declaration, internals.activation_of(moe)
        self.is_dummy = config.load_config.load_format == "dummy"
        self.uses_exchange = expert_parallel.uses_exchange(moe, self.options, all2all_backend)
        self.exchange: Exchange | None = None
        batch_limit = config.scheduler_config.max_num_batched_tokens
        if self.uses_exchange:
            self.capacity = expert_parallel.capacity_of(moe, batch_limit)
            self.max_tokens = self.capacity * internals.exchange_group(moe).world_size
        else:  # data- and context-parallel ranks gather each other's tokens
            self.max_tokens = batch_limit * moe.dp_size * moe.pcp_size

    @property
    def supports_internal_mk(self) -> bool:
        """If so, vLLM does not gather and scatter the tokens itself."""
        return self.uses_exchange

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: torch.dtype, moe_parallel_config: Any
    ) -> tuple[int, int]:
        return hidden_size, Share((), 0, self.moe.tp_size).width(self.moe.intermediate_size)

    def create_weights(self, layer: Any, **_sizes: Any) -> None:
        self.layer, self.device = weakref.proxy(layer), torch.empty(0).device
        self.experts: Fp4Experts | None = None
        self.tensors_of_a_load = 0
        self.collector = self._new_collector()
        internals.add_loading_ports(layer, self.receive)
        internals.call_after_reload(layer, lambda: self.process_weights_after_loading(self.layer))
        _METHODS[id(layer.quant_config), layer_key(layer.layer_name)] = self

    def _new_collector(self) -> Collector:
        layout, share = internals.layout_of(self.layer), internals.share_of(self.layer)
        quantizer = None if self.declaration.dialect else loading_quantizer(self.device)
        return Collector(layout, self.declaration, self.device, share, quantizer)

    def receive(self, projection: str, expert: int, suffix: str, tensor: Tensor) -> bool:
        is_local = self.collector.add(projection, expert, suffix, tensor)
        self._finish_a_whole_update()
        return is_local

    def receive_stored(self, label: str, name: ExpertName, tensor: Tensor, stacking: Stacking) -> None:
        self.collector.add_stored(label, name, tensor, stacking)
        self._finish_a_whole_update()

    def _finish_a_whole_update(self) -> None:
        """A reload takes effect layer by layer, so that it never holds a second copy of the model."""
        if len(self.collector) == self.tensors_of_a_load > 0:
            self.process_weights_after_loading(self.layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.experts is not None and not len(self.collector):
            return
        count, (experts, reason) = len(self.collector), self._build(layer)
        self.tensors_of_a_load, self.collector = count, self._new_collector()
        if self.experts is None:
            self.experts = layer.fp4_experts = experts
            if self.uses_exchange:
                format = experts.token_format(layer.top_k)
                self.exchange = expert_parallel.exchange_for(layer, format, self.capacity, self.device, self.options)
            self._announce(experts, reason)
            internals.exempt_from_layerwise_reload(layer)
        elif repr(experts) == repr(self.experts):
            self.experts.load_state_dict(experts.state_dict())  # in place, since CUDA graphs hold the addresses
        else:
            raise InputError(
                f"The new weights of {layer.layer_name} are {experts.extra_repr()}, and the running ones "
                f"{self.experts.extra_repr()}. Restart the server to change formats."
            )

    def _build(self, layer: Any) -> tuple[Fp4Experts, str]:
        """The experts, and why their activations have the format that they do."""
        scheme, target = self.declaration.scheme(layer.layer_name), target_of(self.device, self.options.backend)
        scheme = replace(scheme, weights=self.collector.format or scheme.weights)
        activations, reason = choose_activations(self.options.activations, scheme, target)
        if self.is_dummy and not len(self.collector):
            weights = self._dummy_weights(scheme.weights)
        else:
            weights = self.collector.finish(activations.startswith("nvfp4_static"), self.moe.in_dtype)
        max_tokens = self.max_tokens if target.is_gpu else None  # the interpreter compiles nothing
        num_ids = None if layer.expert_map is None else len(layer.expert_map)
        experts = Fp4Experts(
            weights,
            activations,
            activation=self.activation,
            backend=self.options.backend,
            gemm=self.options.gemm,
            usage=Usage(layer.top_k, self.moe.in_dtype, num_ids, max_tokens, self.uses_exchange),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            weights_inputs=layer.apply_router_weight_on_input,
        )
        return experts, reason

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
        if self.exchange is not None:
            return self.exchange(self.experts, x, topk_weights, topk_ids, internals.largest_batch(self.moe))
        return self.experts.forward(x, topk_weights, topk_ids, layer.expert_map)


def deliver_stacked(config: Any, name: str, tensor: Tensor, transposed: bool, interleaved: bool) -> bool:
    """Take a tensor under its checkpoint name, if it is an expert's and its layer is ours and on this rank."""
    parsed = parse(name)
    if parsed is None or (method := _METHODS.get((id(config), layer_key(parsed.layer)))) is None:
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
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "offloading to the CPU would not reach the experts",
        ),
    ):
        if conflict:
            raise InputError(f"fp4_moe cannot start: {remedy}. Drop that option, or drop --quantization fp4_moe.")
