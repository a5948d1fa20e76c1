"""Compile the layer for a GPU that is not there, by running it on a driver whose launches do nothing.

Triton fixes interpreter or compiler when it is imported, so tests call this through the `compiler` fixture.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fp4_moe_kernels import SWIGLU, Activation, Deltas
from fp4_moe_kernels.backends.gpu.layer import TritonLayer
from fp4_moe_kernels.backends.gpu.schedule import Batch, LayerShape, distinct_batches, schedule_for
from fp4_moe_kernels.backends.selfcheck import find_fault
from fp4_moe_kernels.exchange.returns import ReturnPlan, sum_returned_rows, write_returned_rows
from fp4_moe_kernels.exchange.send import Destination, Outgoing, pack_triton, plan_send, send
from fp4_moe_kernels.exchange.signal import _handshake_kernel
from fp4_moe_kernels.exchange.unpack import RowMap, allocate_rows, unpack_into_triton
from fp4_moe_kernels.experts import best_gemm
from fp4_moe_kernels.formats.message import Messages, TokenFormat
from fp4_moe_kernels.formats.spec import FORMATS, get_format
from fp4_moe_kernels.ops.launch import LAUNCHES
from fp4_moe_kernels.ops.quantize import quantize_triton
from fp4_moe_kernels.synthetic import random_weights
from fp4_moe_kernels.target import target_of


@dataclass(frozen=True)
class Gpu:
    target: GPUTarget
    shared_memory: int  # of a program
    processors: int


GPUS = {
    "sm_80": Gpu(GPUTarget("cuda", 80, 32), 163 * 1024, 108),
    "sm_86": Gpu(GPUTarget("cuda", 86, 32), 99 * 1024, 82),
    "sm_89": Gpu(GPUTarget("cuda", 89, 32), 99 * 1024, 142),
    "sm_90": Gpu(GPUTarget("cuda", 90, 32), 227 * 1024, 132),
    "sm_100": Gpu(GPUTarget("cuda", 100, 32), 227 * 1024, 148),
    "sm_103": Gpu(GPUTarget("cuda", 103, 32), 227 * 1024, 160),
    "sm_110": Gpu(GPUTarget("cuda", 110, 32), 227 * 1024, 20),
    "sm_120": Gpu(GPUTarget("cuda", 120, 32), 99 * 1024, 188),
    "sm_121": Gpu(GPUTarget("cuda", 121, 32), 99 * 1024, 48),
    "gfx950": Gpu(GPUTarget("hip", "gfx950", 64), 160 * 1024, 256),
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
    exchange: bool = False
    deltas: bool = False


@dataclass(frozen=True)
class Binary:
    name: str
    plan: object
    shared: int
    assembly: str  # PTX, or AMD's
    sass: str
    is_dependent: bool = False  # it may start before the previous kernel ends


class Driver:
    """Tells Triton that one of `GPUS` is there, and that its tensors are on the CPU."""

    def __init__(self, gpu, processors=None):
        self.gpu = gpu
        properties = {
            "max_shared_mem": GPUS[gpu].shared_memory,
            "multiprocessor_count": processors or GPUS[gpu].processors,
        }
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: properties,
            load_binary=lambda name, binary, shared, device: (name, binary, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return GPUS[self.gpu].target

    def get_current_device(self):
        return self.gpu  # Triton keeps compiled kernels by device

    def get_active_torch_device(self):
        return torch.device("cpu")

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        return lambda *args: None


def activate(driver):
    """Make it Triton's driver, and forget the kernels that were compiled or checked under the last."""
    triton.runtime.driver.set_active(driver)
    LAUNCHES.clear()
    schedule_for.cache_clear()
    find_fault.cache_clear()


def use(gpu):
    activate(Driver(gpu))
    return target_of(torch.device("cpu"), "triton")


def message(case):
    return TokenFormat.of(get_format(case.activations), case.hidden, case.top_k) if case.exchange else None


def batch_of(case, tokens):
    return Batch(tokens, case.top_k, case.experts, case.dtype, message(case), case.deltas)


def build(case):
    """The layer, and a function that runs it on a number of tokens. No launch reads the small weights."""
    gemm = best_gemm(use(case.gpu), FORMATS[case.weights], get_format(case.activations), case.gemm)
    weights = random_weights(
        case.weights,
        1,
        128,
        128,
        torch.Generator(),
        gated=case.activation.gated,
        bias=case.dtype if case.bias else None,
        input_scales=(1.0, 1.0),
    )
    layer = TritonLayer(weights, LayerShape(gemm, 128, 128, 1, case.activation))
    layer.num_experts = case.experts // case.ranks
    layer.shape = replace(
        layer.shape, hidden=case.hidden, intermediate=case.intermediate, num_experts=case.experts // case.ranks
    )
    expert_map = None if case.ranks == 1 else torch.empty(case.experts, dtype=torch.int32)

    def run(tokens):
        with torch.device("meta"):
            x, ids = torch.empty(tokens, case.hidden, dtype=case.dtype), torch.empty(tokens, case.top_k)
            if format := message(case):
                x = Messages(format, torch.empty(tokens, format.slot_size, dtype=torch.uint8), case.dtype)
            rows = torch.empty(tokens, dtype=case.dtype)
            layer(x, ids, ids.int(), expert_map, Deltas(rows, rows) if case.deltas else None)

    return layer, run


