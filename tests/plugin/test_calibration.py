"""What calibration text gives a conversion, held against the inputs that Transformers' own model sees."""

import math
import random
import shutil
from itertools import accumulate

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import silu

from fp4_moe_kernels import SWIGLU
from fp4_moe_plugin import load_experts
from fp4_moe_plugin.checkpoint.dense import DenseExperts, Expert
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import find_layers
from fp4_moe_plugin.convert import calibration, moments, solving
from fp4_moe_plugin.convert import text as text_module
from fp4_moe_plugin.convert.own_text import write_text
from fp4_moe_plugin.convert.prompts import prompts
from fp4_moe_plugin.modeling.dense_moe import dense_moe, expert_rows, visits_of
from fp4_moe_plugin.modeling.tokenizer import Tokenizer
from fp4_moe_plugin.rounding.search import ROUNDING_FORMATS, round_expert
from support.checkpoints import load
from support.families import make_family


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


def solved(source, x, ids, weights, gradient=None):
    """Expert 1 of the first layer, and what GPTQ makes of it after it has seen `x`."""
    experts = DenseExperts(find_layers(Checkpoint(source))[0], None)
    inputs = calibration.run_layer(experts, SWIGLU, x, weights[:, None], ids[:, None])
    return experts.read(1), solving.round_with_gptq(inputs, ROUNDING_FORMATS["nvfp4"], gradient)[1]


def gptq_over_search(source, x, ids, weights, rows):
    """By projection, the ratio of their errors on `rows` for expert 1, after GPTQ has seen `x`."""
    (matrices, _), converted = solved(source, x, ids, weights)
    searched = round_expert(matrices, ROUNDING_FORMATS["nvfp4"], searches=True)
    hidden = silu(rows @ matrices["gate"].float().T) * (rows @ matrices["up"].float().T)

    def error(rounded, name):
        return ((hidden if name == "down" else rows) @ (rounded[name].dequantize() - matrices[name]).T).norm()

    return {name: error(converted.weights, name) / error(searched, name) for name in matrices}


def test_each_gemm_is_rounded_for_its_own_experts_inputs(source):
    x, ids = planes(8), torch.arange(8).repeat_interleave(4096)
    ratios = gptq_over_search(source, x.flatten(0, 1), ids, torch.ones(len(ids)), x[1])
    assert ratios["gate"] < 0.1 and ratios["up"] < 0.1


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


def output_error(source, x, gradient=None):
    """[tokens, hidden], of an expert that has seen all of x."""
    original, converted = solved(source, x, torch.ones(len(x), dtype=torch.long), torch.ones(len(x)), gradient)
    rounded = Expert({name: matrix.dequantize() for name, matrix in converted.weights.items()}, {})
    return expert_rows(x, rounded, SWIGLU) - expert_rows(x, original, SWIGLU)


def test_down_is_rounded_for_its_inputs_and_makes_up_for_gate_and_up(source, monkeypatch):
    (x,) = planes(1)
    monkeypatch.setattr(moments, "INPUTS", moments.Damping(1e4, 0))  # which leaves much to make up for
    made_up = output_error(source, x).norm()
    monkeypatch.setattr(solving, "_correction", lambda _hessian, _with_missing: torch.zeros(()))
    assert made_up < 0.5 * output_error(source, x).norm()


def layer_of(source, x, ids):
    """The first layer after GPTQ has seen x, as a function that gives its error on other such tokens."""
    experts = DenseExperts(find_layers(Checkpoint(source))[0], None)
    inputs = calibration.run_layer(experts, SWIGLU, x, torch.ones(ids.shape), ids)
    rounded = [
        Expert({name: matrix.dequantize() for name, matrix in expert.weights.items()}, {})
        for expert in solving.round_with_gptq(inputs, ROUNDING_FORMATS["nvfp4"])
    ]

    def error(x, ids):
        batch = (SWIGLU, x, torch.ones(ids.shape), ids)
        return torch.dist(dense_moe(rounded.__getitem__, *batch), dense_moe(experts.read, *batch))

    return error


def test_experts_that_share_tokens_make_up_for_each_other(source):
    """There are a few hundred different tokens, as in a model's first layers, and every expert sees them all."""
    words = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    x = words.repeat(16, 1)
    all_eight = torch.arange(8).expand(len(x), 8)
    together = layer_of(source, x, all_eight)
    apart = layer_of(source, x.repeat(8, 1), all_eight.T.reshape(-1, 1))
    assert together(words, all_eight[:256]) < 0.7 * apart(words, all_eight[:256])


