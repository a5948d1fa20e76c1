"""The vLLM method for one layer's routed experts: what a `ServedLayer` needs from vLLM, and vLLM from it.

`layer` is vLLM's `RoutedExperts` module, and `moe_config` its `FusedMoEConfig`, which the base class keeps as `moe`.
"""

import functools
import uuid
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from fp4_moe_kernels import Usage
from fp4_moe_kernels.experts import check_sizes
from fp4_moe_plugin.checkpoint.config import Declaration
from fp4_moe_plugin.checkpoint.dialects.base import Json, LayerKey, layer_key
from fp4_moe_plugin.checkpoint.names import Stacking, parse
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.builder import LayerSettings
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.loading.served import ServedLayer
from fp4_moe_plugin.loading.share import width_per_rank
from fp4_moe_plugin.serving.vllm import adapters, expert_parallel, host, internals, lora, modular, offload, ports

logger = init_logger("vllm.fp4_moe")

# By (`Takeover.key`, layer): a draft model may have a takeover of its own.
_SERVED_LAYERS: "weakref.WeakValueDictionary[tuple[str, LayerKey | None], ServedLayer]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Takeover:
    """What the plugin knows of a model before any layer exists. vLLM carries it to the workers, in the config.

    all2all_backend: the user's --all2all-backend, or None if there was none.
    decodes: on the plugin's CPU platform, the quantization config by which other layers are decoded. Otherwise None.
    key: the same in every copy of the config.
    """

    declaration: Declaration
    model_type: str
    all2all_backend: str | None
    decodes: Json | None = None
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class Fp4MoeMethod(FusedMoEMethodBase):
    """vLLM routes, runs the shared experts and reduces across ranks; this gives the rank's weighted sum.

    Between data-parallel ranks its kernel also moves the tokens, once they are routed: a router may need what only
    a token's own rank has, such as its id.
    """

    supports_eplb = True
    requires_device_loading = False  # or vLLM would carry a host layer's weights to the GPU and back
    topk_indices_dtype = torch.int32

    def __init__(self, moe_config: Any, takeover: Takeover) -> None:
        super().__init__(moe_config)
        config = get_current_vllm_config()
        self.options = Options.from_additional_config(config.additional_config)
        _refuse_conflicts(config, moe_config)
        if self.options.num_host_layers:
            host.refuse_conflicts(config)
        if config.lora_config is not None:
            adapters.fit_every_adapter()
        if moe_config.is_lora_enabled:
            lora.refuse_conflicts(config, moe_config, self.options)
        check_sizes(
            num_experts=moe_config.num_local_experts,
            hidden=moe_config.hidden_dim,
            intermediate=moe_config.intermediate_size_per_partition,
            top_k=moe_config.experts_per_token,
        )
        self.takeover = takeover
        self.activation = internals.activation_of(moe_config)
        self.model_config = config.model_config
        self.load_format = config.load_config.load_format
        self.batch_limit = config.scheduler_config.max_num_batched_tokens
        self.uses_exchange = expert_parallel.uses_exchange(moe_config, self.options, takeover.all2all_backend)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: torch.dtype, moe_parallel_config: Any
    ) -> tuple[int, int]:
        """The hidden and intermediate sizes of this rank's experts."""
        return hidden_size, width_per_rank(internals.stored_intermediate(self.moe), self.moe.tp_size)

    def create_weights(self, layer: Any, **_sizes: Any) -> None:
        """The layer gets no weights yet, only the ports through which they will reach `served`."""
        layout = internals.layout_of(layer)
        share = internals.share_of(layer)
        self.on_host = self._is_host_layer(layer_key(layer.layer_name))
        self.offload = None
        if self.on_host:
            self.uses_exchange = False  # its messages stay on the GPU, so the tokens take vLLM's gather
            self.device = torch.device("cpu")
        else:
            self.device = torch.empty(0).device  # vLLM has made it the default
            weight_format = self.takeover.declaration.scheme(layout.name).weights
            self.offload = offload.book_offload(layout, share, weight_format, self.options.backend)
        self.served = ServedLayer(
            layout=layout,
            declaration=self.takeover.declaration,
            share=share,
            device=torch.device("cpu") if self.offload else self.device,  # all layers are collected before any starts
            options=self.options,
            on_unquantized_update=functools.partial(ports.excuse_packed_ports, self.model_config),
        )
        _SERVED_LAYERS[self.takeover.key, layer_key(layer.layer_name)] = self.served
        ports.add_ports(layer, self.served)
        ports.call_after_every_load(layer, functools.partial(self.process_weights_after_loading, weakref.proxy(layer)))

    def _is_host_layer(self, key: LayerKey | None) -> bool:
        """Whether it is among the first `host_layers` that this worker serves. A draft model's never is."""
        if not self.options.num_host_layers or key is None:
            return False
        if key.is_draft or self.model_config.runner_type == "draft":
            return False
        earlier = [other for owner, other in _SERVED_LAYERS if owner == self.takeover.key and other and other < key]
        return len(earlier) < self.options.num_host_layers

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.served.has_started:
            self.served.finish_update()
        else:
            self._start(layer)

    def _start(self, layer: Any) -> None:
        description = self.served.start(self._settings(layer), self.load_format)
        layer.fp4_experts = self.served.experts  # as a submodule, its parameters are moved by the load balancer
        ports.exempt_from_layerwise_reload(layer)
        host_call = None
        if self.on_host:
            host_call = host.HostCall(layer.expert_map)
            description += ", in host memory"
        elif self.offload:
            self.offload.apply(self.served.experts)
            description += ", offloaded"
        exchange = None
        if self.uses_exchange:
            capacity = expert_parallel.capacity_of(self.moe, self.batch_limit)
            exchange = expert_parallel.exchange_for(layer, self.served.experts, capacity, self.options)
            description += f", between ranks {expert_parallel.describe(exchange, self.options)}"
        elif self.moe.dp_size > 1:
            description += f", between ranks vLLM's {expert_parallel.VLLM_BACKEND}"
        self.moe_kernel = modular.modular_kernel(self.moe, self.served, exchange, host_call)
        logger.info_once("fp4_moe: %s.", description)

    def _settings(self, layer: Any) -> LayerSettings:
        if self.uses_exchange:
            num_senders = internals.exchange_group(self.moe).world_size
            max_tokens = num_senders * expert_parallel.capacity_of(self.moe, self.batch_limit)
        else:  # data- and context-parallel ranks gather each other's tokens
            max_tokens = self.batch_limit * self.moe.dp_size * self.moe.pcp_size
        usage = Usage(
            top_k=layer.top_k,
            dtype=self.moe.in_dtype,
            num_ids=None if layer.expert_map is None else len(layer.expert_map),
            max_tokens=max_tokens,
            from_exchange=self.uses_exchange,
            with_deltas=self.moe.is_lora_enabled,
        )
        return LayerSettings(
            activation=self.activation,
            usage=usage,
            weights_inputs=layer.apply_router_weight_on_input,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            bias_dtype=self.moe.in_dtype,
            device=self.device,
            on_host=self.on_host,
        )

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """x and the result: [tokens, hidden]. topk_weights, topk_ids: [tokens, top_k]. vLLM runs `shared_experts`."""
        return modular.run_kernel(self.moe_kernel, layer, x, topk_weights, topk_ids)


