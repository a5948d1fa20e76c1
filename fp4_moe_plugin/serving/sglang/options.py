"""The plugin's options in SGLang, which has no --additional-config. They travel with its overrides of config.json."""

import json
from dataclasses import asdict
from typing import Any, NamedTuple

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.loading.options import Options
from fp4_moe_plugin.serving.sglang import NAME

FLAG = "--json-model-override-args"
_HONOURED = ("activations", "backend", "gemm", "tiles")


class Overrides(NamedTuple):
    """config: the user's changes to config.json, without the options."""

    options: Options
    config: dict[str, Any]


def read_overrides(text: str) -> Overrides:
    """From the flag's value, as in `{"fp4_moe": {"activations": "fp8"}}`."""
    try:
        overrides = json.loads(text)
    except ValueError:
        overrides = None
    if not isinstance(overrides, dict):
        raise InputError(f"""{FLAG} needs a JSON object, as in '{{"fp4_moe": {{"activations": "fp8"}}}}'.""")
    options = Options.from_additional_config(overrides, flag=FLAG)
    defaults = asdict(Options())
    for name, value in asdict(options).items():
        if name not in _HONOURED and value != defaults[name]:
            raise InputError(f"The option {name} works only in vLLM. Leave it out, or serve with vLLM.")
    return Overrides(options, config={key: value for key, value in overrides.items() if key != NAME})
