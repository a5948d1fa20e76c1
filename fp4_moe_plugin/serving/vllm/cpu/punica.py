"""vLLM's LoRA operations for a CPU, with the two for the experts, which it has only on a GPU.

Each expert of each adapter counts as an adapter of its own, so that vLLM's operations for plain layers serve.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import (
    get_tensor_model_parallel_rank,
    tensor_model_parallel_all_gather,
    tensor_model_parallel_all_reduce,
)
from vllm.lora.ops.torch_ops import bgmv_expand, bgmv_shrink
from vllm.lora.ops.triton_ops import LoRAKernelMeta
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from fp4_moe_kernels.backends.base import local_experts

_PAIRS_AT_ONCE = 256  # vLLM's operations copy a matrix for each row


class PunicaWrapperTorch(PunicaWrapperCPU):
    """The arguments of its methods for the experts are those of `PunicaWrapperGPU`'s."""

    def __init__(self, max_num_batched_tokens: int, max_batches: int, device: Any, **options: Any) -> None:
        super().__init__(max_num_batched_tokens, max_batches, device, **options)
        self.token_mapping_meta = LoRAKernelMeta.make(options["lora_config"].max_loras, max_num_batched_tokens, device)
        self.token_mapping_meta.token_lora_mapping.fill_(-1)

    def update_metadata(self, *arguments: Any, **options: Any) -> None:
        super().update_metadata(*arguments, **options)
        self.token_mapping_meta.prepare_tensors(self.token_lora_indices)

    def add_lora_w13(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor, ...],
        lora_b_stacked: tuple[Tensor, ...],
        topk_ids: Tensor,
        _topk_weights: Tensor,
        expert_map: Tensor | None,
        *_unused: Any,
        add_inputs: bool,
        token_lora_mapping: Tensor | None,
    ) -> tuple[None, Tensor, None, None]:
        """Add to y [tokens, top_k, outputs]. The second result goes on to `add_lora_w2`, as `matrix_of_pair`."""
        assert add_inputs
        if token_lora_mapping is None:
            token_lora_mapping = self.token_mapping_meta.token_lora_mapping[: len(x)]
        num_experts = lora_b_stacked[0].shape[1]
        adapters = token_lora_mapping[:, None]
        experts = local_experts(topk_ids, num_experts, expert_map)
        matrix_of_pair = (adapters * num_experts + experts).where((adapters >= 0) & (experts >= 0), -1).flatten()
        rows = x.repeat_interleave(topk_ids.shape[1], dim=0)
        outputs = y.chunk(len(lora_a_stacked), dim=-1)
        for output, lora_a, lora_b in zip(outputs, lora_a_stacked, lora_b_stacked, strict=True):
            shrunk = _multiply(bgmv_shrink, rows, lora_a, matrix_of_pair)
            if lora_a.shape[2] < lora_b.shape[3]:  # --fully-sharded-loras has cut A along its rank
                shrunk = tensor_model_parallel_all_gather(shrunk)
            output += _multiply(bgmv_expand, shrunk, lora_b, matrix_of_pair).view_as(output)
        return None, matrix_of_pair, None, None

    def add_lora_w2(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: tuple[Tensor],
        lora_b_stacked: tuple[Tensor],
        topk_weights: Tensor,
        _sorted_pairs: None,
        matrix_of_pair: Tensor,
        *_unused: Any,
        add_inputs: bool,
    ) -> None:
        """Add to y [tokens, top_k, hidden] the deltas of x [tokens * top_k, intermediate], times their weights."""
        assert add_inputs
        (lora_a,) = lora_a_stacked
        (lora_b,) = lora_b_stacked
        shrunk = _multiply(bgmv_shrink, x, lora_a, matrix_of_pair)
        outputs = lora_b.shape[2]
        if outputs < y.shape[2]:  # --fully-sharded-loras has cut B along its outputs
            shrunk = tensor_model_parallel_all_reduce(shrunk)
            y = y.split(outputs, dim=2)[get_tensor_model_parallel_rank()]
        y += _multiply(bgmv_expand, shrunk * topk_weights.view(-1, 1), lora_b, matrix_of_pair).view_as(y)


def _multiply(operation: Any, rows: Tensor, matrices: Tensor, matrix_of_pair: Tensor) -> Tensor:
    """FP32 [pairs, outputs]: each row by its one of `matrices` [adapters, experts, outputs, inputs], or 0 for -1."""
    matrices = matrices.flatten(0, 1)
    result = torch.zeros(len(rows), matrices.shape[1], dtype=torch.float32)
    for pairs in (matrix_of_pair >= 0).nonzero().flatten().split(_PAIRS_AT_ONCE):
        part = result[pairs]
        operation(rows[pairs], matrices, part, matrix_of_pair[pairs])
        result[pairs] = part
    return result
