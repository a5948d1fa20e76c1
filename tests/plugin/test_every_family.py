"""Every MoE family in Transformers is converted right, or refused truthfully before anything is written."""

from dataclasses import replace

import pytest
import torch

from fp4_moe_kernels import Activation
from fp4_moe_plugin import load_experts
from fp4_moe_plugin.checkpoint.families import KNOWN, family_of, known_activation
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.checkpoint.layers import find_layers
from fp4_moe_plugin.checkpoint.names import Stacking
from fp4_moe_plugin.errors import CheckpointError
from fp4_moe_plugin.modeling.proof import prove
from fp4_moe_plugin.modeling.skeleton import Skeleton
from support import oracle
from support.checkpoints import edited, load
from support.every_family import EXPERTS, SPECIAL, make_shrunk, moe_families

FAMILIES = moe_families()
REFUSED = {
    **dict.fromkeys(
        ("aria", "dbrx", "ergo", "nllb_moe", "switch_transformers"), "layout that fp4_moe does not support"
    ),
    **dict.fromkeys(("inkling", "inkling2", "inkling2_loop"), "could not be served"),
    "ernie4_5_vl_moe": "several sets of experts",
    "jetmoe": "more than one order",
    "muse_spark": "applies post_expert_norm",
}


def make(folder, family):
    return make_shrunk(folder, family, FAMILIES[family])


def assert_follows(model, folder):
    """The last MoE layer of the folder gives what the model's own experts do."""
    layer = [layer for layer in find_layers(Checkpoint(folder)) if "talker" not in layer.layout.name][-1]
    module = [m for name, m in model.named_modules() if name.endswith(".experts") and "talker" not in name][-1].float()
    experts = load_experts(folder, layer.index, "bf16", "torch")
    generator = torch.Generator().manual_seed(0)
    weights, ids = torch.rand(32, len(module.down_proj), generator=generator).topk(1)
    sizes = torch.tensor([1.0, 30.0]).repeat(16)[:, None]  # the large rows reach any limit
    x = (sizes * torch.randn(32, experts.hidden, generator=generator)).bfloat16()
    if type(module).__name__ == "Llama4TextExperts":
        scores = torch.zeros(len(x), EXPERTS).scatter(1, ids, weights)
        want = module((scores.T[..., None] * x).flatten(0, 1)).view(EXPERTS, len(x), -1).sum(0)
    else:
        want = module(x.float(), ids, weights)
    assert oracle.row_errors(experts(x, weights, ids.int()), want).max() < 0.02


@pytest.mark.parametrize("family", list(FAMILIES))
def test_a_family_is_right_or_refused(cli, tmp_path, family):
    model = make(tmp_path / "source", family)
    _, error = cli("convert", tmp_path / "source", tmp_path / "out", "--method", "rtn")
    if family in REFUSED:
        assert REFUSED[family] in error and "again" not in error and "\n" not in error
        assert not (tmp_path / "out").exists()
        assert "again" not in cli("check", tmp_path / "source")[1]
        return
    assert error is None
    out, error = cli("check", tmp_path / "out")
    assert error is None and "Suspicious" not in out and "Not checked" not in out
    assert_follows(model, tmp_path / "out")

    source = Checkpoint(tmp_path / "source")
    if family_of(source.config) in KNOWN:  # the table says what the model's code does
        skeleton, layer = Skeleton(source.config), find_layers(source)[-1]
        proved = prove(skeleton, skeleton.experts_of([layer])[layer.layout.name], layer)
        assert proved == replace(layer, activation=known_activation(source.config, layer.index))


def test_inklings_rows_alternate(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(SPECIAL, "inkling", {"vision_config": {"patch_size": 8}})
    model = make_shrunk(tmp_path / "source", "inkling", "InklingForConditionalGeneration")
    assert any(name.endswith("experts.w13_weight") for name in load(tmp_path / "source")[1])
    assert_follows(model, tmp_path / "source")
    assert "could not be served" in cli("convert", tmp_path / "source", tmp_path / "out")[1]
    assert "cannot join" in cli("check", tmp_path / "source")[1]


def test_an_activation_and_its_limit_are_taken_from_the_code(tmp_path):
    make(tmp_path / "source", "hy_v4")
    folder = edited(tmp_path / "source", tmp_path / "capped", swiglu_limit=3.0)
    layer = find_layers(Checkpoint(folder))[-1]
    skeleton = Skeleton(load(folder)[0])
    module = skeleton.experts_of([layer])[layer.layout.name]
    assert prove(skeleton, module, layer).activation.limit == 3.0
    for name, function in (("gelu", "gelu"), ("gelu_new", "gelu_tanh")):
        make(tmp_path / name, "phimoe")
        layer = find_layers(Checkpoint(tmp_path / name))[0]
        skeleton = Skeleton(load(tmp_path / name)[0] | {"hidden_act": name})
        assert prove(skeleton, "model.layers.0.mlp.experts", layer).activation == Activation(function)


def test_square_stacks_are_oriented_as_the_models_code_reads_them(tmp_path, monkeypatch):
    monkeypatch.setitem(SPECIAL, "step3p7", {"text_config": {"moe_intermediate_size": 128}})
    assert_follows(make(tmp_path, "step3p7"), tmp_path)
    source = Checkpoint(tmp_path)
    skeleton, layer = Skeleton(source.config), find_layers(source)[-1]
    misread = replace(layer, stacking=Stacking(transposed=True))
    assert prove(skeleton, skeleton.experts_of([layer])[layer.layout.name], misread).stacking == Stacking()


def test_an_activation_that_we_lack_is_refused(cli, source, tmp_path):
    folder = edited(source, tmp_path / "mish", hidden_act="mish")
    assert "function of its own (Mish" in cli("convert", folder, tmp_path / "out")[1]
    with pytest.raises(CheckpointError, match="function of its own"):
        load_experts(folder)


def test_an_unknown_familys_joined_rows_are_not_guessed(cli, source, tmp_path):
    unknown = {"model_type": "novel_moe", "architectures": ["NovelForCausalLM"]}
    assert cli("convert", edited(source, tmp_path / "apart", **unknown), tmp_path / "a")[1] is None
    make(tmp_path / "stacked", "gpt_oss")
    folder = edited(tmp_path / "stacked", tmp_path / "joined", **unknown)
    assert "more than one order" in cli("convert", folder, tmp_path / "b")[1]
    assert not (tmp_path / "b").exists()
