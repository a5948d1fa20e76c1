"""`convert --size`, and the checkpoints of mixed precision that it writes."""

import itertools
import json
import random
import re
import shutil
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fp4_moe_plugin import load_model
from fp4_moe_plugin.convert import sizing
from fp4_moe_plugin.convert.allocation import Allocation, Budget, allocate
from fp4_moe_plugin.convert.destination import RECORD
from fp4_moe_plugin.modeling import gradients
from support import oracle
from support.cases import make_batch, make_weights
from support.checkpoints import edited, load
from support.engine import parameters_of, run_layers, stock_matrices
from support.families import FAMILIES, make_family
from support.mixed import decoded_twin, make_mixed
from support.server import PROMPTS, serving, transformers_scores

FIRST, SECOND = (f"model.layers.{number}.mlp.experts" for number in (0, 1))


@given(st.data())
def test_the_choice_is_the_best_that_fits(data):
    sizes = st.lists(st.integers(1, 500), min_size=3, max_size=3, unique=True).map(sorted)
    losses = st.lists(st.integers(0, 99), min_size=3, max_size=3)
    costs = {name: dict(zip(("fp4", "fp8", "16-bit"), data.draw(sizes), strict=True)) for name in "abcd"}
    errors = {name: dict(zip(costs[name], data.draw(losses), strict=True)) for name in costs}
    costs["e"], errors["e"] = {"fp4": 7}, {"fp4": 0}
    budget = Budget(fixed=11, costs=costs, most=Budget(11, costs, 0).least + data.draw(st.integers(0, 2000)))

    def total(table, choices):
        return sum(table[name][choice] for name, choice in zip(table, choices, strict=True))

    fitting = [each for each in itertools.product(*costs.values()) if 11 + total(costs, each) <= budget.most]
    chosen = tuple(allocate(budget, errors, groups={}).experts.values())
    assert chosen in fitting
    assert total(errors, chosen) == min(total(errors, each) for each in fitting)


def test_large_sizes_fit_too_and_one_layer_stays_fp4():
    costs = {str(layer): {"fp4": 6_341_787_648, "16-bit": 22_548_578_304 + layer} for layer in range(58)}
    errors = {name: {"fp4": 100.0 - int(name), "16-bit": 0.0} for name in costs}
    assert allocate(Budget(0, costs, 500 * 10**9), errors, {}).layers_in("16-bit") == list("01234567")
    assert allocate(Budget(0, costs, 10**13), errors, {}).layers_in("fp4") == ["57"]


def file_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def smallest_of(cli, source, tmp_path):
    error = cli("convert", source, tmp_path / "refused", "--size", "1kB")[1]
    assert not (tmp_path / "refused").exists()
    return int(re.search(r"can be is ([\d,]+) bytes", error)[1].replace(",", "")), re.search(
        r"Give --size (\S+)", error
    )[1]


def test_a_size_that_is_too_small_is_refused_with_the_smallest(cli, source, text, tmp_path):
    least, advice = smallest_of(cli, source, tmp_path)
    assert "smallest" in cli("convert", source, tmp_path / "out", "--size", least - 1)[1]
    out, error = cli("convert", source, tmp_path / "out", "--size", advice, "--calibration-tokens", 128, "--json")
    assert error is None and 0.98 * least < file_bytes(tmp_path / "out") <= least
    summary = json.loads(out)
    assert summary["experts"] == {FIRST: "fp4", SECOND: "fp4"} and len(summary["fp8_linears"]) == 8


