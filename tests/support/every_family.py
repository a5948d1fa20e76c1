"""A tiny model of every MoE family that Transformers has, made by shrinking the family's default config."""

import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from support.families import add_tokenizer

EXPERTS, LAYERS = 4, 4
# A setting whose name matches gets the size beside it. The first match counts.
SIZES = {
    r"^(num_hidden_layers|num_layers|n_layers|num_decoder_layers|(en|de)coder_layers)$": LAYERS,
    r"^depth$": 1,
    r"shared_experts?$": 1,
    r"experts_per_tok|top_?k_experts|^moe_(top_?)?k$": 2,
    r"^(n_routed|num_local|num|moe_num)_experts$": EXPERTS,
    r"^(n_group|topk_group|num_expert_group|n_groups|first_k_dense_replace|num_dense_layers)$": 1,
    r"^(num_nextn_predict_layers|num_mtp_\w+|mtp_num_\w+)$": 0,
    r"vocab_size|^max_position_embeddings$": 256,
    r"intermediate|ffn_(hidden_size|dim)|^d_ff$|expert_dim": 32,
    r"hidden_size$|^d_model$|lora_rank$|^embed_dim$": 128,
    r"heads$": 4,
}
# What shrinking by name does not get right.
_ROUTING = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "n_shared_experts": 1}
_GEMMA = {"num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": 32}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
SPECIAL = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": _ROUTING | {"mlp_layer_types": ["dense"] + ["sparse"] * 3}},
    "diffusion_gemma": {"text_config": _GEMMA},
    "dots3_note": {"head_dim": 192},
    "dots1": _ROUTING,
    "ernie4_5_vl_moe": {
        "text_config": {"moe_intermediate_size": [64, 32], "rope_parameters": {"mrope_section": [6, 6, 4]}}
    },
    "gemma4": {"text_config": _GEMMA | {"enable_moe_block": True}},
    "gpt_oss": {"swiglu_alpha": 1.2, "swiglu_limit": 4.0},
    "hunyuan_v1_moe": {"head_dim": 32},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [3], "kv_source_layers": [0, 1, 2, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mistral_large4": {"text_config": {"kv_source_layers": [0, 1, 2, 3]}},
    "muse_spark": {"audio_config": {"hidden_sizes": [32] * 4}},
    "qwen4_exp": _INDEXER,
    "qwen4_moe": _INDEXER,
    "zaya": {"num_experts_per_tok": 1},
}


def moe_families():
    """One model type for each of Transformers' modules that has experts, and the class that it is published as."""
    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    )
    root = Path(transformers.__file__).parent / "models"
    modules = {
        path.parent.name
        for path in root.glob("*/modeling_*.py")
        if re.search(r"(?m)^class \w+Experts\(", path.read_text())
    }
    families = {}
    for table in tables:
        for model_type, class_name in table.items():
            if model_type_to_module_name(model_type) in modules:
                families.setdefault(model_type_to_module_name(model_type), class_name)
    assert families.keys() == modules
    return dict(sorted(families.items()))


def shrunk(settings):
    layers = settings.get("num_hidden_layers")
    result = {}
    for key, value in settings.items():
        size = next((size for pattern, size in SIZES.items() if re.search(pattern, str(key))), None)
        if key == "per_layer_config":
            value = {}
        elif isinstance(value, dict):
            value = shrunk(value)
        elif isinstance(value, list) and layers and len(value) == layers:
            value = value[: LAYERS - 1] + value[-1:]
        elif size is not None and type(value) is int and value:
            value = size
        elif str(key).endswith("_token_id") and type(value) is int:
            value %= 256
        result[key] = value
    return result


def merged(settings, changes):
    nested = {k: merged(settings[k], v) for k, v in changes.items() if isinstance(settings.get(k), dict) and v}
    return settings | changes | nested


def make_shrunk(folder, family, class_name):
    model_class = getattr(transformers, class_name)
    settings = merged(shrunk(model_class.config_class().to_dict()), SPECIAL.get(family, {}))
    config = model_class.config_class.from_dict(settings)
    with torch.device("meta"):
        outline = model_class._from_config(config)
    largest = max(outline.named_parameters(), key=lambda item: item[1].numel())
    assert outline.num_parameters() < 30e6, f"{largest[0]} is {largest[1].shape}"
    torch.manual_seed(0)
    model = model_class._from_config(config, experts_implementation="eager").bfloat16().eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if ".experts." in name or not parameter.isfinite().all():  # some start at zero, and some are left unset
            parameter.copy_(torch.randint(-1, 2, parameter.shape) / 8)  # four bits hold these exactly
    model.save_pretrained(folder)
    add_tokenizer(folder)
    return model
