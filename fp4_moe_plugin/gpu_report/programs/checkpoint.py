"""A seeded random Qwen3-MoE checkpoint with NVFP4 experts, since no model can be downloaded.

vLLM's `--load-format dummy` would give each server other experts, so their answers could not be compared.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from fp4_moe_kernels import ExpertWeights
from fp4_moe_kernels.backends.reference import Linear
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_plugin.bench.shapes import Shape
from fp4_moe_plugin.bench.weights import MODELOPT, bench_weights, modelopt_tensors

_EXPERT_OUTPUT = 0.25  # about the RMS of what a layer's experts add
_ROUTER_GAIN = 2.0  # the last of the chosen experts gets little weight, so a near tie there matters little
_ATTENTION_GAIN = 0.1


@dataclass(frozen=True)
class RandomModel:
    shape: Shape
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int

    def __str__(self) -> str:
        shape = self.shape
        return (
            f"{self.layers} layers, each with {shape.experts} NVFP4 experts of {shape.hidden} x {shape.intermediate}, "
            f"top-{shape.top_k}; random weights"
        )


def write_checkpoint(model: RandomModel, folder: Path, device: torch.device, decoded: bool = False) -> None:
    """Writes the model in a new folder. With `decoded`, the same experts are stored in BF16.

    The embedding is four times the size of all the experts' outputs together. Wrong experts still change the answer
    plainly. With a smaller one, rounding flips later layers' routing until two correct servers disagree as much.
    """
    hidden = model.shape.hidden
    generator = torch.Generator(device).manual_seed(model.layers)  # the experts take the seeds below that

    def matrix(outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
        values = torch.randn(outputs, inputs, generator=generator, device=device)
        return (values * (gain / math.sqrt(inputs))).bfloat16()

    def ones(size: int) -> Tensor:
        return torch.ones(size, dtype=torch.bfloat16)

    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(_config(model, decoded)))
    embedding_rms = 4 * _EXPERT_OUTPUT * math.sqrt(model.layers)
    ends = {
        "model.embed_tokens.weight": matrix(model.vocabulary, hidden, gain=embedding_rms * math.sqrt(hidden)),
        "model.norm.weight": ones(hidden),
        "lm_head.weight": matrix(model.vocabulary, hidden),
    }
    _save(ends, folder / "ends.safetensors")
    for index in range(model.layers):
        tensors = {
            "input_layernorm.weight": ones(hidden),
            "self_attn.q_proj.weight": matrix(model.heads * model.head_size, hidden),
            "self_attn.k_proj.weight": matrix(model.kv_heads * model.head_size, hidden),
            "self_attn.v_proj.weight": matrix(model.kv_heads * model.head_size, hidden),
            "self_attn.o_proj.weight": matrix(hidden, model.heads * model.head_size, gain=_ATTENTION_GAIN),
            "self_attn.q_norm.weight": ones(model.head_size),
            "self_attn.k_norm.weight": ones(model.head_size),
            "post_attention_layernorm.weight": ones(hidden),
            "mlp.gate.weight": matrix(model.shape.experts, hidden, gain=_ROUTER_GAIN),
        }
        weights = bench_weights(model.shape, device, seed=index)
        experts = _decoded_tensors(weights) if decoded else dict(modelopt_tensors(weights))
        tensors |= {f"mlp.experts.{name}": tensor for name, tensor in experts.items()}
        named = {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}
        _save(named, folder / f"layer-{index:02}.safetensors")


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}, path)


def _decoded_tensors(weights: ExpertWeights) -> dict[str, Tensor]:
    tensors = {}
    for name, projection in weights.projections.items():
        linear = Linear(projection, FORMATS[weights.format], rounds_to_fp8=False, sum_type=torch.float32)
        for expert in range(weights.num_experts):
            values = linear.decode(expert) * projection.global_scales[expert]
            tensors[f"{expert}.{name}_proj.weight"] = values.bfloat16()
    return tensors


def _config(model: RandomModel, decoded: bool) -> dict[str, object]:
    config: dict[str, object] = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "vocab_size": model.vocabulary,
        "num_hidden_layers": model.layers,
        "hidden_size": model.shape.hidden,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "moe_intermediate_size": model.shape.intermediate,
        "num_experts": model.shape.experts,
        "num_experts_per_tok": model.shape.top_k,
        "norm_topk_prob": True,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
    }
    if not decoded:
        config["quantization_config"] = MODELOPT | {"ignore": ["lm_head", "*self_attn*", "*mlp.gate"]}
    return config
