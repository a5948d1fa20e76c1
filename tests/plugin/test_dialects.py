"""Each dialect that the converter writes reads back what it wrote, and writes what earlier releases did."""

import json
from pathlib import Path

import pytest

from fp4_moe_plugin.checkpoint.config import DIALECTS, WRITABLE_DIALECTS, declaration_of
from fp4_moe_plugin.checkpoint.dialects.base import Scheme
from fp4_moe_plugin.checkpoint.dialects.exclusions import Modules, all_but_the_targets
from fp4_moe_plugin.checkpoint.dialects.writable import Contents

RELEASED = Path(__file__).parents[1] / "released"
RELEASES = [  # all are weight-only
    ("1-compressed-tensors-nvfp4", "compressed-tensors", "nvfp4"),
    ("1-compressed-tensors-mxfp4", "compressed-tensors", "mxfp4"),
    ("1-modelopt", "modelopt", "nvfp4"),
    ("1-gpt-oss", "gpt-oss", "mxfp4"),
]
SCHEMES = [(name, Scheme(format, "bf16")) for _, name, format in RELEASES]
SCHEMES += [(name, Scheme("nvfp4", "nvfp4")) for name in ("compressed-tensors", "modelopt")]


def write(name, scheme):
    contents = Contents(
        format=scheme.weights,
        has_input_scales=scheme.activations == "nvfp4",
        model_type="qwen3_moe",
        modules=Modules(kept=[], converted=[], skipped=[]),
        carried={},
    )
    return json.loads(json.dumps(WRITABLE_DIALECTS[name].write(contents)))


@pytest.mark.parametrize(("name", "scheme"), SCHEMES)
def test_only_its_own_dialect_reads_a_config_and_finds_the_scheme_that_was_written(name, scheme):
    quantization = write(name, scheme)
    assert [dialect.name for dialect in DIALECTS if dialect.read(quantization, {})] == [name]
    assert declaration_of({"num_experts": 8}, quantization).scheme("model.layers.0.mlp.experts") == scheme


@pytest.mark.parametrize(("release", "name", "format"), RELEASES)
def test_the_config_is_the_released_one_but_for_its_list_of_modules(release, name, format):
    released = json.loads((RELEASED / release / "config.json").read_text())["quantization_config"]
    key = "modules_to_not_convert" if name == "gpt-oss" else "ignore"
    listed = ["lm_head", all_but_the_targets(Modules([], [], []))] if name == "compressed-tensors" else ["lm_head"]
    assert write(name, Scheme(format, "bf16")) == released | {key: listed}
