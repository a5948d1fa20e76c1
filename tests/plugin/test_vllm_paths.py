"""vLLM's other paths, on its CUDA platform: weight updates, copied configs, padded experts, fusions and activations."""

import pytest
import torch

from fp4_moe_plugin import load_experts
from fp4_moe_plugin.checkpoint.config import declaration_of
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import find_layers
from fp4_moe_plugin.loading.collector import Collector
from fp4_moe_plugin.loading.share import Share
from support import oracle, vllm_paths
from support.cases import make_batch
from support.checkpoints import edited
from support.engine import load_error
from support.families import experts_of, make_family

pytestmark = pytest.mark.xdist_group("cuda_platform")
ON_CPU = {"options": {"activations": "bf16"}}


def assert_serves(update, folder, batch, activations="bf16"):
    assert update.error is None
    for index, got in enumerate(update.outputs):
        assert torch.equal(got, load_experts(folder, index, activations)(*batch))


@pytest.mark.parametrize("mode", ["direct", "layerwise", "planned"])
@pytest.mark.parametrize("dialect", ["compressed-tensors-nvfp4", "modelopt"])
def test_an_update_in_16_bits_is_quantized_as_it_loads(cuda_engine, tiny, dialect, mode):
    old, new = tiny(dialect), tiny(dialect, seed=5)
    batch = make_batch(old.weights[0], 3)
    folders = [new.twin, new.folder]
    updates = cuda_engine(vllm_paths.update_weights, old.folder, folders, batch, mode, ON_CPU)
    for update, folder in zip(updates, folders, strict=True):
        assert_serves(update, folder, batch)


def test_an_update_in_16_bits_keeps_the_running_weight_format(cuda_engine, tiny):
    old, new = tiny("compressed-tensors-mxfp4"), tiny("compressed-tensors-mxfp4", seed=5)
    batch = make_batch(old.weights[0], 3)
    (update,) = cuda_engine(vllm_paths.update_weights, old.folder, [new.twin], batch, "direct", ON_CPU)
    assert update.error is None
    for got, weights in zip(update.outputs, new.weights, strict=True):  # the twin's values are MXFP4's own
        oracle.assert_rows_close(got, oracle.moe(weights, "bf16", *batch))


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("mode", ["direct", "planned"])
@pytest.mark.parametrize(("dialect", "activations"), [("modelopt", "nvfp4_static"), ("gpt-oss", "bf16")])
def test_an_update_takes_real_data_one_layer_at_a_time(cuda_engine, tiny, dialect, activations, mode, load_format):
    old, new = tiny(dialect), tiny(dialect, seed=5)
    batch = make_batch(old.weights[0], 3)
    arguments = {"options": {"activations": activations}, "load_format": load_format}
    (update,) = cuda_engine(vllm_paths.update_weights, old.folder, [new.folder], batch, mode, arguments)
    assert_serves(update, new.folder, batch, activations)
    assert update.most_waiting <= 1


def test_after_a_failed_update_nothing_is_served_until_one_succeeds(cuda_engine, tiny, tmp_path):
    old, new = tiny("modelopt"), tiny("modelopt", seed=5)
    lost = "model.layers.1.mlp.experts.3.up_proj.weight_scale"
    batch = make_batch(old.weights[0], 3)
    folders = [edited(new.folder, tmp_path, {lost: None}), new.folder]
    failed, repeated = cuda_engine(vllm_paths.update_weights, old.folder, folders, batch, "direct", ON_CPU)
    assert f"{lost} is missing" in failed.error
    assert "A weight update failed halfway" in failed.outputs
    assert_serves(repeated, new.folder, batch)


@pytest.mark.parametrize("how", ["copy", "deepcopy", "pickle"])
def test_a_copy_of_the_config_is_asked_itself(cuda_engine, tiny, how):
    original, copied = cuda_engine(vllm_paths.methods_with_a_copied_config, tiny("modelopt").folder, how)
    assert (original, copied) == ("Fp4MoeMethod", "NoneType")


@pytest.mark.parametrize(
    ("dialect", "fuses"), [("modelopt", True), ("compressed-tensors-nvfp4", True), ("compressed-tensors-mxfp4", False)]
)
def test_other_layers_keep_the_fusion_that_they_have_without_the_flag(cuda_engine, tiny, dialect, fuses):
    for quantization in ("fp4_moe", None):
        assert cuda_engine(vllm_paths.fuses_activation_and_quantizer, tiny(dialect).folder, quantization) == fuses


