"""vLLM's less travelled paths, for the `engine` and `cuda_engine` fixtures to call."""

import ast
import copy
import dataclasses
import inspect
import os
import pickle
import textwrap
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.engine import configure, expert_layers, load_error, loaded, start


def _outputs(model, batch):
    try:
        return [layer.forward_modular(*batch) for layer in expert_layers(model)]
    except RuntimeError as error:
        return str(error)


def update_weights(folder, new_folders, batch, mode, arguments):
    """Start on `folder`, and update from each new one. `mode` is direct, layerwise, or planned as NCCL transfer does.

    For each update: its error or None, the layers' outputs or their error, and the most layers that ever held
    tensors of it at once.
    """
    environment = {"VLLM_RELOAD_MODE": "layerwise" if mode == "layerwise" else "direct"}
    with mock.patch.dict(os.environ, environment), loaded(folder, **arguments) as (config, model):
        from vllm.config import LoadConfig
        from vllm.distributed.weight_transfer.base import ParamMeta
        from vllm.model_executor.model_loader import get_model_loader
        from vllm.model_executor.model_loader.reload import finish_reload, start_reload
        from vllm.model_executor.model_loader.reload.plan import load_planned, plan_loads

        def watched(weights, result):
            for pair in weights:
                yield pair
                waiting = sum(len(layer.quant_method.served.collector) > 0 for layer in expert_layers(model))
                result.most_waiting = max(result.most_waiting, waiting)

        results = []
        for new_folder in new_folders:
            result = SimpleNamespace(error=None, most_waiting=0)
            config.model_config.model = str(new_folder)
            stream = get_model_loader(LoadConfig()).get_all_weights(config.model_config, model)
            weights = sorted(stream, key=lambda pair: pair[0])
            try:
                start_reload(model)
                if mode == "planned":
                    plan = plan_loads(model, [ParamMeta(name, t.dtype, tuple(t.shape)) for name, t in weights])
                    load_planned(model, plan, weights)
                else:
                    model.load_weights(watched(weights, result))
                finish_reload(model, config.model_config, torch.device("cpu"))
            except (ValueError, RuntimeError) as error:
                result.error = str(error)
            result.outputs = _outputs(model, batch)
            results.append(result)
        return results


def methods_with_a_copied_config(folder, how):
    """The second layer's method under the config, and under a copy that excludes that layer, as draft models make."""
    with loaded(folder) as (config, model):
        layer = expert_layers(model)[1]
        original = config.quant_config
        copied = pickle.loads(pickle.dumps(original)) if how == "pickle" else getattr(copy, how)(original)
        copied.exclude_modules = [*original.exclude_modules, layer.layer_name]
        return [type(each.get_quant_method(layer, layer.layer_name)).__name__ for each in (original, copied)]


def fuses_activation_and_quantizer(folder, quantization):
    config = configure(folder, quantization, enforce_eager=False)
    return config.compilation_config.pass_config.fuse_act_quant


def padded_share(folder, rank, batch):
    """One of eight tensor-parallel ranks, for a model that pads its experts to 256 values on each."""
    from vllm.config import set_current_vllm_config

    from fp4_moe_plugin.checkpoint.files import Checkpoint

    config = configure(folder, options={"activations": "bf16"})
    from vllm.model_executor.layers.fused_moe import config as moe_config
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    prefix, sizes = "model.layers.0.mlp.experts", config.model_config.hf_config
    with set_current_vllm_config(config), mock.patch.object(moe_config, "get_tensor_model_parallel_rank", lambda: rank):
        layer = FusedMoEFactory(
            num_experts=8,
            top_k=2,
            hidden_size=sizes.hidden_size,
            intermediate_size=8 * 256,
            intermediate_size_unpadded=sizes.moe_intermediate_size,
            params_dtype=torch.bfloat16,
            quant_config=config.quant_config,
            tp_size=8,
            prefix=prefix,
        ).routed_experts
        for name, stored in Checkpoint(folder).tensors.items():
            if name.startswith(prefix):
                expert, projection, suffix = name.removeprefix(f"{prefix}.").split(".")
                layer.quant_method.served.receive(projection.removesuffix("_proj"), int(expert), suffix, stored.read())
        layer.quant_method.process_weights_after_loading(layer)
        return layer.forward_modular(*batch)


