"""LoRA on the experts: vLLM's own kernels compute the deltas, and `Fp4Experts` adds the first before it activates."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

from fp4_moe_kernels import Deltas, Fp4Experts
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.serving.vllm import internals


class AdaptedExperts(LoRAExpertsMixin):
    """vLLM gives it a `MoELoRAContext`, with the adapters' weights, if the layer is among LoRA's targets."""

    def batch_has_adapters(self) -> bool:
        """If not, the layer runs the kernels of a server without LoRA.

        vLLM's LoRA kernels return early on the same flag, which is on the host, so its CUDA graphs allow for it.
        """
        context = self._lora_context
        if context is None:
            return False
        has_other_ranks_tokens = context.local_token_lora_mapping is not None
        if has_other_ranks_tokens or envs.VLLM_BATCH_INVARIANT:  # the two sets of kernels round differently
            return True
        return not context.punica_wrapper.token_mapping_meta.no_lora_flag_cpu.item()

    def forward_with_adapters(
        self, experts: Fp4Experts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None
    ) -> Tensor:
        """`Fp4Experts.forward`, with each token's adapter."""
        context = self._lora_context
        tokens, top_k = topk_ids.shape
        gate_up_width = 2 * experts.intermediate if experts.gated else experts.intermediate
        inputs, output_weights = experts.move_weights_to_inputs(x, topk_weights.float().contiguous())
        common = {
            "topk_weights": output_weights,
            "num_tokens": tokens,
            "top_k_num": top_k,
            # vLLM chooses its tiles by the shapes of these.
            "w1": torch.empty(experts.num_experts, gate_up_width, experts.hidden, device="meta"),
            "w2": torch.empty(experts.num_experts, experts.hidden, experts.intermediate, device="meta"),
        }

        gate_up = x.new_zeros(tokens, top_k, gate_up_width)
        sorted_pairs, block_experts, padded_counts, adapter_of_token = self.apply_w13_lora(
            context, y=gate_up, x=inputs, topk_ids=topk_ids.contiguous(), expert_map=expert_map, **common
        )
        if internals.interleaves_gate_and_up(self.moe_config):
            gate_up = torch.cat([gate_up[..., 0::2], gate_up[..., 1::2]], dim=-1)
        deltas = Deltas(gate_up, activated=x.new_empty(tokens, top_k, experts.intermediate))
        output = experts.forward(x, topk_weights, topk_ids, expert_map, deltas)

        down = x.new_zeros(tokens, top_k, experts.hidden)
        self.apply_w2_lora(
            context,
            y=down,
            x=deltas.activated.flatten(0, 1),
            sorted_token_ids_lora=sorted_pairs,
            expert_ids_lora=block_experts,
            num_tokens_post_padded_lora=padded_counts,
            token_lora_mapping=adapter_of_token,
            **common,
        )
        return output.add_(down.sum(1))


def refuse_conflicts(config: Any, moe_config: Any, options: Options) -> None:
    """Settings under which the experts' adapters would be wrong. `config` is the `VllmConfig`."""
    num_ranks = moe_config.ep_size
    if moe_config.num_experts % num_ranks:
        conflict = f"{moe_config.num_experts} experts do not divide among {num_ranks} ranks"
        remedy = "Drop --enable-expert-parallel"
    elif moe_config.is_sequence_parallel:
        conflict = "the ranks of a tensor-parallel group would hold different tokens"
        remedy = "Use only two of --data-parallel-size, --tensor-parallel-size and --enable-expert-parallel"
    elif moe_config.pcp_size > 1:
        conflict = "context-parallel ranks do not tell each other their tokens' adapters"
        remedy = "Drop --prefill-context-parallel-size"
    elif options.dispatch != "auto":
        conflict = f'"dispatch": "{options.dispatch}" sends tokens quantized and without their adapters'
        remedy = "Drop that option"
    elif str(config.lora_config.lora_dtype).removeprefix("torch.") != str(moe_config.in_dtype).removeprefix("torch."):
        conflict = f"--lora-dtype is not the model's {moe_config.in_dtype}"
        remedy = "Drop that option"
    else:
        return
    raise InputError(
        f"fp4_moe cannot start with LoRA on the experts: {conflict}. "
        f"{remedy}, or leave the experts out of --lora-target-modules."
    )
