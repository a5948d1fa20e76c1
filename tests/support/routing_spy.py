"""A vLLM worker extension that logs, on every rank, the rows that are routed and whether any expert has moved."""

import os
from pathlib import Path

import torch
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter

from fp4_moe_plugin.serving.vllm.cpu import balancing

_select_experts = FusedMoERouter.select_experts
_map_and_record = balancing.map_and_record


def _log(line):
    with Path(os.environ["ROUTING_LOG"]).open("a") as log:
        log.write(f"{line}\n")


def _logged_selection(self, hidden_states, *arguments, **options):
    _log(f"rows {len(hidden_states)}")
    return _select_experts(self, hidden_states, *arguments, **options)


def _logged_mapping(topk_ids, logical_to_physical_map, **options):
    at_home = logical_to_physical_map == torch.arange(len(logical_to_physical_map))[:, None]
    if not at_home.any(1).all():
        _log("moved")
    return _map_and_record(topk_ids, logical_to_physical_map=logical_to_physical_map, **options)


FusedMoERouter.select_experts = _logged_selection
balancing.map_and_record = _logged_mapping


class Spy:
    """vLLM imports this module to find the class."""
