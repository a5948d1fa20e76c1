"""The sampler's kernels in PyTorch. Interpreted, each would spend a tenth of a second on a row of logits."""

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample import logprob, sampler, states

from fp4_moe_plugin.serving.vllm.cpu.stand_in import StandIn


def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    """In place. `expanded_idx_mapping` gives each row's request, and a temperature of zero means greedy."""
    divisors = temperature[expanded_idx_mapping]
    logits /= divisors.where(divisors != 0, 1.0)[:, None]


def sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """int64 [rows]. The largest of logits plus Gumbel noise is a draw from their softmax.

    The noise depends on the request's seed and the token's position alone, so a seeded request repeats in any batch.
    """
    assert not apply_temperature and not is_drafting
    rows = logits.float().numpy()
    sampled = np.empty(len(rows), dtype=np.int64)
    for index, (request, position) in enumerate(zip(expanded_idx_mapping.tolist(), pos.tolist(), strict=True)):
        row = rows[index]
        if request >= 0 and temperature[request] != 0:
            generator = np.random.default_rng([position, int(seed[request]) % 2**64])
            row = row - np.log(generator.standard_exponential(len(row)))
        sampled[index] = row.argmax()
    return torch.from_numpy(sampled)


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """logits: [rows, vocabulary]. token_ids: [rows, n]. The result is FP32 [rows, n]."""
    logits = logits.float()
    return logits.gather(1, token_ids.long()) - logits.logsumexp(1, keepdim=True)


def write_ranks(ranks: Tensor, logits: Tensor, _stride: int, token_ids: Tensor, _vocabulary: int, **_: int) -> None:
    """How many logits of each row are at least its token's."""
    ranks.copy_((logits >= logits.gather(1, token_ids.long().view(-1, 1))).sum(1))


def install() -> None:
    states.apply_temperature = apply_temperature
    sampler.gumbel_sample = sample
    logprob.compute_token_logprobs = compute_token_logprobs
    logprob._ranks_kernel = StandIn(write_ranks)