def activations_beside_vllms(gate, up):
    """For each of vLLM's activations, with and without its settings: ours, and that of vLLM's own PyTorch code."""
    start()
    from torch.nn import functional
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import activation as layers
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    from fp4_moe_plugin.serving.vllm.internals import activation_of

    halves, alternating = torch.cat([gate, up], -1), torch.stack([gate, up], -1).flatten(-2)
    with set_current_vllm_config(VllmConfig()):
        cases = [
            ("silu", {}, layers.SiluAndMul().forward_native(halves)),
            ("silu", {"swiglu_limit": 3.0}, layers.SiluAndMulWithClamp(3.0).forward_native(halves)),
            ("gelu", {"swiglu_limit": 3.0}, layers.GeluAndMul().forward_native(halves)),
            ("gelu_tanh", {}, layers.GeluAndMul("tanh").forward_native(halves)),
            ("relu2", {}, gate.relu().square() * up),
            ("swigluoai", {}, layers.SwigluOAIAndMul().forward_native(alternating)),
            (
                "swigluoai_uninterleave",
                {"swiglu_limit": 5.0, "swiglu_alpha": 1.3, "swiglu_beta": 0.5},
                layers.SiluAndMulWithClamp(5.0, 1.3, 0.5).forward_native(halves),
            ),
            ("swigluoai_uninterleave", {"swiglu_limit": 5.0}, layers.SiluAndMulWithClamp(5.0).forward_native(halves)),
            ("swiglustep", {}, layers.SwigluStepAndMul().forward_native(halves)),
            ("swiglustep", {"swiglu_limit": 2.0}, layers.SwigluStepAndMul(2.0).forward_native(halves)),
            ("situ", {"activation_situ_beta": 4.0}, layers.SituAndMul(4.0).forward_native(halves)),
            (
                "situ",
                {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 6.0},
                layers.SituAndMul(4.0, 6.0).forward_native(halves),
            ),
            ("silu_no_mul", {"swiglu_limit": 3.0}, functional.silu(up)),
            ("gelu_no_mul", {}, functional.gelu(up)),
            ("gelu_tanh_no_mul", {}, functional.gelu(up, approximate="tanh")),
            ("relu2_no_mul", {}, layers.ReLUSquaredActivation().forward_native(up)),
        ]
    assert {name for name, _, _ in cases} == {each.value for each in MoEActivation}

    unset = ("swiglu_limit", "swiglu_alpha", "swiglu_beta", "activation_situ_beta", "activation_situ_linear_beta")
    results = []
    for name, settings, theirs in cases:
        kind = MoEActivation(name)
        moe = SimpleNamespace(activation=kind, is_act_and_mul=kind.is_gated, **dict.fromkeys(unset) | settings)
        results.append((name, activation_of(moe)(gate if kind.is_gated else None, up), theirs))
    return results


def error_of_a_model_with_its_own_kernels(folder, arguments):
    """Its expert layers choose their method without asking the quantization config."""
    start()
    from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod

    def own_choice(self, prefix, quant_config, moe_config):
        return UnquantizedFusedMoEMethod(moe_config)

    with mock.patch.object(RoutedExperts, "_get_quant_method", own_choice):
        return load_error(folder, arguments)


class _Operations(TorchDispatchMode):
    """Records the name of each PyTorch operation, allocations included."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.names.append(str(operation))
        return operation(*arguments, **options or {})


def operations_of_a_forward_pass(folder, batch):
    """PyTorch's operations when vLLM calls a layer, and when its experts are called directly."""
    with loaded(folder) as (_, model):
        layer = expert_layers(model)[0]
        layer.forward_modular(*batch)  # the first call sets up scratch memory
        with _Operations() as through_vllm:
            layer.forward_modular(*batch)
        with _Operations() as direct:
            layer.fp4_experts(*batch)
        return through_vllm.names, direct.names


def outputs_through_the_modular_kernel(folder, batch, arguments):
    """Each layer's output under the method that vLLM wraps around a modular kernel, as it does for LoRA."""
    with loaded(folder, **arguments) as (_, model):
        from vllm.model_executor.layers.fused_moe.fused_moe_modular_method import FusedMoEModularMethod

        outputs = []
        for layer in expert_layers(model):
            wrapper = FusedMoEModularMethod(layer.quant_method, layer.quant_method.moe_kernel)
            outputs.append(wrapper.apply(layer, *batch, shared_experts=None, shared_experts_input=None))
        return outputs


def ours_and_vllms_gathering(parallel_settings):
    """For each setting of `FusedMoEParallelConfig`, whether we gather tokens, and whether vLLM's own kernels do."""
    start()
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig

    from fp4_moe_plugin.serving.vllm.modular import gathers_tokens

    results = []
    for settings in parallel_settings:
        moe_config = object.__new__(FusedMoEConfig)
        moe_config.moe_parallel_config = dataclasses.replace(
            FusedMoEParallelConfig.make_no_parallel(), all2all_backend="allgather_reducescatter", **settings
        )
        theirs = all2all_utils.maybe_make_prepare_finalize(
            moe_config, None, allow_new_interface=True, all2all_manager=SimpleNamespace(world_size=2)
        )
        results.append((gathers_tokens(moe_config), "NaiveDPEP" in type(theirs).__name__))
    return results


def overriding_configs():
    """Our list of the configs that may claim a checkpoint, and vLLM's, which is a local variable."""
    start()
    from vllm.config import ModelConfig

    from fp4_moe_plugin.serving.vllm.internals import OVERRIDING_CONFIGS

    source = textwrap.dedent(inspect.getsource(ModelConfig._verify_quantization))
    assignments = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign)]
    first = next(node for node in assignments if ast.unparse(node.targets[0]) == "overrides")
    return list(OVERRIDING_CONFIGS), ast.literal_eval(first.value)
