"""Seeded random experts that every backend can load."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fp4_moe_kernels import ExpertWeights
from fp4_moe_kernels.formats.spec import NVFP4_RANGE
from fp4_moe_kernels.synthetic import random_weights
from fp4_moe_plugin.bench.shapes import Shape

MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


def bench_weights(shape: Shape, device: torch.device, seed: int = 0) -> ExpertWeights:
    weights = random_weights(
        shape.weights,
        shape.experts,
        shape.hidden,
        shape.intermediate,
        torch.Generator(device).manual_seed(seed),
        gated=shape.gated,
        bias=torch.bfloat16 if shape.is_gpt_oss else None,
        input_scales=(NVFP4_RANGE / 16, NVFP4_RANGE / 128),
    )
    if weights.gate is None:
        return weights
    return replace(weights, up=replace(weights.up, global_scales=weights.gate.global_scales))  # as vLLM assumes


def modelopt_tensors(weights: ExpertWeights) -> Iterator[tuple[str, Tensor]]:
    """NVFP4 experts as a ModelOpt checkpoint holds them, with names that start at the expert's number."""
    assert weights.input_scales is not None
    for name, part in weights.projections.items():
        for expert in range(weights.num_experts):
            yield f"{expert}.{name}_proj.weight", part.codes[expert]
            yield f"{expert}.{name}_proj.weight_scale", part.scales[expert].view(torch.float8_e4m3fn)
            yield f"{expert}.{name}_proj.weight_scale_2", part.global_scales[expert]
            yield f"{expert}.{name}_proj.input_scale", weights.input_scales[int(name == "down")].reciprocal()
