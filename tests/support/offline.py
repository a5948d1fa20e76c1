"""Compile the layer for a GPU that is not there, by running it on a driver whose launches do nothing.

Triton fixes interpreter or compiler when it is imported, so tests call this through the `compiler` fixture.
"""

import subprocess
import tempfile
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fp4_moe_kernels import SWIGLU, Activation
from fp4_moe_kernels.experts import best_gemm
from fp4_moe_kernels.formats.spec import FORMATS
from fp4_moe_kernels.layer import TritonLayer
from fp4_moe_kernels.ops.launch import LAUNCHES
from fp4_moe_kernels.schedule import LayerShape, distinct_batches, schedule_for
from fp4_moe_kernels.synthetic import random_weights
from fp4_moe_kernels.target import Target

# name: (Triton's target, shared memory of a program, processors)
GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024, 108),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 * 1024, 142),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024, 132),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024, 148),
    "sm_120": (GPUTarget("cuda", 120, 32), 99 * 1024, 188),
    "gfx950": (GPUTarget("hip", "gfx950", 64), 160 * 1024, 256),
}


@dataclass(frozen=True)
class Case:
    gpu: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    weights: str
    activations: str
    activation: Activation = SWIGLU
    bias: bool = False
    dtype: torch.dtype = torch.bfloat16
    gemm: str = "auto"
    ranks: int = 1


@dataclass(frozen=True)
class Binary:
    name: str
    plan: object
    shared: int
    assembly: str  # PTX, or AMD's
    sass: str


class Driver:
    def __init__(self, gpu):
        self.gpu = gpu
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": GPUS[gpu][1]},
            load_binary=lambda name, binary, shared, device: (name, binary, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return GPUS[self.gpu][0]

    def get_current_device(self):
        return self.gpu  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        return lambda *args: None


def use(gpu):
    triton.runtime.driver.set_active(Driver(gpu))
    LAUNCHES.clear()
    schedule_for.cache_clear()
    target, _, processors = GPUS[gpu]
    return Target(True, target.arch if target.backend == "cuda" else 0, processors)


def build(case):
    """The layer, and a function that runs it on a number of tokens. No launch reads the small weights."""
    gemm = best_gemm(use(case.gpu), FORMATS[case.weights], FORMATS[case.activations], case.gemm)
    weights = random_weights(
        case.weights, 1, 128, 128, torch.Generator(), gated=case.activation.gated,
        bias=case.dtype if case.bias else None, input_scales=(1.0, 1.0),
    )  # fmt: skip
    layer = TritonLayer(weights, LayerShape(gemm, 128, 128, 1, case.activation))
    layer.shape = replace(
        layer.shape, hidden=case.hidden, intermediate=case.intermediate, num_experts=case.experts // case.ranks
    )
    expert_map = None if case.ranks == 1 else torch.empty(case.experts, dtype=torch.int32)

    def run(tokens):
        with torch.device("meta"):
            x, ids = torch.empty(tokens, case.hidden, dtype=case.dtype), torch.empty(tokens, case.top_k)
            layer(x, ids, ids.int(), expert_map)

    return layer, run


def launches_of(schedule):
    requantize = schedule.requantize and schedule.requantize.launch
    steps = (schedule.first.launch, requantize, schedule.second.launch, schedule.combine.launch)
    return [launch for launch in (schedule.dispatch.main, schedule.dispatch.place, *steps) if launch]


def compile_layer(case, batches=None):
    """Every kernel that these batch sizes launch; by default, that any batch up to 16,384 does."""
    layer, run = build(case)
    call = case.top_k, case.experts, case.dtype
    launches = {}
    for tokens in batches or distinct_batches(layer.shape, 16384, *call):
        run(tokens)
        launches |= dict.fromkeys(launches_of(schedule_for(layer.shape, tokens, *call)))
    return [describe(kernel, launch.plan) for launch in launches for kernel in launch._compiled.values()]


def describe(kernel, plan=None):
    if "cubin" not in kernel.asm:
        return Binary(kernel.name, plan, kernel.metadata.shared, kernel.asm["amdgcn"], "")
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return Binary(kernel.name, plan, kernel.metadata.shared, kernel.asm["ptx"], sass)
