"""SGLang's model runner under the flag, against Transformers in FP32 on the decoded weights."""

import functools
import json

import pytest
import torch
from safetensors.torch import save_file

from fp4_moe_plugin import load_experts
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.convert.conversion import Conversion
from fp4_moe_plugin.convert.settings import Settings
from fp4_moe_plugin.errors import InputError
from support import oracle, sglang
from support.cases import make_weights
from support.checkpoints import ATTENTION, DIALECTS, HIDDEN, LAYERS, edited, expert_tensors, load, quantization_config
from support.mixed import decoded_twin, make_mixed
from support.server import PROMPTS, transformers_scores
from support.sglang import FLAG, make_exact_family

pytestmark = [sglang.needs_sglang, pytest.mark.slow, pytest.mark.xdist_group("sglang")]
LAYER = "model.layers.1.mlp.experts"
TWO_RANKS = ("--tp-size", "2")
OVERRIDES = "--json-model-override-args"
WIDE = (*FLAG, OVERRIDES, json.dumps({"fp4_moe": {"activations": "bf16"}}))


@pytest.fixture(scope="module")
def call():
    with sglang.worker() as call:
        yield call


def errors_of(scores, twin):
    scores = torch.tensor(scores)
    return (scores - transformers_scores(twin, torch.tensor(PROMPTS))[:, -scores.shape[1] :]).abs()


def assert_close(scores, twin, typical=0.03):
    """A near tie in a router can flip one token's experts, so a few tokens may be further off."""
    errors = errors_of(scores, twin)
    assert errors.median() < typical / 2
    assert errors.quantile(0.8) < 1.5 * typical


def assert_matches(call, folder, twin, *flags, **arguments):
    result = call("score", folder, *WIDE, *flags, sequences=PROMPTS, **arguments)
    assert_close(result["scores"][0], twin)
    return result


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return functools.cache(lambda name, **settings: make_exact_family(tmp_path_factory.mktemp(name), name, **settings))


def converted(source, folder, format="nvfp4", dialect="compressed-tensors"):
    Conversion(Checkpoint(source), Settings(format, "rtn", dialect)).run(folder)
    return folder


def with_a_layer_left_out(model, folder):
    tensors = {name: None for name in load(model.folder)[1] if name.startswith(LAYER)}
    tensors |= {name: tensor.bfloat16() for name, tensor in load(model.twin)[1].items() if name.startswith(LAYER)}
    quantization = load(model.folder)[0]["quantization_config"]
    key = "ignore" if "ignore" in quantization else "modules_to_not_convert"
    return edited(model.folder, folder, tensors, quantization_config=quantization | {key: [*quantization[key], LAYER]})


def with_quantized_attention(model, root):
    """A ModelOpt checkpoint whose attention's output matrices are NVFP4 and FP8, and its twin."""
    first, second = (f"model.layers.{index}.self_attn.o_proj" for index in range(LAYERS))
    fp4 = make_weights("nvfp4", 1, HIDDEN, HIDDEN).down
    fp8 = (load(model.folder)[1][f"{second}.weight"].float() * 512).to(torch.float8_e4m3fn)
    tensors = {
        f"{first}.weight": fp4.codes[0],
        f"{first}.weight_scale": fp4.scales[0].view(torch.float8_e4m3fn),
        f"{first}.weight_scale_2": fp4.global_scales[0],
        f"{first}.input_scale": torch.tensor(0.01),
        f"{second}.weight": fp8,
        f"{second}.weight_scale": torch.tensor(1 / 512),
        f"{second}.input_scale": torch.tensor(0.01),
    }
    algorithms = {first: "NVFP4", second: "FP8", "model.layers.0.mlp.experts": "NVFP4", LAYER: "NVFP4"}
    quantization = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {name: {"quant_algo": kind, "group_size": 16} for name, kind in algorithms.items()},
    }
    decoded = {f"{first}.weight": oracle.dense(fp4, "nvfp4")[0].float(), f"{second}.weight": fp8.float() / 512}
    folder = edited(model.folder, root / "fp4", tensors, quantization_config=quantization)
    return folder, edited(model.twin, root / "twin", decoded)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect(call, tiny, dialect):
    model = tiny(dialect)
    result = assert_matches(call, model.folder, model.twin)
    assert result["experts"] == [f"8 x 128 x 96, weights={DIALECTS[dialect]}, activations=bf16, kernel=cpu"] * LAYERS


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "deepseek_v3", "glm4_moe", "llama4_text"]
)
def test_unquantized_checkpoints_of_each_family(call, family, name):
    result = assert_matches(call, family(name), family(name), "--context-length", "256")
    assert len(result["experts"]) == LAYERS


