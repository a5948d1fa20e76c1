"""What the commands print and draw: JSON, progress, results as they come, and the titles of pictures."""

import contextlib
import io
import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import matplotlib
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_plugin import check, display
from fp4_moe_plugin.bench.report import Timing, plot_timings
from fp4_moe_plugin.cli import main
from fp4_moe_plugin.convert import conversion
from fp4_moe_plugin.evaluate.divergence import Comparison
from support.checkpoints import edited, load

DOCS = Path(__file__).parents[2] / "docs"
LAYERS = [f"model.layers.{index}.mlp.experts" for index in (0, 1)]


def documented_fields(page, heading):
    """The names in the first column of the table whose first heading this is."""
    table = (DOCS / page).read_text().partition(f"| {heading} |")[2].partition("\n\n")[0]
    return {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}


def make_noisy(monkeypatch, module, name):
    """Makes a function print, as a library may."""
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: os.write(1, b"noise") and original(*arguments))


def test_check_as_json(cli, tiny, monkeypatch):
    make_noisy(monkeypatch, check, "Audit")
    folder = tiny("modelopt", bias=True).folder
    out, error = cli("check", folder, "--json")
    report = json.loads(out)
    (group,) = report["groups"]
    assert error is None and report["problems"] == report["doubts"] == report["not_fp4"] == []
    assert set(report) == documented_fields("models.md", "In `--json`")
    assert set(group) == documented_fields("models.md", "In a group")
    assert (report["model_type"], report["dialect"], report["moe_layers"]) == ("qwen3_moe", "modelopt", 2)
    assert [group[key] for key in ("layers", "num_experts", "hidden", "intermediate", "top_k")] == [
        LAYERS,
        8,
        128,
        96,
        2,
    ]
    assert [group[key] for key in ("gated", "biased", "weights", "activations")] == [True, True, "nvfp4", "nvfp4"]
    assert [choice["activations"] for choice in group["auto"].values()] == ["nvfp4", "fp8", "bf16", "nvfp4"]
    tensors = load(folder)[1]
    assert report["other_bytes"] == sum(tensor.nbytes for name, tensor in tensors.items() if ".experts." not in name)


def test_check_as_json_holds_every_problem_and_fails_with_one_line(cli, tiny, tmp_path):
    lost = [f"{layer}.0.up_proj.weight" for layer in LAYERS]
    out, error = cli("check", edited(tiny("modelopt").folder, tmp_path, dict.fromkeys(lost)), "--json")
    assert json.loads(out)["problems"] == [f"{name} is missing" for name in lost]
    assert error == f"fp4-moe: this model cannot be served as it is: {lost[0]} is missing (and 1 more)"


def test_an_error_leaves_no_json(cli, source, tmp_path):
    (tmp_path / "notes.txt").touch()
    for arguments in (("check", tmp_path), ("convert", source, tmp_path)):
        out, error = cli(*arguments, "--json")
        assert out == "" and len(error.splitlines()) == 1


def test_convert_as_json(cli, source, tmp_path, monkeypatch):
    make_noisy(monkeypatch, conversion, "source_layers")
    (shutil.copytree(source, tmp_path / "in") / "né\x1b.log").touch()
    command = ("convert", "--json", "--ignore", "layers.0", tmp_path / "in", tmp_path / "out", "--activations", "fp8")
    first = json.loads(cli(*command)[0])
    assert set(first) == documented_fields("converting.md", "In `--json`")
    assert [first[key] for key in ("format", "method", "activations")] == ["nvfp4", "search", "fp8"]
    assert first["bytes_before"] == sum(tensor.nbytes for tensor in load(source)[1].values())
    assert first["bytes_after"] == sum(tensor.nbytes for tensor in load(tmp_path / "out")[1].values())
    assert first["experts"] == {LAYERS[1]: "fp4"}
    assert f"{LAYERS[0]}.0.up_proj" in first["unquantized"] and "tokenizer.json" in first["copied"]
    assert first["left_behind"] == {"né\x1b.log": "not a file of the model"}
    assert not first["already_converted"]

    shard = max((tmp_path / "out").glob("*.safetensors"))
    shard.unlink()
    (tmp_path / "out" / "tokenizer.json").write_text("{}")
    changes = {"already_converted": True, "rewritten": [shard.name], "differing": ["tokenizer.json"]}
    assert json.loads(cli(*command)[0]) == first | changes


