"""`fp4-moe convert`. `test_families.py` runs it on each family's layout."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp4_moe_plugin import load_experts, load_model
from fp4_moe_plugin.checkpoint.files import INDEX
from fp4_moe_plugin.convert import destination
from fp4_moe_plugin.convert.destination import RECORD, open_destination
from support import oracle
from support.cases import make_batch, make_weights
from support.checkpoints import edited, load, save

LAYER = "model.layers.1.mlp.experts"
RELEASED = Path(__file__).parents[1] / "released"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_defaults(cli, source, tmp_path):
    before = contents(source)
    out, error = cli("convert", source, tmp_path)
    assert error is None and contents(source) == before
    assert "with search" in out and "% of the bytes" in out and "self_attn.q_proj  (2)" in out
    assert all(contents(tmp_path)[name] == before[name] for name in ("tokenizer.json", "generation_config.json"))
    (config, tensors), (_, originals) = load(tmp_path), load(source)
    assert json.loads((tmp_path / INDEX).read_text())["weight_map"].keys() == tensors.keys()
    kept = {name: tensor for name, tensor in originals.items() if ".experts." not in name}
    assert all(torch.equal(tensors[name], tensor) for name, tensor in kept.items())
    size = {name: sum(t.nbytes for t in group.values()) for name, group in (("all", originals), ("kept", kept))}
    assert f"Converted {1 - size['kept'] / size['all']:.1%} of the bytes" in out
    assert json.loads((tmp_path / INDEX).read_text())["metadata"]["total_size"] == sum(
        t.nbytes for t in tensors.values()
    )
    quantization = config["quantization_config"]
    *listed, _all_but_the_experts = quantization["ignore"]
    assert listed == sorted(name.removesuffix(".weight") for name, t in kept.items() if t.ndim == 2)
    assert quantization["config_groups"]["experts"]["input_activations"] is None
    assert "fp4_moe" not in config
    assert load_experts(tmp_path).activations == load_experts(source).activations == "bf16"
    assert "Activations: bf16, which adds no error. --activations nvfp4" in out
    assert tensors[f"{LAYER}.3.gate_proj.weight_global_scale"] == tensors[f"{LAYER}.3.up_proj.weight_global_scale"]


@pytest.mark.parametrize(
    ("flags", "with_text", "activations", "key", "input_scales"),
    [
        (["--format", "mxfp4"], False, "bf16", False, False),
        (["--format", "mxfp4"], True, "bf16", False, False),
        (["--format", "mxfp4", "--activations", "mxfp8"], False, "mxfp8", True, False),
        (["--activations", "nvfp4"], False, "nvfp4", True, False),
        (["--activations", "nvfp4", "--dialect", "modelopt"], False, "nvfp4", True, False),
        (["--activations", "bf16"], True, "bf16", False, False),
        (["--activations", "fp8"], True, "fp8", True, False),
        (["--activations", "nvfp4_static", "--method", "rtn"], True, "nvfp4_static", True, True),
    ],
)
def test_the_result_declares_the_activations_that_were_chosen(
    cli, source, text, tmp_path, flags, with_text, activations, key, input_scales
):
    calibration = ["--calibration", text, "--calibration-tokens", 32] if with_text else []
    out, _ = cli("convert", source, tmp_path, *flags, *calibration)
    config, tensors = load(tmp_path)
    assert load_experts(tmp_path).activations == activations and f"Activations: {activations}," in out
    assert ("fp4_moe" in config) == key
    assert any(".input_global_scale" in name for name in tensors) == input_scales
    quantization = config["quantization_config"]
    assert ("local" in str(quantization) or quantization.get("quant_algo") == "NVFP4") == input_scales


def test_both_dialects_hold_the_same_model(cli, source, tmp_path):
    for dialect in ("modelopt", "compressed-tensors"):
        cli("convert", source, tmp_path / dialect, "--method", "rtn", "--dialect", dialect)
    batch = make_batch(make_weights(experts=8), 4)
    assert torch.equal(*(load_experts(folder)(*batch) for folder in tmp_path.iterdir()))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("hidden", "intermediate", "dtype"), [(64, 32, torch.float32), (32, 32, torch.float16)])
def test_stacked_experts_in_either_orientation_even_when_square(cli, tmp_path, transposed, hidden, intermediate, dtype):
    generator = torch.Generator().manual_seed(0)
    gate, up, down = (
        torch.randn(2, *sizes, generator=generator).to(dtype)
        for sizes in [(intermediate, hidden)] * 2 + [(hidden, intermediate)]
    )
    biases = torch.randn(2, 2 * intermediate, generator=generator), torch.randn(2, hidden, generator=generator)
    separate = {}
    for name, matrices, bias in zip(
        ("gate", "up", "down"), (gate, up, down), (*biases[0].chunk(2, 1), biases[1]), strict=True
    ):
        separate |= {
            f"{LAYER}.{e}.{name}_proj.{kind}": t[e]
            for e in range(2)
            for kind, t in (("weight", matrices), ("bias", bias))
        }
    stacked = {f"{LAYER}.gate_up_proj": torch.cat([gate, up], 1), f"{LAYER}.down_proj": down}
    stacked = {name: t.mT if transposed else t for name, t in stacked.items()} | dict(
        zip((f"{name}_bias" for name in stacked), biases, strict=True)
    )
    results = []
    for name, tensors in (("separate", separate), ("stacked", stacked)):
        cli("convert", save(tmp_path / name, {"num_experts": 2}, tensors), tmp_path / f"{name}-out")
        results.append(contents(tmp_path / f"{name}-out")["model-00001-of-00001.safetensors"])
    assert results[0] == results[1]


def test_block_scaled_fp8(cli, source, tmp_path):
    fp8, exact, generator = {}, {}, torch.Generator().manual_seed(0)
    for name, tensor in load(source)[1].items():
        if name.endswith("_proj.weight"):  # blocks of 48 by 48, so that the last ones are partial
            scales = 1e-3 + torch.rand(-(len(tensor) // -48), -(tensor.shape[1] // -48), generator=generator) / 100
            spread = scales.repeat_interleave(48, 0).repeat_interleave(48, 1)[: len(tensor), : tensor.shape[1]]
            codes = (tensor / spread).to(torch.float8_e4m3fn)
            fp8 |= {name: codes, f"{name}_scale_inv": scales}
            exact[name] = (codes.float() * spread).to(torch.float32 if ".experts." in name else torch.bfloat16)
    quantization = {"quant_method": "fp8", "weight_block_size": [48, 48]}
    out, _ = cli("convert", edited(source, tmp_path / "fp8", fp8, quantization_config=quantization), tmp_path / "a")
    cli("convert", edited(source, tmp_path / "exact", exact), tmp_path / "b")
    assert "8 of those were FP8 and are now BF16" in out
    assert contents(tmp_path / "a") | {RECORD: 0} == contents(tmp_path / "b") | {RECORD: 0}


@pytest.mark.parametrize("pattern", [LAYER, "model.layers.1.*", "layers.1", r"re:.*\.1\.mlp"])
def test_an_ignored_layer_stays_as_it_is(cli, source, tmp_path, pattern):
    cli("convert", "--ignore", "lm_head", pattern, source, tmp_path)
    tensors, name = load(tmp_path)[1], f"{LAYER}.0.up_proj.weight"
    assert torch.equal(tensors[name], load(source)[1][name])
    assert name.replace("layers.1", "layers.0") + "_packed" in tensors
    assert cli("check", tmp_path)[1] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ignore", "*.3.up_proj"], "ignore all of"),
        (["--ignore", "layers.10"], "matches nothing"),
        (["--ignore", "*"], "nothing to convert"),
        (["--ignore", "re:("], "not a valid regular expression"),
        (["--format", "mxfp4", "--dialect", "modelopt"], "NVFP4 only"),
        (["--activations", "nvfp4:search"], "Use one of"),
        (["--activations", "nvfp4_static"], "needs input scales"),
        (["--activations", "bf16", "--method", "rtn", "--calibration", "a.txt"], "no use for text"),
        (["--text-field", "text"], "Give --calibration"),
        (["--calibration", "absent.txt"], "absent.txt"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(cli, source, tmp_path, flags, message):
    assert message in cli("convert", source, tmp_path / "out", *flags)[1]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        (f"{LAYER}.5.down_proj.weight", torch.full((128, 64), torch.nan), "holds NaN"),
        (f"{LAYER}.5.up_proj.weight", None, "is missing"),
        (f"{LAYER}.5.up_proj.weight", torch.ones(64, 96), "holds a matrix of [64, 96]"),
        ("model.norm.weight", torch.full((128,), -torch.inf), "holds NaN or infinity"),
    ],
)
def test_a_bad_weight_is_named_and_leaves_no_model(cli, source, tmp_path, name, tensor, fault):
    assert f"{name} {fault}" in cli("convert", edited(source, tmp_path / "in", {name: tensor}), tmp_path / "out")[1]
    assert not any((tmp_path / "out" / name).exists() for name in ("config.json", INDEX))


def test_destinations_that_hold_something_else_are_left_alone(cli, source, tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not empty" in cli("convert", source, tmp_path)[1]
    assert "is a file" in cli("convert", source, tmp_path / "notes.txt")[1]
    assert contents(tmp_path) == {"notes.txt": b"mine"}
    assert all("inside the source" in cli("convert", source, path)[1] for path in (source, source / "out"))
    assert "already quantized" in cli("convert", tiny("modelopt").folder, tmp_path / "out")[1]
    cli("convert", source, tmp_path / "out")
    done = contents(tmp_path / "out")
    assert "another method" in cli("convert", source, tmp_path / "out", "--method", "rtn")[1]
    assert "another source" in cli("convert", tiny("modelopt").twin, tmp_path / "out")[1]
    with open_destination(tmp_path / "out", source, {}):
        assert "Another conversion is writing" in cli("convert", source, tmp_path / "out")[1]
    assert contents(tmp_path / "out") == done


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_full_disk_leaves_nothing_complete_and_the_same_command_resumes(
    cli, source, text, tmp_path, monkeypatch, calibrated
):
    flags = ["--calibration", text, "--calibration-tokens", 512] * calibrated
    cli("convert", source, tmp_path / "whole", *flags)
    append, written = destination.ShardWriter.append, []

    def append_until_full(self, name, piece):
        written.append(name)
        if name == f"{LAYER}.4.up_proj.weight_packed" and written.count(name) == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(self, name, piece)

    monkeypatch.setattr(destination.ShardWriter, "append", append_until_full)
    assert "No space left on device. Once that is mended" in cli("convert", source, tmp_path / "out", *flags)[1]
    assert sorted(contents(tmp_path / "out")) == [RECORD, *(f"model-0000{i}-of-00003.safetensors" for i in (1, 2))]
    before = len(written)
    assert cli("convert", source, tmp_path / "out", *flags)[1] is None
    assert all(name.startswith(LAYER) for name in written[before:])
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_killed_conversion_resumes(cli, source, tmp_path):
    dies_midway = (
        "import os; from fp4_moe_plugin import cli; from fp4_moe_plugin.convert.destination import ShardWriter as W; "
        "append = W.append; "
        f"W.append = lambda s, n, p: os.kill(os.getpid(), 9) if '{LAYER}.4' in n else append(s, n, p); "
        "cli.main()"
    )
    process = subprocess.run([sys.executable, "-c", dies_midway, "convert", source, tmp_path / "out"], check=False)
    assert process.returncode == -signal.SIGKILL
    assert "config.json is missing" in cli("check", tmp_path / "out")[1]
    for name in ("out", "whole"):
        cli("convert", source, tmp_path / name)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_calibration_declares_w4a4_and_gives_every_expert_input_scales(cli, source, text, tmp_path, dialect):
    draft = {name.replace(LAYER, "mtp.layers.0.mlp.experts"): t for name, t in load(source)[1].items() if LAYER in name}
    folder = edited(source, shutil.copytree(source, tmp_path / "in"), draft)
    out, _ = cli(
        "convert", folder, tmp_path / "out", "--calibration", text, "--calibration-tokens", 32, "--dialect", dialect
    )
    config, tensors = load(tmp_path / "out")
    assert "with gptq" in out and "fp4_moe" not in config
    assert sum(".experts." in name and ".input_" in name for name in tensors) == 2 * 8 * 3
    assert all(torch.equal(tensors[name], tensor) for name, tensor in draft.items())
    per_token, static = (load_experts(tmp_path / "out", activations=name) for name in ("auto", "nvfp4_static"))
    assert per_token.activations == "nvfp4"
    # Inputs are normalized, so their largest is a few units: the scale leaves 16 times that.
    assert 16 * 2 < 2688 / static.layer.input_scale < 16 * 6
    batch = make_batch(make_weights(experts=8), 8)
    oracle.assert_rows_close(static(*batch), load_experts(source, activations="bf16")(*batch), 0.4)


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("*/")), ids=lambda path: path.name)
def test_checkpoints_from_earlier_releases_open_whole(cli, folder):
    expected = json.loads((folder / "expected.json").read_text())
    experts = load_experts(folder)
    got = experts(torch.tensor(expected["x"]).bfloat16(), torch.tensor([[0.75, 0.25]]), torch.tensor([[1, 0]]))
    assert experts.activations == expected["activations"]
    oracle.assert_rows_close(got, torch.tensor(expected["y"]))
    if "logits" in expected:  # of the decoded weights in FP32
        logits = load_model(folder)(torch.tensor(expected["ids"])).logits[0]
        oracle.assert_rows_close(logits, torch.tensor(expected["logits"]), 0.04)
    assert cli("check", folder)[1] is None
