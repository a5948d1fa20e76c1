"""Seeded random experts, for the self-check and for benchmarks."""

import math

import torch
from torch import Tensor

from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.formats.weights import ExpertWeights, Projection


def random_weights(
    format: str,
    num_experts: int,
    hidden: int,
    intermediate: int,
    generator: torch.Generator,
    *,
    gated: bool = True,
    bias: torch.dtype | None = None,
    input_scales: tuple[float, float] | None = None,
) -> ExpertWeights:
    """Rows of about unit norm, on the generator's device. Every expert and projection has its own scales."""
    device = generator.device

    def draw(low: int, high: int, *shape: int) -> Tensor:
        """uint8 [experts, *shape], from `low` up to but not including `high`."""
        size = (num_experts, *shape)
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8, device=device)

    def projection(outputs: int, inputs: int) -> Projection:
        codes = draw(0, 256, outputs, inputs // 2)
        blocks = inputs // FORMATS[format].block
        scale = 1 / (3 * math.sqrt(inputs))  # that gives a unit norm, since a random code is about 3 in size
        if format == "nvfp4":  # block scales of about 200, and global scales that make up the rest
            scales = draw(104, 127, outputs, blocks)
            global_scales = draw(64, 192).float() * (scale / 200 / 128)
        else:
            top = 128 + round(math.log2(scale))
            scales = draw(top - 3, top + 1, outputs, blocks)
            global_scales = draw(1, 2).float()
        biases = None if bias is None else (draw(0, 256, outputs).float() / 256 - 0.5).to(bias)
        return Projection(codes, scales, global_scales, biases)

    return ExpertWeights(
        format=format,
        gate=projection(intermediate, hidden) if gated else None,
        up=projection(intermediate, hidden),
        down=projection(hidden, intermediate),
        input_scales=None if input_scales is None else torch.tensor(input_scales, dtype=torch.float32, device=device),
    )