def percentages(text, title):
    return [int(percent) for percent in re.findall(rf"(?m)^{title}: (\d+)% after \d+ s$", text)]


def test_a_conversion_logs_its_progress(capfd, source, tmp_path):
    with pytest.raises(SystemExit):
        main(["convert", str(source), str(tmp_path)])
    out, err = capfd.readouterr()
    logged = percentages(err, "Converting")
    assert len(logged) == len(err.splitlines()) > 5 and logged[-1] == 100
    assert "Converting" not in out


@given(amounts=st.lists(st.integers(1, 1000), min_size=1, max_size=200))
def test_progress_lines_are_few_and_rise_to_100(amounts):
    with contextlib.redirect_stderr(io.StringIO()) as log, display.progress("Work", sum(amounts)) as advance:
        for amount in amounts:
            advance(amount)
    logged = percentages(log.getvalue(), "Work")
    assert logged == sorted(set(logged)) and len(logged) <= 10 and logged[-1] == 100


def test_slow_work_gets_a_line_each_minute_and_failed_work_never_reaches_100(capfd, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with pytest.raises(KeyError), display.progress("Work", 100) as advance:
        for _ in range(5):
            clock.now += 40
            advance(1)
        raise KeyError
    assert capfd.readouterr().err == "Work: 2% after 80 s\nWork: 4% after 160 s\n"


def test_a_terminal_gets_a_bar(capfd, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with display.progress("Work", 2) as advance:
        advance(1)
    err = capfd.readouterr().err
    assert "Work" in err and "\x1b[" in err and "after" not in err


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_eval_prints_a_result_before_it_starts_on_the_next(capfd, source, text, monkeypatch, flags):
    measure = Comparison.measure
    printed = []
    monkeypatch.setattr(Comparison, "measure", lambda *given: printed.append(capfd.readouterr()) or measure(*given))
    with pytest.raises(SystemExit):
        main(["eval", str(source), "--text", str(text), "--tokens", "40", "--activations", "nvfp4", "bf16", *flags])
    assert printed[0].out == "" and percentages(printed[0].err, "Running the reference")[-1] == 100
    assert "nvfp4" in printed[1].out and percentages(printed[1].err, "Evaluating nvfp4")[-1] == 100
    (last,) = capfd.readouterr().out.splitlines()
    assert "bf16" in last


def texts_in(path):
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_a_picture_names_the_model_and_its_reference_as_text(cli, source, text, tmp_path):
    model = shutil.copytree(source, tmp_path / r"a$\nope_$ <b>")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        flags = ("--reference", source, "--text", text, "--tokens", 40, "--plot", tmp_path / "kl.svg")
        assert cli("eval", model, *flags)[1] is None
    assert {model.name, f"against {source.name}"} <= set(texts_in(tmp_path / "kl.svg"))


def test_the_benchmarks_picture_names_its_shapes_and_machine(tmp_path):
    timings = [Timing(shape, "auto", tokens, 9.0, 5.0) for shape in ("qwen3-30b", "64,32,4,2") for tokens in (1, 8)]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_timings(timings, "a $5 or $6 CPU", tmp_path / "times.svg")
    assert {"One MoE layer of qwen3-30b and 64,32,4,2", "a $5 or $6 CPU"} <= set(texts_in(tmp_path / "times.svg"))


def test_bench_prints_a_shapes_table_before_it_starts_on_the_next(capfd, monkeypatch):
    printed = []

    def time_wire(name, *_):
        printed.append(capfd.readouterr().out)
        yield Timing(name, "pack-nvfp4", 4, 9.0, 5.0)

    monkeypatch.setattr("fp4_moe_plugin.bench.wire.time_wire", time_wire)
    monkeypatch.setattr("fp4_moe_plugin.bench.timing.Machine.measure", lambda device: None)
    with mock.patch.dict(os.environ), pytest.raises(SystemExit):
        main(["bench", "--wire", "--shape", "64,32,4,2", "96,64,4,1", "--tokens", "4"])
    assert "64,32,4,2, tokens" in printed[1]
    rest = capfd.readouterr().out
    assert "96,64,4,1, tokens" in rest and "64,32,4,2" not in rest
