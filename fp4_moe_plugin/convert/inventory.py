"""Which of the source's files belong to the model. No other is copied, since the result may be published."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.files import INDEX, Checkpoint, read_header, read_json
from fp4_moe_plugin.checkpoint.names import parse
from fp4_moe_plugin.errors import CheckpointError

# Patterns match a file's name in lower case.
_SUPPORT_FILES = """
    tokenizer.json tokenizer_config.json tokenizer*.model tokenizer.model.v* *.tiktoken tiktoken.model spiece.model
    sentencepiece*.model tekken.json vocab.json vocab.txt merges.txt added_tokens.json special_tokens_map.json
    chat_template.json *chat_template*.jinja generation_config.json *processor_config.json audio_tokenizer_config.json
    modules.json sentence_bert_config.json config_sentence_transformers.json
    configuration_*.py modeling_*.py tokenization_*.py *processing_*.py *_parser.py
""".split()  # noqa: SIM905
_LEGAL_FILE = re.compile(
    r"([\w-]+[_-])?(licen[cs]es?|notices?|copying|authors|citation|use_policy|usage_policy)"
    r"([_-][\w-]+(\.\d+)?)?(\.(md|txt|rst|pdf|docx|cff|bib|deepseek))?"
)
_SUB_MODEL_FILES = ("config.json", "adapter_config.json", "hf_quant_config.json", "*.index.json")
_PICKLES = (".bin", ".pt", ".pth")
_SIDE_PARTS = ("projector", "vision", "audio", "encoder", "decoder", "_head", "mtp", "draft", "spk_dict")
_SIDE_PICKLES = [f"*{part}*{suffix}" for part in _SIDE_PARTS for suffix in _PICKLES]
_SUB_MODEL_PICKLES = ("pytorch_model*.bin", "adapter_model.bin", "model.pt")
_OF_TRAINING = ("checkpoint*", "global_step*", "optimizer*", "scheduler*", "rng_state*", "wandb", "runs", "logs")
_OTHER_FORMATS = ("consolidated*", "original", "metal", "onnx", "openvino", "gguf")
_SHARD = re.compile(r"model(\.safetensors)?(-\d+-of-\d+)?\.safetensors")
_RELATIVE_IMPORT = re.compile(r"^\s*from \.(?:(\w+)| +import +(\w+))", re.MULTILINE)
CARD = "README.md"
_REWRITTEN = ("config.json", "hf_quant_config.json", INDEX)


@dataclass
class Inventory:
    """The source's files, as paths from its folder. Each is in one field, except the model's shards and configs.

    card: the model card.

    support: the tokenizer, the licence, the model's code and their like.
    side_tensors: safetensors files that add to the model, as a draft model's does.
    side_weights: other weights, which are copied without being opened.
    left_behind: each with the reason.
    """

    card: Path | None = None
    support: list[Path] = field(default_factory=list)
    side_tensors: list[Path] = field(default_factory=list)
    side_weights: list[Path] = field(default_factory=list)
    left_behind: dict[Path, str] = field(default_factory=dict)


def fetch_side_weights(name: str, snapshot: Path) -> None:
    """Downloads the few pickles that are parts of the model. Opening it by its Hugging Face name fetches none."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    # config.json is already there. It is asked for because the library warns when nothing matches.
    patterns = ["config.json", *_SIDE_PICKLES, *(f"*/{pattern}" for pattern in _SUB_MODEL_PICKLES)]
    unwanted = [f"{pattern}/*" for pattern in (*_OF_TRAINING, *_OTHER_FORMATS)]
    with disable_progress_bars():
        snapshot_download(name, revision=snapshot.name, allow_patterns=patterns, ignore_patterns=unwanted)


def take_inventory(source: Checkpoint) -> Inventory:
    if (source.folder / "adapter_config.json").exists():
        raise CheckpointError(
            f"{source.folder} holds an adapter (adapter_config.json) beside the model. Merge it into the weights "
            "first, or move its files out to convert the model without it."
        )
    inventory = Inventory()
    sorter = _Sorter(source)
    for name in _files_under(source.folder):
        if str(name) in _REWRITTEN or (name in sorter.loaded and _SHARD.fullmatch(name.name)):
            continue
        if reason := sorter.reason_to_leave(name):
            inventory.left_behind[name] = reason
        elif str(name).lower() == CARD.lower():
            inventory.card = name
        elif name.suffix == ".safetensors" and (len(name.parts) == 1 or name in sorter.loaded):
            inventory.side_tensors.append(name)
        elif name.suffix in (".safetensors", *_PICKLES):
            inventory.side_weights.append(name)
        else:
            inventory.support.append(name)
    return inventory


def _files_under(folder: Path) -> list[Path]:
    """Every file at any depth, as a path from `folder`. A link to a folder counts as one file, and is not followed."""
    found = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found += [Path(parent, name).relative_to(folder) for name in files + links]
    return sorted(found)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in patterns)