@pytest.mark.parametrize("as_on_cuda", [False, True], ids=["by the model", "by the method"])
@pytest.mark.parametrize(("name", "module"), [("deepseek_v3", "deepseek_v2"), ("glm4_moe", "glm4_moe")])
def test_the_routed_scaling_factor_is_applied_once(call, family, name, module, as_on_cuda):
    folder = family(name, routed_scaling_factor=2.5)
    result = assert_matches(call, folder, folder, as_on_cuda=as_on_cuda and f"sglang.srt.models.{module}")
    for wrong in (1.0, 2.5**2):
        assert errors_of(result["scores"][0], family(name, routed_scaling_factor=wrong)).median() > 0.03


def test_the_list_of_blocks_that_scale_off_cuda_is_sglangs(call, tiny):
    found, listed = call("blocks_that_scale_off_cuda", tiny("modelopt").folder)
    assert sorted(found) == sorted(listed)


@pytest.mark.parametrize("parallelism", [(), ("--ep-size", "2")], ids=["tensor", "expert"])
@pytest.mark.parametrize("dialect", ["compressed-tensors-mxfp4", "gpt-oss", "modelopt"])
def test_two_ranks(call, tiny, dialect, parallelism):
    model = tiny(dialect, model_type="qwen2_moe") if dialect == "modelopt" else tiny(dialect)
    result = assert_matches(call, model.folder, model.twin, *TWO_RANKS, *parallelism)
    assert result["experts"][0].startswith("4 x 128 x 96" if parallelism else "8 x 128 x 64")


@pytest.mark.parametrize(
    ("dialect", "flags"), [("modelopt", ()), ("modelopt", (*TWO_RANKS, "--ep-size", "2")), ("gpt-oss", TWO_RANKS)]
)
def test_a_layer_in_the_ignore_list_stays_in_16_bits(call, tiny, tmp_path, dialect, flags):
    model = tiny(dialect)
    result = assert_matches(call, with_a_layer_left_out(model, tmp_path), model.twin, *flags)
    assert [method for method in result["methods"].values() if "Moe" in method] == ["Fp4MoeMethod", "DenseMoeMethod"]


def test_quantized_layers_outside_the_experts(call, tiny, tmp_path):
    folder, twin = with_quantized_attention(tiny("modelopt"), tmp_path)
    assert_matches(call, folder, twin, *TWO_RANKS)