def launches_of(schedule):
    requantize = schedule.requantize and schedule.requantize.launch
    steps = (schedule.first.launch, requantize, schedule.second.launch, schedule.combine.launch)
    return [launch for launch in (schedule.dispatch.main, schedule.dispatch.place, *steps) if launch]


def compile_layer(case, batches=None):
    """Every kernel that these batch sizes launch; by default, that any batch up to 16,384 does."""
    layer, run = build(case)
    launches = {}
    for tokens in batches or [batch.tokens for batch in distinct_batches(layer.shape, batch_of(case, 16384))]:
        run(tokens)
        launches |= dict.fromkeys(launches_of(schedule_for(layer.shape, batch_of(case, tokens))))
    return [describe(kernel, launch.plan) for launch in launches for kernel in launch._compiled.values()]


def describe(kernel, plan=None):
    if "cubin" not in kernel.asm:
        return Binary(kernel.name, plan, kernel.metadata.shared, kernel.asm["amdgcn"], "")
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return Binary(kernel.name, plan, kernel.metadata.shared, kernel.asm["ptx"], sass, kernel.metadata.launch_pdl)


def compile_wire(gpu, format):
    """By name, the kernels that quantize, send and receive tokens of this `TokenFormat`."""
    target, kernels = use(gpu), {}
    with torch.device("meta"):
        x = torch.empty(4, format.token_size, dtype=torch.uint8)
        x = x if format.prequantized else torch.empty(4, format.hidden, dtype=torch.bfloat16)
        ids, raw = torch.empty(4, format.top_k, dtype=torch.int32), torch.empty(4, format.msg_size, dtype=torch.uint8)
        scale, peers = torch.empty(()) if format.spec.row_scale == "static" else None, torch.empty(8, dtype=torch.int64)
        arena = format.layout if format.scale_layout == "interleaved" else None
        sending = plan_send(
            format, format.slot_trailer, target.features, num_ranks=8, rank=1, num_experts=256, arena=arena
        )
        destination = Destination(raw, peer_offsets=peers, arena=arena and raw, arena_rows=arena and ids)
        out = allocate_rows(format, 4, 128, scale, torch.bfloat16, x.device)
        back = ReturnPlan(format.hidden, format.top_k, False, num_experts=256, num_ranks=8, rank=1, capacity=64)
        by_choice = replace(back, row_per_choice=True)
        rows = torch.empty(4, format.hidden, dtype=torch.bfloat16)
        steps = {
            "pack": lambda: pack_triton(format, x, ids, scale, target.features),
            "send": lambda: send(sending, Outgoing(x, ids, ids.float(), scale), 4, destination, owners=ids),
            "unpack": lambda: unpack_into_triton(format, raw, out, RowMap(ids, ids, ids)),
            "return": lambda: write_returned_rows(back, rows, ids, ids, ids, rows, peers),
            "return by choice": lambda: write_returned_rows(by_choice, rows, ids, ids, ids, rows, peers),
            "sum": lambda: sum_returned_rows(back, rows, ids, owners=ids),
        }
        if format.spec.element and not format.prequantized:
            steps["quantize"] = lambda: quantize_triton(
                x, format.spec, scale, format.hidden, format.layout, target.features
            )
        for name, step in steps.items():
            for launch in LAUNCHES.values():
                launch._compiled.clear()
            step()
            (kernels[name],) = (describe(k) for launch in LAUNCHES.values() for k in launch._compiled.values())
        if gpu.startswith("sm_"):
            kernels["handshake"] = describe(
                _handshake_kernel[(1,)](peers, peers, peers, 1, 1, 8, 1000, 32, num_warps=1)
            )
    return kernels


def offsets_after_a_small_layer(case):
    """Whether the first GEMM takes the codes by 32-bit offsets: for small weights, and then for 4 GiB of them."""
    layer, run = build(case)
    launch = schedule_for(layer.shape, batch_of(case, 1)).first.launch
    run(1)
    layer.first.codes = torch.nn.Parameter(torch.empty(2**32, dtype=torch.uint8, device="meta"), requires_grad=False)
    run(1)
    arguments = [
        re.search(r"%tensors\.codes: \S+ {[^}]*}", kernel.asm["ttir"])[0] for kernel in launch._compiled.values()
    ]
    return ["pointer_range = 32" in argument for argument in arguments]


def cache_keys_of(case, digest):
    """What Triton's disk cache would keep a layer's kernels under, were this the digest of the package's source."""
    layer, run = build(case)
    launches = launches_of(schedule_for(layer.shape, batch_of(case, 1)))
    for launch in launches:  # as in a new process
        launch.kernel.hash = None
        launch.kernel.device_caches.clear()
    with mock.patch("fp4_moe_kernels.ops.launch.source_digest", return_value=digest):
        run(1)
    return {kernel.hash for launch in launches for kernel in launch._compiled.values()}
