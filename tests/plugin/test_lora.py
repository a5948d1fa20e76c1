"""LoRA on the experts, against Transformers in FP32 on the decoded weights with the adapter merged in."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from support import oracle
from support.adapters import (
    STACKED,
    decoded,
    lora_conflict,
    per_expert_adapter,
    run_adapted_layers,
    save_adapter,
    stacked_adapter,
)
from support.cases import make_batch
from support.engine import run_layers
from support.server import FULL_GRAPHS, serving, transformers_scores

BF16 = {"options": {"activations": "bf16"}}
TWO_RANKS = ("--tensor-parallel-size", "2")
DATA_PARALLEL = ("--data-parallel-size", "2", "--api-server-count", "1")
EXPERT_PARALLEL = "--enable-expert-parallel"
FORMS = {
    "per-expert": per_expert_adapter,
    "some-experts": functools.partial(per_expert_adapter, trained=lambda name: ".3.up" in name or ".5.down" in name),
    "attention": functools.partial(per_expert_adapter, trained=lambda name: "q_proj" in name),
    "stacked": stacked_adapter,
    "stacked-gate-up": functools.partial(stacked_adapter, parameters=STACKED[:1], alpha_pattern={"gate_up_proj": 20}),
    "stacked-down": functools.partial(stacked_adapter, parameters=STACKED[1:], use_rslora=True),
}
FORMS_OF = {"modelopt": ("per-expert", "stacked"), "gpt-oss": ("stacked", "stacked-gate-up")}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    @functools.cache
    def make(dialect, form):
        return FORMS[form](tiny(dialect), tmp_path_factory.mktemp("lora"), seed=list(FORMS).index(form))

    return make


def assert_layers_match(engine, model, adapters, arguments, tokens=24, dtype=torch.bfloat16, gpu_kernels=False):
    """The tokens take the adapters in turn, and then none."""
    x, gates, ids = batch = make_batch(model.weights[0], tokens, dtype=dtype)
    numbers = torch.arange(1, tokens + 1) % (len(adapters) + 1)
    folders = [adapter.folder for adapter in adapters]
    outputs = engine(run_adapted_layers, model.folder, folders, numbers.tolist(), batch, arguments, gpu_kernels)
    assert not isinstance(outputs, str), outputs
    for number, folder in enumerate([model.twin, *(adapter.merged for adapter in adapters)]):
        own = numbers == number
        for layer, got in zip(decoded(folder).model.layers, outputs, strict=True):
            want = layer.mlp.experts(x.float(), ids.long(), gates).detach()
            oracle.assert_rows_close(got[own], want[own], 0.012)


@pytest.mark.parametrize(
    ("dialect", "forms", "arguments"),
    [
        ("modelopt", ("per-expert", "stacked", "some-experts", "attention"), BF16),
        ("modelopt", ("stacked-gate-up", "stacked-down"), BF16 | {"lora_target_modules": ["experts"]}),
        ("gpt-oss", ("stacked", "stacked-gate-up", "stacked-down"), {}),
        ("gpt-oss", ("stacked",), {"enable_mixed_moe_lora_format": True}),
    ],
    ids=["forms", "one-parameter", "gpt-oss", "gpt-oss-unstacked"],
)
def test_each_token_gets_its_own_adapter(engine, tiny, adapter, dialect, forms, arguments):
    assert_layers_match(engine, tiny(dialect), [adapter(dialect, form) for form in forms], arguments)


@pytest.mark.slow
@pytest.mark.parametrize("dialect", FORMS_OF)
def test_with_the_deltas_of_vllms_gpu_kernels(engine, tiny, adapter, dialect):
    """So few tokens need none of its compiled operations. The interpreter's BF16 product is wrong."""
    arguments = {"options": {"activations": "bf16", "backend": "triton"}, "dtype": "float16"}
    adapters = [adapter(dialect, "stacked")]
    assert_layers_match(engine, tiny(dialect), adapters, arguments, tokens=2, dtype=torch.float16, gpu_kernels=True)


def test_tokens_without_an_adapter_get_the_bytes_of_a_server_without_lora(engine, tiny, adapter):
    model = tiny("modelopt")
    batch = make_batch(model.weights[0], 4)
    want = torch.stack(engine(run_layers, model.folder, batch))
    for numbers in ([0, 0, 0, 0], [0, 0, 0, 1]):
        got = engine(run_adapted_layers, model.folder, [adapter("modelopt", "stacked").folder], numbers, batch, {})
        assert (torch.stack(got) == want).all(2).all(0).tolist() == [number == 0 for number in numbers]


def refusal(engine, model, folder, **arguments):
    return engine(run_adapted_layers, model.folder, [folder], [1], make_batch(model.weights[0], 1), arguments)


