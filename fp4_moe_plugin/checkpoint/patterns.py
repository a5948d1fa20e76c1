"""Lists of module names, as ignore lists hold them, and whether a config's lists agree with the tensors."""

import fnmatch
import re
from collections.abc import Iterable

from fp4_moe_plugin.checkpoint.dialects.base import IGNORE_LISTS, Json, method_of
from fp4_moe_plugin.errors import InputError

_FROM_LAYER = re.compile(r"(?:^|\.)(layers\..*)")


def matches(pattern: str, module: str) -> bool:
    """A `re:` pattern matches from the start. A name or a glob matches whole dotted parts, anywhere."""
    if not pattern.startswith("re:"):
        return fnmatch.fnmatchcase(f".{module}.", f"*.{pattern}.*")
    try:
        return re.match(pattern[3:], module) is not None
    except re.error as error:
        raise InputError(f"{pattern!r} is not a valid regular expression: {error}.") from None


def _from_layer(name: str) -> str:
    """The name from `layers` on, since producers and vLLM put different prefixes before that."""
    match = _FROM_LAYER.search(name)
    return match[1] if match else name


class _Names:
    """A config's list of names and patterns. It may hold tens of thousands of names, so those go in a set."""

    def __init__(self, entries: Iterable[object]) -> None:
        names = [entry for entry in entries if isinstance(entry, str)]
        self._patterns = [name for name in names if name.startswith("re:") or re.search(r"[*?\[]", name)]
        self._exact = set(names)
        self._tails = {_from_layer(name) for name in names}

    def surely_has(self, module: str) -> bool:
        """Whether every one of vLLM's methods finds the module here: by its whole name, or by a pattern for that."""
        if module in self._exact:
            return True
        return any(
            matches(pattern, module) if pattern.startswith("re:") else fnmatch.fnmatchcase(module, pattern)
            for pattern in self._patterns
        )

    def may_have(self, module: str) -> bool:
        """Whether any of vLLM's methods finds the module here: also by a parent's name, or by a part of its name."""
        parts = module.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        if any(run in self._tails for run in runs):
            return True
        patterns = (pattern if pattern.startswith("re:") else _from_layer(pattern) for pattern in self._patterns)
        return any(matches(pattern, module) for pattern in patterns)


class Coverage:
    """Which modules a quantization config says are quantized. Where vLLM's methods differ, it says neither."""

    def __init__(self, quantization: Json) -> None:
        settings = quantization.get("quantization", quantization)
        method = method_of(settings).replace("_", "-")
        self._ignored = _Names(entry for key in IGNORE_LISTS for entry in settings.get(key) or ())
        self._targets: _Names | None = None  # None stands for every matrix
        self._reaches_linear = method not in ("mxfp4", "gpt-oss-mxfp4", "auto-round")
        if "quantized_layers" in settings:
            self._targets = _Names(settings["quantized_layers"])
        elif method == "auto-round":
            extra = settings.get("extra_config") or {}
            wide = [name for name, entry in extra.items() if entry.get("bits", 4) >= 16]
            self._ignored = _Names(f"re:{name}" if re.search(r"\\|\.\*", name) else name for name in wide)
        elif method == "compressed-tensors":
            groups = (settings.get("config_groups") or {}).values()
            targets = [target for group in groups for target in group.get("targets", ())]
            self._targets = None if "Linear" in targets else _Names(targets)

    def says_unquantized(self, module: str) -> bool:
        return self._ignored.surely_has(module)

    def says_quantized(self, module: str, aliases: Iterable[str] = (), is_expert: bool = False) -> bool:
        """`aliases` are other names under which the lists may hold the module."""
        names = [module, *aliases]
        if any(self._ignored.may_have(name) for name in names) or not (is_expert or self._reaches_linear):
            return False
        return self._targets is None or any(self._targets.surely_has(name) for name in names)
