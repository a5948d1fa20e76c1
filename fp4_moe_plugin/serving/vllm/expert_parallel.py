"""The plugin's exchange in place of vLLM's all-gather, under data parallelism with expert parallelism."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from fp4_moe_kernels import Exchange, TokenFormat
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.serving.vllm import internals

_VLLM_BACKEND = "allgather_reducescatter"
_MOST_SLOTS = 2**15  # that a rank receives in one round, which bounds scratch memory; larger batches take several


def uses_exchange(moe: Any, options: Options, named_backend: str | None) -> bool:
    """`named_backend` is the user's --all2all-backend."""
    between_ranks = moe.use_ep and moe.dp_size > 1
    if between_ranks and named_backend not in (None, _VLLM_BACKEND):
        raise InputError(
            f"fp4_moe cannot run on --all2all-backend {named_backend}. Leave the option out to send tokens in "
            f"their quantized form, or name {_VLLM_BACKEND}."
        )
    possible = between_ranks and moe.pcp_size == 1 and named_backend is None
    if options.dispatch != "auto" and not possible:
        raise InputError(
            f'"dispatch": "{options.dispatch}" needs --data-parallel-size above 1 and --enable-expert-parallel, '
            "with no --all2all-backend and no context parallelism."
        )
    return possible


def capacity_of(moe: Any, batch_limit: int) -> int:
    """Tokens from each rank in one round."""
    return min(-(batch_limit // -moe.sp_size), max(1, _MOST_SLOTS // internals.exchange_group(moe).world_size))


def exchange_for(layer: Any, format: TokenFormat, capacity: int, device: torch.device, options: Options) -> Exchange:
    group, held = internals.exchange_group(layer.moe_config), tuple(layer.expert_map.tolist())
    return _shared_exchange(group, held, format, capacity, device, options)


@functools.cache
def _shared_exchange(
    group: Any, held: tuple[int, ...], format: TokenFormat, capacity: int, device: torch.device, options: Options
) -> Exchange:
    """Layers run one after the other, so those of one shape share an exchange and its buffers."""
    maps: list[Any] = [None] * group.world_size
    dist.all_gather_object(maps, held, group.cpu_group)
    owners = [next((rank for rank, slots in enumerate(maps) if slots[e] >= 0), -1) for e in range(len(held))]
    one_sided = options.dispatch == "one_sided"
    exchange = Exchange(
        format, len(held), capacity, group.device_group, device, backend=options.backend, owners=owners,
        one_sided=one_sided, all_to_all=internals.capturable_all_to_all(group),
    )  # fmt: skip
    assert tuple(exchange.expert_map.tolist()) == held, "vLLM numbers a rank's experts in order"
    return exchange


def describe(exchange: Exchange, options: Options) -> str:
    kind = "one-sided" if options.dispatch == "one_sided" else "all-to-all"
    format = exchange.format
    return f"fp4_moe's {kind} exchange ({format.msg_size} bytes a message, against {2 * format.hidden} in 16 bits)"
