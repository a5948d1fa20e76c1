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

from fp4_moe_kernels import ExpertWeights, Fp4Experts, Usage
from fp4_moe_kernels.synthetic import random_weights
from fp4_moe_kernels.target import target_of
from fp4_moe_plugin.checkpoint.collector import Collector, Share
from fp4_moe_plugin.checkpoint.config import Declaration
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, parse
from fp4_moe_plugin.checkpoint.validate import WIDE_FLOATS
from fp4_moe_plugin.convert.rounding import loading_quantizer
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.options import Options, choose_activations
from fp4_moe_plugin.serving import internals

logger = init_logger("vllm.fp4_moe")

# By (id of the quantization config, layer name): a draft model has a config of its own.
_METHODS: "weakref.WeakValueDictionary[tuple[int, str], Fp4MoeMethod]" = weakref.WeakValueDictionary()


class Fp4MoeMethod(FusedMoEMethodBase):
    """vLLM routes, runs the shared experts and reduces across ranks; this gives the rank's weighted sum."""

    supports_eplb = True
    topk_indices_dtype = torch.int32

    def __init__(self, moe: Any, declaration: Declaration) -> None:
        super().__init__(moe)
        config = get_current_vllm_config()
        self.options = Options.from_additional_config(config.additional_config)
        _refuse_conflicts(config, moe)
        self.declaration, self.activation = declaration, internals.activation_of(moe)
        self.is_dummy = config.load_config.load_format == "dummy"
        # Data- and context-parallel ranks gather each other's tokens.
        self.max_tokens = config.scheduler_config.max_num_batched_tokens * moe.dp_size * moe.pcp_size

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
        _METHODS[id(layer.quant_config), layer.layer_name] = self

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
        count, experts = len(self.collector), self._build(layer)
        self.tensors_of_a_load, self.collector = count, self._new_collector()
        if self.experts is None:
            self.experts = layer.fp4_experts = experts
            internals.exempt_from_layerwise_reload(layer)
        elif repr(experts) == repr(self.experts):
            self.experts.load_state_dict(experts.state_dict())  # in place, since CUDA graphs hold the addresses
        else:
            raise InputError(
                f"The new weights of {layer.layer_name} are {experts.extra_repr()}, and the running ones "
                f"{self.experts.extra_repr()}. Restart the server to change formats."
            )

    def _build(self, layer: Any) -> Fp4Experts:
        scheme, target = self.declaration.scheme(layer.layer_name), target_of(self.device)
        scheme = replace(scheme, weights=self.collector.format or scheme.weights)
        activations, reason = choose_activations(self.options.activations, scheme, target)
        if self.is_dummy and not len(self.collector):
            weights = self._dummy_weights(scheme.weights)
        else:
            weights = self.collector.finish(activations == "nvfp4_static", self.moe.in_dtype)
        num_ids = None if layer.expert_map is None else len(layer.expert_map)
        experts = Fp4Experts(
            weights,
            activations,
            activation=self.activation,
            backend=self.options.backend,
            gemm=self.options.gemm,
            usage=Usage(layer.top_k, self.moe.in_dtype, num_ids, self.max_tokens if target.is_gpu else None),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            weights_inputs=layer.apply_router_weight_on_input,
        )
        source = self.declaration.dialect.name if self.declaration.dialect else "quantized at load"
        logger.info_once(
            f"fp4_moe: weights {weights.format} ({source}), activations {activations} ({reason}), "
            f"kernel {experts.kernel}."
        )
        return experts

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
        return self.experts.forward(x, topk_weights, topk_ids, layer.expert_map)


def deliver_stacked(config: Any, name: str, tensor: Tensor) -> bool:
    """Take a gpt-oss tensor under its checkpoint name, if its layer is ours and on this rank."""
    parsed = parse(name)
    if parsed is None or (method := _METHODS.get((id(config), parsed.layer))) is None:
        return False
    method.receive_stored(name, parsed, tensor, Stacking(tensor.dtype in WIDE_FLOATS, interleaved=True))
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
