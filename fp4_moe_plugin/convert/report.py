"""The summary that ends a conversion."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from fp4_moe_plugin.checkpoint.dialects.base import Json, layer_key
from fp4_moe_plugin.convert.allocation import Allocation, Precision
from fp4_moe_plugin.convert.declarations import SourceSettings
from fp4_moe_plugin.convert.settings import Settings

_MOST_LISTED = 20  # files of one folder
_MEASURED = "on Granite 3.1 1B, KL 0.117 against 0.061"  # docs/evaluating.md
_WHAT_GPTQ_GAINS = (
    "--method gptq would leave about 40% less error (on Granite 3.1 1B). It needs no text, but is far slower."
)


@dataclass(frozen=True)
class Earlier:
    """A destination that was already whole.

    activations: the format that its config.json declares.
    differing: its files that are gone, or no longer the source's.
    foreign: its files that a new conversion would leave behind.
    has_digests: whether its shards were checked by SHA-256, and not only by size.
    """

    activations: str
    differing: list[str]
    foreign: list[str]
    has_digests: bool


@dataclass(frozen=True)
class Summary:
    bytes_before: int
    bytes_after: int
    bytes_converted: int
    allocation: Allocation
    kept: list[str]  # modules whose matrices are not quantized
    widened: int  # those among them that the source had quantized, now BF16
    widened_from: str
    text_notes: list[str]
    source_settings: SourceSettings
    copied: list[str]
    left_behind: dict[Path, str]  # with the reason
    replaced: list[str]  # an earlier run's shards that were damaged or lost
    earlier: Earlier | None


def summary_lines(summary: Summary, settings: Settings) -> Iterator[str]:
    if summary.replaced:
        yield f"Damaged or missing, and written again: {', '.join(summary.replaced)}."
    if summary.earlier:
        yield from _earlier_lines(summary.earlier, summary.replaced, settings)
        return
    share = summary.bytes_converted / summary.bytes_before
    after = decimal(summary.bytes_after, precision=1 if settings.size is None else 3)
    yield f"Size: {decimal(summary.bytes_before)} before, {after} after."
    yield f"Converted {share:.1%} of the bytes to {settings.format} with {settings.method}, as {settings.dialect}."
    if settings.size is not None:
        yield from _allocation_lines(summary.allocation, settings)
    if settings.method != "gptq":
        yield _WHAT_GPTQ_GAINS
    yield _activations_line(settings)
    if summary.text_notes:
        yield f"Calibration: {' '.join(summary.text_notes)}"
    yield "To see what was lost, and where: fp4-moe eval DEST --reference SOURCE --text FILE --by-layer"
    yield "Left unquantized (config.json lists each):"
    yield from _kinds_of(summary.kept)
    if summary.widened:
        yield f"{summary.widened} of those were {summary.widened_from} and are now BF16."
    if summary.source_settings.carried:
        yield f"Declarations carried over: {', '.join(summary.source_settings.carried)}."
    if summary.source_settings.replaced:
        yield f"Declarations left behind with the source's weights: {', '.join(summary.source_settings.replaced)}."
    yield f"Copied: {', '.join(summary.copied) or 'nothing'}. README.md is a new model card."
    if summary.left_behind:
        yield "Left behind (copy by hand any that you want):"
        yield from _left_behind_lines(summary.left_behind)


def _kinds_of(modules: list[str]) -> Iterator[str]:
    """One line for all modules that differ only in a number."""
    kinds = Counter(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in modules)
    yield from (f"  {name}  ({count})" if count > 1 else f"  {name}" for name, count in sorted(kinds.items()))


def _allocation_lines(allocation: Allocation, settings: Settings) -> Iterator[str]:
    names: dict[Precision, str] = {"fp4": settings.format, "fp8": "FP8, with FP8 activations", "16-bit": "16 bits"}
    for precision, name in names.items():
        if keys := [layer_key(layer) for layer in allocation.layers_in(precision)]:
            yield f"Layers with experts in {name}: {', '.join(str(key.number) for key in keys if key)}."
    if allocation.fp8_linears:
        yield "Other weights in FP8:"
        yield from _kinds_of([name.removesuffix(".weight") for name in allocation.fp8_linears])


def summary_json(summary: Summary, settings: Settings) -> Json:
    """What `--json` prints. docs/converting.md lists the fields."""
    earlier = summary.earlier
    return {
        "format": settings.format,
        "method": settings.method,
        "dialect": settings.dialect,
        "activations": earlier.activations if earlier else settings.activations,
        "bytes_before": summary.bytes_before,
        "bytes_after": summary.bytes_after,
        "bytes_converted": summary.bytes_converted,
        "experts": summary.allocation.experts,
        "fp8_linears": [name.removesuffix(".weight") for name in summary.allocation.fp8_linears],
        "unquantized": summary.kept,
        "widened": summary.widened,
        "calibration": summary.text_notes,
        "declarations_carried": list(summary.source_settings.carried),
        "declarations_replaced": summary.source_settings.replaced,
        "copied": summary.copied,
        "left_behind": {str(path): reason for path, reason in summary.left_behind.items()},
        "rewritten": summary.replaced,
        "already_converted": earlier is not None,
        "differing": earlier.differing if earlier else [],
        "foreign": earlier.foreign if earlier else [],
    }


def _earlier_lines(earlier: Earlier, replaced: list[str], settings: Settings) -> Iterator[str]:
    yield f"The destination was already converted, and nothing {'else ' if replaced else ''}was changed."
    if not earlier.has_digests:
        yield "An earlier release wrote it, so its shards could be checked only by their sizes."
    if earlier.activations != settings.activations:
        yield (
            f"Its config.json declares {earlier.activations} activations, "
            f"where a new conversion would declare {settings.activations}."
        )
    if earlier.foreign:
        yield f"Not files of the model, so check them before you publish: {', '.join(earlier.foreign)}."
    if earlier.differing:
        yield f"Missing there, or not as in the source: {', '.join(earlier.differing)}."


def _activations_line(settings: Settings) -> str:
    if settings.activations == "bf16":
        return (
            "Activations: bf16, which adds no error. --activations nvfp4 is for the FP4 tensor cores of Blackwell, "
            f"and about doubles the error ({_MEASURED})."
        )
    added = f"about doubles the error ({_MEASURED})" if settings.activations.startswith("nvfp4") else "adds error"
    return (
        f"Activations: {settings.activations}, which {added}. --activations bf16 adds none, "
        "and gives up the FP4 and FP8 tensor cores."
    )


def _left_behind_lines(reasons: dict[Path, str]) -> Iterator[str]:
    by_folder: dict[str, list[Path]] = defaultdict(list)
    for name in reasons:
        by_folder[name.parts[0]].append(name)
    for folder, names in by_folder.items():
        if len(names) > _MOST_LISTED:
            yield f"  {folder}/  ({len(names):,} files)"
        else:
            yield from (f"  {name}  ({reasons[name]})" for name in names)
