"""The load balancer's step in routing. Without a GPU, vLLM skips it, and would not follow an expert that moved."""

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router import base_router


def map_and_record(
    topk_ids: Tensor,
    expert_load_view: Tensor,
    logical_to_physical_map: Tensor,
    logical_replica_count: Tensor,
    record_enabled: Tensor,
    num_unpadded_tokens: Tensor | None = None,
) -> Tensor:
    """[tokens, top_k]: for each of the router's (logical) ids, the (physical) copy of that expert to use, or -1.

    Tokens take an expert's copies in turn. With `record_enabled`, they are counted in `expert_load_view`.
    """
    is_known = (topk_ids >= 0) & (topk_ids < len(logical_replica_count))
    logical = topk_ids.long().where(is_known, 0)
    copy = torch.arange(len(topk_ids))[:, None] % logical_replica_count[logical]
    physical = logical_to_physical_map[logical, copy].where(is_known, -1)
    if record_enabled:
        real = physical if num_unpadded_tokens is None else physical[: int(num_unpadded_tokens)]
        expert_load_view += real[real >= 0].bincount(minlength=len(expert_load_view))
    return physical.to(topk_ids.dtype)


def install() -> None:
    base_router.eplb_map_to_physical_and_record = map_and_record
