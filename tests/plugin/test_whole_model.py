"""A fault anywhere in a model is named by `check`, `convert`, `eval`, `serve` and vLLM's start-up alike."""

import os
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_plugin import load_experts
from fp4_moe_plugin.check import check_model
from fp4_moe_plugin.checkpoint import values
from fp4_moe_plugin.errors import CheckpointError
from support.cases import make_batch, make_weights
from support.checkpoints import NOT_EXPERTS, edited, expert_tensors, load, quantization_config
from support.engine import load_error, load_error_by_name, run_layers
from support.families import add_tokenizer

pytestmark = pytest.mark.xdist_group("engine")
BLOCK = "model.layers.1"
LAYER = f"{BLOCK}.mlp.experts"
O_PROJ = f"{BLOCK}.self_attn.o_proj.weight"
UNKNOWN = {"model_type": "novel_moe", "architectures": ["NovelForCausalLM"]}


def filled(value, *shape):
    return torch.full(shape, value, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def _no_server(monkeypatch):
    """`fp4-moe serve` ends without an error where it would have become the server."""
    monkeypatch.setattr(os, "execve", lambda *_: None)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({O_PROJ: None}, {}, f"{O_PROJ} is missing"),
        ({f"{BLOCK}.self_attn.k_proj.weight": None}, {}, f"{BLOCK}.self_attn.k_proj.weight is missing"),
        ({"lm_head.weight": None}, {}, "lm_head.weight is missing"),
        ({O_PROJ: filled(1, 128, 160)}, {}, f"{O_PROJ} is [128, 160], but config.json makes it [128, 128]"),
        ({f"{BLOCK}.mlp.gate.weight": filled(torch.nan, 8, 128)}, {}, f"{BLOCK}.mlp.gate.weight holds NaN"),
        ({f"{BLOCK}.self_attn.v_proj.weight": filled(-torch.inf, 64, 128)}, {}, "v_proj.weight holds NaN"),
        ({f"{BLOCK}.self_attn.o_proj.bias": filled(1, 128)}, {}, "o_proj.bias is not part of the model"),
        ({f"{BLOCK}.adapter.weight": filled(1, 8, 128)}, {}, "adapter.weight is not part of the model"),
        ({}, {"hidden_size": 256}, "but config.json makes it 8 experts of 256 by 96"),
        ({}, {"moe_intermediate_size": 64}, "but config.json makes it 8 experts of 128 by 64"),
        ({}, {"num_key_value_heads": 1}, "k_proj.weight is [64, 128], but config.json makes it [32, 128]"),
        ({}, {"num_hidden_layers": 1}, f"{BLOCK} is in the files, but config.json says num_hidden_layers is 1"),
        ({}, {"num_hidden_layers": 3}, "layer 2 has no expert tensors"),
    ],
)
def test_every_command_names_the_fault(cli, engine, tiny, text, tmp_path, tensors, config, message):
    model = tiny("modelopt")
    fp4 = edited(model.folder, tmp_path / "fp4", tensors, **config)
    source = edited(model.twin, tmp_path / "source", tensors, **config)
    add_tokenizer(fp4)
    for command in (
        ("check", fp4),
        ("serve", fp4),
        ("eval", fp4, "--text", text),
        ("convert", source, tmp_path / "out"),
    ):
        assert message in cli(*command)[1]
    assert not (tmp_path / "out").exists()
    assert message in engine(load_error, fp4)