@pytest.mark.parametrize(
    ("dialect", "method"),
    [
        ("compressed-tensors-nvfp4", "CompressedTensorsLinearMethod"),
        ("auto-round", "CompressedTensorsLinearMethod"),
        ("deepseek", "Fp8LinearMethod"),
    ],
)
def test_quantized_layers_outside_the_experts_in_other_dialects(call, tiny, tmp_path, dialect, method):
    model = tiny(dialect)
    module = "model.layers.0.self_attn.o_proj"
    quantization = quantization_config(dialect)
    if dialect == "deepseek":
        codes = (load(model.folder)[1][f"{module}.weight"].float() * 512).to(torch.float8_e4m3fn)
        tensors = {f"{module}.weight": codes, f"{module}.weight_scale_inv": torch.full((1, 1), 1 / 512)}
        decoded = codes.float() / 512
        quantization["ignored_layers"] = [name for name in ATTENTION if name != module]
    else:
        weights = make_weights(DIALECTS[dialect], 1, HIDDEN, HIDDEN)
        parts = {name: part for name, part in expert_tensors(dialect, "", weights).items() if "down_proj" in name}
        tensors = {name.replace(".0.down_proj", module): part for name, part in parts.items()}
        tensors[f"{module}.weight"] = None
        decoded = oracle.dense(weights.down, weights.format)[0].float()
        if dialect == "auto-round":
            del quantization["extra_config"][module]
        else:
            quantization["ignore"] = ["lm_head", "re:.*mlp.gate$", *(name for name in ATTENTION if name != module)]
    folder = edited(model.folder, tmp_path / "fp4", tensors, quantization_config=quantization)
    assert_matches(call, folder, edited(model.twin, tmp_path / "twin", {f"{module}.weight": decoded}))
    result = call("load_as_on_a_gpu", folder, *FLAG)
    assert (result["methods"][module], result["methods"][LAYER], result["unfilled"]) == (method, "Fp4MoeMethod", [])


def test_what_convert_size_writes(call, tmp_path):
    folder = make_mixed(tmp_path, "qwen3_moe")
    assert_matches(call, folder, decoded_twin(folder, tmp_path / "twin"))
    for flags in (FLAG, ()):
        result = call("load_as_on_a_gpu", folder, *flags)
        assert [name for name in result["unfilled"] if not name.endswith(("k_scale", "v_scale", "input_scale"))] == []
        assert result["methods"]["model.layers.0.self_attn.qkv_proj"] == "CompressedTensorsLinearMethod"
        assert result["methods"]["model.layers.1.self_attn.qkv_proj"] == "UnquantizedLinearMethod"


def test_on_a_gpu_other_layers_get_sglangs_own_methods(call, tiny, tmp_path):
    folder, _ = with_quantized_attention(tiny("modelopt"), tmp_path)
    result = call("load_as_on_a_gpu", folder, *FLAG)
    assert result["unfilled"] == []
    assert result["methods"]["model.layers.0.self_attn.o_proj"] == "ModelOptFp4LinearMethod"
    assert result["methods"]["model.layers.1.self_attn.o_proj"] == "ModelOptFp8LinearMethod"
    assert result["methods"][LAYER] == "Fp4MoeMethod"
    result = call("load_as_on_a_gpu", with_a_layer_left_out(tiny("modelopt"), tmp_path / "ignored"), *FLAG)
    assert (result["methods"][LAYER], result["unfilled"]) == ("UnquantizedFusedMoEMethod", [])


def test_fp4_declared_only_in_the_side_file(call, tiny, tmp_path):
    model = tiny("modelopt")
    folder = edited(model.folder, tmp_path, quantization_config=None)
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": quantization_config("modelopt")["ignore"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_matches(call, folder, model.twin)


@pytest.mark.parametrize("options", [{}, {"activations": "nvfp4_static"}, {"activations": "mxfp8", "backend": "torch"}])
def test_options_build_what_load_experts_does(call, tiny, options):
    folder = tiny("modelopt").folder
    result = call("score", folder, *FLAG, OVERRIDES, json.dumps({"fp4_moe": options}), sequences=PROMPTS)
    assert result["experts"][0] == load_experts(folder, **options).extra_repr()


def test_float16(call, tiny):
    model = tiny("compressed-tensors-mxfp4")
    result = call("score", model.folder, *WIDE, "--dtype", "float16", sequences=PROMPTS)
    assert_close(result["scores"][0], model.twin, typical=0.004)


def test_dummy_weights(call, tiny):
    result = call("score", tiny("gpt-oss").folder, *WIDE, "--load-format", "dummy", sequences=PROMPTS)
    assert len(result["experts"]) == LAYERS
    assert torch.tensor(result["scores"]).isfinite().all()


