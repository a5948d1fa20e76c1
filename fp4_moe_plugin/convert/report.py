"""The summary that ends a conversion."""

import re
from collections import Counter
from collections.abc import Iterator

from rich.filesize import decimal

from fp4_moe_plugin.convert.conversion import Summary
from fp4_moe_plugin.convert.settings import Settings


def summary_lines(summary: Summary, settings: Settings) -> Iterator[str]:
    share = summary.bytes_converted / summary.bytes_before
    yield f"Size: {decimal(summary.bytes_before)} before, {decimal(summary.bytes_after)} after."
    yield f"Converted {share:.1%} of the bytes to {settings.format} with {settings.method}, as {settings.dialect}."
    yield "Error by layer (RMS error over RMS weight, on a sample of rows):"
    width = max(map(len, summary.errors))
    yield from (f"  {layer:{width}}  {error:6.2%}" for layer, error in summary.errors.items())
    yield "Left unquantized (config.json lists each):"
    kinds = Counter(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in summary.kept)
    yield from (f"  {name}" + f"  ({count})" * (count > 1) for name, count in sorted(kinds.items()))
    if summary.widened:
        yield f"{summary.widened} of those were FP8 and are now BF16."
