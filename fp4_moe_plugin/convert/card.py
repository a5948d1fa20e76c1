"""The converted folder's model card. The source's own says to load it in ways that give random experts."""

import re
from pathlib import Path

import yaml

from fp4_moe_plugin.checkpoint.dialects.base import Json
from fp4_moe_plugin.checkpoint.files import hub_name
from fp4_moe_plugin.convert.settings import Settings
from fp4_moe_plugin.errors import CheckpointError

SOURCE_CARD = "SOURCE_MODEL_CARD.md"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_STILL_TRUE = re.compile(r"licen[cs]e.*|extra_gated.*|language|pipeline_tag|datasets|base_model")
_CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
_CREDIT = re.compile(
    r"(?i)\b((developers?|authors?|licen[cs]e)\W*:|(developed|created|trained|made) by|built with|copyright"
    r"|(licen[cs]ed|released|distributed) under)"
)


def model_card(source: Path, card: Path | None, settings: Settings) -> str:
    """The text of the result's README.md, which names no path of this machine.

    card: the source's own card, as a path from the folder `source`, if it has one.
    """
    text = "" if card is None else (source / card).read_text(encoding="utf-8-sig", errors="replace")
    metadata: Json = {}
    if front := _FRONT_MATTER.match(text):
        metadata = _metadata(front[1], source / str(card))
        text = text[front.end() :]
    prose = _CODE_BLOCK.sub("", text)
    if name := hub_name(source):
        metadata |= {"base_model": name, "base_model_relation": "quantized"}
    elif title := re.search(r"^# +(.+)", prose, re.MULTILINE):
        name = title[1].strip()
    metadata |= {"library_name": "vllm", "tags": [settings.format, "fp4-moe"]}
    credits = [line.strip() for line in prose.splitlines() if _CREDIT.search(line) and not line.startswith("#")]
    others = "The other weights are unquantized."
    if settings.size is not None:
        others = "Some layers may be FP8 or unquantized instead, and some other weights FP8: config.json lists each."
    paragraphs = [
        f"---\n{yaml.safe_dump(metadata, allow_unicode=True)}---",
        f"# {name or 'A model'} with {settings.format.upper()} experts",
        f"`fp4-moe convert` quantized the routed experts of {name or 'the original model'} to "
        f"{settings.format.upper()}, with the `{settings.method}` method, in the {settings.dialect} dialect. "
        f"{others} The experts' activations are declared as `{settings.activations}`.",
        "## Use",
        "Install fp4-moe-plugin, and give this folder or its Hugging Face name as `MODEL`:",
        "```sh\nvllm serve MODEL --quantization fp4_moe    # with no GPU: fp4-moe serve MODEL\n```",
        "In Python, `fp4_moe_plugin.load_model(MODEL)` gives a Transformers model that generates. Of FP4 experts, "
        "Transformers' own `from_pretrained` reads only gpt-oss's; on any other such model, it stops with an error.",
    ]
    if settings.format == "mxfp4" and settings.dialect == "compressed-tensors":
        paragraphs.append(
            "**Give SGLang `--quantization fp4_moe` too.** Without it, SGLang 1.0.1 skips the MXFP4 experts of some "
            "families in silence, and answers with noise."
        )
    paragraphs += [
        "## Licence and credit",
        "The model is the work of its original authors, and its licence covers these weights too.",
    ]
    if card is not None:
        paragraphs.append(
            f"[Its own card]({SOURCE_CARD}) has the full terms and how to cite it. The scores and the loading "
            "instructions there are for the original weights, and not for these."
        )
    paragraphs += [f"> {line}" for line in credits]
    return "\n\n".join(paragraphs) + "\n"


def _metadata(front_matter: str, path: Path) -> Json:
    try:
        metadata = yaml.safe_load(front_matter)
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"{path} begins with metadata that is not valid YAML ({reason}). Repair it, so that its licence is kept."
        ) from None
    if not isinstance(metadata, dict):
        return {}
    return {key: value for key, value in metadata.items() if _STILL_TRUE.fullmatch(str(key))}