class _Sorter:
    """Tells the model's own files from the rest."""

    def __init__(self, source: Checkpoint) -> None:
        self._source = source
        self._folder = source.folder
        shards = {tensor.path for tensor in source.tensors.values()}
        self.loaded = {path.relative_to(source.folder) for path in shards}  # the files that loading the model reads
        self._expert_layers = {expert.layer for name in source.tensors if (expert := parse(name))}
        self._named = {Path(string) for string in _strings_in(source.config)}
        self._code = self._code_in(Path())
        self._sub_models = {path.name for path in self._folder.iterdir() if self._is_sub_model(path)}
        for name in self._sub_models:
            self._code |= self._code_in(Path(name))

    def reason_to_leave(self, name: Path) -> str | None:
        """Why this file is left behind, or None if it belongs in the result."""
        if name in self.loaded:
            return None
        if not self._is_own(name):
            return "not a file of the model"
        if not self._stays_inside(name):
            if str(name) in ("tokenizer.json", "tokenizer_config.json"):
                raise CheckpointError(
                    f"{self._folder / name} is a link to no file of this model, and such links are not followed. "
                    "Replace the link with the file itself."
                )
            return "a link to no file of the model"
        if name.suffix == ".safetensors" and len(name.parts) == 1:
            if self._repeats_the_model(self._folder / name):
                return "another copy of the weights"
            if _SHARD.fullmatch(name.name):
                raise CheckpointError(
                    f"{self._folder / name} holds tensors that {INDEX} does not list. Add them there, "
                    "or move the file out."
                )
        return None

    def _is_own(self, name: Path) -> bool:
        if any(part.startswith(".") for part in name.parts):
            return False
        if name in self._code:
            return True
        if any(_matches(part, (*_OF_TRAINING, *_OTHER_FORMATS)) for part in name.parts):
            return False
        if name.parts[0] == "additional_chat_templates":
            return name.suffix == ".jinja"
        if len(name.parts) > 1 and name.parts[0] not in self._sub_models:
            return False
        if len(name.parts) > 1 and _matches(name.name, (*_SUB_MODEL_FILES, *_SUB_MODEL_PICKLES)):
            return True
        if name.suffix in _PICKLES:
            return name in self._named or _matches(name.name, _SIDE_PICKLES)
        is_legal = _LEGAL_FILE.fullmatch(name.name.lower()) is not None
        return is_legal or _matches(name.name, (*_SUPPORT_FILES, CARD.lower(), "*.safetensors"))

    def _stays_inside(self, name: Path) -> bool:
        """Whether it is a plain file, or a link to one of the model's own or into a Hugging Face cache."""
        path = self._folder / name
        if not path.is_file():
            return False
        if not path.is_symlink():
            return True
        first_step = (path.parent / path.readlink()).parent.resolve()
        for folder in (first_step, path.resolve().parent):
            if folder.name == "blobs" and folder.parent.name.startswith("models--"):
                return True
        root = self._folder.resolve()
        return path.resolve().is_relative_to(root) and self._is_own(path.resolve().relative_to(root))

    def _repeats_the_model(self, path: Path) -> bool:
        """Whether it repeats a layer's experts, or mostly repeats tensors. A draft model may repeat an embedding."""
        names = [tensor.name for tensor in read_header(path)]
        if any(expert.layer in self._expert_layers for name in names if (expert := parse(name))):
            return True
        return sum(name in self._source.tensors for name in names) > len(names) / 2

    def _is_sub_model(self, path: Path) -> bool:
        """Whether it is a folder that config.json names, or one with an adapter or another kind of model."""
        if path.is_symlink() or not path.is_dir() or _matches(path.name, (".*", *_OF_TRAINING, *_OTHER_FORMATS)):
            return False
        if Path(path.name) in self._named or re.fullmatch(r"\d+_[A-Z]\w+", path.name):  # as in `1_Pooling`
            return True
        if (path / "trainer_state.json").exists():
            return False
        if not any(file.suffix in (".safetensors", *_PICKLES) for file in path.iterdir()):
            return False
        if (path / "config.json").is_file():
            return _settings_in(path / "config.json").get("model_type") != self._source.config.get("model_type")
        return (path / "adapter_config.json").is_file() or any(part in path.name.lower() for part in _SIDE_PARTS)

    def _code_in(self, folder: Path) -> set[Path]:
        """The Python files that the folder's configs name, and those that they import. None is run."""
        waiting: list[str] = []
        for path in (self._folder / folder).glob("*config.json"):
            if path.is_file() and _matches(path.name, ("config.json", *_SUPPORT_FILES)):
                classes = _strings_in(_auto_maps(_settings_in(path)))
                waiting += [name.rpartition("--")[2].partition(".")[0] for name in classes]
        found: set[Path] = set()
        while waiting:
            name = folder / f"{waiting.pop()}.py"
            if name not in found and (self._folder / name).is_file():
                found.add(name)
                code = (self._folder / name).read_text(errors="replace")
                waiting += ["".join(module) for module in _RELATIVE_IMPORT.findall(code)]
        return found


def _settings_in(path: Path) -> Json:
    """A config's settings, or none if it is not valid: one that is only copied need not be."""
    try:
        return read_json(path)
    except CheckpointError:
        return {}


def _auto_maps(config: Json) -> list[object]:
    nested = [found for value in config.values() if isinstance(value, dict) for found in _auto_maps(value)]
    return [config.get("auto_map"), *nested]


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)
