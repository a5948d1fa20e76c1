"""`fp4-moe check`, on sound, faulty and broken checkpoints."""

import json
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_plugin import load_experts
from fp4_moe_plugin.check import check_model, fit_on_gpu
from fp4_moe_plugin.checkpoint.files import INDEX, StoredTensor
from fp4_moe_plugin.errors import CheckpointError
from support.checkpoints import DIALECTS, edited, load, quantization_config
from support.families import add_tokenizer

LAYER = "model.layers.1.mlp.experts"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.mark.parametrize("dialect", list(DIALECTS))
def test_a_sound_checkpoint_is_described(cli, tiny, dialect):
    out, error = cli("check", tiny(dialect).folder)
    assert error is None and "Suspicious" not in out
    assert f"Dialect: {dialect.removesuffix('-' + DIALECTS[dialect])}." in out
    assert "2 layers of 8 experts: hidden 128, intermediate 96, top-2, gated" in out
    assert f"Weights: {DIALECTS[dialect]}." in out and "Memory for weights" in out
    assert all(kind in out for kind in ("Blackwell", "Hopper", "other GPUs", "CPU"))


@pytest.mark.parametrize("quantized", [True, False])
def test_the_memory_is_that_of_the_weights(cli, tiny, quantized):
    model = tiny("modelopt", intermediate=128)  # a size that needs no padding
    folder = model.folder if quantized else model.twin
    tensors = load(model.folder)[1]
    experts = sum(tensor.nbytes for name, tensor in tensors.items() if ".experts." in name)
    rest = sum(tensor.nbytes for tensor in tensors.values()) - experts
    line = next(line for line in cli("check", folder)[0].splitlines() if line.startswith("Memory"))
    total, of_experts, of_rest = (1000 * float(number) for number in re.findall(r"([\d.]+) kB", line))
    assert experts <= of_experts < 1.1 * experts  # a scale for each row adds 6% at this width
    assert of_rest == pytest.approx(rest, abs=100) and total == pytest.approx(of_experts + of_rest, abs=200)


def test_packed_weights_are_not_read(cli, tiny, monkeypatch):
    read, names = StoredTensor.read_bytes, []
    monkeypatch.setattr(StoredTensor, "read_bytes", lambda self, *span: names.append(self.name) or read(self, *span))
    cli("check", tiny("modelopt").folder)
    assert any(".experts." in name for name in names)
    assert all("scale" in name for name in names if ".experts." in name)


def test_every_faulty_tensor_is_named_and_the_loader_agrees(cli, tiny, tmp_path):
    source = tiny("modelopt", bias=True).folder
    scales = load(source)[1][f"{LAYER}.0.up_proj.weight_scale"].view(torch.uint8)
    faults = {
        "0.gate_proj.weight": None,
        "1.up_proj.weight": torch.zeros(96, 32, dtype=torch.uint8),
        "2.up_proj.weight_scale": scales.index_fill(0, torch.tensor(3), 0x7F).view(torch.float8_e4m3fn),
        "3.up_proj.weight_scale": (scales | 0x80).view(torch.float8_e4m3fn),
        "4.up_proj.weight_scale": scales.float(),
        "5.down_proj.weight_scale_2": torch.tensor(torch.inf),
        "5.up_proj.weight_scale_2": torch.tensor(0.0),
        "6.down_proj.bias": None,
        "6.up_proj.bias": torch.full((96,), torch.nan),
        "7.up_proj.pre_quant_scale": torch.ones(128),
        "8.up_proj.weight": torch.zeros(96, 64, dtype=torch.uint8),
    }
    _, error = cli("check", edited(source, tmp_path, {f"{LAYER}.{name}": value for name, value in faults.items()}))
    assert sorted(line.split()[0] for line in error.splitlines()[1:]) == sorted(f"{LAYER}.{name}" for name in faults)
    with pytest.raises(CheckpointError, match="and 3 more"):
        load_experts(tmp_path, layer=1)


def test_suspicious_tensors_are_named_without_failing(cli, tiny, tmp_path):
    doubts = {
        f"{LAYER}.2.up_proj.weight_scale": torch.zeros(96, 8).to(torch.float8_e4m3fn),
        f"{LAYER}.3.up_proj.weight_scale_2": torch.tensor(1e-9),
        f"{LAYER}.4.up_proj.input_scale": None,
    }
    out, error = cli("check", edited(tiny("modelopt").folder, tmp_path, doubts))
    assert error is None
    assert all(f"Suspicious: {name} " in out for name in doubts)


def test_a_layer_that_lost_all_its_experts(cli, tiny, tmp_path):
    source = tiny("modelopt").folder
    for lost in (LAYER, "model.layers.1."):
        _, error = cli("check", edited(source, tmp_path, {name: None for name in load(source)[1] if lost in name}))
        assert "layer 1 has no expert tensors" in error


@pytest.mark.parametrize(
    ("layer", "ignore", "fails"),
    [
        (LAYER, [], True),
        (LAYER, ["model.layers.10.*"], True),
        (LAYER, [LAYER], False),
        (LAYER, ["model.layers.1.*"], False),
        (LAYER, [r"re:.*layers\.1\..*"], False),
        ("mtp.layers.0.mlp.experts", [], False),
    ],
)
def test_an_unquantized_layer_must_be_declared_unless_it_is_a_draft(cli, tiny, tmp_path, layer, ignore, fails):
    model = tiny("modelopt")
    tensors = {name: None for name in load(model.folder)[1] if name.startswith(layer)}
    tensors |= {name.replace(LAYER, layer): t for name, t in load(model.twin)[1].items() if name.startswith(LAYER)}
    folder = edited(
        model.folder,
        tmp_path,
        tensors,
        quantization_config=quantization_config("modelopt") | {"ignore": [*ignore, "*self_attn*"]},
    )
    out, error = cli("check", folder)
    assert bool(error) == fails
    assert (f"{layer} is unquantized, but the config does not say so" in out + (error or "")) == (fails or not ignore)


