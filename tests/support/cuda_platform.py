"""vLLM's CUDA platform in a process with no GPU: its configs, NVIDIA model classes and loaders, on CPU tensors.

vLLM picks its platform when it is imported, so tests call this through the `cuda_engine` fixture.
"""

import ctypes
import functools
import socket
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from support import engine
from support.offline import GPUS
from support.simulator.driver import install

GPU = "sm_90"
ENVIRONMENT = {
    "TRITON_INTERPRET": "0",
    "FP4_MOE_CPU": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_MLA_DISABLE": "1",  # no kernel for latent attention takes heads as small as the tiny models'
}
# What vLLM's compiled extension needs from NVIDIA's driver library.
_DRIVER_CALLS = (
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuDeviceGetAttribute",
    "cuDevicePrimaryCtxRetain",
    "cuDriverGetVersion",
    "cuGetErrorString",
    "cuGetProcAddress_v2",
    "cuMemAddressFree",
    "cuMemAddressReserve",
    "cuMemCreate",
    "cuMemGetAllocationGranularity",
    "cuMemMap",
    "cuMemRelease",
    "cuMemSetAccess",
    "cuMemUnmap",
    "cuPointerGetAttribute",
    "cuTensorMapEncodeTiled",
)
_NO_DEVICE = 100
GPU_MARK = SimpleNamespace(device=torch.device("cpu"))  # known by its identity


def only_loopback(resolve):
    """`resolve`, which is like `socket.getaddrinfo`, but refusing every other host."""

    def guarded(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost", None):
            raise OSError(f"Tests may not look up {host}.")
        return resolve(host, *arguments, **options)

    return guarded


def _load_empty_driver_library():
    source = "".join(f"int {name}() {{ return {_NO_DEVICE}; }}\n" for name in _DRIVER_CALLS)
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)


class _Stream:
    """Also an event. Every method does nothing."""

    cuda_stream = 0

    def __init__(self, *arguments, **options):
        pass

    def __getattr__(self, name):
        return _returning(None)


def _returning(value):
    return lambda *arguments, **options: value


def _show_torch_a_gpu():
    major, minor = divmod(GPUS[GPU].target.arch, 10)
    properties = SimpleNamespace(
        name="NVIDIA H100",
        major=major,
        minor=minor,
        multi_processor_count=GPUS[GPU].processors,
        shared_memory_per_block_optin=GPUS[GPU].shared_memory,
        total_memory=80 << 30,
        L2_cache_size=50 << 20,
        is_integrated=False,
        warp_size=32,
    )
    mock.patch.multiple(
        torch.cuda,
        get_device_capability=_returning((major, minor)),
        get_device_properties=_returning(properties),
        get_device_name=_returning(properties.name),
        current_device=_returning(0),
        current_stream=_returning(_Stream()),
        set_stream=_returning(None),
        Stream=_Stream,
        Event=_Stream,
    ).start()
    mock.patch.multiple(
        torch.accelerator,
        empty_cache=_returning(None),
        synchronize=_returning(None),
        set_device_index=_returning(None),
        max_memory_allocated=_returning(0),
        current_device_index=_returning(0),
    ).start()


def _cpu_for_cuda(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return torch.device("cpu") if is_cuda else value


class _OnCpu(TorchFunctionMode):
    """Tensors that are meant for the GPU go to the CPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        options.pop("pin_memory", None)
        if "device" in options:
            options["device"] = "cpu" if isinstance(options["device"], int) else _cpu_for_cuda(options["device"])
        if function is torch.Tensor.cuda:
            return arguments[0]
        if function is torch.Tensor.to:
            arguments = [_cpu_for_cuda(argument) for argument in arguments]
        return function(*arguments, **options)


@functools.cache
def _start():
    # Keep this first: on this platform, vLLM asks an outside host whether FlashInfer's kernels can be downloaded.
    socket.getaddrinfo = only_loopback(socket.getaddrinfo)
    _load_empty_driver_library()
    _show_torch_a_gpu()

    from vllm import platforms

    platforms.resolve_current_platform_cls_qualname = _returning("vllm.platforms.cuda.NonNvmlCudaPlatform")
    assert platforms.current_platform.is_cuda()

    from vllm.utils import flashinfer

    flashinfer.has_nvidia_artifactory = _returning(False)
    install(GPU)
    with _OnCpu():
        engine.start("cuda:0")


def call(function, *arguments):
    """`function` may use all of `support.engine`. With the triton backend, layers run in the simulator."""
    _start()
    with _OnCpu():
        return function(*arguments)


def describe_model(folder, batch, arguments):
    """What vLLM builds from a checkpoint, and what its MoE layers give."""
    from vllm.model_executor.layers.linear import LinearBase

    with engine.loaded(folder, **arguments) as (config, model):
        layers = engine.expert_layers(model)
        linears = [module for module in model.modules() if isinstance(module, LinearBase)]
        return SimpleNamespace(
            device_type=config.device_config.device_type,
            compiles=config.compilation_config.mode.name != "NONE",
            captures_graphs=config.compilation_config.cudagraph_mode.name != "NONE",
            graph_mode=config.compilation_config.cudagraph_mode.name,
            breaks_graphs=config.compilation_config.use_breakable_cudagraph,
            model_module=type(model).__module__,
            linear_methods={type(linear.quant_method).__name__ for linear in linears},
            experts=[(layer.fp4_experts.kernel, layer.fp4_experts.activations) for layer in layers],
            outputs=[layer.forward_modular(*batch) for layer in layers],
        )


def load_with_host_layers(folder, batch, arguments):
    """The devices that each layer collects its tensors on, and how often each one's call ends a piece of a graph."""
    from vllm.compilation import breakable_cudagraph

    from fp4_moe_plugin.serving.vllm import method

    # Tensors that are meant for the GPU are on the CPU here too, so the method is shown a device that tells them apart.
    asked = []

    def served_layer(*, device, **others):
        asked.append(device is not GPU_MARK.device)
        return real(device=torch.device("cpu"), **others)

    real = method.ServedLayer
    marked = SimpleNamespace(empty=_returning(GPU_MARK), device=torch.device)
    with (
        mock.patch.multiple(method, ServedLayer=served_layer, torch=marked),
        engine.loaded(folder, **arguments) as (_, model),
    ):
        breaks = []
        for layer in engine.expert_layers(model):
            capture = mock.Mock()
            capturing = mock.Mock(current=_returning(capture))
            with mock.patch.multiple(breakable_cudagraph, BreakableCUDAGraphCapture=capturing, weak_ref_tensor=id):
                layer.forward_modular(*batch)
            breaks.append(capture.add_eager.call_count)
        return SimpleNamespace(collected_on_cpu=asked, breaks=breaks)


def offloaded_names(folder, most_bytes, targets, arguments):
    """What vLLM's offloader is given once the experts are built, and its count of bytes."""
    from vllm.model_executor.offloader import UVAOffloader, set_offloader

    offloader = UVAOffloader(most_bytes, targets)
    offloader.uva_offloading = True
    names = []

    def note(_offloader, module, prefix):
        names.extend(prefix + name for name, _ in module.named_parameters() if name.endswith("weight.codes"))
        return module

    set_offloader(offloader)
    try:
        with mock.patch.object(UVAOffloader, "_maybe_offload_to_cpu", note), engine.loaded(folder, **arguments):
            return names, offloader.cpu_offload_bytes
    finally:
        set_offloader(None)
