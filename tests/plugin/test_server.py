"""A real `vllm serve` on each dialect, against Transformers in FP32 on the decoded weights."""

import json
import os
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch

from fp4_moe_plugin.serving.vllm import cpu
from support.checkpoints import HIDDEN, LAYERS, edited
from support.server import FULL_GRAPHS, LOOPBACK, PROMPTS, serving, support_on_path, transformers_scores

pytestmark = pytest.mark.server
TWO_RANKS = ("--tensor-parallel-size", "2")
DATA_PARALLEL = ("--data-parallel-size", "2", "--enable-expert-parallel", "--api-server-count", "1")
ROUTING_SPY = ("--worker-extension-cls", "support.routing_spy.Spy")
OFFLINE_SCRIPT = """
import json, sys, vllm

if __name__ == "__main__":
    options = {"fp4_moe": {"activations": "bf16"}}
    llm = vllm.LLM(sys.argv[1], quantization="fp4_moe", skip_tokenizer_init=True, additional_config=options)
    settings = vllm.SamplingParams(max_tokens=1, logprobs=0, seed=0, detokenize=False)
    answer = llm.generate({"prompt_token_ids": json.loads(sys.argv[2])}, settings)[0].outputs[0]
    print("\\nanswer", json.dumps([answer.token_ids[0], answer.cumulative_logprob]))
"""


def assert_scores_match(server, twin, typical=0.03):
    """A near tie in a router can flip one token's experts, so a few tokens may be further off."""
    sequences, scores = server.generate()
    errors = (scores - transformers_scores(twin, sequences)).abs()
    assert errors.median() < typical / 2
    assert errors.quantile(0.9) < 1.5 * typical


@pytest.mark.slow
def test_modelopt_with_a_shared_expert_on_the_triton_kernels(tiny, tmp_path):
    model = tiny("modelopt", model_type="qwen2_moe")
    with serving(model.folder, tmp_path / "log", activations="bf16", backend="triton") as server:
        assert_scores_match(server, model.twin)
    line = "fp4_moe: weights nvfp4 (modelopt), activations bf16 (as asked), kernel portable."
    assert server.log.read_text().count(line) == 1


def test_a_prompt_through_the_sm_90_kernels_in_the_simulator(tiny, tmp_path):
    model = tiny("modelopt")
    launches = tmp_path / "launches"
    environment = cpu.ENVIRONMENT | support_on_path() | {"TRITON_INTERPRET": "0", "LAUNCH_LOG": str(launches)}
    flags = ["--worker-extension-cls", "support.simulated_worker.SimulatedH100", "--enforce-eager"]
    flags += ["--max-num-batched-tokens", "32"]
    options = {"activations": "bf16", "backend": "triton"}
    with serving(
        model.folder, tmp_path / "log", *flags, stock_command=True, environment=environment, **options
    ) as server:
        launches.write_text("")
        sequences, scores = server.generate(PROMPTS[:1], new_tokens=4)
    assert "activations bf16 (as asked), kernel hopper." in server.log.read_text()
    gemms = [name for name in launches.read_text().split() if "gemm" in name]
    assert gemms == ["hopper_gemm_kernel"] * 2 * LAYERS + ["mma_gemm_kernel"] * 2 * LAYERS * 3  # the prompt; 3 tokens
    errors = (scores - transformers_scores(model.twin, sequences)).abs()
    assert errors.median() < 0.015
    assert errors.quantile(0.9) < 0.045


@pytest.mark.slow  # by default, the server in `test_lora.py` has such ranks
def test_compressed_tensors_nvfp4_on_two_ranks_that_cannot_split_blocks_evenly(tiny, tmp_path):
    model = tiny("compressed-tensors-nvfp4")
    with serving(model.folder, tmp_path / "log", *TWO_RANKS, activations="bf16") as server:
        assert_scores_match(server, model.twin)


