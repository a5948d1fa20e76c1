"""`fp4-moe eval`."""

import json
import math
import shutil

import pytest
import torch
import transformers

from fp4_moe_plugin import load_model
from fp4_moe_plugin.cli import main
from support.checkpoints import edited, load
from support.families import add_tokenizer, make_family
from support.server import serving

KEYS = [
    "activations",
    "kl",
    "kl_se",
    "top1",
    "perplexity",
    "reference_perplexity",
    "tokens",
    "model",
    "bytes",
    "noise_floor",
]


def with_tokenizer(folder, copy):
    add_tokenizer(shutil.copytree(folder, copy))
    return copy


def results(cli, *arguments):
    out, error = cli("eval", *arguments, "--json")
    assert error is None
    return [json.loads(line) for line in out.splitlines()]


@pytest.mark.parametrize("dialect", ["modelopt", "gpt-oss"])
def test_fp4_experts_in_transformers_equal_their_decoded_twin(cli, tiny, text, tmp_path, dialect):
    model = tiny(dialect)
    arguments = (with_tokenizer(model.folder, tmp_path / "model"), "--text", text, "--tokens", 300)
    exact, fp8, nvfp4 = results(cli, *arguments, "--reference", model.twin, "--activations", "bf16", "fp8", "nvfp4")
    assert list(exact) == KEYS and exact["tokens"] == 300
    assert exact["kl"] < fp8["kl"] < nvfp4["kl"] and exact["kl"] < nvfp4["kl"] / 5
    assert 0 < nvfp4["kl_se"] < nvfp4["kl"] / 2
    (itself,) = results(cli, *arguments, "--activations", "bf16")
    assert (itself["kl"], itself["top1"], itself["perplexity"]) == (0, 1, itself["reference_perplexity"])


@pytest.mark.parametrize("begin", [[], [2]], ids=["plain", "with a first token"])
def test_the_figures_are_those_of_a_direct_calculation(cli, text, tmp_path, begin):
    """On Granite, which scales its logits after the output head. The model is made far surer than its reference."""
    make_family(tmp_path / "source", "granitemoe")
    source = edited(tmp_path / "source", tmp_path / "source", logits_scaling=0.5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, bos_token="#", add_bos_token=bool(begin))
    tokenizer.save_pretrained(source)
    assert tokenizer("").input_ids == begin
    norm = {"model.norm.weight": torch.linspace(1, 3, 128).bfloat16()}
    model = edited(source, shutil.copytree(source, tmp_path / "model"), norm)
    (got,) = results(cli, model, "--reference", source, "--text", text, "--tokens", 640)
    ids = torch.tensor(tokenizer(text.read_text(), add_special_tokens=False).input_ids[:641])
    ours = load_model(model, "bf16")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    windows = [torch.tensor([begin + part.tolist()]) for part in ids[:-1].split(256 - len(begin))]
    p, q = (
        torch.cat([run(window)[0, len(begin) :] for window in windows]).float().log_softmax(-1).cpu()
        for run in (lambda window: theirs(window).logits, lambda window: ours(window).logits)
    )
    kl = (p.exp() * (p - q)).sum(1)
    assert not 0.8 < (q.exp() * (q - p)).sum() / kl.sum() < 1.25
    assert (got["activations"], got["tokens"]) == ("bf16", 640)
    assert got["kl"] == pytest.approx(kl.mean().item(), rel=0.01)
    assert got["kl_se"] == pytest.approx(kl.view(10, 64).mean(1).std().item() / 10**0.5, rel=0.04)
    assert got["top1"] == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item(), abs=0.02)
    for key, scores in (("perplexity", q), ("reference_perplexity", p)):
        assert got[key] == pytest.approx(math.exp(-scores.gather(1, ids[1:, None]).mean()), rel=0.01)


