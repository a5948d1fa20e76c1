"""The GPU report's comparison of two servers, on stand-ins. The whole rehearsal starts real ones."""

import json
import math
import re
import time
from pathlib import Path

import pytest
import torch

from fp4_moe_plugin.bench.shapes import Shape
from fp4_moe_plugin.check import check_model
from fp4_moe_plugin.gpu_report.programs.checkpoint import RandomModel, write_checkpoint
from fp4_moe_plugin.gpu_report.programs.servers import Load, ServerComparison, gpu_model
from fp4_moe_plugin.gpu_report.results import read_servers

OUR_LINE = "fp4_moe: weights nvfp4 (modelopt), activations fp8, kernel hopper."
SCORES = [-9.0, -11.0] * 8


class StandIn:
    log = Path("server.log")

    def __init__(self, name, text="", scores=SCORES, seconds=1.0, starts=True):
        self.name = name
        self.text = text
        self.scores = scores
        self.seconds = seconds
        self.starts = starts
        self.began = time.monotonic()

    def is_up(self):
        if not self.starts:
            raise RuntimeError("exited with status 1")
        return True

    def find_in_log(self, pattern):
        return (re.search(pattern, self.text) or [None])[0]

    def log_probabilities(self, prompt):
        return self.scores

    def seconds_for(self, prompts, new_tokens):
        return self.seconds

    def stop(self):
        self.starts = False


@pytest.fixture
def compare(capsys):
    def compare(ours, theirs):
        comparison = ServerComparison(vocabulary=100)
        comparison.starting += [ours, theirs]
        comparison.wait_for_answers()
        comparison.time(Load(clients=4, new_tokens=10, long_prompt=50))
        return read_servers([json.loads(line) for line in capsys.readouterr().out.splitlines()])

    return compare


def test_two_servers_that_agree(compare):
    ours = StandIn("fp4_moe", OUR_LINE, [score + 0.2 for score in SCORES], seconds=0.5)
    result = compare(ours, StandIn("vllm"))
    assert not result.failures and not result.gaps
    lines = [" ".join(line.split()) for line in result.table]
    assert any("differ by 0.20" in line for line in lines)
    assert lines[-3:] == [
        "decode, one client 10.0 20.0 2.00x",
        "decode, many clients 40.0 80.0 2.00x",
        "one long prompt 50.0 100.0 2.00x",
    ]


@pytest.mark.parametrize(
    ("text", "scores", "failure"),
    [
        (OUR_LINE, SCORES[::-1], "differ by 2.00"),
        (OUR_LINE, [math.nan, *SCORES[1:]], "not finite"),
        ("", SCORES, "the plugin did not take the experts"),
        (f"{OUR_LINE}\nThe hopper kernels failed their self-check, so", SCORES, "hopper kernels failed"),
    ],
)
def test_an_answer_is_not_enough(compare, text, scores, failure):
    (found,) = compare(StandIn("fp4_moe", text, scores), StandIn("vllm")).failures
    assert failure in found


def test_one_server_is_timed_although_the_other_does_not_start(compare):
    result = compare(StandIn("fp4_moe", OUR_LINE), StandIn("vllm", "ValueError: no backend", starts=False))
    assert result.failures == [
        "The vllm server failed (exited with status 1). logs/server.log has ValueError: no backend"
    ]
    assert " ".join(result.table[-1].split()) == "one long prompt - 50.0"
    assert len(result.gaps) == 4


def test_the_model_fits_the_gpu_and_is_a_sound_checkpoint(tmp_path):
    assert [gpu_model(free_gib).layers for free_gib in (10, 23, 79)] == [2, 11, 24]
    model = RandomModel(Shape(64, 32, 4, 2), layers=2, heads=2, kv_heads=1, head_size=32, vocabulary=64)
    write_checkpoint(model, tmp_path / "model", torch.device("cpu"))
    report = check_model(str(tmp_path / "model"))
    assert not report.problems and [group.weights for group in report.groups] == ["nvfp4"]
