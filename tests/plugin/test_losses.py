"""`fp4-moe eval` on several models, by layer, and against a limit."""

import json
import shutil
from xml.etree import ElementTree

import pytest
import torch
import transformers

from fp4_moe_plugin import load_model
from fp4_moe_plugin.cli import main
from support.checkpoints import edited, load
from support.families import make_family


def results(cli, *arguments):
    out, error = cli("eval", *arguments, "--json")
    assert error is None
    return [json.loads(line) for line in out.splitlines()]


@pytest.fixture(scope="module")
def models(source, tmp_path_factory):
    """The source, and two conversions: of all of it, and of its first layer alone."""
    root = tmp_path_factory.mktemp("models")
    for name, ignore in (("all", []), ("first", ["--ignore", "layers.1"])):
        with pytest.raises(SystemExit):
            main(["convert", str(source), str(root / name), *ignore])
    return root / "all", root / "first"


@pytest.mark.parametrize("ignored", [0, 1])
def test_a_layers_estimate_is_the_kl_of_quantizing_it_alone(cli, source, text, tmp_path, ignored):
    """Every token goes to every expert, so none is rerouted."""
    dense = edited(source, shutil.copytree(source, tmp_path / "source"), num_experts_per_tok=8)
    cli("convert", dense, tmp_path / "one", "--ignore", f"layers.{ignored}", "--activations", "mxfp4")
    (result,) = results(cli, tmp_path / "one", "--reference", dense, "--text", text, "--by-layer")
    kept, converted = result["layers"][ignored], result["layers"][1 - ignored]
    assert (kept["layer"], kept["experts"], converted["experts"]) == (ignored, "16-bit", "nvfp4")
    assert converted["kl"] == pytest.approx(result["kl"] - result["noise_floor"], rel=0.35)
    assert 0 < converted["kl_se"] < converted["kl"] / 4
    assert kept["kl"] < converted["kl"] / 100
    assert kept["rerouted"] == converted["rerouted"] == 0


def test_rerouting_and_the_worst_tokens_are_those_of_a_direct_calculation(cli, source, models, text):
    (result,) = results(cli, models[0], "--reference", source, "--text", text, "--tokens", 256, "--by-layer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = torch.tensor([tokenizer(text.read_text()).input_ids[:257]])
    chosen, scores = [], []
    for model in (load_model(models[0]), transformers.AutoModelForCausalLM.from_pretrained(source)):
        model.model.layers[1].mlp.experts.register_forward_pre_hook(
            lambda _, x: chosen.append(x[1].sort().values.cpu())
        )
        scores.append(model(ids[:, :-1]).logits[0].detach().float().log_softmax(-1))
    rerouted = (chosen[0] != chosen[1]).any(1).float().mean().item()
    assert rerouted > 0.02
    assert [layer["rerouted"] for layer in result["layers"]] == [0, pytest.approx(rerouted, abs=0.02)]

    kl = (scores[1].exp() * (scores[1] - scores[0])).sum(1)
    worst = result["worst_tokens"]
    assert len(worst) == 10 and worst == sorted(worst, key=lambda token: -token["kl"])
    assert sum(token["kl"] == pytest.approx(kl[token["position"] - 1].item(), rel=0.2) for token in worst) >= 7
    for token in worst:
        position = token["position"]
        assert token["context"] + token["token"] == tokenizer.decode(ids[0, max(0, position - 16) : position + 1])
    probability = scores[1][worst[0]["position"] - 1, ids[0, worst[0]["position"]]].exp().item()
    assert worst[0]["reference_probability"] == pytest.approx(probability, rel=0.1)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_with_no_reference_the_layers_show_what_the_activations_cost(cli, text, tmp_path, family):
    make_family(tmp_path / "source", family)
    cli("convert", tmp_path / "source", tmp_path / "fp4")
    arguments = ("--text", text, "--tokens", 100, "--by-layer", "--activations", "bf16", "nvfp4")
    exact, rounded = results(cli, tmp_path / "fp4", *arguments)
    assert all(a["kl"] < b["kl"] / 20 for a, b in zip(exact["layers"], rounded["layers"], strict=True))
    assert exact["layers"][1]["rerouted"] == 0 < rounded["layers"][1]["rerouted"] < 0.5


def test_several_models_share_one_reference_and_one_picture(cli, source, models, text, tmp_path):
    arguments = ("--reference", source, "--text", text, "--tokens", 512)
    both = results(cli, *models, *arguments)
    assert both == [results(cli, model, *arguments)[0] for model in models]
    assert [result["model"] for result in both] == list(map(str, models))
    assert [result["bytes"] for result in both] == [sum(t.nbytes for t in load(model)[1].values()) for model in models]
    assert 0 < both[0]["noise_floor"] < both[1]["kl"] < both[0]["kl"]

    out, _ = cli("eval", *models, *arguments, "--by-layer", "--plot", tmp_path / "kl.svg")
    assert out.split()[:3] == ["model", "size", "activations"] and out.count("The worst tokens:") == 2
    picture = (tmp_path / "kl.svg").read_text()
    ElementTree.fromstring(picture)
    assert all(label in picture for label in ("first, bf16", "Size of the weights", "Tokens rerouted"))
    assert str(models[0].parent) not in picture


def test_the_noise_floor_is_what_an_exact_copy_gets(cli, tiny, source, text, tmp_path):
    model = tiny("modelopt")
    folder = shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    edited(model.folder, folder)
    (result,) = results(cli, folder, "--reference", model.twin, "--text", text, "--activations", "bf16")
    assert result["kl"] / 3 < result["noise_floor"] < 3 * result["kl"]


def test_max_kl_fails_after_every_result_is_printed(cli, source, models, text):
    arguments = (*models, "--reference", source, "--text", text, "--tokens", 512)
    worse, better = (result["kl"] for result in results(cli, *arguments))
    assert cli("eval", *arguments, "--max-kl", worse)[1] is None
    out, error = cli("eval", *arguments, "--max-kl", (worse + better) / 2, "--json")
    assert len(out.splitlines()) == 2
    assert f"{models[0]} with bf16" in error and str(models[1]) not in error


def test_bad_input_is_refused_before_any_model_runs(cli, source, models, tiny, text):
    for arguments, message in (
        ((*models, "--text", text), "Several models need a --reference"),
        ((models[0], "--text", text, "--max-kl", "nan"), "--max-kl takes nats"),
        ((models[0], tiny("gpt-oss").folder, "--reference", source, "--text", text), "model_type"),
        ((*models, "--server", "http://127.0.0.1:1", "--tasks", "a"), "or one model"),
        ((models[0], "--server", "http://127.0.0.1:1", "--tasks", "a", "--max-kl", 0), "Give either"),
    ):
        out, error = cli("eval", *arguments)
        assert message in error and not out