def test_an_unquantized_model_is_checked_for_non_finite_weights(cli, tiny, tmp_path):
    twin, name = tiny("modelopt").twin, f"{LAYER}.3.up_proj.weight"
    assert "become NVFP4 as they load" in cli("check", twin)[0]
    assert f"{name} holds NaN" in cli("check", edited(twin, tmp_path, {name: torch.full((96, 128), torch.inf)}))[1]


def index_of(file):
    return json.dumps({"weight_map": {"lm_head.weight": file}})


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", lambda old: old[:-100], "cut short or damaged"),
        ("model.safetensors", lambda old: b"", "cut short or damaged"),
        ("model.safetensors", POINTER, "Git LFS pointer"),
        ("model.safetensors", None, "no .safetensors file"),
        ("copy.safetensors", lambda old: old, "is in both"),
        (INDEX, index_of("model-00002.safetensors"), "'model-00002.safetensors', which is missing"),
        (INDEX, index_of("../model.safetensors"), "outside the model's folder"),
        (INDEX, index_of("/model.safetensors"), "outside the model's folder"),
        (INDEX, '{"weight_map": []}', "weight_map"),
        (INDEX, index_of("tokenizer.json"), "two sets of weights"),
        ("model-00002-of-00002.safetensors", lambda old: old, "model-00001-of-00002.safetensors is missing"),
        ("config.json", '{"num_hidden_layers": "2"}', '"num_hidden_layers": "2", not a whole number'),
        ("config.json", '{"text_config": {"num_experts": 8.5}}', '"num_experts": 8.5, not a whole number'),
        ("config.json", '{"num_hidden_layers": 1000000000000}', "above the limit"),
        ("config.json", '{"quantization_config": "fp4"}', '"quantization_config": "fp4", not an object'),
        ("config.json", '{"num_experts": 8, "quantization_config": {"ignore": "lm_head"}}', '"ignore" is not a list'),
        ("model.safetensors", lambda old: old.replace(b"lm_head.weight", rb"\u001b[2Jweigh", 1), r"'\x1b[2Jweigh'"),
        ("config.json", '{"model_type": ', "config.json is not valid JSON"),
        ("config.json", "[]", "JSON object"),
        ("config.json", POINTER, "Git LFS pointer"),
        ("config.json", None, "config.json is missing"),
    ],
)
def test_a_broken_file_gets_one_message_from_every_command(cli, tiny, tmp_path, text, file, content, message):
    folder = shutil.copytree(tiny("modelopt").twin, tmp_path / "model")
    add_tokenizer(folder)
    if content is None:
        (folder / file).unlink()
    else:
        weights = (folder / "model.safetensors").read_bytes()
        (folder / file).write_bytes(content(weights) if callable(content) else content.encode())
    for command in (
        ("check", folder),
        ("convert", folder, tmp_path / "out"),
        ("eval", folder, "--text", text),
        ("serve", folder),
    ):
        _, error = cli(*command)
        assert message in error and "\n" not in error
    assert not (tmp_path / "out").exists()


def test_models_that_are_not_there_or_have_no_experts(cli, tiny, tmp_path):
    source = tiny("modelopt").twin
    dense = edited(source, tmp_path / "dense", {name: None for name in load(source)[1] if ".experts." in name})
    assert "has no routed experts" in cli("check", dense)[1]
    assert "has no routed experts" in cli("convert", dense, tmp_path / "out")[1]
    assert "There is no folder" in cli("check", tmp_path / "absent")[1]
    assert "is a file" in cli("check", source / "config.json")[1]


def test_a_config_as_windows_saves_it(cli, tiny, tmp_path):
    source = tiny("modelopt").folder
    folder = shutil.copytree(source, tmp_path / "model")
    content = json.dumps(dict(reversed(load(source)[0].items())), indent=2).replace("\n", "\r\n\r\n")
    (folder / "config.json").write_bytes(content.encode("utf-8-sig"))
    assert cli("check", folder) == cli("check", source)


@given(st.floats(4, 200), st.lists(st.integers(1, 2**33), max_size=60), st.integers(0, 2**35))
def test_the_host_layers_are_the_fewest_that_leave_room(memory_gib, layer_bytes, other_bytes):
    total = other_bytes + sum(layer_bytes)
    room = (memory_gib - max(3, memory_gib / 5)) * 2**30
    count = fit_on_gpu(memory_gib, total, layer_bytes).host_layers
    if count is None:
        assert other_bytes > room - 1
    else:
        assert total - sum(layer_bytes[:count]) <= room + 1
        assert count == 0 or total - sum(layer_bytes[: count - 1]) > room - 1


def test_check_says_how_many_host_layers_a_gpu_needs(cli, tiny):
    folder = tiny("modelopt").folder
    report = check_model(str(folder))
    just_short = 3 + (report.expert_bytes + report.other_bytes - 1) / 2**30
    for memory, answer in ((24, "needs no host layers"), (just_short, '{"host_layers": 1}'), (2, "is too small")):
        assert answer in cli("check", folder, "--gpu-memory", memory)[0]
    assert "takes the GiB of one GPU" in cli("check", folder, "--gpu-memory", "nan")[1]
