"""vLLM's own model code and loaders on the CPU platform, without an engine, so that a load takes a second.

vLLM picks its platform when it is imported, so tests call this through the `engine` fixture.
"""

import contextlib

import torch


def start(device="cpu"):
    """Join a group of one rank, unless that has been done."""
    if torch.distributed.is_initialized():
        return
    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins

    from fp4_moe_plugin.bench.standalone import start_single_rank

    registry._run_in_subprocess = lambda inspect: inspect()  # or each new architecture would cost ten seconds
    load_general_plugins()
    start_single_rank(torch.device(device))


def configure(folder, quantization="fp4_moe", options=None, **arguments):
    start()
    from vllm.engine.arg_utils import EngineArgs

    defaults = {"additional_config": {"fp4_moe": options or {}}, "max_model_len": 128, "enforce_eager": True}
    return EngineArgs(
        str(folder), quantization=quantization, skip_tokenizer_init=True, **defaults | arguments
    ).create_engine_config()


@contextlib.contextmanager
def loaded(folder, **arguments):
    config = configure(folder, **arguments)
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    with set_current_vllm_config(config), torch.no_grad():
        yield config, get_model(vllm_config=config)


def expert_layers(model):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def run_layers(folder, batch, arguments=None):
    """Each MoE layer's output, as vLLM calls it."""
    with loaded(folder, **arguments or {}) as (_, model):
        return [layer.forward_modular(*(tensor.clone() for tensor in batch)) for layer in expert_layers(model)]


def load_error(folder, arguments=None):
    try:
        with loaded(folder, **arguments or {}):
            return None
    except Exception as error:
        return str(error)


def describe_config(folder, quantization):
    """The class of the quantization config after the trip to a worker, and whether its methods are its own."""
    import pickle

    config = pickle.loads(pickle.dumps(configure(folder, quantization).quant_config))
    return config and (type(config).__name__, "fp4_moe" not in vars(config))


def reload_and_run(folder, new_folder, batch, mode):
    """The layers' outputs once the weights are replaced, and whether the parameters kept their addresses."""
    import os
    from unittest import mock

    with mock.patch.dict(os.environ, VLLM_RELOAD_MODE=mode), loaded(folder) as (config, model):
        from vllm.model_executor.model_loader import get_model_loader, reload
        from vllm.model_executor.model_loader.reload import direct

        def addresses():
            return [parameter.data_ptr() for layer in expert_layers(model) for parameter in layer.parameters()]

        before = addresses()
        config.model_config.model = str(new_folder)
        weights = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
        if mode == "direct":
            direct.begin_direct_reload(model)
            model.load_weights(weights)
            direct.finish_direct_reload(model, config.model_config, torch.device("cpu"))
        else:
            reload.initialize_layerwise_reload(model)
            model.load_weights(weights)
            reload.finalize_layerwise_reload(model, config.model_config)
        return [layer.forward_modular(*batch) for layer in expert_layers(model)], addresses() == before


def exchange_choice(folder, backend):
    """Whether two data-parallel ranks would use the plugin's exchange, or why they would not start."""
    from types import SimpleNamespace

    from fp4_moe_plugin.loading.options import Options
    from fp4_moe_plugin.serving.vllm.expert_parallel import uses_exchange

    named = configure(folder, all2all_backend=backend).quant_config.fp4_moe.all2all_backend
    try:
        return uses_exchange(
            SimpleNamespace(use_ep=True, dp_size=2, pcp_size=1, is_lora_enabled=False), Options(), named
        )
    except ValueError as error:
        return str(error)


def stock_outline(folder):
    """The sums of each layer's packed bytes, once vLLM without the flag has loaded them.

    Its FP4 kernels refuse a CPU, so none is chosen and loading stops short of preparing the weights.
    """
    config = configure(folder, quantization=None)
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), skip_checkpoint_backend_selection():
        model = loader.create_model(vllm_config=config, model_config=config.model_config, prefix="")
        loader.load_weights(model, config.model_config)

    def total(layer, stem):
        return int(getattr(layer, f"{stem}_weight_packed", getattr(layer, f"{stem}_weight", None)).sum())

    return [(total(layer, "w13"), total(layer, "w2")) for layer in expert_layers(model)]


def stock_matrices(folder):
    """By module, the method that vLLM gives it without the flag, and the sum of the bytes that it loads as weights."""
    config = configure(folder, quantization=None)
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        model = loader.create_model(vllm_config=config, model_config=config.model_config, prefix="")
        loader.load_weights(model, config.model_config)
    layers = [*expert_layers(model), *(module for module in model.modules() if isinstance(module, LinearBase))]
    return [
        (
            type(getattr(layer, "scheme", layer.quant_method)).__name__,
            sum(
                int(tensor.data.contiguous().view(-1).view(torch.uint8).sum())
                for tensor in layer.parameters(recurse=False)
            ),
        )
        for layer in layers
    ]


def parameters_of(folder, names):
    with loaded(folder) as (config, model):
        return [model.get_parameter(name).data for name in names], config.cache_config.cache_dtype


def bench_with_a_wrong_layer(factor):
    """How many timings come back when the layer's output is multiplied by `factor`, or the error."""
    from unittest import mock

    start()
    from fp4_moe_plugin.bench import layers
    from fp4_moe_plugin.bench.shapes import Shape
    from fp4_moe_plugin.bench.timing import Machine

    call, shape = layers._call, Shape(64, 32, 4, 2, activation="relu2_no_mul")
    with mock.patch.object(layers, "_call", lambda *args: call(*args) * factor):
        try:
            return len(
                list(layers.time_layers("", shape, ["fp4_moe-bf16"], [2], False, Machine(1, 1), torch.device("cpu")))
            )
        except RuntimeError as error:
            return str(error)


def run_draft_layers(folder, batch):
    """As `run_layers`, for the model that speculative decoding builds from the checkpoint's extra layer."""
    config = configure(folder, speculative_config={"method": "mtp", "num_speculative_tokens": 1})
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    with set_current_vllm_config(config), torch.no_grad():
        model = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
        return [layer.forward_modular(*batch) for layer in expert_layers(model)]


def load_error_by_name(folder):
    """As `load_error`, for a model that vLLM knows by a name and that its downloader puts in `folder`."""
    from unittest import mock

    config = configure(folder)
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import default_loader, get_model

    config.model_config.model = "owner/name"
    with (
        mock.patch.object(default_loader, "download_weights_from_hf", return_value=str(folder)),
        mock.patch.object(default_loader, "list_filtered_repo_files", return_value=[]),
        set_current_vllm_config(config),
    ):
        try:
            get_model(vllm_config=config)
        except ValueError as error:
            return str(error)


def pack_as_vllm(method, codes, zeros):
    """The words of 4-bit codes [inputs, outputs] and of zero points [groups, outputs], as nested lists."""
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack, pack_cols

    codes = torch.tensor(codes)
    zeros = torch.tensor(zeros)
    if method == "awq":
        return awq_pack(codes, 4, *codes.shape).tolist(), awq_pack(zeros, 4, *zeros.shape).tolist()
    return gptq_pack(codes, 4, *codes.shape).tolist(), pack_cols(zeros - 1, 4, *zeros.shape).tolist()
