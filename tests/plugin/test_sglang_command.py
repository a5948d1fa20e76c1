"""The parts of the SGLang plugin that need no SGLang: its command line, its options and its conventions."""

import json
from types import SimpleNamespace

import pytest

from fp4_moe_kernels import SWIGLU, SWIGLU_OAI, Activation
from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving.cpu import SWITCH
from fp4_moe_plugin.serving.sglang import cpu
from fp4_moe_plugin.serving.sglang.command import serve_command
from fp4_moe_plugin.serving.sglang.conventions import activation_of, routing_factor
from fp4_moe_plugin.serving.sglang.options import FLAG, read_overrides


def test_the_cpu_platform_is_opt_in(monkeypatch):
    monkeypatch.delenv(SWITCH, raising=False)
    assert cpu.platform() is None


@pytest.mark.parametrize("model", [["model"], ["--model-path", "model"]])
def test_serve_adds_only_the_flag_on_a_gpu(model):
    command, environment = serve_command([*model, "--tp", "2"], {"A": "b"}, has_gpu=True)
    assert command[3:] == ["--model-path", "model", "--tp", "2", "--quantization", "fp4_moe"]
    assert environment == {"A": "b"}


def test_serve_stays_on_loopback_on_a_cpu():
    command, environment = serve_command(["model"], {}, has_gpu=False)
    assert command[command.index("--host") + 1] == environment["SGLANG_HOST_IP"] == "127.0.0.1"
    assert environment[SWITCH] == "1"


def test_options_join_the_users_overrides():
    arguments = ["model", "--additional-config", '{"fp4_moe": {"activations": "fp8"}}']
    arguments += [FLAG, '{"rope_theta": 5, "fp4_moe": {"backend": "torch"}}']
    command, _ = serve_command(arguments, {}, has_gpu=True)
    overrides = read_overrides(command[command.index(FLAG) + 1])
    assert (overrides.options.activations, overrides.options.backend) == ("fp8", "torch")
    assert overrides.config == {"rope_theta": 5}
    assert "--additional-config" not in command


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--quantization", "awq", "run sglang serve"),
        ("--additional-config", json.dumps({"fp4_moe": {"dispatch": "one_sided"}}), "dispatch works only in vLLM"),
        ("--additional-config", json.dumps({"other": 1}), "only the plugin's options"),
        ("--additional-config", "{", "--additional-config needs a JSON object"),
        (FLAG, json.dumps({"activations": "fp8"}), f'under "fp4_moe", as in {FLAG}'),
        (FLAG, json.dumps({"fp4_moe": {"activations": "int4"}}), "no activations 'int4'"),
        (FLAG, "[]", "needs a JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(flag, value, message):
    with pytest.raises(InputError, match=message):
        serve_command(["model", flag, value], {}, has_gpu=True)


def test_serve_says_how_to_get_sglang(cli):
    assert "docs/sglang.md" in cli("serve", "model", "--engine", "sglang")[1]


@pytest.mark.parametrize(
    ("block", "is_cuda", "factor"),
    [("DeepseekV2MoE", True, 2.5), ("DeepseekV2MoE", False, 1), ("KimiMoE", True, 2.5), ("KimiMoE", False, 2.5)],
)
def test_the_method_applies_the_scaling_factor_unless_the_model_does(block, is_cuda, factor):
    derived = type("Derived", (type(block, (), {}),), {})()
    assert routing_factor(SimpleNamespace(routed_scaling_factor=2.5), derived, is_cuda) == factor
    assert routing_factor(SimpleNamespace(routed_scaling_factor=None), derived, is_cuda) == 1


def moe_config(**settings):
    unset = dict.fromkeys(["gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"])
    return SimpleNamespace(**{"activation": "silu", "is_gated": True} | unset | settings)


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({}, SWIGLU),
        ({"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}, SWIGLU_OAI),
        ({"gemm1_clamp_limit": 7.0}, Activation("silu_step", limit=7.0)),
        ({"swiglu_limit": 10.0}, Activation(limit=10.0)),
        ({"activation": "relu2", "is_gated": False}, Activation("relu2", gated=False)),
        ({"activation": "situ", "gemm1_clamp_limit": 25.0}, Activation("situ", gate_cap=4.0, up_cap=25.0)),
    ],
)
def test_activations(settings, activation):
    assert activation_of(moe_config(**settings)) == activation


def test_an_unknown_activation_is_refused():
    with pytest.raises(InputError, match="'mish'"):
        activation_of(moe_config(activation="mish"))
