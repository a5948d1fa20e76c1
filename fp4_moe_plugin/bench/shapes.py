"""The layers to time, and the batches to time them on."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4_moe_kernels import SWIGLU_OAI, Activation
from fp4_moe_kernels.experts import MAX_EXPERTS, MAX_TOP_K
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.ops.quantize import MAX_WIDTH
from fp4_moe_plugin.errors import InputError


@dataclass(frozen=True)
class Shape:
    """`activation` is vLLM's name for it. MXFP4 layers are built as gpt-oss's are, with its biases and clamp."""

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    weights: str = "nvfp4"
    activation: str = "silu"

    @property
    def is_gpt_oss(self) -> bool:
        return self.weights == "mxfp4"

    @property
    def gated(self) -> bool:
        return self.is_gpt_oss or not self.activation.endswith("_no_mul")

    @property
    def function(self) -> Activation:
        return SWIGLU_OAI if self.is_gpt_oss else Activation(self.activation.removesuffix("_no_mul"), self.gated)

    @property
    def expert_size(self) -> int:
        return (3 if self.gated else 2) * self.hidden * self.intermediate

    @property
    def weight_bytes(self) -> int:
        """The codes and block scales of all experts."""
        values = self.experts * self.expert_size
        return values // 2 + values // FORMATS[self.weights].block


SHAPES = {
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "deepseek-tp8": Shape(7168, 256, 256, 8),
    "mixtral-8x7b": Shape(4096, 14336, 8, 2),
    "gpt-oss-120b": Shape(2880, 2880, 128, 4, "mxfp4"),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4, "mxfp4"),
    "deepseek-v3": Shape(7168, 2048, 256, 8),
    "glm-5": Shape(6144, 2048, 256, 8),
    "qwen3-235b": Shape(4096, 1536, 128, 8),
    "qwen3.5-397b": Shape(4096, 1024, 512, 10),
    "qwen3.6-35b": Shape(2048, 512, 256, 8),
    "minimax-m2": Shape(3072, 1536, 256, 8),
    "nemotron-3-nano": Shape(2688, 1856, 128, 6, activation="relu2_no_mul"),
    "nemotron-3-super": Shape(1024, 2688, 512, 22, activation="relu2_no_mul"),
    "gemma-4": Shape(2816, 704, 128, 8, activation="gelu_tanh"),
    "granite-1b": Shape(1024, 512, 32, 8),
}


def parse_shape(text: str, weights: str | None) -> Shape:
    sizes = [size.strip() for size in text.split(",")]
    if text in SHAPES:
        shape = SHAPES[text]
    elif len(sizes) == 4 and all(size.isdecimal() and int(size) for size in sizes):
        hidden, intermediate, experts, top_k = map(int, sizes)
        shape = Shape(hidden, intermediate, experts, top_k)
    else:
        raise InputError(f"Unknown shape {text!r}. Give four positive numbers H,I,E,K, or one of: {', '.join(SHAPES)}.")
    shape = replace(shape, weights=weights or shape.weights)
    block = FORMATS[shape.weights].block
    fits = max(shape.hidden, shape.intermediate) <= MAX_WIDTH and shape.experts <= MAX_EXPERTS
    if shape.hidden % block or shape.intermediate % block or shape.top_k > min(shape.experts, MAX_TOP_K) or not fits:
        raise InputError(
            f"Shape {text} does not work with {shape.weights}: H and I must be multiples of {block} up to "
            f"{MAX_WIDTH}, E at most {MAX_EXPERTS}, and K at most E and {MAX_TOP_K}."
        )
    return shape


def random_tokens(shape: Shape, count: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(count, shape.hidden, generator=generator, device=device).bfloat16()


class RouterOutput(NamedTuple):
    """Some of vLLM's backends take the logits, and do their own top-k."""

    logits: Tensor
    weights: Tensor
    ids: Tensor


def routings(shape: Shape, tokens: int, skewed: bool, device: torch.device) -> list[RouterOutput]:
    """Several, so that small batches read their weights from memory and not from the cache.

    Under even routing, experts differ mildly in popularity. Under skewed, it falls as 1 / rank.
    """
    generator = torch.Generator(device).manual_seed(tokens)
    options: dict[str, Any] = {"generator": generator, "device": device, "dtype": torch.float32}
    cases = []
    for _ in range(16 if tokens <= 256 else 2):
        if skewed:  # the top k of log-probabilities plus Gumbel noise is a draw without replacement
            popularity = -torch.randperm(shape.experts, generator=generator, device=device).add(1).log()
            logits = popularity - torch.rand(tokens, shape.experts, **options).log().neg().log()
        else:
            logits = torch.randn(tokens, shape.experts, **options) + 0.25 * torch.randn(shape.experts, **options)
        ids = logits.topk(shape.top_k).indices
        logits = logits.scatter_add(1, ids, torch.ones_like(logits)).bfloat16()  # no tie survives rounding
        cases.append(RouterOutput(logits, logits.gather(1, ids).float().softmax(-1), ids.int()))
    return cases
