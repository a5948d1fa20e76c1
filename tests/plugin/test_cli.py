"""The command line's own handling of arguments and errors."""

import dataclasses
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from fp4_moe_kernels.experts import GEMMS
from fp4_moe_kernels.formats import spec
from fp4_moe_kernels.target import BACKENDS
from fp4_moe_plugin import choices
from fp4_moe_plugin.cli import _spread_lists, main
from fp4_moe_plugin.loading.options import Options
from support.checkpoints import edited


@pytest.mark.parametrize(
    ("given", "spread"),
    [
        ("convert --ignore x in out", "convert --ignore x in out"),
        ("convert in --ignore x y out", "convert in --ignore x --ignore y out"),
        ("convert --method rtn --ignore x y in out", "convert --method rtn --ignore x --ignore y in out"),
        ("convert in out --ignore x y --method=rtn", "convert in out --ignore x --ignore y --method=rtn"),
        ("eval --activations a b model --text t", "eval --activations a --activations b model --text t"),
        ("eval --json model --tasks a b", "eval --json model --tasks a --tasks b"),
        ("bench --tokens 1 2 --json", "bench --tokens 1 --tokens 2 --json"),
    ],
)
def test_a_list_leaves_the_commands_own_arguments_alone(given, spread):
    assert _spread_lists(given.split()) == spread.split()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("covert a b", "covert"),
        ("convert a", "Missing argument"),
        ("convert a b --method best", "'rtn', 'search', 'gptq'"),
        ("convert a b --ignore", "--ignore"),
        ("eval a --tokens many", "--tokens"),
        ("check a --fast\x1b[2J", "No such option"),
    ],
)
def test_bad_arguments_get_one_line(capfd, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("fp4-moe: ") and cause in line and line.isprintable()


def test_no_arguments_show_the_help(cli):
    out, error = cli()
    assert error is None and "convert" in out


def test_the_version_is_the_projects(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert cli("--version") == (f"fp4-moe {project['version']}\n", None)


def test_the_list_of_options_is_what_the_server_and_the_kernels_have():
    assert [*choices.OPTIONS, *choices.OPEN_OPTIONS] == [field.name for field in dataclasses.fields(Options)]
    assert list(choices.OPTIONS["activations"]) == list(spec.FORMATS)
    assert (choices.AUTO, *choices.OPTIONS["backend"]) == BACKENDS
    assert (choices.AUTO, *choices.OPTIONS["gemm"]) == GEMMS
    assert choices.SCALE_RULES == spec.SCALE_RULES


@pytest.mark.parametrize("command", [[], ["serve"]])
def test_help_lists_each_option_with_its_values(cli, command):
    out, error = cli(*command, "--help")
    assert error is None
    for option, values in choices.OPTIONS.items():
        paragraph = out.partition(f"  {option}:\n")[2].partition("\n\n")[0]
        assert [line.split()[0] for line in paragraph.splitlines()] == list(values)
    assert re.search(r"nvfp4 +max, 4/6, search\n", out)


@pytest.mark.parametrize("command", ["convert", "eval"])
def test_help_lists_the_activation_formats(cli, command):
    assert ", ".join(spec.FORMATS) in " ".join(cli(command, "--help")[0].split())


def test_help_and_the_version_import_no_large_library():
    code = """
import contextlib, sys
from fp4_moe_plugin.cli import main
for arguments in (["--help"], ["serve", "--help"], ["convert", "--help"], ["--version"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
print(sorted({"torch", "triton", "transformers", "compressed_tensors", "vllm"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "[]"


def test_a_failed_conversion_prints_nothing_but_its_error(capfd, source, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SystemExit, match="not empty"):
        main(["convert", str(source), str(tmp_path)])
    assert capfd.readouterr() == ("", "")


def test_a_files_name_cannot_steer_the_terminal(cli, source, tmp_path):
    (shutil.copytree(source, tmp_path / "in") / "a\x1b[2Jb").touch()
    out, _ = cli("convert", tmp_path / "in", tmp_path / "out")
    assert "\x1b" not in out and r"a\x1b[2Jb" in out


def test_a_setting_that_the_models_code_cannot_take_gets_one_line(cli, source, text, tmp_path):
    model = edited(source, shutil.copytree(source, tmp_path / "model"), hidden_act="SILU")
    _, error = cli("convert", model, tmp_path / "fp4", "--calibration", text)
    assert "SILU" in error
    assert "\n" not in error
