"""Each encoding and layout of a source converts to the same bytes as its exact values in floats."""

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from fp4_moe_plugin import load_experts
from support.cases import make_batch
from support.checkpoints import edited, load, save
from support.engine import pack_as_vllm, run_layers

pytestmark = pytest.mark.xdist_group("engine")
FP8 = {"quant_method": "fp8"}
TENSORS = {"quant_method": "compressed-tensors"}


def scales_for(matrix, rows, columns):
    """One for each block, all different; and the same, spread over the matrix."""
    counts = [-(size // -step) for size, step in zip(matrix.shape, (rows, columns), strict=True)]
    scales = (4 + torch.randint(0, 60, counts, generator=torch.Generator().manual_seed(len(matrix)))) / 1024
    return scales, scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(matrix), : matrix.shape[1]]


def eight_bits(rows, columns, suffix="weight_scale", store=lambda s: s, dtype=torch.float8_e4m3fn, **extras):
    def encode(matrix):
        scales, spread = scales_for(matrix, rows, columns)
        codes = (matrix / spread).to(dtype)
        return {"weight": codes, suffix: store(scales), **extras}, codes.float() * spread

    return encode


def mxfp8(matrix):
    exponents = torch.randint(
        118, 122, (len(matrix), matrix.shape[1] // 32), generator=torch.Generator().manual_seed(0)
    )
    spread = (2.0 ** (exponents - 127)).repeat_interleave(32, 1)
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": exponents.to(torch.uint8)}, codes.float() * spread


def packed_integers(bits, asymmetric=False, reordered=False):
    def encode(matrix):
        generator = torch.Generator().manual_seed(0)
        scales, _ = scales_for(matrix, 1, 32)
        order = torch.randperm(matrix.shape[1], generator=generator) if reordered else torch.arange(matrix.shape[1])
        groups = order // 32
        zeros = torch.randint(-3, 4, scales.shape, generator=generator, dtype=torch.int8) * asymmetric
        codes = (matrix / scales[:, groups]).round().clamp(-8, 7).to(torch.int8)
        parts = {"weight_packed": pack_to_int32(codes, bits), "weight_scale": scales.bfloat16()}
        parts["weight_shape"] = torch.tensor(matrix.shape)
        if asymmetric:
            parts["weight_zero_point"] = pack_to_int32(zeros, bits, packed_dim=0)
        if reordered:
            parts["weight_g_idx"] = groups.int()
        return parts, (codes - zeros[:, groups]) * scales[:, groups]

    return encode


ONE = torch.tensor(1.0)
ENCODINGS = {
    "per tensor": (FP8, eight_bits(999, 999, store=torch.squeeze, input_scale=ONE)),
    "per row": ({"quant_method": "fbgemm_fp8"}, eight_bits(1, 999, input_scale_ub=ONE)),
    "per row, flat": ({"quant_method": "quark"}, eight_bits(1, 999, store=torch.flatten, dtype=torch.float8_e4m3fnuz)),
    "per group": (TENSORS, eight_bits(1, 32, dtype=torch.float8_e5m2)),
    "blocks in config groups": (
        TENSORS | {"config_groups": {"0": {"weights": {"block_structure": [48, 48]}}}},
        eight_bits(48, 48),
    ),
    "modelopt blocks": ({"quant_method": "modelopt"}, eight_bits(32, 32, store=lambda s: s[:, None, :, None])),
    "mistral": (FP8, eight_bits(999, 999, "weight_scale_inv", torch.squeeze, activation_scale=ONE)),
    "mxfp8": ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, mxfp8),
    "int8": (TENSORS, eight_bits(1, 999, dtype=torch.int8)),
    "int4": (TENSORS, packed_integers(4)),
    "int4 with zero points and an order": (TENSORS, packed_integers(4, asymmetric=True, reordered=True)),
    "packed int8": (TENSORS, packed_integers(8, asymmetric=True)),
}


def assert_converts_as(cli, tmp_path, encoded, exact):
    results = []
    for name, folder in (("a", encoded), ("b", exact)):
        assert cli("convert", folder, tmp_path / name, "--method", "rtn")[1] is None
        results.append({name: t.reshape(-1).view(torch.uint8) for name, t in load(tmp_path / name)[1].items()})
    assert results[0].keys() == results[1].keys()
    assert all(torch.equal(tensor, results[1][name]) for name, tensor in results[0].items())


def encoded_and_exact(source, tmp_path, quantization, encode):
    encoded, exact = {}, {}
    for name, matrix in load(source)[1].items():
        if name.endswith("_proj.weight"):
            parts, values = encode(matrix.float())
            encoded |= {name: None} | {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
            exact[name] = values if ".experts." in name else values.bfloat16()
    folder = edited(source, tmp_path / "encoded", encoded, quantization_config=quantization)
    return folder, edited(source, tmp_path / "exact", exact)


@pytest.mark.parametrize("encoding", list(ENCODINGS))
def test_an_encoding(cli, source, tmp_path, encoding):
    assert_converts_as(cli, tmp_path, *encoded_and_exact(source, tmp_path, *ENCODINGS[encoding]))


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_integers_as_vllm_packs_them(cli, engine, source, tmp_path, method):
    def encode(matrix):
        generator = torch.Generator().manual_seed(0)
        scales, spread = scales_for(matrix, 1, 32)
        codes = torch.randint(0, 16, matrix.shape, generator=generator)
        zeros = torch.randint(1, 16, scales.shape, generator=generator)
        words, zero_words = engine(pack_as_vllm, method, codes.T.tolist(), zeros.T.tolist())
        parts = {"qweight": torch.tensor(words).int(), "qzeros": torch.tensor(zero_words).int()}
        return parts | {"scales": scales.T.half()}, (codes - zeros.repeat_interleave(32, 1)) * spread

    assert_converts_as(cli, tmp_path, *encoded_and_exact(source, tmp_path, {"quant_method": method}, encode))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scale", ["one", "each expert", "each half", "each row", "each row, flat", "blocks"])
def test_stacked_fp8(cli, tmp_path, transposed, scale):
    generator = torch.Generator().manual_seed(0)
    encoded, exact = {}, {}
    for stored, shape in (("gate_up_proj", (3, 64, 64)), ("down_proj", (3, 64, 32))):
        codes = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
        counts = {"one": (1, 1, 1), "each expert": (3, 1, 1), "each half": (3, 2, 1), "blocks": (3, 4, shape[2] // 16)}
        scales = spread = torch.rand(counts.get(scale, (3, 64, 1)), generator=generator)
        for axis, size in enumerate(shape):
            spread = spread.repeat_interleave(size // spread.shape[axis], axis)
        name = f"model.layers.0.mlp.experts.{stored}"
        exact[name] = codes.float() * spread
        encoded[name] = codes.mT if transposed else codes
        scales = scales.mT if transposed else scales
        encoded[f"{name}_scale_inv"] = scales if scale in ("blocks", "each row") else scales.squeeze()
    config = {"num_experts": 3}
    folder = save(tmp_path / "encoded", config | {"quantization_config": FP8}, encoded)
    assert_converts_as(cli, tmp_path, folder, save(tmp_path / "exact", config, exact))


@pytest.mark.parametrize(
    ("quantization", "encode", "message"),
    [
        ({"quant_method": "bitsandbytes"}, eight_bits(1, 999), "bitsandbytes, which fp4_moe cannot read"),
        ({"quant_method": "w4afp8"}, eight_bits(1, 999), "w4afp8, which fp4_moe cannot read"),
        ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, eight_bits(1, 999), "gptq (gptq_v2), which"),
        (FP8, eight_bits(1, 999, pre_quant_scale=ONE), "pre_quant_scale"),
    ],
)
def test_what_cannot_be_decoded_is_refused_before_anything_is_written(
    cli, source, tmp_path, quantization, encode, message
):
    _, error = cli("convert", encoded_and_exact(source, tmp_path, quantization, encode)[0], tmp_path / "out")
    assert message in error and "again" not in error and not (tmp_path / "out").exists()


def as_step(config, tensors):
    """A tiny Qwen3-MoE under Step-3.5's names, whose experts are stacked with each projection apart."""
    result = {}
    for name, tensor in tensors.items():
        if ".experts.0." in name:
            stack = [tensors[name.replace(".experts.0.", f".experts.{expert}.")] for expert in range(8)]
            result[name.replace(".mlp.experts.0.", ".moe.")] = torch.stack(stack)
        elif ".experts." not in name:
            result[name.replace(".mlp.", ".moe.")] = tensor
    for index in range(2):
        result[f"model.layers.{index}.moe.router_bias"] = torch.zeros(8)
        for projection, shape in (("gate", (32, 128)), ("up", (32, 128)), ("down", (128, 32))):
            result[f"model.layers.{index}.share_expert.{projection}_proj.weight"] = torch.zeros(shape).bfloat16()
    kept = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "head_dim", "dtype")
    settings = {key: config[key] for key in (*kept, "moe_intermediate_size")}
    settings |= {"model_type": "step3p5", "architectures": ["Step3p5ForCausalLM"], "num_attention_groups": 2}
    settings |= {"moe_num_experts": 8, "moe_top_k": 2, "share_expert_dim": 32, "moe_layers_enum": "0,1"}
    settings |= {
        "use_moe_router_bias": True,
        "need_fp32_gate": True,
        "norm_expert_weight": True,
        "layer_types": ["full_attention"] * 2,
    }
    if quantization := config.get("quantization_config"):
        settings["quantization_config"] = quantization | {
            "ignore": ["lm_head", "*self_attn*", "*share_expert*", "*.gate"]
        }
    return settings, result


def test_step_3_5(cli, engine, tiny, tmp_path):
    model = tiny("modelopt")
    batch = make_batch(model.weights[1], 3)
    fp4 = save(tmp_path / "fp4", *as_step(*load(model.folder)))
    want = load_experts(model.folder, 1)(*batch)
    assert cli("check", fp4)[1] is None
    assert torch.equal(load_experts(fp4, 1)(*batch), want)
    assert torch.equal(engine(run_layers, fp4, batch)[1], want)

    assert cli("convert", save(tmp_path / "source", *as_step(*load(model.twin))), tmp_path / "out")[1] is None
    cli("convert", model.twin, tmp_path / "plain")
    want = load_experts(tmp_path / "plain", 1)(*batch)
    assert torch.equal(load_experts(tmp_path / "out", 1)(*batch), want)
    assert torch.equal(engine(run_layers, tmp_path / "out", batch)[1], want)
