"""Seeded weights and batches."""

import contextlib
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from fp4_moe_kernels import Projection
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


def share_of(weights, experts):
    """Only these experts, in this order."""
    parts = {
        name: Projection(*(t if t is None else t[list(experts)] for t in vars(part).values()))
        for name, part in weights.projections.items()
    }
    return replace(weights, **parts)


@contextlib.contextmanager
def poisoned_memory():
    """`torch.empty` gives NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_same_bytes(a, b):
    for name in ("data", "scales", "row_scales"):
        left, right = getattr(a, name), getattr(b, name)
        assert (left is None) == (right is None), name
        if left is not None:
            torch.testing.assert_close(left.cpu(), right.cpu(), rtol=0, atol=0, equal_nan=True)


def vectors(name):
    return load_file(Path(__file__).parents[1] / "vectors" / f"{name}.safetensors")
