"""The plugin's exchange in place of vLLM's all-gather, under data parallelism with expert parallelism.

`moe_config` is a layer's `FusedMoEConfig`, and a `group` is one of vLLM's `GroupCoordinator`s.
"""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp4_moe_kernels import Exchange, Fp4Experts, TokenFormat
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.serving.vllm import internals

VLLM_BACKEND = "allgather_reducescatter"
_MOST_MESSAGES = 2**15  # that a rank receives in one round, which bounds scratch memory; larger batches take several


def uses_exchange(moe_config: Any, options: Options, named_backend: str | None) -> bool:
    """`named_backend` is the user's --all2all-backend. A choice that cannot be honoured is refused."""
    tokens_travel = moe_config.use_ep and moe_config.dp_size > 1
    if tokens_travel and named_backend not in (None, VLLM_BACKEND):
        raise InputError(
            f"fp4_moe cannot run on --all2all-backend {named_backend}. Leave the option out to send tokens in "
            f"their quantized form, or name {VLLM_BACKEND}."
        )
    if moe_config.is_lora_enabled:  # its kernels need each token in 16 bits, with its adapter, as vLLM gathers them
        return False
    is_possible = tokens_travel and moe_config.pcp_size == 1 and named_backend is None
    if options.dispatch != "auto" and not is_possible:
        raise InputError(
            f'"dispatch": "{options.dispatch}" needs --data-parallel-size above 1 and --enable-expert-parallel, '
            "with no --all2all-backend and no context parallelism."
        )
    return is_possible


def capacity_of(moe_config: Any, batch_limit: int) -> int:
    """The most tokens that a rank sends in one round. `batch_limit` is --max-num-batched-tokens."""
    tokens_per_rank = math.ceil(batch_limit / moe_config.sp_size)
    num_ranks = internals.exchange_group(moe_config).world_size
    return min(tokens_per_rank, max(1, _MOST_MESSAGES // num_ranks))


def exchange_for(layer: Any, experts: Fp4Experts, capacity: int, options: Options) -> Exchange:
    """For vLLM's `RoutedExperts` `layer`. Every rank of the group must call this for the same layer."""
    return _shared_exchange(
        group=internals.exchange_group(layer.moe_config),
        expert_map=tuple(layer.expert_map.tolist()),
        format=experts.token_format(layer.top_k),
        capacity=capacity,
        device=experts.device,
        options=options,
    )


@functools.cache
def _shared_exchange(
    group: Any, expert_map: tuple[int, ...], format: TokenFormat, capacity: int, device: torch.device, options: Options
) -> Exchange:
    """Layers run one after the other, so those of one shape share an exchange and its buffers."""
    exchange = Exchange(
        format,
        num_experts=len(expert_map),
        capacity=capacity,
        group=group.device_group,
        device=device,
        backend=options.backend,
        owners=_owners(group, expert_map),
        one_sided=options.dispatch == "one_sided",
        all_to_all=internals.capturable_all_to_all(group),
    )
    assert tuple(exchange.expert_map.tolist()) == expert_map, "vLLM numbers a rank's experts in order"
    return exchange


def _owners(group: Any, expert_map: tuple[int, ...]) -> list[int]:
    """For each expert, the rank of the group that holds it, or -1."""
    maps_by_rank: list[Any] = [None] * group.world_size
    dist.all_gather_object(maps_by_rank, expert_map, group.cpu_group)
    owners = []
    for expert in range(len(expert_map)):
        holders = [rank for rank, rank_map in enumerate(maps_by_rank) if rank_map[expert] >= 0]
        owners.append(holders[0] if holders else -1)
    return owners


def run_exchange(exchange: Exchange, experts: Fp4Experts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """[tokens, hidden]: this rank's tokens, through the experts of every rank of the group."""
    return exchange(experts, x, topk_weights, topk_ids, token_counts=internals.token_counts())


def describe(exchange: Exchange, options: Options) -> str:
    kind = "one-sided" if options.dispatch == "one_sided" else "all-to-all"
    format = exchange.format
    return f"fp4_moe's {kind} exchange ({format.msg_size} bytes a message, against {2 * format.hidden} in 16 bits)"
