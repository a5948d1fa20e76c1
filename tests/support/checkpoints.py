"""Tiny checkpoints in each dialect, written by hand so that they owe nothing to the converter."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from fp4_moe_kernels import ExpertWeights
from support import oracle
from support.cases import make_weights

HIDDEN, INTERMEDIATE, EXPERTS, LAYERS = 128, 96, 8, 2
BASE = {
    "vocab_size": 256,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
    "dtype": "bfloat16",
}
MOE = {"num_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE}
ARCHITECTURES = {
    "qwen2_moe": ("Qwen2MoeForCausalLM", MOE | {"shared_expert_intermediate_size": 64}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", MOE | {"norm_topk_prob": True}),
    "gpt_oss": ("GptOssForCausalLM", {"num_local_experts": EXPERTS, "sliding_window": 8}),
}
DIALECTS = {
    "modelopt": "nvfp4",
    "compressed-tensors-nvfp4": "nvfp4",
    "compressed-tensors-mxfp4": "mxfp4",
    "gpt-oss": "mxfp4",
    "quark-nvfp4": "nvfp4",
    "quark-mxfp4": "mxfp4",
    "deepseek": "mxfp4",
    "auto-round": "mxfp4",
}
NOT_EXPERTS = ["lm_head", "*self_attn*", "*shared_expert*", "*mlp.gate"]
ATTENTION = [f"model.layers.{index}.self_attn.{letter}_proj" for index in range(LAYERS) for letter in "qkvo"]
ROUTERS = [f"model.layers.{index}.mlp.gate" for index in range(LAYERS)]


@dataclass(frozen=True)
class Tiny:
    """`twin` holds the same model with its experts decoded to FP32."""

    folder: Path
    twin: Path
    weights: list[ExpertWeights]


def save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def load(folder):
    tensors = {name: t.clone() for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    return json.loads((folder / "config.json").read_text()), tensors


def edited(source, folder, tensors=None, **config):
    """A copy with some tensors and settings replaced. None removes one."""
    old_config, old_tensors = load(source)
    keep = lambda items: {key: value for key, value in items.items() if value is not None}  # noqa: E731
    return save(folder, keep(old_config | config), keep(old_tensors | (tensors or {})))


def quantization_config(dialect):
    if dialect == "modelopt":
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": NOT_EXPERTS}
    if dialect == "gpt-oss":
        return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    if dialect == "deepseek":
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "store_dtype": "mxfp4",
            "weight_block_size": [128, 128],
            "ignored_layers": ATTENTION,
        }
    if dialect == "auto-round":
        return {
            "quant_method": "auto-round",
            "packing_format": "auto_round:llm_compressor",
            "data_type": "mx_fp",
            "bits": 4,
            "act_bits": 4,
            "group_size": 32,
            "sym": True,
            "extra_config": {name: {"bits": 16, "data_type": "float"} for name in ATTENTION + ROUTERS},
        }
    is_nvfp4 = DIALECTS[dialect] == "nvfp4"
    if dialect.startswith("quark"):

        def quantizer(dynamic):
            first = {
                "dtype": "fp4",
                "qscheme": "per_group",
                "is_dynamic": dynamic,
                "group_size": 16 if is_nvfp4 else 32,
            }
            second = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
            return [first, second] if is_nvfp4 else first | {"scale_format": "e8m0"}

        return {
            "quant_method": "quark",
            "export": {"kv_cache_group": [], "pack_method": "reorder"},
            "exclude": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
            "global_quant_config": {"weight": quantizer(False), "input_tensors": quantizer(True)},
            "layer_quant_config": {},
            "layer_type_quant_config": {},
        }
    floats = {"num_bits": 4, "type": "float", "symmetric": True}
    floats |= {"strategy": "tensor_group", "group_size": 16} if is_nvfp4 else {"strategy": "group", "group_size": 32}
    inputs = floats | {"dynamic": "local" if is_nvfp4 else True}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{DIALECTS[dialect]}-pack-quantized",
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_expert.*", "re:.*mlp.gate$"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": floats, "input_activations": inputs}},
    }


def expert_tensors(dialect, layer, weights):
    if dialect == "gpt-oss":
        return {
            f"{layer}.{stored}_{suffix}": tensor.unflatten(2, (-1, 16)) if suffix == "blocks" else tensor
            for stored, parts in (("gate_up_proj", (weights.gate, weights.up)), ("down_proj", (weights.down,)))
            for suffix, field in (("blocks", "codes"), ("scales", "scales"), ("bias", "bias"))
            for tensor in [torch.stack([getattr(part, field) for part in parts], 2).flatten(1, 2)]
        }
    tensors = {}
    for name, part in weights.projections.items():
        for expert in range(weights.num_experts):
            codes, scales, outer = part.codes[expert], part.scales[expert], part.global_scales[expert]
            # Expert 0 was calibrated on the widest range.
            input_scale = weights.input_scales[int(name == "down")] * (1 + expert)
            scales = scales.view(torch.float8_e4m3fn) if weights.format == "nvfp4" else scales
            entry = {"weight": codes, "weight_scale": scales}
            if dialect == "deepseek":
                entry = {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}
            elif dialect.startswith("compressed") or dialect == "auto-round":
                entry = {"weight_packed": codes, "weight_scale": scales}
                if weights.format == "nvfp4":
                    entry |= {"weight_global_scale": 1 / outer[None], "input_global_scale": input_scale[None]}
            elif weights.format == "nvfp4":
                entry |= {"weight_scale_2": outer, "input_scale" + "_2" * (dialect != "modelopt"): 1 / input_scale}
            if part.bias is not None:
                entry["bias"] = part.bias[expert]
            tensors |= {f"{layer}.{expert}.{name}_proj.{suffix}": tensor for suffix, tensor in entry.items()}
    return tensors


def dense_tensors(model_type, layer, weights):
    dense = {name: oracle.dense(part, weights.format).float() for name, part in weights.projections.items()}
    if model_type != "gpt_oss":
        return {f"{layer}.{e}.{name}_proj.weight": w for name, stack in dense.items() for e, w in enumerate(stack)}
    return {
        f"{layer}.gate_up_proj": torch.stack([dense["gate"], dense["up"]], 2).flatten(1, 2).mT,
        f"{layer}.gate_up_proj_bias": torch.stack([weights.gate.bias, weights.up.bias], 2).flatten(1),
        f"{layer}.down_proj": dense["down"].mT,
        f"{layer}.down_proj_bias": weights.down.bias,
    }


def make_tiny(root, dialect, model_type=None, seed=0, bias=False, intermediate=INTERMEDIATE):
    model_type = model_type or ("gpt_oss" if dialect == "gpt-oss" else "qwen3_moe")
    architecture, sizes = ARCHITECTURES[model_type]
    sizes = {key: intermediate if value == INTERMEDIATE else value for key, value in (BASE | sizes).items()}
    config = transformers.AutoConfig.for_model(model_type, architectures=[architecture], **sizes)
    torch.manual_seed(0)
    state = transformers.AutoModelForCausalLM.from_config(config).bfloat16().state_dict()
    packed = {name: tensor for name, tensor in state.items() if ".experts." not in name}
    dense, layers = dict(packed), []
    for index in range(LAYERS):
        biases = torch.bfloat16 if bias or model_type == "gpt_oss" else None
        layers.append(make_weights(DIALECTS[dialect], EXPERTS, HIDDEN, intermediate, seed=seed + index, bias=biases))
        packed |= expert_tensors(dialect, f"model.layers.{index}.mlp.experts", layers[-1])
        dense |= dense_tensors(model_type, f"model.layers.{index}.mlp.experts", layers[-1])
    settings = config.to_dict()
    folder = save(root / dialect, settings | {"quantization_config": quantization_config(dialect)}, packed)
    return Tiny(folder, save(root / f"{dialect}-decoded", settings, dense), layers)
