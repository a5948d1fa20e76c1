"""`ServedLayer`, driven as any engine would drive it, and quantizing inside the `Collector`."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_moe_kernels import SWIGLU, Fp4Experts, Usage
from fp4_moe_plugin.checkpoint.config import declaration_of
from fp4_moe_plugin.checkpoint.layout import LayerLayout
from fp4_moe_plugin.checkpoint.names import Stacking, parse
from fp4_moe_plugin.errors import CheckpointError, InputError
from fp4_moe_plugin.loading.builder import LayerSettings
from fp4_moe_plugin.loading.collector import Collector
from fp4_moe_plugin.loading.options import Options, needs_input_scales
from fp4_moe_plugin.loading.served import ServedLayer
from fp4_moe_plugin.loading.share import Share
from fp4_moe_plugin.rounding.search import ROUNDING_FORMATS, round_group
from support.cases import make_batch, make_weights
from support.checkpoints import expert_tensors, quantization_config

CPU = torch.device("cpu")
LAYOUT = LayerLayout("model.layers.0.mlp.experts", num_experts=2, hidden=64, intermediate=32)
SETTINGS = LayerSettings(activation=SWIGLU, usage=Usage())
UNQUANTIZED = declaration_of({"num_experts": 2}, None)


def name_of(expert, projection, suffix="weight"):
    return LAYOUT.label(projection, expert, suffix)


def bf16_tensors(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        name_of(expert, projection): torch.randn(LAYOUT.sizes(projection), generator=generator).bfloat16()
        for expert in range(2)
        for projection in LAYOUT.projections
    }


def packed(format="nvfp4", seed=0):
    """Weights, and their tensors in a checkpoint."""
    weights = make_weights(format, 2, 64, 32, seed=seed)
    return weights, expert_tensors(f"compressed-tensors-{format}", LAYOUT.name, weights)


def collected(tensors):
    collector = Collector(LAYOUT, UNQUANTIZED, CPU)
    for name, tensor in tensors.items():
        collector.add_stored(name, parse(name), tensor, Stacking())
    return collector


def send(layer, tensors):
    for name, tensor in tensors.items():
        layer.receive_stored(name, parse(name), tensor, Stacking())


def new_layer(format="nvfp4"):
    declaration = declaration_of({"num_experts": 2}, quantization_config(f"compressed-tensors-{format}"))
    return ServedLayer(LAYOUT, declaration, Share(range(2)), CPU, Options(activations="bf16", backend="torch"))


def started(format="nvfp4"):
    layer = new_layer(format)
    send(layer, packed(format)[1])
    layer.start(SETTINGS, load_format="auto")
    return layer


def assert_serves(layer, weights):
    batch = make_batch(weights, 3)
    torch.testing.assert_close(layer.experts(*batch), Fp4Experts(weights, backend="torch")(*batch))


@settings(max_examples=8)
@given(seed=st.integers(0, 1000))
def test_unquantized_matrices_get_the_converters_bytes_in_any_order(seed):
    tensors = bf16_tensors(seed)
    order = random.Random(seed).sample(list(tensors), len(tensors))
    weights = collected({name: tensors[name] for name in order}).finish(static=False)
    for expert in range(2):
        for group in (("gate", "up"), ("down",)):
            matrices = [tensors[name_of(expert, projection)] for projection in group]
            for projection, want in zip(group, round_group(matrices, ROUNDING_FORMATS["nvfp4"], True), strict=True):
                got = weights.projections[projection]
                assert torch.equal(got.codes[expert], want.data)
                assert torch.equal(got.scales[expert], want.scales)
                assert got.global_scales[expert] == 1 / want.global_scale.item()


def test_a_lost_unquantized_matrix_is_the_only_problem():
    tensors = bf16_tensors()
    del tensors[name_of(1, "up")]
    assert collected(tensors).problems() == [f"{name_of(1, 'up')} is missing"]


def test_packed_codes_among_unquantized_matrices_need_their_scales():
    tensors = bf16_tensors() | {name_of(1, "down"): torch.ones(64, 16, dtype=torch.uint8)}
    with pytest.raises(CheckpointError, match=r"1\.down_proj\.block scales is missing"):
        collected(tensors).finish(static=False)


def test_an_update_takes_effect_in_place_with_its_last_tensor():
    layer = started()
    addresses = [parameter.data_ptr() for parameter in layer.experts.parameters()]
    weights, tensors = packed(seed=1)
    send(layer, tensors)
    assert_serves(layer, weights)
    layer.finish_update()
    assert_serves(layer, weights)
    assert [parameter.data_ptr() for parameter in layer.experts.parameters()] == addresses


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_an_update_in_16_bits_is_whole_with_its_last_matrix(format):
    layer = started(format)
    send(layer, bf16_tensors())
    assert len(layer.collector) == 0
    assert layer.experts.weight_format == format


def test_an_update_in_another_format_is_refused_and_withholds_the_experts():
    layer = started("nvfp4")
    with pytest.raises(InputError, match="differ in format or biases"):
        send(layer, packed("mxfp4")[1])
        layer.finish_update()
    with pytest.raises(RuntimeError, match="failed halfway"):
        _ = layer.experts
    weights, tensors = packed(seed=2)
    send(layer, tensors)
    assert_serves(layer, weights)


def test_a_layer_that_got_nothing_starts_only_on_dummy_weights():
    with pytest.raises(InputError, match=r"No tensor of .* was loaded"):
        new_layer().start(SETTINGS, load_format="auto")
    description = new_layer().start(SETTINGS, load_format="dummy")
    assert description == "weights nvfp4 (compressed-tensors), activations bf16 (as asked), kernel torch"


def test_only_static_activations_need_input_scales():
    assert needs_input_scales("nvfp4_static") and needs_input_scales("nvfp4_static:4/6")
    assert not any(map(needs_input_scales, ["nvfp4", "nvfp4:search", "mxfp4", "mxfp8", "fp8", "bf16"]))