@pytest.mark.parametrize("quiet", [0, 1])
def test_the_spare_bytes_go_to_the_layer_that_matters(cli, source, text, tmp_path, quiet):
    tensors = load(source)[1]
    softer = {
        name: tensors[name] / 30 for name in tensors if re.search(rf"layers.{quiet}.mlp.experts.*down|o_proj", name)
    }
    folder = edited(source, shutil.copytree(source, tmp_path / "source"), softer)
    least, _ = smallest_of(cli, folder, tmp_path)
    kls = []
    for extra, precision in ((0, "fp4"), (100_000, "fp8"), (400_000, "16-bit")):
        result = tmp_path / precision
        options = ("--size", least + extra, "--calibration", text, "--method", "search", "--activations", "bf16")
        summary = json.loads(cli("convert", folder, result, *options, "--json")[0])
        assert list(summary["experts"].values())[:: 1 if quiet else -1] == [precision, "fp4"]
        assert file_bytes(result) <= least + extra
        kls.append(json.loads(cli("eval", result, "--reference", folder, "--text", text, "--json")[0])["kl"])
    assert kls == sorted(kls, reverse=True)


def test_gptq_rounds_fp8_attention_for_its_inputs_in_the_same_backward_pass(cli, source, tmp_path):
    (text := tmp_path / "text.txt").write_text("".join(random.Random(0).choices("abcdefgh", k=2048)))
    name = "model.layers.0.self_attn.v_proj"
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32").model.requires_grad_(False)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(source)("abcdefgh").input_ids)
    x = model.layers[0].input_layernorm(model.embed_tokens(ids))
    errors = {}
    for method in ("search", "gptq"):
        options = ("--size", smallest_of(cli, source, tmp_path)[0], "--calibration", text, "--activations", "bf16")
        with mock.patch.object(gradients, "trace_gradients", wraps=gradients.trace_gradients) as passes:
            cli("convert", source, tmp_path / method, "--method", method, *options)
        assert passes.call_count == 1
        tensors = load(tmp_path / method)[1]
        rounded = tensors[f"{name}.weight"].float() * tensors[f"{name}.weight_scale"]
        errors[method] = torch.dist(x @ rounded.T, model.layers[0].self_attn.v_proj(x))
    assert errors["gptq"] < 0.3 * errors["search"]


def test_a_second_run_keeps_the_first_ones_choice(cli, source, text, tmp_path):
    arguments = ("convert", source, tmp_path, "--calibration", text, "--size", "0.65MB")
    out, _ = cli(*arguments)
    assert "Layers with experts in FP8" in out
    assert "Other weights in FP8" in out
    of_attention, *_, of_experts = sorted(tmp_path.glob("*.safetensors"))
    for shard in (of_attention, of_experts):
        before = shard.read_bytes()
        shard.unlink()
        with mock.patch.object(sizing.Sizer, "allocate", side_effect=AssertionError):
            assert "written again" in cli(*arguments)[0]
        assert shard.read_bytes() == before
    assert "another size" in cli(*arguments[:-1], "0.7MB")[1] and "another size" in cli(*arguments[:-2])[1]
    record = json.loads((tmp_path / RECORD).read_text())
    (tmp_path / RECORD).write_text(json.dumps(record | {"allocation": {"experts": 3}}))
    assert "is damaged" in cli(*arguments)[1]