@pytest.mark.parametrize("dialect", ["modelopt", "gpt-oss"])
def test_weight_updates_from_a_folder_and_from_tensors(call, tiny, tmp_path, dialect):
    old = tiny(dialect)
    new = tiny(dialect, seed=5)
    save_file({name: t for name, t in load(old.folder)[1].items() if ".experts." in name}, tmp_path / "experts")
    result = call("score", old.folder, *WIDE, sequences=PROMPTS, updates=[new.folder, tmp_path / "experts"])
    before, updated, restored = result["scores"]
    assert_close(updated, new.twin)
    assert restored == before != updated


@pytest.mark.parametrize(
    ("tensor", "change", "message"),
    [
        (f"{LAYER}.7.up_proj.weight_scale_2", None, "7.up_proj.weight_scale_2 is missing"),
        (f"{LAYER}.3.down_proj.weight_scale", lambda t: t[:, 1:], "3.down_proj.weight_scale is float8_e4m3fn"),
        ("model.layers.0.self_attn.k_proj.weight", None, "k_proj.weight is missing"),
        ("model.norm.weight", lambda t: t * torch.nan, "model.norm.weight holds NaN"),
    ],
)
def test_a_faulty_tensor_stops_the_start_and_is_named(call, tiny, tmp_path, tensor, change, message):
    source = tiny("modelopt").folder
    folder = edited(source, tmp_path, {tensor: change and change(load(source)[1][tensor])})
    with pytest.raises(InputError, match=message):
        call("score", folder, *FLAG, sequences=PROMPTS)


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-runner-backend triton",
        "--moe-a2a-backend deepep",
        "--enable-lora",
        "--lora-paths adapter",
        "--enforce-shared-experts-fusion",
        "--enable-eplb",
        "--ep-num-redundant-experts 2",
        "--cpu-offload-gb 1",
        "--load-format sharded_state",
        "--dtype float32",
        "--enable-torch-compile",
        "--speculative-draft-model-quantization fp4_moe",
        "--attention-backend triton",
        "--kv-cache-dtype fp8_e4m3",
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(call, tiny, flags):
    with pytest.raises(InputError, match=flags.split()[0]):
        call("resolved", tiny("modelopt").folder, *FLAG, *flags.split(), fields=[])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dispatch": "one_sided"}, "dispatch works only in vLLM"),
        ({"host_layers": 1}, "host_layers works only in vLLM"),
        ({"fast": 1}, "no option 'fast'"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(call, tiny, options, message):
    with pytest.raises(InputError, match=message):
        call("resolved", tiny("modelopt").folder, *FLAG, OVERRIDES, json.dumps({"fp4_moe": options}), fields=[])


def test_only_the_flag_changes_sglangs_choices(call, tiny):
    fields = ["quantization", "moe_runner_backend", "disable_shared_experts_fusion"]
    folder = tiny("gpt-oss").folder
    assert list(call("resolved", folder, fields=fields).values()) == [None, "triton", False]
    assert list(call("resolved", folder, *FLAG, fields=fields).values()) == ["fp4_moe", "auto", True]


@pytest.mark.parametrize(
    ("name", "format", "dialect"),
    [
        *((name, "nvfp4", "compressed-tensors") for name in ("qwen3_moe", "mixtral", "granitemoe", "deepseek_v3")),
        *((name, "nvfp4", "modelopt") for name in ("qwen3_moe", "granitemoe", "deepseek_v3")),
        *((name, "mxfp4", "compressed-tensors") for name in ("gpt_oss", "granitemoe")),
    ],
)
def test_stock_sglang_loads_what_the_converter_writes(call, family, tmp_path, name, format, dialect):
    result = call("load_as_on_a_gpu", converted(family(name), tmp_path, format, dialect))
    has_defaults = ("input_scale", "k_scale", "v_scale")  # which a weight-only checkpoint does not use
    assert [name for name in result["unfilled"] if not name.endswith(has_defaults)] == []
    for module, method in result["methods"].items():
        is_quantized = not method.startswith("Unquantized") and "KVCache" not in method
        assert is_quantized == module.endswith(".experts"), module
        assert method != "Fp4MoeMethod"