def test_any_one_tensor_that_is_lost_is_named(tiny, tmp_path_factory):
    source = tiny("gpt-oss").folder

    @given(st.sampled_from(sorted(name for name in load(source)[1] if ".experts." not in name)))
    def lose(name):
        folder = edited(source, tmp_path_factory.mktemp("lost"), {name: None})
        assert check_model(str(folder)).problems == [f"{name} is missing"]

    lose()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_nan_is_found_in_the_last_piece_of_a_tensor(cli, tiny, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(values, "_PIECE", 1000)
    weight = torch.ones(128, 128)
    assert values.is_finite(weight.to(dtype))
    weight[-1, -1] = torch.nan
    assert (
        f"{O_PROJ} holds NaN" in cli("check", edited(tiny("modelopt").folder, tmp_path, {O_PROJ: weight.to(dtype)}))[1]
    )


def test_what_published_checkpoints_add_or_leave_out_is_no_fault(cli, engine, tiny, tmp_path):
    source = tiny("modelopt").folder
    tensors = {"lm_head.weight": None, f"{BLOCK}.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    tensors |= {f"{BLOCK}.self_attn.{letter}_proj.{letter}_scale": torch.tensor(1.0) for letter in "kv"}
    folder = edited(source, tmp_path, tensors, tie_word_embeddings=True)
    out, error = cli("check", folder)
    assert error is None and "Suspicious" not in out and "No fault found." in out
    assert cli("serve", folder)[1] is None
    assert engine(load_error, folder) is None


def test_a_transposed_matrix_is_misshapen_though_its_size_is_right(cli, tiny, tmp_path):
    name = f"{BLOCK}.self_attn.k_proj.weight"
    folder = edited(tiny("modelopt").folder, tmp_path, {name: filled(1, 128, 64)})
    assert f"{name} is [128, 64], but config.json makes it [64, 128]" in cli("check", folder)[1]


def test_a_tied_pair_needs_one_of_its_two_tensors(cli, tiny, tmp_path):
    lost = dict.fromkeys(["lm_head.weight", "model.embed_tokens.weight"])
    folder = edited(tiny("modelopt").folder, tmp_path, lost, tie_word_embeddings=True)
    assert "model.embed_tokens.weight is missing" in cli("check", folder)[1]


def test_a_draft_layer_is_not_a_surplus_one(cli, tiny, tmp_path):
    source = tiny("modelopt").folder
    assert cli("check", edited(source, tmp_path, num_hidden_layers=1, num_nextn_predict_layers=1))[1] is None
    draft = {name.replace(BLOCK, "mtp.0"): tensor for name, tensor in load(source)[1].items() if BLOCK in name}
    ignoring = quantization_config("modelopt") | {"ignore": [*NOT_EXPERTS, "mtp*"]}
    assert cli("check", edited(source, tmp_path, draft, quantization_config=ignoring))[1] is None


def test_overrides_and_dummy_weights_may_cut_a_model_short(engine, tiny, tmp_path):
    source = tiny("modelopt").folder
    assert engine(load_error, edited(source, tmp_path, {O_PROJ: None}), {"load_format": "dummy"}) is None
    first = edited(source, tmp_path, {name: None for name in load(source)[1] if BLOCK in name})
    assert engine(load_error, first, {"hf_overrides": {"num_hidden_layers": 1}}) is None


def test_a_hugging_face_name_is_checked_once_it_is_downloaded(engine, tiny, tmp_path):
    folder = edited(tiny("modelopt").folder, tmp_path, {f"{BLOCK}.self_attn.k_proj.weight": None})
    assert "k_proj.weight is missing" in engine(load_error_by_name, folder)


def test_an_unknown_architecture_is_held_against_its_own_layers(cli, tiny, tmp_path):
    source = tiny("modelopt").folder
    out, error = cli("check", edited(source, tmp_path, **UNKNOWN))
    assert error is None and "Not checked: that no tensor" in out and "has no novel_moe model" in out
    assert "No fault found in what could be checked." in out
    assert f"{O_PROJ} is missing" in cli("check", edited(source, tmp_path, {O_PROJ: None}, **UNKNOWN))[1]
    assert "hidden_size is 64" in cli("check", edited(source, tmp_path, hidden_size=64, **UNKNOWN))[1]


def test_tensors_under_other_names_are_unchecked_and_not_missing(cli, tiny, tmp_path):
    source = tiny("modelopt").folder
    old = {name: tensor for name, tensor in load(source)[1].items() if ".o_proj." in name}
    renamed = dict.fromkeys(old) | {name.replace("o_proj", "dense"): tensor for name, tensor in old.items()}
    out, error = cli("check", edited(source, tmp_path, renamed))
    assert error is None and "Not checked: model.layers.0.self_attn.dense.weight" in out


def test_vllm_names_the_fault_where_there_is_no_architecture_to_ask(engine, tiny, tmp_path):
    source = tiny("modelopt").folder
    for tensors, message in (
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({O_PROJ: None}, f"{O_PROJ} is missing"),
        ({O_PROJ: filled(1, 96, 128)}, f"stopped at {O_PROJ} [96, 128]"),
        ({O_PROJ: filled(torch.nan, 128, 128)}, f"{O_PROJ} holds NaN"),
    ):
        assert message in engine(load_error, edited(source, tmp_path, tensors), {"hf_config_path": str(source)})
    assert engine(load_error, source, {"hf_config_path": str(source)}) is None


@pytest.mark.parametrize(
    ("dialect", "suffix", "change", "message"),
    [
        ("modelopt", "weight_scale_2", torch.reciprocal, "inverted or damaged"),
        ("compressed-tensors-nvfp4", "weight_global_scale", torch.reciprocal, "inverted or damaged"),
        ("modelopt", "weight_scale_2", lambda t: torch.full_like(t, 1e30), "inverted or damaged"),
        ("compressed-tensors-nvfp4", "weight_global_scale", lambda t: torch.full_like(t, 1e30), "weights below"),
        ("deepseek", "3.up_proj.scale", lambda t: torch.full_like(t.view(torch.uint8), 2), None),
        ("quark-mxfp4", "3.up_proj.weight_scale", lambda t: t.index_fill(0, torch.tensor(5), 254), "or damaged"),
        ("gpt-oss", "down_proj_scales", lambda t: t.index_fill(1, torch.tensor(5), 200), "or damaged"),
    ],
)
def test_absurd_scales_are_refused_and_one_dead_expert_is_not(
    cli, engine, tiny, tmp_path, dialect, suffix, change, message
):
    source = tiny(dialect).folder
    folder = edited(source, tmp_path, {name: change(t) for name, t in load(source)[1].items() if name.endswith(suffix)})
    if message is None:
        assert cli("check", folder)[1] is None
        return
    assert all(
        message in error for error in (cli("check", folder)[1], cli("serve", folder)[1], engine(load_error, folder))
    )
    with pytest.raises(CheckpointError, match=message):
        load_experts(folder)


def test_an_expert_under_two_names(cli, engine, tiny, tmp_path):
    model = tiny("modelopt")
    first, second = f"{LAYER}.2.gate_proj.weight", f"{LAYER}.2.w1.weight"
    fp4, source = (edited(f, tmp_path / f.name, {second: load(f)[1][first]}) for f in (model.folder, model.twin))
    for error in (cli("check", fp4)[1], cli("convert", source, tmp_path / "out")[1], engine(load_error, fp4)):
        assert first in error and second in error and "two names" in error
    stack = {f"{LAYER}.down_proj": torch.zeros(8, 128, 96)}
    assert "two names" in cli("check", edited(model.twin, tmp_path / "stack", stack))[1]


def fp4_o_proj():
    tensors = expert_tensors("modelopt", "x", make_weights("nvfp4", 1, 128, 128))
    return {
        name.replace("x.0.down_proj", O_PROJ.removesuffix(".weight")): t
        for name, t in tensors.items()
        if "down" in name
    }


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors-nvfp4"])
def test_check_agrees_with_the_engine_on_the_ignore_list(cli, engine, tiny, tmp_path, dialect):
    source, quantization = tiny(dialect).folder, quantization_config(dialect)
    whole = LAYER if dialect == "modelopt" else r"re:.*layers\.1\.mlp\.experts.*"
    for ignore, message in (
        ([*quantization["ignore"], whole], f"{LAYER} is quantized, but the config lists it as unquantized"),
        (
            [name for name in quantization["ignore"] if "attn" not in name],
            "(and 7 more) is unquantized, but the config",
        ),
    ):
        folder = edited(source, tmp_path, quantization_config=quantization | {"ignore": ignore})
        assert message in cli("check", folder)[1] and message in cli("serve", folder)[1]
        if "more" not in message:  # on a CPU, the other layers are read as they are stored
            assert message in engine(load_error, folder)


def test_a_quantized_matrix_outside_the_experts(cli, tiny, tmp_path):
    source, tensors = tiny("modelopt").folder, fp4_o_proj()
    ignore = [name for name in NOT_EXPERTS if "attn" not in name] + ["*.[qkv]_proj", "model.layers.0.self_attn*"]
    declared = {"quantization_config": quantization_config("modelopt") | {"ignore": ignore}}
    assert cli("check", edited(source, tmp_path, tensors, **declared))[1] is None
    assert "o_proj is quantized, but the config lists it" in cli("check", edited(source, tmp_path, tensors))[1]
    for change, message in (
        ({f"{O_PROJ}_scale": None}, "its scales are missing"),
        ({f"{O_PROJ}_scale_2": None}, "its global scale is missing"),
        ({f"{O_PROJ}_scale_2": 1 / tensors[f"{O_PROJ}_scale_2"]}, "inverted or damaged"),
        ({O_PROJ: tensors[O_PROJ][:, :32]}, "is [128, 64], but"),
    ):
        assert message in cli("check", edited(source, tmp_path, tensors | change, **declared))[1]


def test_experts_numbered_after_their_projection(cli, engine, tiny, tmp_path):
    model = tiny("modelopt")
    old = {name: tensor for name, tensor in load(model.folder)[1].items() if ".experts." in name}
    new = {".".join([*p[:5], p[6], p[5], p[7]]): tensor for name, tensor in old.items() for p in [name.split(".")]}
    folder = edited(model.folder, tmp_path, dict.fromkeys(old) | new)
    batch = make_batch(model.weights[1], 3)
    want = load_experts(model.folder, 1)(*batch)
    assert f"{LAYER}.gate_proj.0.weight" in new and cli("check", folder)[1] is None
    assert torch.equal(load_experts(folder, 1)(*batch), want)
    assert torch.equal(engine(run_layers, folder, batch)[1], want)


def test_an_adapter_beside_the_weights_is_not_read_as_weights(cli, tiny, tmp_path):
    folder = shutil.copytree(tiny("modelopt").folder, tmp_path / "model")
    shutil.copy(folder / "model.safetensors", folder / "adapter_model.safetensors")
    assert cli("check", folder)[1] is None


def test_control_characters_in_a_config_do_not_reach_the_terminal(cli, tiny, tmp_path):
    source = tiny("modelopt").folder
    out, _ = cli("check", edited(source, tmp_path, model_type="a\x1b[2J", architectures=[]))
    _, error = cli("check", edited(source, tmp_path, quantization_config={"quant_method": "a\x1b[2J"}))
    assert all("\x1b" not in message and r"a\x1b[2J" in message for message in (out, error))


def test_serve_refuses_bad_options_before_the_engine_starts(cli, tiny):
    folder = tiny("modelopt").folder
    assert (
        "no activations 'int4'"
        in cli("serve", folder, "--additional-config", '{"fp4_moe": {"activations": "int4"}}')[1]
    )
    assert "needs a JSON object" in cli("serve", folder, "--additional-config={fp4_moe}")[1]
    assert cli("serve", folder, "--additional-config.fp4_moe.activations", "fp8", "--port", "1")[1] is None