def test_bad_input_is_explained(cli, source, tmp_path):
    make_family(tmp_path / "gpt-oss", "gpt_oss")
    for folder, options, message in (
        (source, ("--size", "big"), "such as 900MB"),
        (source, ("--size", "-1GB"), "such as 900MB"),
        (source, ("--size", "1GB", "--dialect", "modelopt"), "modelopt dialect"),
        (tmp_path / "gpt-oss", ("--size", "1GB"), "Leave out --size"),
    ):
        assert message in cli("convert", folder, tmp_path / "out", *options)[1]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A Qwen3-MoE with a layer in each precision and some FP8 attention; and the same decoded."""
    root = tmp_path_factory.mktemp("mixed")
    folder = make_mixed(root, "qwen3_moe")
    return folder, decoded_twin(folder, root / "twin")


def test_check_eval_and_load_model_run_it(cli, mixed, text):
    folder, twin = mixed
    report = json.loads(cli("check", folder, "--json")[0])
    assert (report["problems"], len(report["not_fp4"]), report["groups"][0]["activations"]) == ([], 2, "bf16")
    ids = torch.tensor(PROMPTS)
    want = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype="float32")(ids).logits.detach()
    assert oracle.row_errors(load_model(folder)(ids).logits.flatten(0, 1), want.flatten(0, 1)).median() < 0.06
    source = folder.parent / "source"
    result = json.loads(cli("eval", folder, "--reference", source, "--text", text, "--by-layer", "--json")[0])
    layers = result["layers"]
    assert [layer["experts"] for layer in layers] == ["nvfp4", "fp8", "16-bit"]
    assert [layer["other_kl"] > 0 for layer in layers] == [True, False, True]


def test_fp8_experts_get_fp8_inputs_as_on_a_gpu(mixed):
    folder, twin = mixed
    x, weights, ids = make_batch(make_weights(experts=8), 16)
    ours = load_model(folder).model.layers[1].mlp.experts(x, ids.long(), weights)
    exact = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype="float32").model.layers[1].mlp.experts
    assert 0.02 < oracle.row_errors(ours, exact(x.float(), ids.long(), weights).detach()).median() < 0.07


@pytest.mark.xdist_group("engine")
def test_the_cpu_platform_decodes_fp8_and_keeps_the_cache_wide(engine, mixed, tmp_path):
    folder, twin = mixed
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
    scales = {f"model.layers.{i}.self_attn.{x}_scale": torch.tensor([0.5]) for i in range(3) for x in "kv"}
    quantization = load(folder)[0]["quantization_config"] | {"kv_cache_scheme": cache}
    folder = edited(folder, tmp_path, scales, quantization_config=quantization)
    tensors = load(twin)[1]
    (qkv,), cache_type = engine(parameters_of, folder, ["model.layers.0.self_attn.qkv_proj.weight"])
    want = torch.cat([tensors[f"model.layers.0.self_attn.{letter}_proj.weight"] for letter in "qkv"])
    assert torch.equal(qkv, want.bfloat16()) and cache_type == "bfloat16"
    x, weights, ids = batch = make_batch(make_weights(experts=8), 5)
    layers = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype="float32").model.layers
    for got, layer in zip(engine(run_layers, folder, batch), layers, strict=True):
        oracle.assert_rows_close(got, layer.mlp.experts(x.float(), ids.long(), weights).detach(), 0.02)


@pytest.mark.xdist_group("cuda_platform")
@pytest.mark.parametrize(
    "family",
    [
        name if name == "granitemoe" else pytest.param(name, marks=pytest.mark.slow)
        for name in FAMILIES
        if name != "gpt_oss"
    ],
)
def test_stock_vllm_loads_every_byte_with_the_right_method(cuda_engine, tmp_path, family):
    folder = make_mixed(tmp_path, family)
    loaded = cuda_engine(stock_matrices, folder)
    tensors = load(folder)[1]
    allocation = Allocation(**json.loads((folder / RECORD).read_text())["allocation"])

    def stored(prefixes):
        chosen = [tensor for name, tensor in tensors.items() if name.startswith(tuple(prefixes))]
        return sum(int(tensor.view(-1).view(torch.uint8).sum()) for tensor in chosen)

    def under(method):
        return sum(total for name, total in loaded if name == method)

    assert under("CompressedTensorsW8A8Fp8MoEMethod") == stored(allocation.layers_in("fp8")) > 0
    assert under("CompressedTensorsW8A16Fp8") == stored(allocation.fp8_linears)
    assert [name for name, _ in loaded].count("CompressedTensorsW4A4Nvfp4MoEMethod") == len(allocation.layers_in("fp4"))


@pytest.mark.slow
@pytest.mark.server
def test_a_server_on_the_cpu_runs_it(mixed, tmp_path):
    folder, twin = mixed
    with serving(folder, tmp_path / "log", "--dtype", "float16") as server:
        sequences, scores = server.generate()
    assert (scores - transformers_scores(twin, sequences)).abs().quantile(0.8) < 0.006
    assert "decoded to 16 bits" in server.log.read_text()
