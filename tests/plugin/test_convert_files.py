"""What `fp4-moe convert` does with each file and declaration of the source, and with a folder that it wrote before."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save, save_file

from fp4_moe_plugin import load_experts
from fp4_moe_plugin.checkpoint.files import INDEX
from fp4_moe_plugin.convert import destination
from fp4_moe_plugin.convert.destination import RECORD
from support.checkpoints import edited, load

LAYER = "model.layers.1.mlp.experts"
SHARD = "model-00003-of-00003.safetensors"
WEIGHTS = save({"head.weight": torch.ones(4, 4)})
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
CARD = """---
license: other
license_name: some-terms
base_model: someone/base
library_name: transformers
model-index: [scores]
---
# Tiny Chat
- **Developers:** Some Lab
```python
model = AutoModelForCausalLM.from_pretrained("someone/tiny")  # see the license
```
"""


@pytest.fixture
def folder(source, tmp_path):
    """A copy of the source, with an index."""
    folder = shutil.copytree(source, tmp_path / "in")
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(load(source)[1], "model.safetensors")}))
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def add(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def state(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def test_only_the_models_own_files_are_copied_and_the_rest_are_listed(cli, folder, out, tmp_path):
    weights, config = (folder / "model.safetensors").read_bytes(), load(folder)[0]
    own = {
        "LICENSE": "terms",
        "NOTICE.txt": "credit",
        "chat_template.jinja": "",
        "additional_chat_templates/a.jinja": "",
        "preprocessor_config.json": '{"auto_map": {"AutoProcessor": "pictures.Processor"}}',
        "pictures.py": "from .helpers import resize",
        "helpers.py": "",
        "mm_projector.bin": "a pickle",
        "joint_head.safetensors": WEIGHTS,
        "speech/config.json": '{"model_type": "codec"}',
        "speech/model.safetensors": WEIGHTS,
        "lora/adapter_config.json": "{}",
        "lora/adapter_model.safetensors": WEIGHTS,
    }
    foreign = dict.fromkeys(
        """hf_token.txt prod.env .env .git/config wandb/run/config.json train.jsonl train.py train.bin optimizer.pt
        pytorch_model.bin license_key.json checkpoint-500/model.safetensors checkpoint-500/tokenizer.json
        data/activations.safetensors notes/README.md speech/secret.txt consolidated.safetensors""".split(),  # noqa: SIM905
        "private",
    )
    foreign |= {"old.safetensors": weights, "best/model.safetensors": weights, "best/config.json": json.dumps(config)}
    add(folder, own | foreign)
    add(tmp_path, {"elsewhere/vocab.txt": "private"})
    links = {
        "vocab.txt": "../elsewhere/vocab.txt",
        "COPYING": "hf_token.txt",
        "linked": "../elsewhere",
        "merges.txt": "x",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    summary, error = cli("convert", folder, out)
    assert error is None
    written = {RECORD, INDEX, "config.json", "README.md", *(f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3))}
    copied = {*own, "tokenizer.json", "tokenizer_config.json", "generation_config.json"}
    assert state(out).keys() == written | copied
    assert all((out / name).read_bytes() == (folder / name).read_bytes() and name in summary for name in copied)
    listed = summary.partition("Left behind")[2].splitlines()[1:]
    assert {line.split()[0] for line in listed} == {*foreign, *links}


def test_a_hub_snapshot_is_copied_through_its_links_and_credited(cli, folder, out, tmp_path, monkeypatch):
    add(folder, {"README.md": CARD})
    repository = tmp_path / "hub" / "models--someone--tiny"
    (snapshot := repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "blobs").mkdir()
    for number, path in enumerate(sorted(folder.iterdir())):
        shutil.copy(path, repository / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")

    def download(name, allow_patterns=None, **_):
        from huggingface_hub.utils import filter_repo_objects

        if allow_patterns:
            names = filter_repo_objects(["mm_projector.bin", "optimizer.pt"], allow_patterns=allow_patterns)
            add(snapshot, dict.fromkeys(names, "a pickle"))
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    summary, _ = cli("convert", "someone/tiny", out)
    assert "Left behind" not in summary and (out / "mm_projector.bin").exists()
    assert (out / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert "base_model: someone/tiny\nbase_model_relation: quantized" in (out / "README.md").read_text()


@pytest.mark.parametrize("saved", [CARD.encode(), CARD.replace("\n", "\r\n").encode("utf-8-sig")], ids=["unix", "dos"])
def test_the_result_has_its_own_card_with_the_licence_and_credit(cli, folder, out, tmp_path, saved):
    add(folder, {"README.md": saved})
    cli("convert", folder, out)
    _, metadata, card = (out / "README.md").read_text().split("---\n")
    assert yaml.safe_load(metadata) == {
        "license": "other",
        "license_name": "some-terms",
        "base_model": "someone/base",
        "library_name": "vllm",
        "tags": ["nvfp4", "fp4-moe"],
    }
    assert all(words in card for words in ("Tiny Chat", "Some Lab", "--quantization fp4_moe", "SOURCE_MODEL_CARD.md"))
    assert "from_pretrained(" not in card and str(tmp_path) not in card
    assert (out / "SOURCE_MODEL_CARD.md").read_bytes() == saved


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_card_warns_of_stock_sglang_only_for_mxfp4(cli, folder, out, format):
    cli("convert", folder, out, "--format", format)
    assert ("Give SGLang" in (out / "README.md").read_text()) == (format == "mxfp4")


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_a_draft_models_file_is_carried_over_and_declared_unquantized(cli, folder, out, indexed, fp8):
    config, tensors = load(folder)
    draft = {name.replace("model.layers.1", "mtp.layers.0"): t for name, t in tensors.items() if "layers.1" in name}
    stored, name = dict(draft), "mtp.layers.0.self_attn.q_proj.weight"
    if fp8:
        stored |= {name: torch.ones(128, 128).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.full((1, 1), 0.5)}
        draft[name] = torch.full((128, 128), 0.5).bfloat16()
        add(folder, {"config.json": json.dumps(config | {"quantization_config": {"quant_method": "fp8"}})})
    save_file(stored, folder / "mtp.safetensors")
    if indexed:
        weight_map = dict.fromkeys(tensors, "model.safetensors") | dict.fromkeys(stored, "mtp.safetensors")
        add(folder, {INDEX: json.dumps({"weight_map": weight_map})})
    summary, error = cli("convert", folder, out)
    assert error is None and "mtp.safetensors" in summary
    torch.testing.assert_close(load_file(out / "mtp.safetensors"), draft, rtol=0, atol=0)
    assert name not in load_file(out / "model-00001-of-00003.safetensors")
    assert json.loads((out / INDEX).read_text())["weight_map"].get(name) == ("mtp.safetensors" if indexed else None)
    ignored = load(out)[0]["quantization_config"]["ignore"]
    assert {"mtp.layers.0.mlp.experts.0.up_proj", "mtp.layers.0.self_attn.q_proj"} <= set(ignored)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"adapter_config.json": "{}", "adapter_model.safetensors": WEIGHTS}, "holds an adapter"),
        ({"model-00002-of-00002.safetensors": WEIGHTS}, "does not list"),
        ({"README.md": "---\nlicense: [\n---\n"}, "not valid YAML"),
    ],
)
def test_files_that_cannot_be_carried_over_are_refused(cli, folder, out, files, message):
    add(folder, files)
    error = cli("convert", folder, out)[1]
    assert message in error and "\n" not in error and not out.exists()


def test_a_tokenizer_that_is_a_link_out_of_the_source_is_refused(cli, source, folder, out):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.json").symlink_to(source / "tokenizer.json")
    assert "Replace the link" in cli("convert", folder, out)[1]


def rotation(location):
    return {"config_groups": {"R": {"type": "hadamard", "apply": [{"targets": ["q_proj"], "location": location}]}}}


@pytest.mark.parametrize(
    ("declared", "dialect", "carried"),
    [
        ({"kv_cache_scheme": FP8_CACHE | {"strategy": "attn_head"}}, "compressed-tensors", None),
        ({"transform_config": rotation("weight_input")}, "compressed-tensors", None),
        ({"kv_cache_quant_algo": "FP8"}, "compressed-tensors", {"kv_cache_scheme": FP8_CACHE}),
        ({"kv_cache_scheme": FP8_CACHE}, "modelopt", {"kv_cache_scheme": FP8_CACHE, "kv_cache_quant_algo": "FP8"}),
    ],
)
def test_declarations_are_carried_over_or_listed(cli, folder, out, declared, dialect, carried):
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "sparsity_config": {}} | declared
    scale = {"model.layers.0.self_attn.k_scale": torch.tensor(0.5)}
    summary, _ = cli(
        "convert", edited(folder, folder, scale, quantization_config=quantization), out, "--dialect", dialect
    )
    config, tensors = load(out)
    assert all(config["quantization_config"][key] == value for key, value in (carried or declared).items())
    assert tensors["model.layers.0.self_attn.k_scale"] == 0.5
    assert "left behind with the source's weights: activation_scheme, quant_method." in summary


@pytest.mark.parametrize(
    ("declared", "tensor", "message"),
    [
        ({"transform_config": rotation("input")}, None, "at run time"),
        ({"transform_config": {"config_groups": 1}}, None, "not laid out"),
        ({"kv_cache_quant_algo": "INT8"}, None, "kv_cache_quant_algo cannot be declared"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "declares sparsity_config"),
        ({"quant_method": "gptq"}, "qweight", "q_proj"),
        ({"quant_method": "modelopt"}, "pre_quant_scale", "q_proj.pre_quant_scale"),
    ],
)
def test_declarations_that_cannot_be_carried_over_are_refused(cli, folder, out, declared, tensor, message):
    tensors = {f"model.layers.0.self_attn.q_proj.{tensor}": torch.ones(16, 128, dtype=torch.int32)} if tensor else {}
    edited(folder, folder, tensors, quantization_config={"quant_method": "compressed-tensors"} | declared)
    assert message in cli("convert", folder, out)[1] and not out.exists()


def test_running_again_changes_nothing_and_says_so(cli, folder, out):
    add(out, {"lost+found/x": ""})
    assert cli("convert", folder, out)[1] is None
    config = load(out)[0] | {"fp4_moe": {"activations": "fp8"}}
    add(out, {"config.json": json.dumps(config), "README.md": "mine", "generation_config.json": "{}"})
    (out / "tokenizer.json").unlink()
    before = state(out)
    summary, error = cli("convert", folder, out)
    assert error is None and state(out) == before
    assert "nothing was changed" in summary and "source: generation_config.json, tokenizer.json." in summary
    assert "another activations" in cli("convert", folder, out, "--activations", "nvfp4")[1]


def test_another_text_is_another_conversion(cli, folder, out, tmp_path):
    for letter, error in (("a", None), ("b", "another calibration")):
        (tmp_path / "text.txt").write_text(letter * 40)
        result = cli("convert", folder, out, "--method", "rtn", "--calibration", tmp_path / "text.txt")[1]
        assert error in result if error else result is None


@pytest.mark.parametrize("name", [SHARD, "model-00001-of-00003.safetensors", "mm_projector.bin"])
@pytest.mark.parametrize("finished", [False, True])
def test_a_damaged_shard_is_written_again_and_edits_stay(cli, folder, out, name, finished):
    add(folder, {"mm_projector.bin": "a pickle"})
    cli("convert", folder, out)
    add(out, {"README.md": "mine"} | ({"config.json": json.dumps(load(out)[0] | {"mine": 1})} if finished else {}))
    before = {key: content for key, (content, _) in state(out).items() if key != RECORD}
    add(out, {name: before[name][:-1] + bytes([before[name][-1] ^ 1])})
    if not finished:
        (out / "config.json").unlink()
    assert f"written again: {name}." in cli("convert", folder, out)[0]
    assert {key: content for key, (content, _) in state(out).items() if key != RECORD} == before


def test_a_repair_that_stops_leaves_no_model_and_loses_no_edit(cli, folder, out, monkeypatch):
    cli("convert", folder, out)
    add(out, {"config.json": json.dumps(load(out)[0] | {"mine": 1})})
    (out / SHARD).unlink()

    def fail(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(destination.ShardWriter, "append", fail)
        assert "No space" in cli("convert", folder, out)[1] and not (out / "config.json").exists()
    assert cli("convert", folder, out)[1] is None and load(out)[0]["mine"] == 1


def test_a_folder_from_the_first_release_stands_as_it_is(cli, folder, out):
    """Its record has no activations and no digests, and its config always has the "fp4_moe" key."""
    cli("convert", folder, out, "--activations", "nvfp4")
    record = json.loads((out / RECORD).read_text())
    del record["identity"]["activations"]
    for notes in record["shards"].values():
        del notes["sha256"]
    add(folder, {"hf_token.txt": "private"})
    add(out, {RECORD: json.dumps(record), "hf_token.txt": "private"})
    before = state(out)
    assert "before you publish: hf_token.txt." in cli("convert", folder, out)[0]
    assert "declares nvfp4 activations, where a new conversion would declare bf16" in cli("convert", folder, out)[0]
    assert "nothing was changed" in cli("convert", folder, out, "--activations", "nvfp4")[0]
    assert "declares nvfp4" in cli("convert", folder, out, "--activations", "bf16")[1]
    assert state(out) == before and load_experts(out).activations == "nvfp4"
    (out / "config.json").unlink()
    add(out, {SHARD: bytes(len(before[SHARD][0]))})
    assert cli("convert", folder, out)[1] is None and (out / SHARD).read_bytes() == before[SHARD][0]


@pytest.mark.parametrize(
    "change", [{"shards": None}, {"shards": []}, {"shards": {SHARD: {}}}, {"identity": 1}, {"identity": {}}]
)
def test_a_damaged_record_gets_one_line(cli, folder, out, change):
    cli("convert", folder, out)
    record = json.loads((out / RECORD).read_text()) | change
    add(out, {RECORD: json.dumps({key: value for key, value in record.items() if value is not None})})
    assert f"{RECORD} is damaged" in cli("convert", folder, out)[1]
