"""`load_experts`, and the dialect logic that it shares with the vLLM method."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_kernels import SWIGLU, SWIGLU_OAI, Activation, Fp4Experts
from fp4_moe_kernels.target import Target
from fp4_moe_plugin import load_experts
from fp4_moe_plugin.checkpoint.config import declaration_of
from fp4_moe_plugin.checkpoint.dialects.base import Scheme
from fp4_moe_plugin.checkpoint.families import known_activation
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.checkpoint.names import Stacking, parse
from fp4_moe_plugin.errors import CheckpointError
from fp4_moe_plugin.loading.collector import Collector
from fp4_moe_plugin.loading.options import choose_activations
from fp4_moe_plugin.loading.share import Share
from support import oracle
from support.cases import make_batch, make_weights
from support.checkpoints import DIALECTS, edited, expert_tensors, load, quantization_config

LAYER = "model.layers.0.mlp.experts"
MOE = {"num_experts": 8}


@pytest.mark.parametrize("dialect", list(DIALECTS))
def test_every_dialect(tiny, dialect):
    model = tiny(dialect)
    experts, batch = load_experts(model.folder, layer=1), make_batch(model.weights[1], 6)
    assert experts.activations == {"gpt-oss": "bf16", "deepseek": "fp8"}.get(dialect, DIALECTS[dialect])
    activation = SWIGLU_OAI if dialect == "gpt-oss" else SWIGLU
    oracle.assert_rows_close(experts(*batch), oracle.moe(model.weights[1], experts.activations, *batch, activation))


def test_the_triton_backend(tiny, device):
    model = tiny("modelopt")
    experts = load_experts(str(model.folder), layer=0, activations="bf16", backend="triton", device=device)
    batch = make_batch(model.weights[0], 3)
    assert isinstance(experts, torch.nn.Module) and experts.kernel != "torch"
    got = experts(*(tensor.to(device) for tensor in batch))
    oracle.assert_rows_close(got, oracle.moe(model.weights[0], "bf16", *batch), 0.006)


def test_it_needs_neither_vllm_nor_transformers(tiny):
    code = f"import sys, fp4_moe_plugin as p; p.load_experts({str(tiny('modelopt').folder)!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in modules and not {"vllm", "transformers"} & set(modules)


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors-nvfp4", "quark-nvfp4"])
def test_input_scales_matter_only_to_static_activations(tiny, tmp_path, dialect):
    model = tiny(dialect)
    batch = make_batch(model.weights[0], 4)
    names = [name for name in load(model.folder)[1] if ".input_" in name and LAYER in name]
    got = load_experts(model.folder, activations="nvfp4_static")(*batch)
    oracle.assert_rows_close(got, oracle.moe(model.weights[0], "nvfp4_static", *batch))
    want = load_experts(model.folder, activations="nvfp4")(*batch)
    one = next(name for name in names if ".5.up" in name)
    for change in ({one: None}, {one: torch.tensor(torch.nan)}, dict.fromkeys(names)):
        folder = edited(model.folder, tmp_path, change)
        assert torch.equal(load_experts(folder, activations="nvfp4")(*batch), want)
        with pytest.raises(CheckpointError, match=rf"(?s){one if len(change) == 1 else LAYER}.*nvfp4 needs none"):
            load_experts(folder, activations="nvfp4_static")


def test_the_tensors_decide_where_the_config_is_wrong(tiny, tmp_path):
    model = tiny("compressed-tensors-mxfp4")
    folder = edited(model.folder, tmp_path, quantization_config=quantization_config("modelopt"))
    batch = make_batch(model.weights[0], 2)
    experts = load_experts(folder, activations="bf16")
    assert experts.weight_format == "mxfp4"
    oracle.assert_rows_close(experts(*batch), oracle.moe(model.weights[0], "bf16", *batch))


def collect(weights, tensors, share, static=False):
    layout = LayerLayout(LAYER, weights.num_experts, weights.hidden, weights.intermediate)
    collector = Collector(layout, declaration_of(MOE, quantization_config("modelopt")), torch.device("cpu"), share)
    for name, tensor in tensors.items():
        collector.add_stored(name, parse(name), tensor, Stacking())
    return collector.finish(static)


@given(
    intermediate=st.sampled_from([1856, 2880, 704, 640, 48, 32]),
    ranks=st.sampled_from([2, 4, 8]),
    format=st.sampled_from(["nvfp4", "mxfp4"]),
)
def test_tensor_parallel_ranks_split_on_whole_blocks_and_sum_to_one(intermediate, ranks, format):
    weights = make_weights("nvfp4" if intermediate % 32 else format, 2, 32, intermediate, bias=torch.float32)
    tensors = expert_tensors(f"compressed-tensors-{weights.format}", LAYER, weights)
    batch = make_batch(weights, 3, dtype=torch.float32)
    shares = [collect(weights, tensors, Share(range(2), rank, ranks)) for rank in range(ranks)]
    assert shares[0].intermediate < intermediate / ranks + 32
    oracle.assert_rows_close(sum(Fp4Experts(share)(*batch) for share in shares), Fp4Experts(weights)(*batch), 1e-5)


def test_an_expert_parallel_rank_needs_only_its_own_weights_but_all_input_scales():
    weights = make_weights(experts=4)
    tensors = expert_tensors("modelopt", LAYER, weights)
    mine = {name: t for name, t in tensors.items() if parse(name).expert in (1, 3) or "input" in name}
    share = collect(weights, mine, Share([-1, 0, -1, 1, -1, 2]), static=True)  # expert 1 has a spare copy
    assert torch.equal(share.down.codes, weights.down.codes[[1, 3, 1]])
    torch.testing.assert_close(share.input_scales, weights.input_scales)


def test_a_model_cannot_lose_all_its_gates_or_its_last_expert_unnoticed(tiny, tmp_path):
    source = tiny("modelopt").folder
    for lost, named in ((".gate_proj.", "0.gate_proj.weight"), (".experts.7.", "7.gate_proj.weight")):
        with pytest.raises(CheckpointError, match=f"{LAYER}.{named} is missing"):
            load_experts(edited(source, tmp_path, {name: None for name in load(source)[1] if lost in name}))
    with pytest.raises(CheckpointError, match=r"Layer 2 has no routed experts\. These have: 0, 1"):
        load_experts(source, layer=2)


def test_batch_invariance_follows_vllms_switch(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model = tiny("modelopt")
    experts, batch = load_experts(model.folder), make_batch(model.weights[0], 258)
    whole = experts(*batch)
    assert all(torch.equal(experts(*(t[i : i + 1] for t in batch))[0], whole[i]) for i in range(0, 258, 16))


FP4 = {"num_bits": 4, "type": "float", "group_size": 16}
LAYERS = {
    "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"},
    "model.layers.10.mlp.experts.0.w1": {"quant_algo": "nvfp4"},
    "model.layers.1.mlp.shared_experts.up_proj": {"quant_algo": "NVFP4"},
}


@pytest.mark.parametrize(
    ("model", "quantization", "want"),
    [
        ({}, {"quantization": {"quant_algo": "NVFP4"}}, ("modelopt", "nvfp4", "nvfp4")),
        ({}, {"quant_algo": "NVFP4", "config_groups": {"0": {"weights": FP4}}}, ("modelopt", "nvfp4", "bf16")),
        (
            {},
            {"quantized_layers": LAYERS, "config_groups": {"0": {"input_activations": FP4}}},
            ("modelopt", "nvfp4", "bf16"),
        ),
        ({"expert_dtype": "fp4"}, {"quant_method": "fp8"}, ("deepseek", "mxfp4", "fp8")),
        ({"expert_dtype": "fp4"}, {"quant_method": "fp8", "moe_quant_algo": "NVFP4"}, ("modelopt", "nvfp4", "nvfp4")),
        ({"model_type": "deepseek_v4"}, {"quant_method": "fp8"}, ("deepseek", "mxfp4", "fp8")),
        ({}, {"quant_method": "fp8", "expert_dtype": "fp4"}, ("deepseek", "mxfp4", "fp8")),
        ({}, {"quant_method": "fp8", "routed_experts_quant_method": "mxfp4"}, ("deepseek", "mxfp4", "fp8")),
        ({}, {"quant_method": "auto-round", "data_type": "mx_fp", "bits": 4}, ("auto-round", "mxfp4", "bf16")),
        ({}, {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}, ("modelopt", "nvfp4", "nvfp4")),
        ({"fp4_moe": {"activations": "fp8"}}, {"quant_method": "MXFP4"}, ("gpt-oss", "mxfp4", "fp8")),
        (
            {},
            {
                "quant_method": "compressed_tensors",
                "config_groups": {
                    "attention": {"targets": ["Linear"], "weights": FP4, "input_activations": FP4},
                    "experts": {"targets": ["re:.*experts.*"], "weights": FP4 | {"group_size": 32}},
                },
            },
            ("compressed-tensors", "mxfp4", "bf16"),
        ),
    ],
)
def test_configs_that_mislead(model, quantization, want):
    declaration = declaration_of(MOE | model, quantization)
    assert (declaration.dialect.name, *vars(declaration.scheme("language_model.layers.1.mlp.experts")).values()) == want


def test_layers_of_a_mixed_checkpoint_are_told_apart():
    declaration = declaration_of(MOE, {"quantized_layers": LAYERS})
    assert [declaration.scheme(f"model.layers.{i}.mlp.experts").activations for i in (1, 10)] == ["bf16", "nvfp4"]


def test_rotations_at_run_time_are_refused():
    rotation = {"config_groups": {"R4": {"apply": [{"targets": ["re:.*down_proj$"], "location": "input"}]}}}
    with pytest.raises(CheckpointError, match="R4"):
        declaration_of(MOE, quantization_config("compressed-tensors-nvfp4") | {"transform_config": rotation})


def test_activations_of_families_that_only_vllm_has_code_for():
    situ = {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    kimi = {"model_type": "kimi_k3", "text_config": situ | {"model_type": "kimi_linear"}}
    assert known_activation(kimi, 0) == Activation("situ", gate_cap=4.0, up_cap=25.0)
    assert known_activation({"model_type": "deepseek_v41", "swiglu_limit": 10.0}, 0) == Activation(limit=10.0)
    step = {"model_type": "step3p5", "swiglu_limits": [0, 7]}
    assert [known_activation(step, layer) for layer in range(3)] == [SWIGLU, Activation("silu_step", limit=7.0), SWIGLU]


def test_an_unknown_familys_activation_is_not_guessed(tiny, tmp_path):
    model = tiny("modelopt")
    folder = edited(model.folder, tmp_path, model_type="novel_moe", architectures=["NovelForCausalLM"])
    with pytest.raises(CheckpointError, match=r"activation of .* cannot be told"):
        load_experts(folder)
    batch = make_batch(model.weights[0], 2)
    assert torch.equal(load_experts(folder, activation=SWIGLU)(*batch), load_experts(model.folder)(*batch))


def test_a_setting_that_the_familys_code_ignores_is_ignored(tiny, tmp_path):
    model = tiny("modelopt")
    batch = make_batch(model.weights[0], 2)
    folder = edited(model.folder, tmp_path, swiglu_limit=0.1, hidden_activation="gelu")
    assert torch.equal(load_experts(folder)(*batch), load_experts(model.folder)(*batch))


@pytest.mark.parametrize(
    ("model", "quantization"),
    [
        ({"expert_dtype": "fp8", "model_type": "deepseek_v4"}, {}),
        ({"model_type": "deepseek_v41"}, {"expert_dtype": "fp8"}),
        ({"model_type": "deepseek_v3"}, {}),
    ],
)
def test_fp8_experts_are_not_taken_for_fp4(model, quantization):
    with pytest.raises(CheckpointError, match="declares no NVFP4 or MXFP4"):
        declaration_of(MOE | model, {"quant_method": "fp8"} | quantization)


@pytest.mark.parametrize(
    ("weights", "declared", "want"),
    [
        ("nvfp4", "nvfp4", ["nvfp4", "fp8", "bf16", "nvfp4", "bf16"]),
        ("mxfp4", "mxfp4", ["mxfp4", "fp8", "bf16", "mxfp4", "mxfp4"]),
        ("nvfp4", "bf16", ["bf16"] * 5),
        ("mxfp4", "fp8", ["mxfp8", "fp8", "fp8", "fp8", "mxfp8"]),
    ],
)
def test_what_auto_chooses(weights, declared, want):
    targets = Target(True, 100), Target(True, 90), Target(True, 80), Target(False), Target(True, is_cdna4=True)
    assert [choose_activations("auto", Scheme(weights, declared), target)[0] for target in targets] == want
