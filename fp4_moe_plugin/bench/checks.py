"""What a backend's result must meet before it is timed."""

import math

import torch
from torch import Tensor

from fp4_moe_kernels import Activation, ExpertWeights, Fp4Experts
from fp4_moe_kernels.backends.reference import ReferenceLayer
from fp4_moe_kernels.backends.selfcheck import KernelMismatchError, compare
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.bench.shapes import RouterOutput

# What rounding the activations can cost, relative to the norm of the output.
FP4_TOLERANCE = 0.35
FP8_TOLERANCE = 0.12
INT8_TOLERANCE = 0.03
_CHECKED_TOKENS = 8


class Check:
    """One batch, and the reference's result for a few of its tokens under unquantized activations."""

    def __init__(self, weights: ExpertWeights, activation: Activation, x: Tensor, routing: RouterOutput) -> None:
        self.weights = weights
        self.activation = activation
        self.x = x
        self.routing = routing
        self.sample = slice(None, None, math.ceil(len(x) / _CHECKED_TOKENS))
        exact = ReferenceLayer(weights, activation, FORMATS["bf16"])
        self.expected = exact(x[self.sample], routing.weights[self.sample], routing.ids[self.sample], None).float()

    def whole(self, backend: str, output: Tensor, tolerance: float) -> None:
        if not output.isfinite().all():
            raise KernelMismatchError(f"{backend} gives values that are not finite on {len(output)} tokens")
        error = ((output[self.sample].float() - self.expected).norm() / self.expected.norm()).item()
        if not error < tolerance:
            raise KernelMismatchError(f"{backend} is off by {error:.0%} on {len(output)} tokens")

    def halves(self, backend: str, experts: Fp4Experts) -> None:
        """Our own kernels can be held to much less: each half against the same arithmetic, and the same bytes twice."""
        if isinstance(experts.layer, ReferenceLayer):
            return
        reference = ReferenceLayer(self.weights, self.activation, experts.activation_format)
        inputs = (self.x, self.routing.weights, self.routing.ids)
        output = compare(experts.layer, reference, *inputs, tokens=self.sample)
        if not torch.equal(output, experts(*inputs)):
            raise KernelMismatchError(f"two runs of {backend} differ on {len(output)} tokens")
