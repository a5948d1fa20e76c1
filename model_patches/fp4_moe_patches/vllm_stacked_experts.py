"""gpt-oss and Llama 4 in vLLM.

Their loaders reshape and slice the stacked expert tensors before a quantization method sees them. A misshapen
tensor is then trimmed in silence or fails without its name, experts can only be spread evenly and in order,
and Llama 4's scales for gate and up arrive as one. So those tensors bypass the loaders. This can go once
they hand each expert over whole.
"""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

MODEL_TYPES = ("gpt_oss", "llama4", "llama4_text")


def divert_experts(
    model_type: str, deliver: Callable[..., bool], weights: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Offers each (name, tensor) to `deliver(name, tensor, transposed=, interleaved=)`, and yields the rest."""
    is_gpt_oss = model_type == "gpt_oss"
    for name, tensor in weights:
        transposed = not is_gpt_oss or tensor.itemsize > 1  # gpt-oss transposes only its 16-bit weights
        stored_name = name.replace(".routed_experts.", ".")  # Llama 4's loader renames scales after its parameters
        if not deliver(stored_name, tensor, transposed=transposed, interleaved=is_gpt_oss):
            yield name, tensor
