"""The plugin on vLLM's CUDA platform, which is told that it has an H100. The experts run in the simulator."""

from unittest import mock

import pytest
import torch

from fp4_moe_kernels import SWIGLU, SWIGLU_OAI
from fp4_moe_plugin import load_experts
from support import oracle
from support.cases import make_batch
from support.checkpoints import edited
from support.cuda_platform import describe_model, load_with_host_layers, offloaded_names, only_loopback
from support.engine import load_error
from support.families import FAMILIES, experts_of, make_family

pytestmark = pytest.mark.xdist_group("cuda_platform")
NVIDIA_CLASSES = ("qwen3_5_moe_text", "kimi_linear")  # vLLM has model code for them that only this platform uses
SIMULATED = {"options": {"backend": "triton"}, "max_num_batched_tokens": 4, "max_num_seqs": 4, "enforce_eager": False}


@pytest.mark.parametrize(
    ("dialect", "activations"),
    [
        ("modelopt", "fp8"),
        ("gpt-oss", "bf16"),
        pytest.param("compressed-tensors-nvfp4", "fp8", marks=pytest.mark.slow),
        pytest.param("compressed-tensors-mxfp4", "fp8", marks=pytest.mark.slow),
        pytest.param("quark-mxfp4", "fp8", marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_gets_hoppers_kernels_under_vllms_defaults(cuda_engine, tiny, dialect, activations):
    model = tiny(dialect)
    batch = make_batch(model.weights[0], 3)
    built = cuda_engine(describe_model, model.folder, batch, SIMULATED)
    assert built.device_type == "cuda"
    assert built.compiles and built.captures_graphs
    assert built.linear_methods == {"UnquantizedLinearMethod"}
    assert built.experts == [("hopper", activations)] * 2
    activation = SWIGLU_OAI if dialect == "gpt-oss" else SWIGLU
    for weights, got in zip(model.weights, built.outputs, strict=True):
        want = oracle.moe(weights, activations, *batch, activation)
        oracle.assert_rows_close(got, want, 0.006 if activations == "bf16" else 0.03)


@pytest.mark.parametrize(
    "family", [name if name == NVIDIA_CLASSES[0] else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_each_familys_model_code_gives_what_load_experts_does(cuda_engine, tmp_path, family):
    layers = [load_experts(tmp_path, index, "bf16", "torch") for index in experts_of(make_family(tmp_path, family))]
    top_k = 1 if layers[0].weights_inputs else 2
    batch = make_batch(layers[0], 5, top_k)
    options = {"activations": "bf16", "backend": "torch"}
    built = cuda_engine(describe_model, tmp_path, batch, {"options": options})
    assert (".nvidia." in built.model_module) == (family in NVIDIA_CLASSES), built.model_module
    for got, experts in zip(built.outputs, layers, strict=True):
        assert torch.equal(got, experts(*batch))


def test_a_missing_tensor_and_another_moe_backend_stop_the_start(cuda_engine, tiny, tmp_path):
    folder = tiny("modelopt").folder
    broken = edited(folder, tmp_path, {"model.layers.0.mlp.experts.3.up_proj.weight_scale": None})
    assert "experts.3.up_proj.weight_scale" in cuda_engine(load_error, broken)
    assert "--moe-backend marlin picks other kernels" in cuda_engine(load_error, folder, {"moe_backend": "marlin"})


def test_a_host_layer_runs_on_the_cpu_between_pieces_of_a_graph(cuda_engine, tiny):
    model = tiny("modelopt")
    batch = make_batch(model.weights[0], 3)
    arguments = SIMULATED | {"options": {"backend": "triton", "activations": "fp8", "host_layers": 1}}
    built = cuda_engine(describe_model, model.folder, batch, arguments)
    assert built.experts == [("cpu", "bf16"), ("hopper", "fp8")]
    assert (built.graph_mode, built.breaks_graphs, built.compiles) == ("PIECEWISE", True, False)
    oracle.assert_rows_close(built.outputs[0], oracle.moe(model.weights[0], "bf16", *batch), 0.006)
    seen = cuda_engine(load_with_host_layers, model.folder, batch, arguments)
    assert (seen.collected_on_cpu, seen.breaks) == ([True, False], [1, 0])


@pytest.mark.parametrize(
    ("most_bytes", "targets", "matrices"),
    [
        (1, set(), ["0.mlp.experts.w13_weight"]),
        (2**30, {"experts.w2_weight"}, ["0.mlp.experts.w2_weight", "1.mlp.experts.w2_weight"]),
        (2**30, {"self_attn"}, []),
    ],
)
def test_the_offloader_gets_the_experts_that_its_budget_and_names_reach(
    cuda_engine, tiny, most_bytes, targets, matrices
):
    model = tiny("modelopt")
    names, booked = cuda_engine(offloaded_names, model.folder, most_bytes, targets, SIMULATED)
    assert names == [f"model.layers.{name}.codes" for name in matrices]
    down = model.weights[0].down
    assert booked == (down.codes.nbytes + down.scales.nbytes) * (2 if matrices else 0)


def test_the_network_guard_passes_only_loopback():
    resolve = mock.Mock()
    with pytest.raises(OSError, match="may not look up"):
        only_loopback(resolve)("elsewhere.invalid", 443)
    resolve.assert_not_called()
    assert only_loopback(resolve)("127.0.0.1", 80) is resolve.return_value
