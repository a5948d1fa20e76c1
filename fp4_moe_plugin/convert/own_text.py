"""Calibration text that the model writes itself, in answer to questions on many subjects."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from fp4_moe_kernels import ExpertWeights, Fp4Experts, Projection, Usage
from fp4_moe_plugin.checkpoint.config import dtype_of, top_k_of
from fp4_moe_plugin.checkpoint.dense import DenseExperts, declared_scale_block
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.conventions import activation_of
from fp4_moe_plugin.convert.prompts import prompts
from fp4_moe_plugin.convert.rounded import round_without_text
from fp4_moe_plugin.modeling.hf_model import head_of, load_without_experts
from fp4_moe_plugin.modeling.tokenizer import Tokenizer
from fp4_moe_plugin.modeling.wide_products import WideProducts
from fp4_moe_plugin.rounding.search import ROUNDING_FORMATS

_PASSAGE = 256  # tokens of a question and its answer, on average
_AT_ONCE = 64  # passages
_WHOLE_SHARE = 8  # one passage in so many keeps the template's opening
_LEAST_FREE = 1.5  # a GPU writes only if it has so many times the FP4 model's bytes free


def write_text(
    source: Checkpoint, tokenizer: Tokenizer, tokens: int, device: torch.device, advance: Callable[[int], None]
) -> Tensor:
    """Ids [windows, tokens], up to `tokens` in all and without the tokenizer's prefix: questions and their answers.

    The model runs with its experts rounded to NVFP4, since every token needs all its layers in memory.
    """
    window = min(tokenizer.window, tokens)
    total = tokens // window * window
    passage = min(_PASSAGE, window)
    questions = [tokenizer.question(prompt) for prompt in prompts(total // passage)]
    longest = passage // 2  # a long template or question leaves its end
    kept = [question[-longest:] for question in _without_openings(questions, len(tokenizer.prefix))]
    answer_tokens = math.ceil((total - sum(map(len, kept))) / len(questions))
    model = _quick_model(source, device)
    answers: list[list[int]] = []
    with torch.random.fork_rng(), torch.inference_mode(), WideProducts():
        torch.manual_seed(0)
        for start in range(0, len(questions), _AT_ONCE):
            batch = [question[-longest:] for question in questions[start : start + _AT_ONCE]]
            answers += _answers(model, batch, answer_tokens, advance)
    ids = [token for question, answer in zip(kept, answers, strict=True) for token in question + answer]
    # Cut with no regard for the passages, since a model treats a window's first token unlike any other.
    return torch.tensor(ids[:total]).view(-1, window)


def _without_openings(questions: list[list[int]], prefix_length: int) -> list[list[int]]:
    """A template begins every question alike, often with a long system prompt. GPTQ needs to see that only rarely."""
    opening = len(os.path.commonprefix(questions))  # noqa: RUF071 (these are lists of ids)
    return [question[opening if index % _WHOLE_SHARE else prefix_length :] for index, question in enumerate(questions)]


def _answers(model: Any, questions: list[list[int]], tokens: int, advance: Callable[[int], None]) -> list[list[int]]:
    """So many tokens after each question, by plain sampling. It goes on past the end of an answer."""
    longest = max(map(len, questions))
    ids = torch.tensor([[0] * (longest - len(question)) + question for question in questions], device=model.device)
    starts = [longest - len(question) for question in questions]
    mask = torch.arange(longest, device=model.device) >= torch.tensor(starts, device=model.device)[:, None]

    def count_step(_ids: Tensor, scores: Tensor) -> Tensor:
        advance(len(questions) * _PASSAGE // tokens)
        return scores

    model.generation_config = transformers.GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=tokens, pad_token_id=0, disable_compile=True
    )
    written = model.generate(
        ids,
        attention_mask=mask.long(),
        eos_token_id=None,
        logits_processor=transformers.LogitsProcessorList([count_step]),
    )
    return written[:, longest:].tolist()


def _quick_model(source: Checkpoint, device: torch.device) -> Any:
    model, slots, _ = load_without_experts(source)
    head_of(model)
    model_bytes = sum(layer.layout.nvfp4_bytes for _, layer in slots) + sum(each.nbytes for each in model.parameters())
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < _LEAST_FREE * model_bytes:
        device = torch.device("cpu")
    model.to(device)
    usage = Usage(top_k=top_k_of(source.config) or 1, dtype=dtype_of(source.config))
    for slot, layer in slots:
        weights = _nearest_weights(DenseExperts(layer, declared_scale_block(source)), device)
        slot.experts = Fp4Experts(weights, "bf16", activation=activation_of(layer), usage=usage)
    return model


def _nearest_weights(experts: DenseExperts, device: torch.device) -> ExpertWeights:
    converted = list(round_without_text(experts, ROUNDING_FORMATS["nvfp4"], searches=False, device=device))

    def stacked(projection: str) -> Projection:
        matrices: list[Any] = [expert.weights[projection] for expert in converted]
        biases = [expert.biases[projection] for expert in converted if projection in expert.biases]
        return Projection(
            codes=torch.stack([matrix.data for matrix in matrices]),
            scales=torch.stack([matrix.scales for matrix in matrices]),
            global_scales=torch.stack([matrix.global_scale for matrix in matrices]).reciprocal(),
            bias=torch.stack(biases).to(device) if biases else None,
        )

    gate = stacked("gate") if experts.layout.gated else None
    return ExpertWeights("nvfp4", gate=gate, up=stacked("up"), down=stacked("down"))
