"""Seeded weights and batches."""

import torch

from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.synthetic import random_weights

ACTIVATIONS = list(FORMATS)


def make_weights(format="nvfp4", experts=4, hidden=128, intermediate=64, device="cpu", seed=0, **options):
    generator = torch.Generator(device).manual_seed(seed)
    return random_weights(format, experts, hidden, intermediate, generator, input_scales=(300.0, 40.0), **options)


def make_batch(weights, tokens, top_k=2, dtype=torch.bfloat16, seed=0):
    """Tokens, and a skewed routing with distinct experts for each."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, weights.hidden, generator=generator).to(dtype)
    logits = torch.randn(tokens, weights.num_experts, generator=generator)
    top, ids = (logits + torch.randn(weights.num_experts, generator=generator)).topk(top_k)
    return x.to(weights.device), top.softmax(-1).to(weights.device), ids.int().to(weights.device)
