"""vLLM names some modules otherwise than their checkpoint does. What the converter left unquantized must stay so."""

import pytest
import torch

from fp4_moe_plugin import load_experts
from support import families
from support.cases import make_batch, make_weights
from support.checkpoints import edited
from support.engine import load_error, run_layers

pytestmark = pytest.mark.xdist_group("engine")
MOE = {"num_local_experts": 8, "intermediate_size": 64}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "layer_types": ["mamba", "attention"]}
RENAMED = {
    "GraniteMoeHybridForCausalLM": ("granitemoehybrid", MOE | MAMBA | {"shared_intermediate_size": 64}),
    "PhiMoEForCausalLM": ("phimoe", MOE),
    "PhimoeForCausalLM": ("phimoe", MOE),  # as Transformers saves it; vLLM then runs Transformers' model
}


@pytest.mark.parametrize(
    ("dialect", "ignore"),
    [("modelopt", []), ("modelopt", ["--ignore", "layers.1"]), ("compressed-tensors", ["--ignore", "layers.1"])],
    ids=["modelopt", "modelopt, one ignored", "compressed-tensors, one ignored"],
)
@pytest.mark.parametrize("architecture", list(RENAMED))
def test_unquantized_modules_survive_vllms_renaming(cli, engine, tmp_path, monkeypatch, architecture, dialect, ignore):
    family, settings = RENAMED[architecture]
    monkeypatch.setitem(families.FAMILIES, family, settings)
    families.make_family(tmp_path / "in", family)
    edited(tmp_path / "in", tmp_path / "in", architectures=[architecture])
    assert cli("convert", tmp_path / "in", tmp_path / "out", "--dialect", dialect, *ignore)[1] is None
    batch = make_batch(make_weights(experts=8), 4)
    assert torch.equal(engine(run_layers, tmp_path / "out", batch)[0], load_experts(tmp_path / "out")(*batch))
    assert cli("check", tmp_path / "out")[1] is None


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
def test_vllm_loads_the_cache_scales_that_were_carried_over(cli, engine, source, tmp_path, dialect):
    scales = {f"model.layers.{i}.self_attn.{x}_proj.{x}_scale": torch.tensor(0.5) for i in (0, 1) for x in "kv"}
    declared = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    folder = edited(source, tmp_path / "in", scales, quantization_config=declared)
    assert cli("convert", folder, tmp_path / "out", "--dialect", dialect)[1] is None
    assert engine(load_error, tmp_path / "out") is None