def test_a_reference_with_another_tokenizer_is_refused(cli, source, text, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for changed in (
        vocabulary | {"Y": vocabulary["Z"], "Z": vocabulary["Y"]},
        {token.replace("e", "ee"): number for token, number in vocabulary.items()},
    ):
        tokenizer["model"]["vocab"] = changed
        (other / "tokenizer.json").write_text(json.dumps(tokenizer))
        assert "different tokenizers" in cli("eval", source, "--reference", other, "--text", text)[1]


def test_a_broken_model_or_tokenizer_gets_one_line(cli, source, text, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    edited(source, folder, {"model.norm.weight": torch.full((128,), 1e4).bfloat16()})
    assert (
        "The reference has a loss of" in cli("eval", source, "--reference", folder, "--text", text, "--tokens", 40)[1]
    )
    assert "model has a loss of" in cli("eval", folder, "--reference", source, "--text", text, "--tokens", 40)[1]
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["e"] = 300
    for content, message in ((tokenizer, "gives token 300, and the model's vocabulary"), ({}, "cannot be loaded")):
        (folder / "tokenizer.json").write_text(json.dumps(content))
        for command in (("eval", folder, "--text"), ("convert", folder, tmp_path / "out", "--calibration")):
            error = cli(*command, text)[1]
            assert message in error and "\n" not in error
    assert not (tmp_path / "out").exists()


def test_the_fields_of_the_text_are_chosen_and_named(capfd, source, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"a": "x" * 41, "b": "y" * 50}))
    for command, said in (
        (["eval", source, "--json", "--text"], '"tokens": 40'),
        (["convert", source, tmp_path / "out", "--method", "rtn", "--calibration"], "41 tokens were used"),
    ):
        with pytest.raises(SystemExit):
            main([*map(str, command), str(path), "--text-field", "a"])
        printed = "".join(capfd.readouterr())
        assert said in printed and "Fields used: a. Left out: b." in printed


def test_the_table_and_the_picture(cli, source, text, tmp_path):
    out, _ = cli(
        "eval", source, "--text", text, "--tokens", 40, "--activations", "nvfp4:4/6", "--plot", tmp_path / "kl.png"
    )
    assert [line.split()[0] for line in out.splitlines()] == ["activations", "nvfp4:4/6"]
    assert (tmp_path / "kl.png").read_bytes().startswith(b"\x89PNG")


def test_bad_input_is_explained(cli, source, tiny, text, tmp_path):
    (short := tmp_path / "short.txt").write_text("a few words")
    holed = edited(source, shutil.copytree(source, tmp_path / "holed"), {"model.norm.weight": None})
    lost = {name: None for name in load(source)[1] if "layers.1.mlp.experts.3" in name}
    for arguments, message in (
        ((source, "--text", short), "too short: it has 11 tokens"),
        ((source, "--text", text, "--tokens", 10**6), "too short"),
        ((source,), "Give either --text"),
        ((source, "--text", text, "--activations", "int3"), "Use one of"),
        ((source, "--text", text, "--plot", tmp_path / "absent" / "kl.png"), "Cannot write a picture"),
        ((source, "--text", text, "--reference", tiny("gpt-oss").twin), "model_type"),
        ((tiny("modelopt").folder, "--text", text), "has no tokenizer"),
        ((holed, "--text", text), "model.norm.weight is missing"),
        (
            (edited(source, shutil.copytree(source, tmp_path / "lost"), lost), "--text", text),
            "3.gate_proj.weight is missing",
        ),
    ):
        assert message in cli("eval", *arguments)[1]
    assert "too short" in cli("convert", source, tmp_path / "out", "--calibration", short)[1]


@pytest.mark.slow
@pytest.mark.server
def test_lm_eval_on_a_real_server_that_quantized_as_it_loaded(cli, source, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("VLLM_API_KEY", "for this server")
    monkeypatch.setenv("OPENAI_API_KEY", "for another")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    rows = [{"Answer": f"So it is {i}.\n#### {i}", "question": f"What is {i} + 0?"} for i in range(3)]
    (questions := tmp_path / "sums.jsonl").write_bytes("\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"))
    (choices := tmp_path / "choices.jsonl").write_text(
        json.dumps({"q": "Pick", "options": ["a", "a" * 60], "label": 0})
    )
    task = {
        "task": "pick",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(choices)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "options",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "pick.yaml").write_text(json.dumps(task))
    flags = (
        "--max-model-len",
        "512",
        "--hf-overrides",
        '{"max_position_embeddings": 512}',
        "--override-generation-config",
        '{"max_new_tokens": 4}',
    )
    with serving(source, tmp_path / "log", *flags) as server:
        scores = results(
            cli, source, "--server", f"{server.url}/v1/", "--tasks", questions, tmp_path / "pick.yaml", "--limit", 2
        )
        assert "serves" in cli("eval", tmp_path, "--server", server.url, "--tasks", questions)[1]
        assert "no_such_task" in cli("eval", source, "--server", server.url, "--tasks", "no_such_task")[1]
    assert "weights nvfp4 (quantized at load)" in server.log.read_text()
    # test_tasks.py checks the scores of questions. A random model finds the shorter choice likelier.
    by_task = {score["task"]: (score["samples"], score["value"]) for score in scores}
    assert by_task == {"sums": (2, 0.0), "pick": (1, 1.0)}
    assert "No vLLM server answers" in cli("eval", source, "--server", server.url, "--tasks", questions)[1]
