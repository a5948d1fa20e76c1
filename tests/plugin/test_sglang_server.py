"""A real `sglang serve`, against Transformers in FP32 on the decoded weights."""

import json
import os
import subprocess

import pytest

from support import sglang
from support.server import transformers_scores
from support.sglang import FLAG, make_exact_family, serving

pytestmark = [pytest.mark.server, sglang.needs_sglang]


def errors_of(server, twin):
    sequences, scores = server.generate()
    return (scores - transformers_scores(twin, sequences)).abs()


def assert_scores_match(server, twin):
    """A near tie in a router can flip one token's experts, so a few tokens may be further off."""
    errors = errors_of(server, twin)
    assert errors.median() < 0.015
    assert errors.quantile(0.9) < 0.045


def test_the_stock_command_on_a_converted_model_with_a_shared_expert_and_a_scaling_factor(cli, tmp_path):
    source = make_exact_family(tmp_path / "source", "glm4_moe", routed_scaling_factor=2.5)
    assert cli("convert", source, tmp_path / "fp4", "--method", "rtn")[1] is None
    with serving("sglang", ["--model-path", tmp_path / "fp4", *FLAG], tmp_path / "log") as server:
        assert_scores_match(server, source)
        assert_scores_match(server, source)  # now from the cache of prefixes
        assert errors_of(server, make_exact_family(tmp_path / "unscaled", "glm4_moe")).median() > 0.03
    line = "fp4_moe: weights nvfp4 (compressed-tensors), activations bf16 (the checkpoint is weight-only), kernel cpu."
    assert server.log.read_text().count(line) == 1


@pytest.mark.slow
def test_our_command_on_gpt_oss_with_expert_parallelism_options_and_an_update(tiny, tmp_path):
    model = tiny("gpt-oss")
    new = tiny("gpt-oss", seed=5)
    arguments = [model.folder, "--engine", "sglang", "--tp-size", "2", "--ep-size", "2", "--chunked-prefill-size", "16"]
    arguments += ["--additional-config", json.dumps({"fp4_moe": {"backend": "torch"}}), "--admin-api-key", "key"]
    with serving("fp4-moe", arguments, tmp_path / "log") as server:
        assert_scores_match(server, model.twin)
        reply = server.post("/update_weights_from_disk", {"model_path": str(new.folder)}, Authorization="Bearer key")
        assert reply["success"]
        assert_scores_match(server, new.twin)
    assert "kernel torch." in server.log.read_text()


@pytest.mark.slow
def test_data_parallel_attention(tiny, tmp_path):
    model = tiny("compressed-tensors-mxfp4")
    arguments = [model.folder, "--engine", "sglang", "--tp-size", "2", "--attn-dp-size", "2", "--ep-size", "2"]
    arguments += ["--additional-config", json.dumps({"fp4_moe": {"activations": "bf16"}})]
    with serving("fp4-moe", arguments, tmp_path / "log") as server:
        assert_scores_match(server, model.twin)


@pytest.mark.slow
def test_our_command_refuses_a_flag_in_one_line(tiny):
    command = [sglang.PROGRAMS / "fp4-moe", "serve", tiny("modelopt").folder, "--engine", "sglang", "--enable-eplb"]
    command += ["--host", "127.0.0.1"]
    ended = subprocess.run(command, env=os.environ | sglang.ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 1
    assert ended.stderr.splitlines()[-1].startswith("fp4-moe: fp4_moe cannot start: --enable-eplb moves experts")
    assert "Traceback" not in ended.stderr
