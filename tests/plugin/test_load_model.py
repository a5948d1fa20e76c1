"""`load_model`, and what plain Transformers does with a converted folder."""

import pytest
import torch
import transformers

from fp4_moe_kernels import Fp4Experts
from fp4_moe_plugin import load_model
from fp4_moe_plugin.errors import InputError
from support import oracle
from support.checkpoints import DIALECTS, edited
from support.families import make_family

PROMPTS = torch.randint(3, 200, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_generates_what_its_decoded_twin_predicts(tiny, dialect):
    checkpoint = tiny(dialect)
    model = load_model(checkpoint.folder, activations="bf16")
    assert [module.kernel for module in model.modules() if isinstance(module, Fp4Experts)] == ["cpu", "cpu"]
    made = model.generate(PROMPTS, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    twin = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.twin, dtype=torch.float32)
    want = twin(made.sequences).logits[:, PROMPTS.shape[1] - 1 : -1].detach()
    assert oracle.row_errors(torch.stack(made.logits, 1).flatten(0, 1), want.flatten(0, 1)).median() < 0.03


def test_it_follows_the_declared_activations_and_the_generation_config(tiny, tmp_path):
    folder = edited(tiny("modelopt").folder, tmp_path)
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(folder)
    model = load_model(folder)
    assert {module.activations for module in model.modules() if isinstance(module, Fp4Experts)} == {"nvfp4"}
    assert model.generate(PROMPTS).shape == (2, 15)
    with pytest.raises(InputError, match="nothing could load what it would save"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    "flags", [["--dialect", "compressed-tensors"], ["--dialect", "modelopt"], ["--format", "mxfp4"]], ids=lambda f: f[1]
)
def test_from_pretrained_stops_on_a_converted_folder_and_names_the_way(cli, source, tmp_path, flags):
    assert cli("convert", source, tmp_path / "out", *flags)[1] is None
    with pytest.raises(ValueError, match=r"Use fp4_moe_plugin\.load_model"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert load_model(tmp_path / "out").generate(PROMPTS, max_new_tokens=1).shape == (2, 13)


def test_from_pretrained_is_right_on_a_converted_gpt_oss(cli, tmp_path):
    make_family(tmp_path / "source", "gpt_oss")
    assert cli("convert", tmp_path / "source", tmp_path / "out")[1] is None
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(PROMPTS).logits.detach()
    ours = load_model(tmp_path / "out")(PROMPTS).logits
    assert oracle.row_errors(ours.flatten(0, 1), theirs.flatten(0, 1)).median() < 0.03