@pytest.mark.parametrize("form", ["per-expert", "stacked"])
def test_expert_weights_that_the_targets_leave_out_are_refused(engine, tiny, adapter, form):
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    message = refusal(engine, tiny("modelopt"), adapter("modelopt", form).folder, lora_target_modules=targets)
    assert "model.layers.0.mlp.experts, which --lora-target-modules leaves out. Add `experts`" in message


def test_an_adapter_for_other_layers_needs_no_lora_on_the_experts(engine, tiny, adapter):
    arguments = BF16 | {"lora_target_modules": ["q_proj"]}
    assert_layers_match(engine, tiny("modelopt"), [adapter("modelopt", "attention")], arguments)


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("per-expert", lambda name, t: (name.replace("layers.1", "layers.7"), t), "which this model lacks"),
        ("per-expert", lambda name, t: (name, t[:64]), "are [4, 96] and [64, 4], but at rank 4"),
        ("stacked", lambda name, t: (name, t[:16] if "lora_A" in name else t[:, :16]), "needs [32, 128] and [192, 32]"),
        ("stacked", lambda name, t: (name.replace("base_layer.lora_B", "base_layer.lora_A"), t), "and None"),
        ("stacked", lambda name, t: (name.replace("base_layer", "base_layer.base_layer"), t), "fit none"),
    ],
    ids=["other-layer", "narrower", "fewer-experts", "no-lora-b", "third-parameter"],
)
def test_the_adapter_of_another_model_is_refused(engine, tiny, adapter, tmp_path, form, change, message):
    tensors = load_file(adapter("modelopt", form).folder / "adapter_model.safetensors")
    folder = save_adapter(tmp_path / "adapter", dict(change(*item) for item in tensors.items()))
    assert message in refusal(engine, tiny("modelopt"), folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ep_size": 3}, "8 experts do not divide among 3 ranks"),
        ({"is_sequence_parallel": True}, "Use only two of"),
        ({"pcp_size": 2}, "--prefill-context-parallel-size"),
        ({"dispatch": "one_sided"}, '"dispatch": "one_sided"'),
    ],
)
def test_ranks_that_would_apply_the_wrong_adapter_are_refused(engine, settings, message):
    assert message in engine(lora_conflict, settings)


def assert_server_matches(model, adapters, log, *flags, typical=0.03, **options):
    """Requests for every adapter and for none arrive together, so that they share batches.

    A near tie in a router can flip a token's experts, which the tokens after it then attend to.
    """
    modules = [f"{name}={adapter.folder}" for name, adapter in adapters.items()]
    flags += ("--enable-lora", "--max-loras", str(len(adapters)), "--lora-modules", *modules)
    twins = {None: model.twin} | {name: adapter.merged for name, adapter in adapters.items()}
    with serving(model.folder, log, *flags, activations="bf16", **options) as server, ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda name: server.generate(new_tokens=8, adapter=name), twins))
    for (name, twin), (sequences, scores) in zip(twins.items(), answers, strict=True):
        errors = (scores - transformers_scores(twin, sequences)).abs()
        assert errors.median() < typical / 2, name
        assert errors.quantile(0.75) < typical, name
        if name:
            assert (scores - transformers_scores(model.twin, sequences)).abs().median() > 3 * typical


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.server
@pytest.mark.parametrize(
    ("dialect", "flags", "options"),
    [
        pytest.param("gpt-oss", TWO_RANKS, {}, id="tp-gpt-oss"),  # the ranks' shares are 64 and 32 wide
        slow("compressed-tensors-nvfp4", TWO_RANKS, {"backend": "triton"}, id="tp-triton"),
        slow("modelopt", (*TWO_RANKS, "--fully-sharded-loras"), {}, id="fully-sharded"),
        slow("modelopt", (*TWO_RANKS, EXPERT_PARALLEL), {}, id="ep"),
        slow("gpt-oss", (*DATA_PARALLEL, EXPERT_PARALLEL), {}, id="dp-ep-gpt-oss"),
        slow("modelopt", DATA_PARALLEL, {}, id="dp"),
    ],
)
def test_a_server_on_two_ranks(tiny, adapter, tmp_path, dialect, flags, options):
    adapters = {form: adapter(dialect, form) for form in FORMS_OF.get(dialect, FORMS_OF["modelopt"])}
    assert_server_matches(tiny(dialect), adapters, tmp_path / "log", *flags, **options)


@pytest.mark.server
@pytest.mark.gpu
@pytest.mark.parametrize("dialect", FORMS_OF)
def test_on_the_gpu_with_cuda_graphs(tiny, adapter, tmp_path, dialect):
    adapters = {form: adapter(dialect, form) for form in FORMS_OF[dialect]}
    assert_server_matches(tiny(dialect), adapters, tmp_path / "log", *FULL_GRAPHS, gpu=True)
    assert "self-check" not in (tmp_path / "log").read_text()