def is_served(takeover: Takeover, name: str) -> bool:
    """Whether the tensor with this checkpoint name is an expert's, of a layer that is served here."""
    parsed = parse(name)
    return parsed is not None and (takeover.key, layer_key(parsed.layer)) in _SERVED_LAYERS


def deliver_stacked(takeover: Takeover, name: str, tensor: Tensor, transposed: bool, interleaved: bool) -> bool:
    """Take a tensor under its checkpoint name. False unless it is an expert's, of a layer that is served here.

    transposed, interleaved: as in `Stacking`.
    """
    parsed = parse(name)
    if parsed is None:
        return False
    served = _SERVED_LAYERS.get((takeover.key, layer_key(parsed.layer)))
    if served is None:
        return False
    if tensor.is_meta:
        ports.ask_for_the_data(tensor)
    else:
        served.receive_stored(name, parsed, tensor, Stacking(transposed=transposed, interleaved=interleaved))
    return True


def _refuse_conflicts(config: Any, moe_config: Any) -> None:
    """Settings that the plugin would otherwise ignore. `config` is the `VllmConfig`."""
    load_format = config.load_config.load_format
    if moe_config.moe_backend != "auto":
        conflict = f"--moe-backend {moe_config.moe_backend} picks other kernels for the experts"
    elif "sharded" in load_format:
        conflict = f"--load-format {load_format} reads weights that were laid out for other kernels"
    elif config.offload_config.prefetch.offload_group_size:
        conflict = "--offload-group-size would not reach the experts, as --cpu-offload-gb and host_layers do"
    else:
        return
    raise InputError(f"fp4_moe cannot start: {conflict}. Drop that option, or drop --quantization fp4_moe.")
