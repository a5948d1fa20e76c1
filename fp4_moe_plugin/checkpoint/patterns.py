"""Lists of module names, as ignore lists hold them."""

import fnmatch
import re

from fp4_moe_plugin.checkpoint.collector import LayerLayout
from fp4_moe_plugin.checkpoint.dialect import Json
from fp4_moe_plugin.errors import InputError

_IGNORE_LISTS = ("ignore", "exclude_modules", "exclude", "modules_to_not_convert", "ignored_layers")


def matches(pattern: str, module: str) -> bool:
    """A `re:` pattern matches from the start. A name or a glob matches whole dotted parts, anywhere."""
    if not pattern.startswith("re:"):
        return fnmatch.fnmatchcase(f".{module}.", f"*.{pattern}.*")
    try:
        return re.match(pattern[3:], module) is not None
    except re.error as error:
        raise InputError(f"{pattern!r} is not a valid regular expression: {error}.") from None


def leaves_unquantized(quantization: Json, layout: LayerLayout) -> bool:
    """Whether the config keeps FP4 from this layer: it ignores it, or lists its targets and lacks it."""
    settings, module = quantization.get("quantization", quantization), layout.label("down", 0, "").rstrip(".")
    if any(matches(pattern, module) for key in _IGNORE_LISTS for pattern in settings.get(key) or ()):
        return True
    if "quantized_layers" in settings:
        entries = [entry for name, entry in settings["quantized_layers"].items() if name.startswith(layout.name)]
        return not any("FP4" in str(entry.get("quant_algo")).upper() for entry in entries)
    groups = [
        g for g in (settings.get("config_groups") or {}).values() if (g.get("weights") or {}).get("num_bits") == 4
    ]
    return bool(groups) and not any(t == "Linear" or matches(t, module) for g in groups for t in g.get("targets", ()))
