"""What calibration text gives a conversion, held against the inputs that Transformers' own model sees."""

import random

import pytest
import torch
import transformers
from torch.nn.functional import silu

from fp4_moe_kernels import SWIGLU
from fp4_moe_plugin import load_experts
from fp4_moe_plugin.checkpoint.dense import DenseExperts
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import find_layers
from fp4_moe_plugin.convert.calibration import LayerInputs, round_with_gptq
from fp4_moe_plugin.rounding.search import ROUNDING_FORMATS, round_expert
from support.checkpoints import load


@pytest.fixture(scope="module")
def seen(source, tmp_path_factory):
    """A text of 8 windows, Transformers' last MoE layer, and that layer's (x, topk_ids, topk_weights) on the text."""
    path = tmp_path_factory.mktemp("seen") / "text.txt"
    path.write_text("".join(random.Random(0).choices("abcdefgh", k=2048)))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(source)(path.read_text()).input_ids).view(8, 256)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32", experts_implementation="eager")
    experts, inputs = model.requires_grad_(False).model.layers[1].mlp.experts, []
    with experts.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
        model(ids)
    return path, experts, inputs


def test_gptq_lowers_the_error_of_the_layers_output(cli, source, seen, tmp_path):
    path, original, (x, ids, weights) = seen
    errors = {}
    for method in ("search", "gptq"):
        cli("convert", source, tmp_path / method, "--method", method, "--calibration", path)
        got = load_experts(tmp_path / method, 1, "bf16")(x.bfloat16(), weights, ids)
        errors[method] = torch.dist(got.float(), original(x, ids, weights))
    assert errors["gptq"] < 0.6 * errors["search"]


def planes(count):
    """[count, 4096, 128]: sets of tokens, each of which lies in a plane of its own."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, 4096, 2, generator=generator) @ torch.randn(count, 2, 128, generator=generator)


def gptq_over_search(source, x, ids, weights, rows):
    """By projection, the ratio of their errors on `rows` for expert 1, after GPTQ has seen `x`."""
    experts, format = DenseExperts(find_layers(Checkpoint(source))[0], None), ROUNDING_FORMATS["nvfp4"]
    inputs = LayerInputs(experts, SWIGLU, x, weights[:, None], ids[:, None], largest_input=1, largest_down_input=1)
    matrices, converted = list(round_with_gptq(inputs, format))[1]
    searched = round_expert(matrices, format, searches=True)
    hidden = silu(rows @ matrices["gate"].float().T) * (rows @ matrices["up"].float().T)

    def error(rounded, name):
        return ((hidden if name == "down" else rows) @ (rounded[name].dequantize() - matrices[name]).T).norm()

    return {name: error(converted.weights, name) / error(searched, name) for name in matrices}


def test_each_gemm_is_rounded_for_its_own_experts_inputs(source):
    x, ids = planes(8), torch.arange(8).repeat_interleave(4096)
    ratios = gptq_over_search(source, x.flatten(0, 1), ids, torch.ones(len(ids)), x[1])
    assert ratios["gate"] < 0.1 and ratios["up"] < 0.1 and ratios["down"] < 0.5


def test_an_expert_that_sees_no_token_is_rounded_for_the_layers_inputs(source):
    (x,) = planes(1)
    assert gptq_over_search(source, x, torch.zeros(4096, dtype=torch.long), torch.ones(4096), x)["up"] < 0.1


def test_tokens_count_by_their_router_weight(source):
    (x,) = planes(1)
    noise = 30 * torch.randn(4096, 128, generator=torch.Generator().manual_seed(1))
    weights = torch.tensor([1, 1e-4]).repeat_interleave(4096)
    assert gptq_over_search(source, torch.cat([x, noise]), torch.ones(8192, dtype=torch.long), weights, x)["up"] < 0.2


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_each_input_scale_leaves_16_times_the_largest_input_of_its_own_gemm(cli, source, seen, tmp_path, dialect):
    path, original, (x, ids, _) = seen
    gate, up = torch.einsum("th,tkoh->tko", x, original.gate_up_proj[ids]).chunk(2, 2)
    largest = {"gate": x.abs().max(), "up": x.abs().max(), "down": (silu(gate) * up).abs().max()}
    assert not 0.8 < largest["down"] / largest["up"] < 1.25
    out, _ = cli("convert", source, tmp_path, "--method", "rtn", "--calibration", path, "--dialect", dialect)
    assert "2,048 tokens were used, of 32,768 asked for" in out
    tensors = load(tmp_path)[1]
    for projection, size in largest.items():
        name = f"model.layers.1.mlp.experts.5.{projection}_proj"
        scale = 1 / tensors[f"{name}.input_scale"] if dialect == "modelopt" else tensors[f"{name}.input_global_scale"]
        assert 2688 / scale.item() == pytest.approx(16 * size.item(), rel=0.05)