def test_eight_ranks_of_a_model_that_pads_its_experts_sum_to_the_whole(cuda_engine, tiny):
    model = tiny("modelopt")
    batch = make_batch(model.weights[0], 3)
    total = sum(cuda_engine(vllm_paths.padded_share, model.folder, rank, batch).float() for rank in range(8))
    oracle.assert_rows_close(total, oracle.moe(model.weights[0], "bf16", *batch))


def test_weights_that_were_saved_for_other_kernels_are_refused(cuda_engine, tiny):
    message = cuda_engine(load_error, tiny("modelopt").folder, {"load_format": "sharded_state"})
    assert "--load-format sharded_state reads weights that were laid out for other kernels" in message


def test_every_activation_is_vllms(cuda_engine):
    gate, up = 6 * torch.randn(2, 8, 32, generator=torch.Generator().manual_seed(0))
    for name, ours, theirs in cuda_engine(vllm_paths.activations_beside_vllms, gate, up):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5, msg=name)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_flag_that_would_do_nothing_stops_the_start(cuda_engine, tiny, load_format):
    run = vllm_paths.error_of_a_model_with_its_own_kernels
    assert "fp4_moe would serve no layer" in cuda_engine(run, tiny("modelopt").twin, {"load_format": load_format})


def test_static_scales_need_not_reach_a_load_balancers_spare_copies(tiny):
    """This rank holds experts 5 to 7, and spare copies of 0 and 1. The other rank's spares get nothing."""
    model = tiny("modelopt")
    checkpoint = Checkpoint(model.folder)
    layer = find_layers(checkpoint)[0]
    share = Share([-1] * 5 + [0, 1, 2, 3, 4, -1, -1])
    declaration = declaration_of(checkpoint.config, checkpoint.quantization)
    collector = Collector(layer.layout, declaration, torch.device("cpu"), share)
    for name, stored in layer.entries:
        place = name.expert + 8 if name.expert < 2 else name.expert
        collector.add(name.projection.removesuffix("_proj"), place, name.suffix, stored.read())
    torch.testing.assert_close(collector.finish(static=True).input_scales, model.weights[0].input_scales)


def test_on_one_rank_vllm_adds_no_operation_to_the_experts_own(cuda_engine, tiny):
    model = tiny("modelopt")
    batch = make_batch(model.weights[0], 3)
    through_vllm, direct = cuda_engine(vllm_paths.operations_of_a_forward_pass, model.folder, batch)
    assert direct
    assert through_vllm == direct


@pytest.mark.parametrize(("family", "top_k"), [("qwen3_moe", 2), ("llama4_text", 1)])
def test_vllms_modular_kernel_gives_the_same_bytes(cuda_engine, tmp_path, family, top_k):
    """Llama 4's router weights scale the input, which must happen once."""
    layers = [load_experts(tmp_path, index, "bf16") for index in experts_of(make_family(tmp_path, family))]
    x, topk_weights, topk_ids = make_batch(layers[0], 5, top_k)
    batch = (x, topk_weights / 3, topk_ids)  # a lone weight would be 1
    outputs = cuda_engine(vllm_paths.outputs_through_the_modular_kernel, tmp_path, batch, ON_CPU)
    for got, experts in zip(outputs, layers, strict=True):
        assert torch.equal(got, experts(*batch))


def test_tokens_are_gathered_wherever_vllms_own_kernels_gather_them(cuda_engine):
    settings = [
        {"dp_size": dp_size, "pcp_size": pcp_size, "use_ep": use_ep}
        for dp_size in (1, 2)
        for pcp_size in (1, 2)
        for use_ep in (False, True)
    ]
    settings.append({"sp_size": 2, "use_ep": True})
    ours, theirs = zip(*cuda_engine(vllm_paths.ours_and_vllms_gathering, settings), strict=True)
    assert ours == theirs
    assert set(ours) == {False, True}


def test_we_ask_each_config_that_could_claim_an_fp4_checkpoint_in_vllms_order(cuda_engine):
    """When vLLM adds one, it belongs either in `OVERRIDING_CONFIGS` or here."""
    for_integers = {"auto_gptq", "gptq", "gptq_marlin", "auto_awq", "awq", "awq_marlin", "modelopt_int8"}
    for_fp8 = {"modelopt"}
    only_when_named = {"moe_wna16", "humming"}
    for_a_refused_family = {"inkling2"}
    irrelevant = for_integers | for_fp8 | only_when_named | for_a_refused_family
    ours, vllms = cuda_engine(vllm_paths.overriding_configs)
    assert ours == [name for name in vllms if name not in irrelevant]
