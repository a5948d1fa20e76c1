"""The plugin inside vLLM's own model code. Together these cover each function of `internals.py` and `ports.py`."""

import json

import pytest
import torch

from fp4_moe_kernels import SWIGLU, SWIGLU_OAI
from fp4_moe_plugin import load_experts
from support import oracle
from support.cases import make_batch
from support.checkpoints import DIALECTS, edited, load, quantization_config
from support.engine import describe_config, exchange_choice, load_error, reload_and_run, run_layers

pytestmark = pytest.mark.xdist_group("engine")
LAYER = "model.layers.1.mlp.experts"


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name != "deepseek"])
def test_every_dialect_gives_what_load_experts_does(engine, tiny, dialect):
    model = tiny(dialect)
    batch = make_batch(model.weights[0], 5)
    for index, got in enumerate(engine(run_layers, model.folder, batch)):
        experts = load_experts(model.folder, index)
        assert torch.equal(got, experts(*batch))
        activation = SWIGLU_OAI if dialect == "gpt-oss" else SWIGLU
        oracle.assert_rows_close(got, oracle.moe(model.weights[index], experts.activations, *batch, activation))


def test_nvfp4_biases_and_static_scales_are_used(engine, tiny):
    model = tiny("modelopt", bias=True)
    batch = make_batch(model.weights[0], 5)
    got = engine(run_layers, model.folder, batch, {"options": {"activations": "nvfp4_static"}})
    oracle.assert_rows_close(got[1], oracle.moe(model.weights[1], "nvfp4_static", *batch))


@pytest.mark.parametrize("dialect", ["modelopt", "gpt-oss"])
def test_dummy_weights(engine, tiny, dialect):
    model = tiny(dialect)
    for got in engine(run_layers, model.folder, make_batch(model.weights[0], 2), {"load_format": "dummy"}):
        assert got.isfinite().all() and got.any()


@pytest.mark.parametrize(
    ("dialect", "name"),
    [
        ("modelopt", "ModelOptNvFp4Config"),
        ("compressed-tensors-mxfp4", "CompressedTensorsConfig"),
        ("gpt-oss", "GptOssMxfp4Config"),
    ],
)
def test_models_see_vllms_own_config_and_without_the_flag_nothing_changes(engine, tiny, dialect, name):
    assert engine(describe_config, tiny(dialect).folder, None) == (name, True)
    assert engine(describe_config, tiny(dialect).folder, "fp4_moe") == (name, False)
    assert engine(describe_config, tiny(dialect).twin, None) is None


def test_fp4_declared_only_in_the_side_file(engine, tiny, tmp_path):
    model = tiny("modelopt")
    batch = make_batch(model.weights[0], 2)
    layers = {
        f"model.layers.{i}.mlp.experts": {"quant_algo": algorithm, "group_size": 16}
        for i, algorithm in enumerate(["NVFP4", "W4A16_NVFP4"])
    }
    for inline, settings, formats in (
        (None, {"quant_algo": "NVFP4"}, ["nvfp4", "nvfp4"]),
        (None, {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, ["nvfp4", "bf16"]),
        (
            {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers},
            ["nvfp4", "bf16"],
        ),
    ):
        folder = edited(model.folder, tmp_path, quantization_config=inline)
        settings |= {
            "group_size": 16,
            "kv_cache_quant_algo": None,
            "exclude_modules": ["lm_head", "*self_attn*", "*.gate"],
        }
        side = {"producer": {"name": "modelopt"}, "quantization": settings}
        (folder / "hf_quant_config.json").write_text(json.dumps(side))
        for index, got in enumerate(engine(run_layers, folder, batch)):
            assert load_experts(folder, index).activations == formats[index]
            oracle.assert_rows_close(got, oracle.moe(model.weights[index], formats[index], *batch))


@pytest.mark.parametrize(
    ("dialect", "tensor", "change", "message"),
    [
        ("modelopt", "7.up_proj.weight", None, "7.up_proj.weight is missing"),
        ("modelopt", "0.gate_proj.weight_scale_2", None, "0.gate_proj.weight_scale_2 is missing"),
        (
            "compressed-tensors-nvfp4",
            "3.down_proj.weight_scale",
            lambda t: t[:, 1:],
            "3.down_proj.weight_scale is float8_e4m3fn [128, 5], but should be float8_e4m3fn [128, 6]",
        ),
        (
            "compressed-tensors-mxfp4",
            "3.up_proj.weight_packed",
            lambda t: t[:64],
            "3.up_proj.weight_packed is uint8 [64, 64], but should be uint8 [96, 64]",
        ),
        ("gpt-oss", "down_proj_bias", None, "0.down_proj.bias is missing"),
        (
            "gpt-oss",
            "gate_up_proj_blocks",
            lambda t: t[:7],
            "gate_up_proj_blocks is uint8 [7, 192, 4, 16], but the layer has 8 experts",
        ),
        (
            "gpt-oss",
            "down_proj_scales",
            lambda t: t.repeat(1, 1, 2),
            "down_proj_scales (each down part) is uint8 [128, 6]",
        ),
    ],
)
def test_a_missing_or_misshapen_tensor_stops_the_start_and_is_named(
    engine, tiny, tmp_path, dialect, tensor, change, message
):
    source, name = tiny(dialect).folder, f"{LAYER}.{tensor}"
    folder = edited(source, tmp_path, {name: change and change(load(source)[1][name])})
    assert f"{LAYER}.{message}" in engine(load_error, folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"options": {"activation": "fp8"}},
            "no option 'activation'. Its options are: activations, backend, gemm, dispatch",
        ),
        ({"options": {"activations": "int4"}}, "auto, nvfp4, nvfp4_static, mxfp4, mxfp8, fp8, bf16"),
        ({"additional_config": {"fp4-moe": {}}}, 'under "fp4_moe"'),
        ({"moe_backend": "marlin"}, "--moe-backend marlin"),
        ({"options": {"dispatch": "one_sided"}}, "needs --data-parallel-size"),
        ({"offload_group_size": 2}, "--offload-group-size would not reach"),
        ({"options": {"host_layers": -1}}, "host_layers takes a count of layers"),
        ({"enable_lora": True, "lora_dtype": "float16"}, "LoRA on the experts: --lora-dtype"),
        ({"quantization_config": {"moe": {"activation": "nvfp4_per_token"}}}, "--quantization-config"),
    ],
)
def test_bad_and_conflicting_options_are_refused(engine, tiny, arguments, message):
    assert message in engine(load_error, tiny("modelopt").folder, arguments)