@pytest.mark.slow
def test_compressed_tensors_mxfp4_in_fp16(tiny, tmp_path):
    model = tiny("compressed-tensors-mxfp4")
    with serving(model.folder, tmp_path / "log", "--dtype", "float16", activations="bf16") as server:
        assert_scores_match(server, model.twin, typical=0.004)


@pytest.mark.slow
def test_gpt_oss_with_expert_parallelism(tiny, tmp_path):
    model = tiny("gpt-oss")
    with serving(model.folder, tmp_path / "log", *TWO_RANKS, "--enable-expert-parallel") as server:
        assert_scores_match(server, model.twin)
    assert "activations bf16 (the checkpoint is weight-only), kernel cpu" in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("dispatch", ["auto", "one_sided"])
def test_data_parallel_ranks_exchange_four_bit_tokens_and_match_one_rank(tiny, tmp_path, dispatch):
    model = tiny("modelopt", model_type="qwen2_moe" if dispatch == "auto" else "qwen3_moe")
    with serving(model.folder, tmp_path / "one", "--max-num-seqs", "1") as server:
        sequences, want = server.generate()
    traffic = tmp_path / "traffic"
    spy = support_on_path() | {"TRAFFIC_LOG": str(traffic)}
    flags = (*DATA_PARALLEL, "--worker-extension-cls", "support.traffic.Spy")
    with serving(model.folder, tmp_path / "two", *flags, environment=spy, dispatch=dispatch) as server:
        traffic.write_text("")
        _, first = server.generate(sequences[:1, :20].tolist(), new_tokens=1)
        sizes = Counter(int(line) for line in traffic.read_text().splitlines())
        _, got = server.generate(sequences[:, :-1].tolist(), new_tokens=1)
    assert "activations nvfp4 (as the checkpoint declares)" in server.log.read_text()
    assert "exchange (112 bytes a message, against 256 in 16 bits)" in server.log.read_text()
    # Until a second rounding flips an FP4 code, ranks differ from one rank by BF16 rounding alone.
    assert (got - want).abs().median() < 0.03
    assert (first - want[:1, :20]).abs().median() < 0.03
    if dispatch == "one_sided":
        assert not sizes
        return
    # In each of two layers, one rank sends the prompt's 20 slots and gets 20 rows of BF16 back. In every other
    # call a rank has only vLLM's one dummy token.
    slot = 112 + 16
    row = 2 * HIDDEN
    assert (sizes.pop(20 * slot), sizes.pop(20 * row)) == (2, 2)
    assert set(sizes) == {slot, row}


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), TWO_RANKS], ids=["dp", "dp-tp"])
def test_data_parallel_ranks_route_their_own_tokens_before_they_are_gathered(tiny, tmp_path, flags):
    model, routing = tiny("modelopt"), tmp_path / "routing"
    spy = support_on_path() | {"ROUTING_LOG": str(routing)}
    flags = ("--data-parallel-size", "2", "--api-server-count", "1", *ROUTING_SPY, *flags)
    with serving(model.folder, tmp_path / "log", *flags, environment=spy, activations="bf16") as server:
        routing.write_text("")
        server.generate(PROMPTS[:1], new_tokens=1)
        rows = {int(line.removeprefix("rows ")) for line in routing.read_text().splitlines()}
        assert_scores_match(server, model.twin)
    assert max(rows) == len(PROMPTS[0])  # gathered, the idle rank's row would be among them


