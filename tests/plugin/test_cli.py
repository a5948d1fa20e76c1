"""The command line's own handling of arguments and errors."""

import shutil

import pytest

from fp4_moe_plugin.cli import _spread_lists, main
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