def test_an_unquantized_layer_is_left_to_vllm_or_named(engine, tiny, tmp_path):
    model = tiny("modelopt")
    tensors = {name: None for name in load(model.folder)[1] if name.startswith(LAYER)}
    tensors |= {name: t.bfloat16() for name, t in load(model.twin)[1].items() if name.startswith(LAYER)}
    assert f"{LAYER} holds unquantized weights. Add it to the `ignore`" in engine(
        load_error, edited(model.folder, tmp_path, tensors)
    )
    quantization = quantization_config("modelopt")
    quantization["ignore"] = [*quantization["ignore"], "model.layers.1.*"]
    folder = edited(model.folder, tmp_path, tensors, quantization_config=quantization)
    batch = make_batch(model.weights[0], 2)
    first, second = engine(run_layers, folder, batch)
    oracle.assert_rows_close(first, oracle.moe(model.weights[0], "nvfp4", *batch))
    oracle.assert_rows_close(second, oracle.moe(model.weights[1], "bf16", *batch), 0.01)


def test_models_without_fp4_experts_are_refused(engine, tiny, tmp_path):
    source = tiny("modelopt").twin
    fp8 = edited(source, tmp_path / "fp8", quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    assert "quantized with fp8" in engine(load_error, fp8)
    no_experts = {key: None for key in load(source)[0] if "expert" in key or "moe" in key}
    dense = edited(source, tmp_path / "dense", **no_experts, model_type="qwen3", architectures=["Qwen3ForCausalLM"])
    assert "has no experts" in engine(load_error, dense)


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("dialect", ["modelopt", "gpt-oss"])
def test_reloaded_weights_replace_the_old_in_place(engine, tiny, tmp_path, dialect, mode):
    old, new = tiny(dialect), tiny(dialect, seed=5)
    batch = make_batch(old.weights[0], 3)
    outputs, kept_addresses = engine(reload_and_run, old.folder, new.folder, batch, mode)
    assert kept_addresses
    assert all(torch.equal(got, load_experts(new.folder, index)(*batch)) for index, got in enumerate(outputs))
    lost = next(name for name in load(new.folder)[1] if name.startswith(LAYER) and "input" not in name)
    with pytest.raises(Exception, match=r"is missing|did not load"):
        engine(reload_and_run, old.folder, edited(new.folder, tmp_path, {lost: None}), batch, mode)


def test_a_named_all2all_backend_is_used_or_refused_by_name(engine, tiny):
    folder = tiny("modelopt").folder
    assert engine(exchange_choice, folder, "auto") is True
    assert engine(exchange_choice, folder, "allgather_reducescatter") is False
    assert "cannot run on --all2all-backend deepep_low_latency" in engine(exchange_choice, folder, "deepep_low_latency")
