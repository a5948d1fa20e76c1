"""A real `vllm serve` on each dialect, against Transformers in FP32 on the decoded weights."""

from collections import Counter

import pytest

from fp4_moe_plugin.serving import cpu
from support.checkpoints import HIDDEN, LAYERS
from support.server import PROMPTS, serving, support_on_path, transformers_scores

pytestmark = pytest.mark.server
TWO_RANKS = ("--tensor-parallel-size", "2")
DATA_PARALLEL = ("--data-parallel-size", "2", "--enable-expert-parallel", "--api-server-count", "1")


def assert_scores_match(server, twin, typical=0.03):
    """A near tie in a router can flip one token's experts, so a few tokens may be further off."""
    sequences, scores = server.generate()
    errors = (scores - transformers_scores(twin, sequences)).abs()
    assert errors.median() < typical / 2
    assert errors.quantile(0.9) < 1.5 * typical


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
    assert launches.read_text().split().count("hopper_gemm_kernel") == 2 * LAYERS * 4
    errors = (scores - transformers_scores(model.twin, sequences)).abs()
    assert errors.median() < 0.015
    assert errors.quantile(0.9) < 0.045


def test_compressed_tensors_nvfp4_on_two_ranks_that_cannot_split_blocks_evenly(tiny, tmp_path):
    model = tiny("compressed-tensors-nvfp4")
    with serving(model.folder, tmp_path / "log", *TWO_RANKS, activations="bf16") as server:
        assert_scores_match(server, model.twin)


def test_compressed_tensors_mxfp4_in_fp16(tiny, tmp_path):
    model = tiny("compressed-tensors-mxfp4")
    with serving(model.folder, tmp_path / "log", "--dtype", "float16", activations="bf16") as server:
        assert_scores_match(server, model.twin, typical=0.004)


def test_gpt_oss_with_expert_parallelism(tiny, tmp_path):
    model = tiny("gpt-oss")
    with serving(model.folder, tmp_path / "log", *TWO_RANKS, "--enable-expert-parallel") as server:
        assert_scores_match(server, model.twin)
    assert "activations bf16 (the checkpoint is weight-only), kernel torch" in server.log.read_text()


@pytest.mark.parametrize("dispatch", ["auto", pytest.param("one_sided", marks=pytest.mark.slow)])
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
        calls = [line.split() for line in traffic.read_text().splitlines()]
        _, got = server.generate(sequences[:, :-1].tolist(), new_tokens=1)
    assert "activations nvfp4 (as the checkpoint declares)" in server.log.read_text()
    assert "exchange (112 bytes a message, against 256 in 16 bits)" in server.log.read_text()
    # Until a second rounding flips an FP4 code, ranks differ from one rank by BF16 rounding alone.
    assert (got - want).abs().median() < 0.03
    assert (first - want[:1, :20]).abs().median() < 0.03
    # Two ranks, two layers: 20 slots for each rank go out, and as many rows of BF16 come back.
    sizes = Counter(int(size) for rows, size in calls if int(rows) == 2 * 20)
    assert sizes == {2 * 20 * 2 * HIDDEN: 4} | ({2 * 20 * (112 + 16): 4} if dispatch == "auto" else {})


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
    with serving(model.folder, tmp_path / "log", *flags, "--no-enable-prefix-caching", activations="bf16") as server:
        for _ in range(3):
            assert_scores_match(server, model.twin)
    assert server.log.read_text().count("Rearranged experts") > 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dialect", "activations", "typical"),
    [("modelopt", "bf16", 0.03), ("gpt-oss", "auto", 0.03), ("modelopt", "fp8", 0.1)],
)
def test_on_the_gpu_with_cuda_graphs(tiny, tmp_path, dialect, activations, typical):
    model = tiny(dialect)
    flags = ("--attention-backend", "TRITON_ATTN", "-cc", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}')
    environment = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
    with serving(
        model.folder, tmp_path / "log", *flags, gpu=True, environment=environment, activations=activations
    ) as server:
        assert_scores_match(server, model.twin, typical)
    assert "self-check" not in server.log.read_text()
