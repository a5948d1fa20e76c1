"""Second moments of inputs and gradients, as GPTQ takes them."""

from typing import NamedTuple

import torch
from torch import Tensor

_PRIOR_TOKENS = 1024  # an expert's own statistics outweigh a prior once it has seen this many
_BAND = 256  # rows of a moment that are multiplied at once


class Damping(NamedTuple):
    """What is added to a moment's diagonal: a share of the mean entry there, and a share of each entry's own."""

    of_mean: float
    of_own: float


# Far above the usual 0.01, since an expert sees few tokens. They were chosen on Granite, with validation text.
INPUTS = Damping(of_mean=0.1, of_own=0.15)
OUTPUTS = Damping(of_mean=1.0, of_own=0.0)
GATE_UP_OUTPUTS = Damping(of_mean=0.01, of_own=0.2)
DOWN_INPUTS = Damping(of_mean=0.2, of_own=0.1)


def moment(*parts: Tensor) -> Tensor:
    """FP32 [width, width], from parts [tokens, width]. It is symmetric, so only its upper half is multiplied."""
    width = parts[0].shape[1]
    upper = parts[0].new_zeros(width, width, dtype=torch.float32)
    for rows in parts:
        for start in range(0, width, _BAND):
            band = slice(start, start + _BAND)
            upper[band, start:] += rows[:, band].T @ rows[:, start:]
    return upper.triu_().add_(upper.triu(1).T)


def normalized(matrix: Tensor) -> Tensor:
    """Its diagonal averages 1, unless all is 0."""
    return matrix / matrix.diagonal().mean().clamp(min=1e-30)


def damped(matrix: Tensor, damping: Damping) -> Tensor:
    """In place. Sums that were rounded to 16 bits can leave a moment a little short of positive, which this covers."""
    diagonal = matrix.diagonal()
    diagonal.add_(diagonal * damping.of_own + damping.of_mean)
    return matrix


def trust(tokens: int) -> float:
    """The weight of an expert's own statistics against a prior, so that one with few tokens or none does well."""
    return tokens / (tokens + _PRIOR_TOKENS)


def output_moment(gradient: Tensor) -> Tensor:
    """How much errors in a layer's outputs matter, from the gradient there. No few tokens may drown the rest."""
    evened = gradient * gradient.float().norm(dim=1, keepdim=True).clamp(min=1e-30).rsqrt()
    return damped(normalized(moment(evened.nan_to_num().to(gradient))), OUTPUTS)