def test_an_expert_that_is_quiet_on_the_text_is_not_bent_to_mend_the_others(source):
    x = torch.randn(16, 128, generator=torch.Generator().manual_seed(0)).repeat(256, 1)
    experts = DenseExperts(find_layers(Checkpoint(source))[0], None)
    weights = torch.tensor([1, 1e-4]).expand(len(x), 2)
    inputs = calibration.run_layer(experts, SWIGLU, x, weights, torch.tensor([0, 1]).expand(len(x), 2))
    rounded = solving.round_with_gptq(inputs, ROUNDING_FORMATS["nvfp4"])[1].weights["down"].dequantize()
    down = experts.read(1).matrices["down"].float()
    assert torch.dist(rounded, down) < 0.2 * down.norm()


def test_down_is_not_fitted_to_chance():
    x, noise = torch.randn(2, 2, 300, 64, generator=torch.Generator().manual_seed(0))
    hessian = moments.moment(*x)
    wanted = noise[0, :64]
    assert torch.allclose(solving._correction(hessian, x.mT @ x @ wanted.T), wanted, rtol=0.15, atol=0.01)
    fitted = torch.linalg.solve(hessian, (x.mT @ noise).sum(0))
    assert solving._correction(hessian, x.mT @ noise).norm() < 0.1 * fitted.norm()


def test_a_few_huge_tokens_do_not_drown_the_rest(source, monkeypatch):
    (x,) = planes(1)
    with_sinks = x.clone()
    with_sinks[::512] = 300 * torch.randn(128, generator=torch.Generator().manual_seed(1))
    ids = torch.tensor([1, 2]).expand(len(x), 2)
    monkeypatch.setattr(moments, "INPUTS", moments.Damping(1e4, 0))  # in a model, a norm keeps these inputs small
    muted = layer_of(source, with_sinks, ids)(x, ids)
    monkeypatch.setattr(solving, "_LOUDEST", math.inf)
    assert muted < 0.5 * layer_of(source, with_sinks, ids)(x, ids)


@given(st.integers(0, 5000), st.integers(1, 2))
def test_visits_come_in_few_sizes_and_filling_has_no_weight(count, least_parts):
    weights = torch.arange(1.0, count + 1)[:, None]
    parts = visits_of(3, weights, torch.full((count, 1), 3), least_parts)
    tokens, given_weights = (torch.cat(field) for field in zip(*parts, strict=True))
    assert torch.equal(torch.zeros(count, 1).index_add(0, tokens, given_weights), weights)
    assert len(parts) >= least_parts and len(tokens) < count + 64
    assert all(count <= 64 or len(part.tokens) in range(0, 1025, 64) for part in parts)


@pytest.mark.parametrize("width", [16, 256, 600])
def test_a_moment_is_the_sum_over_its_parts(width):
    rows = torch.randn(50, width, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(moments.moment(*rows.split([20, 0, 30])), rows.T @ rows, atol=1e-4, rtol=1e-4)


def test_errors_avoid_the_directions_that_the_gradient_has(source):
    x = torch.randn(4096, 128, generator=torch.Generator().manual_seed(3))
    (gradient,) = planes(1)
    weighed, plain = ((output_error(source, x, each) * gradient).sum(1).norm() for each in (gradient, None))
    assert weighed < 0.9 * plain


def test_gate_and_up_make_up_for_each_other_through_the_activation(source, monkeypatch):
    """Around one typical token, the activation has nearly one slope for each sum."""
    generator = torch.Generator().manual_seed(3)
    x = torch.randn(128, generator=generator) + 0.1 * torch.randn(4096, 128, generator=generator)
    monkeypatch.setattr(moments, "INPUTS", moments.Damping(1e4, 0))

    def hidden_error():
        original, converted = solved(source, x, torch.ones(4096, dtype=torch.long), torch.ones(4096))
        rounded = {name: converted.weights[name].dequantize() for name in ("gate", "up")}
        return torch.dist(
            *(expert_rows(x, each, SWIGLU) for each in (original, Expert(original.matrices | rounded, {})))
        )

    together = hidden_error()
    monkeypatch.setattr(moments, "GATE_UP_OUTPUTS", moments.Damping(1e4, 0))
    assert together < 0.8 * hidden_error()


def layer_error(source, folder, text):
    """Of the first layer's experts in `folder`, on what Transformers' own model gives them for the text."""
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(source)(text).input_ids[:256]])
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32", experts_implementation="eager")
    experts, inputs = model.requires_grad_(False).model.layers[0].mlp.experts, []
    with experts.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
        model(ids)
    x, ids, weights = inputs
    return torch.dist(load_experts(folder, 0, "bf16")(x.bfloat16(), weights, ids).float(), experts(*inputs))