def test_vllms_python_interface_needs_only_the_cpu_switch(tiny, tmp_path):
    model, script = tiny("modelopt"), tmp_path / "script.py"
    script.write_text(OFFLINE_SCRIPT)
    environment = {name: value for name, value in os.environ.items() if name not in cpu.ENVIRONMENT}
    command = [sys.executable, script, model.folder, json.dumps(PROMPTS[0])]
    result = subprocess.run(
        command, env=environment | LOOPBACK | {cpu.SWITCH: "1"}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    token, score = json.loads(re.search("(?m)^answer (.*)", result.stdout)[1])
    assert abs(score - transformers_scores(model.twin, torch.tensor([[*PROMPTS[0], token]]))[0, -1]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--all2all-backend", "allgather_reducescatter"), TWO_RANKS], ids=["named", "tp"])
def test_data_parallel_variants(tiny, tmp_path, flags):
    model = tiny("modelopt")
    with serving(model.folder, tmp_path / "log", *DATA_PARALLEL, *flags, activations="bf16") as server:
        assert_scores_match(server, model.twin)
    between = "fp4_moe's all-to-all exchange" if flags == TWO_RANKS else "vLLM's allgather_reducescatter"
    assert f"between ranks {between}" in server.log.read_text()


@pytest.mark.slow
def test_gpt_oss_with_tensor_parallelism(tiny, tmp_path):
    model = tiny("gpt-oss")
    with serving(model.folder, tmp_path / "log", *TWO_RANKS) as server:
        assert_scores_match(server, model.twin)


@pytest.mark.slow
def test_experts_move_under_load_balancing(tiny, tmp_path):
    model = tiny("modelopt")
    balancing = '{"num_redundant_experts": 2, "window_size": 2, "step_interval": 2, "use_async": false}'
    flags = (*TWO_RANKS, "--enable-expert-parallel", "--enable-eplb", "--eplb-config", balancing)
    flags += (*ROUTING_SPY, "--no-enable-prefix-caching")
    spy = support_on_path() | {"ROUTING_LOG": str(tmp_path / "routing")}
    with serving(model.folder, tmp_path / "log", *flags, environment=spy, activations="bf16") as server:
        for _ in range(3):
            assert_scores_match(server, model.twin)
    assert server.log.read_text().count("Rearranged experts") > 2
    assert "moved" in (tmp_path / "routing").read_text()


@pytest.mark.slow
def test_a_worker_that_gets_the_config_by_pickle_checks_the_whole_model(tiny, tmp_path):
    lost = "model.layers.1.self_attn.o_proj.weight"
    folder = edited(tiny("modelopt").folder, tmp_path / "model", {lost: None})
    environment = cpu.ENVIRONMENT | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with pytest.raises(AssertionError), serving(folder, tmp_path / "log", stock_command=True, environment=environment):
        pass
    assert f"{lost} is missing" in (tmp_path / "log").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dialect", "activations", "typical", "compiles"),
    [
        ("modelopt", "bf16", 0.03, False),
        ("gpt-oss", "auto", 0.03, False),
        ("modelopt", "fp8", 0.1, False),
        ("modelopt", "bf16", 0.03, True),  # torch.compile, as vLLM runs by default
    ],
)
def test_on_the_gpu_with_cuda_graphs(tiny, tmp_path, dialect, activations, typical, compiles):
    model = tiny(dialect)
    flags = [] if compiles else FULL_GRAPHS
    with serving(model.folder, tmp_path / "log", *flags, gpu=True, activations=activations) as server:
        assert_scores_match(server, model.twin, typical)
    assert "self-check" not in server.log.read_text()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "flags", "logged"),
    [
        pytest.param({"host_layers": 1}, [], "kernel cpu, in host memory", id="host_layers"),
        pytest.param(
            {}, ["--cpu-offload-gb", "1", "--cpu-offload-params", "experts", *FULL_GRAPHS], ", offloaded", id="uva"
        ),
    ],
)
def test_experts_in_host_memory_beside_cuda_graphs(tiny, tmp_path, options, flags, logged):
    model = tiny("modelopt", model_type="qwen2_moe")  # which has shared experts
    with serving(model.folder, tmp_path / "log", *flags, gpu=True, activations="bf16", **options) as server:
        assert_scores_match(server, model.twin, 0.03)
    assert logged in server.log.read_text()
    assert "Graph capturing finished" in server.log.read_text()
