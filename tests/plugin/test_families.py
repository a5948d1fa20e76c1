"""Each family from its published layout, through the converter, into `load_experts` and vLLM's own model code."""

import copy
import functools

import pytest
import torch

from fp4_moe_plugin import load_experts
from fp4_moe_plugin.check import check_model
from fp4_moe_plugin.checkpoint.dense import DenseExperts
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.conventions import activation_of
from fp4_moe_plugin.convert.conversion import Conversion
from fp4_moe_plugin.convert.settings import Settings
from fp4_moe_plugin.modeling.dense_moe import dense_moe
from fp4_moe_plugin.modeling.hf_model import load_without_experts
from support import oracle
from support.cases import make_weights
from support.checkpoints import edited, load
from support.engine import run_draft_layers, run_layers, stock_outline
from support.families import FAMILIES, E, I, experts_of, make_family

pytestmark = pytest.mark.xdist_group("engine")
EVERY_FAMILY = pytest.mark.parametrize("family", list(FAMILIES))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """(Transformers' model, its folder), or with a dialect the folder of its conversion."""

    @functools.cache
    def make(family, dialect=None, format="nvfp4"):
        folder = tmp_path_factory.mktemp(family)
        if dialect is None:
            return make_family(folder, family), folder
        Conversion(Checkpoint(make(family)[1]), Settings(format, "search", dialect)).run(folder)
        return folder

    return make


def batch_for(experts):
    generator, top_k = torch.Generator().manual_seed(0), 1 if experts.weights_inputs else 2
    weights, ids = torch.rand(16, E, generator=generator).topk(top_k)
    return torch.randn(16, experts.hidden, generator=generator).bfloat16(), weights, ids.int()


@EVERY_FAMILY
def test_converted_experts_follow_transformers_own(models, family):
    converted = models(family, "compressed-tensors")
    for index, original in experts_of(copy.deepcopy(models(family)[0])).items():
        experts = load_experts(converted, index, "bf16")
        batch = batch_for(experts)
        # Four-bit weights alone cost about 15%. A swapped projection or a wrong activation costs 40% or more.
        assert oracle.row_errors(experts(*batch), original(*batch)).mean() < 0.19
        assert torch.equal(load_experts(models(family)[1], index, "bf16")(*batch), experts(*batch))
    assert not check_model(str(converted)).problems


@EVERY_FAMILY
def test_the_patched_model_is_transformers_own(models, family):
    original, folder = models(family)
    patched, slots, _ = load_without_experts(Checkpoint(folder))
    assert not any(".experts." in name for name, _ in patched.named_parameters())
    for slot, layer in slots:
        slot.experts = functools.partial(dense_moe, DenseExperts(layer, None).read, activation_of(layer))
    ids = torch.randint(3, 256, (1, 24), generator=torch.Generator().manual_seed(0))
    errors = oracle.row_errors(patched(ids, use_cache=False).logits[0], original(ids, use_cache=False).logits[0])
    assert errors.median() < 0.05


@EVERY_FAMILY
@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt", None], ids=lambda name: name or "unquantized")
def test_vllms_model_code_gives_the_reference_output(engine, models, family, dialect):
    folder = models(family, dialect) if dialect else models(family)[1]
    layers = [load_experts(folder, index) for index in experts_of(models(family)[0])]
    batch = batch_for(layers[0])
    for got, experts in zip(engine(run_layers, folder, batch), layers, strict=True):
        assert torch.equal(got, experts(*batch))


@EVERY_FAMILY
@pytest.mark.parametrize(
    ("dialect", "format"), [("compressed-tensors", "nvfp4"), ("modelopt", "nvfp4"), ("compressed-tensors", "mxfp4")]
)
def test_stock_vllm_loads_what_the_converter_writes(engine, models, family, dialect, format):
    folder = models(family, dialect, format)
    if (family, format) == ("gpt_oss", "nvfp4"):  # its NVFP4 methods have no biases: it must not start
        with pytest.raises(KeyError):
            engine(stock_outline, folder)
        return
    for index, (w13, w2) in zip(experts_of(models(family)[0]), engine(stock_outline, folder), strict=True):
        tensors = Checkpoint(folder).tensors
        of_layer = [name for name in tensors if ".experts." in name and f".{index}." in name.partition("experts")[0]]
        codes = [tensors[name] for name in of_layer if tensors[name].dtype == torch.uint8 and "scale" not in name]
        stored = sum(int(tensor.read().sum()) for tensor in codes)
        assert w13 + w2 == stored


def test_llama_4_as_modelopt_stacks_it(engine, models, tmp_path):
    """Transposed, with gate and up in one tensor, and one global scale for all experts."""
    source, weights = models("llama4_text", "modelopt"), make_weights("nvfp4", E, 128, I)
    weights.gate.global_scales[:] = weights.up.global_scales[:] = weights.down.global_scales[:] = 1e-4
    tensors = {name: None for name in load(source)[1] if ".experts." in name}
    for index in range(2):
        for stored, parts in (("gate_up_proj", (weights.gate, weights.up)), ("down_proj", (weights.down,))):
            name = f"model.layers.{index}.feed_forward.experts.{stored}"
            tensors[name] = torch.cat([part.codes for part in parts], 1).mT
            tensors[f"{name}_weight_scale"] = torch.cat([part.scales for part in parts], 1).mT.view(torch.float8_e4m3fn)
            tensors[f"{name}_weight_scale_2"] = tensors[f"{name}_input_scale"] = torch.tensor(1e-4)
    folder = edited(source, tmp_path, tensors)
    experts = load_experts(folder, 1)
    x, gates, ids = batch_for(experts)
    oracle.assert_rows_close(experts(x, gates, ids), oracle.moe(weights, "bf16", x * gates.bfloat16(), gates**0, ids))
    assert torch.equal(engine(run_layers, folder, (x, gates, ids))[1], experts(x, gates, ids))


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_a_draft_layer_stays_unquantized_and_is_served_or_named(engine, models, tmp_path, dialect):
    original, source = models("deepseek_v3")
    extras = {
        "enorm": (128,),
        "hnorm": (128,),
        "shared_head.norm": (128,),
        "eh_proj": (128, 256),
        "shared_head.head": (256, 128),
        "embed_tokens": (256, 128),
    }
    extras = {f"model.layers.2.{name}.weight": torch.ones(shape).bfloat16() for name, shape in extras.items()}
    source = edited(source, tmp_path / "source", extras, num_hidden_layers=2, num_nextn_predict_layers=1)
    Conversion(Checkpoint(source), Settings("nvfp4", "rtn", dialect)).run(tmp_path / "fp4")
    batch = batch_for(load_experts(tmp_path / "fp4", 1))
    (got,) = engine(run_draft_layers, tmp_path / "fp4", batch)
    oracle.assert_rows_close(got, experts_of(copy.deepcopy(original))[2](*batch), 0.01)

    quantization = load(tmp_path / "fp4")[0]["quantization_config"]
    kept = [name for name in quantization["ignore"] if "layers.2." not in name]
    kept += ["*self_attn*", "*shared_*", "*eh_proj", "*.gate", "*head*", "*embed*"] * (dialect == "modelopt")
    unlisted = edited(tmp_path / "fp4", tmp_path / "unlisted", quantization_config=quantization | {"ignore": kept})
    with pytest.raises(ValueError, match=r"layers\.2\.mlp\.experts holds unquantized weights"):
        engine(run_draft_layers, unlisted, batch)