def test_varied_text_keeps_a_narrow_calibration_from_hurting_elsewhere(cli, source, tmp_path, monkeypatch):
    (path := tmp_path / "text.txt").write_text("".join(random.Random(0).choices("ABCDEFGH", k=16384)))
    out, _ = cli("convert", source, tmp_path / "varied", "--calibration", path)
    assert "16,384 tokens were used" in out and "2,048 tokens of varied text were added" in out
    monkeypatch.setattr(text_module, "_VARIED_SHARE", 1000)
    assert "varied" not in cli("convert", source, tmp_path / "narrow", "--calibration", path)[0]
    code = "def area(self, sides):\n    return self.width * self.height if sides is not None else 0\n" * 3
    assert layer_error(source, tmp_path / "varied", code) < 0.9 * layer_error(source, tmp_path / "narrow", code)


def test_with_no_text_gptq_calibrates_on_the_models_own(cli, source, tmp_path):
    arguments = ("--method", "gptq", "--calibration-tokens", 4096)
    out, error = cli("convert", source, tmp_path / "own", *arguments)
    assert error is None and "The model wrote up to 4,096 tokens" in out and "Activations: bf16" in out
    assert "512 tokens of varied text were added" in out
    assert "--method gptq would" not in out
    assert "--method gptq would" in cli("convert", source, tmp_path / "search")[0]
    question = "Explain the tides to a curious student, and write an article about them, with names and figures."
    assert layer_error(source, tmp_path / "own", question) < 0.8 * layer_error(source, tmp_path / "search", question)
    assert "already converted" in cli("convert", source, tmp_path / "own", *arguments)[0]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_own_text_is_seeded_goes_through_the_template_and_is_what_the_model_would_write(tmp_path, family):
    model = make_family(tmp_path, family)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ '=>' if add_generation_prompt }}")
    checkpoint = Checkpoint(tmp_path)
    tokenizer = Tokenizer(checkpoint)
    state = torch.get_rng_state()
    windows, again = (write_text(checkpoint, tokenizer, 1100, torch.device("cpu"), lambda _: None) for _ in range(2))
    assert windows.shape == (4, 256) and torch.equal(windows, again) and torch.equal(torch.get_rng_state(), state)
    questions = [tokenizer.question(prompt)[-128:] for prompt in prompts(4)]
    answer_tokens = math.ceil((1024 - sum(map(len, questions))) / 4)
    passages = windows.flatten().tensor_split(list(accumulate(len(each) + answer_tokens for each in questions[:-1])))
    drawn, expected, at_random = [], [], []
    for passage, question in zip(passages, questions, strict=True):
        assert passage[: len(question)].tolist() == question and tokenizer.decode(torch.tensor(question[-2:])) == "=>"
        scores = model(passage[None]).logits[0, len(question) - 1 : -1].float().log_softmax(-1)
        drawn.append(scores.gather(1, passage[len(question) :, None]).mean())
        expected.append((scores.exp() * scores).sum(1).mean())
        at_random.append(scores.mean())
    assert abs(sum(drawn) - sum(expected)) / 4 < 0.15  # sampled: not greedy, nor random
    assert (sum(drawn) - sum(at_random)) / 4 > 0.4


def test_own_text_repeats_neither_the_templates_opening_nor_a_first_token(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("You are a helpful parrot. {{ messages[0].content }}")
    tokenizer = Tokenizer(Checkpoint(folder))
    windows = write_text(Checkpoint(folder), tokenizer, 4096, torch.device("cpu"), lambda _: None)
    assert tokenizer.decode(windows).count("You are a helpful parrot.") == 2
    assert len(windows[:, 0].unique()) >= 10


def test_the_prompts_vary():
    assert len(set(prompts(128))) > 95


def test_only_the_running_layer_is_in_memory(source, monkeypatch):
    made = []
    streamed = calibration.StreamedModel
    monkeypatch.setattr(calibration, "StreamedModel", lambda *arguments: made.append(streamed(*arguments)) or made[0])
    addresses = []

    def visit(_inputs):
        addresses.append([layer.self_attn.q_proj.weight.data_ptr() for layer in made[0].decoder.layers])

    calibration.calibrate(Checkpoint(source), torch.arange(32)[None], torch.device("cpu"), visit)
    at_rest = [layer.self_attn.q_proj.weight.data_ptr() for layer in made[0].decoder.layers]
    assert (torch.tensor(addresses) != torch.tensor(at_rest)).tolist() == [[True, False], [False, True]]
