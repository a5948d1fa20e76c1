"""A tiny unquantized model of each family, saved by Transformers under the family's published tensor names."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.checkpoints import BASE, HIDDEN

E, I = 8, 64  # noqa: E741
MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
    "head_dim": 16,
}
ROUTED = {"n_routed_experts": E, "moe_intermediate_size": I, "n_group": 1, "topk_group": 1}
FAMILIES = {
    "qwen3_moe": {"num_experts": E, "moe_intermediate_size": I},
    "qwen3_5_moe_text": {
        "num_experts": E,
        "moe_intermediate_size": I,
        "shared_expert_intermediate_size": I,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "mixtral": {"num_local_experts": E, "intermediate_size": I},
    "deepseek_v3": ROUTED | MLA | {"topk_method": "noaux_tc", "first_k_dense_replace": 1, "num_hidden_layers": 3},
    "glm4_moe": ROUTED | {"first_k_dense_replace": 1, "num_hidden_layers": 3},
    "kimi_linear": MLA
    | {
        "num_experts": E,
        "moe_intermediate_size": I,
        "num_experts_per_token": 2,
        "q_lora_rank": None,
        "first_k_dense_replace": 0,
        "pad_token_id": 0,
        "mla_use_nope": True,
        "linear_attn_config": {
            "kda_layers": [1, 2],
            "full_attn_layers": [],
            "head_dim": 32,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
        },
    },
    "minimax_m2": {
        "num_local_experts": E,
        "intermediate_size": I,
        "rotary_dim": 32,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "nemotron_h": ROUTED
    | {
        "layers_block_type": ["attention", "moe", "mamba", "moe"],
        "num_hidden_layers": 4,
        "moe_latent_size": 96,
        "moe_shared_expert_intermediate_size": I,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 16,
    },
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": E,
        "top_k_experts": 2,
        "moe_intermediate_size": I,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 256,
    },
    "llama4_text": {
        "num_local_experts": E,
        "intermediate_size": I,
        "intermediate_size_mlp": I,
        "num_experts_per_tok": 1,
    },
    "gpt_oss": {"num_local_experts": E, "intermediate_size": HIDDEN},
    "granitemoe": {"num_local_experts": E, "intermediate_size": I},
}


def make_family(folder, family):
    """The model, after saving it with a byte-level tokenizer."""
    config = transformers.AutoConfig.for_model(
        family, **BASE | {"bos_token_id": 1, "eos_token_id": 2} | FAMILIES[family]
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").bfloat16().eval()
    for name, parameter in model.named_parameters():
        if ".experts." in name or ".router." in name or ".gate." in name:  # some families start these at zero
            torch.nn.init.normal_(parameter, std=0.08)
    model.save_pretrained(folder)
    add_tokenizer(folder)
    return model.requires_grad_(False)


def add_tokenizer(folder):
    vocabulary = {character: i for i, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "TokenizersBackend", "eos_token": "#"})
    )


def experts_of(model):
    """By layer, functions of (x, topk_weights, topk_ids) that run Transformers' own experts in FP32."""

    def wrap(module):
        def run(x, weights, ids):
            if type(module).__name__ != "Llama4TextExperts":
                return module.float()(x.float(), ids.long(), weights)
            scores = torch.zeros(len(x), E).scatter(1, ids.long(), weights)
            return module.float()((scores.T[..., None] * x).flatten(0, 1)).view(E, len(x), -1).sum(0)

        return run

    return {
        int(name.split(".")[2]): wrap(module) for name, module in model.named_modules() if name.endswith(".experts")
    }
