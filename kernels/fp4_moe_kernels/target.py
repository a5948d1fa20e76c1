"""What a device can run."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton

BACKENDS = ("auto", "triton", "cpu", "torch")


@dataclass(frozen=True)
class Features:
    """The instructions that a kernel may use. With none, it builds for any GPU and for the interpreter."""

    ptx: bool = False  # inline assembly for sm_80 and later
    fp8: bool = False  # conversion to E4M3 in one rounding. On sm_89, Triton truncates to FP16 first
    fp4: bool = False  # conversion to E2M1
    packed_max: bool = False  # of two 16-bit integers at once
    dependent_launch: bool = False  # a kernel may start before the previous one ends


@dataclass(frozen=True)
class Target:
    """capability: 90 for sm_90 and so on; 0 for a CPU or a GPU that is not NVIDIA's. processors: its SMs."""

    is_gpu: bool
    capability: int = 0
    processors: int = 1
    is_cdna4: bool = False  # AMD's gfx950

    @property
    def features(self) -> Features:
        return Features(
            ptx=self.capability >= 80,
            fp8=self.capability >= 90,
            fp4=self.capability >= 100,
            packed_max=self.capability >= 90,
            dependent_launch=self.capability >= 90,
        )

    @property
    def shared_memory(self) -> int:
        """The most bytes that one program can have on an NVIDIA GPU. The SM keeps 1 KiB more for each program."""
        if 90 <= self.capability < 120:
            return 227 * 1024
        return 163 * 1024 if self.capability in (80, 87) else 99 * 1024

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def has_fp8_cores(self) -> bool:
        return self.capability >= 89

    @property
    def has_tensor_memory(self) -> bool:
        return 100 <= self.capability < 120

    @property
    def has_fp4_cores(self) -> bool:
        """NVIDIA's, if Triton can use them. On sm_121, releases before 3.8 fail to compile or emulate their product."""
        triton_release = tuple(int(part) for part in triton.__version__.split(".")[:2])
        return self.capability >= 100 and (self.capability != 121 or triton_release >= (3, 8))

    def has_cores_for(self, format: str) -> bool:
        """Whether its tensor cores take this FP4 format as it is. Those of gfx950 know no NVFP4."""
        return self.has_fp4_cores or (self.is_cdna4 and format.startswith("mx"))


def target_of(device: torch.device, backend: str = "auto") -> Target:
    """With the `triton` backend, this is what Triton's active driver compiles for, so a test may put any there."""
    if backend == "triton" and not triton.knobs.runtime.interpret:
        try:
            driver = triton.runtime.driver.active
        except RuntimeError:  # Triton found no GPU
            return Target(is_gpu=False)
        return _target_of_driver(driver, device)
    return _target_of_device(device)


@functools.cache
def _target_of_driver(driver: Any, device: torch.device) -> Target:
    if driver.get_active_torch_device().type != device.type:  # its kernels could not read these tensors
        return Target(is_gpu=False)
    with launching_on(device):
        compiled_for = driver.get_current_target()
        properties = driver.utils.get_device_properties(driver.get_current_device())
    capability = compiled_for.arch if compiled_for.backend == "cuda" else 0
    processors = properties["multiprocessor_count"]
    return Target(is_gpu=True, capability=capability, processors=processors, is_cdna4=compiled_for.arch == "gfx950")


@functools.cache
def _target_of_device(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target(is_gpu=False)
    properties = torch.cuda.get_device_properties(device)
    capability = 0 if torch.version.hip else 10 * properties.major + properties.minor
    is_cdna4 = bool(torch.version.hip) and properties.gcnArchName.startswith("gfx950")
    return Target(is_gpu=True, capability=capability, processors=properties.multi_processor_count, is_cdna4=is_cdna4)


def uses_triton(backend: str, target: Target) -> bool:
    if backend not in BACKENDS:
        raise ValueError(f"Unknown backend {backend!r}. Use one of: {', '.join(BACKENDS)}.")
    if backend == "triton" and not target.is_gpu and not triton.knobs.runtime.interpret:
        raise ValueError(
            "The triton backend needs a GPU. On a CPU use the cpu backend, "
            "or set TRITON_INTERPRET=1 before Python starts."
        )
    return backend == "triton" or (backend == "auto" and target.is_gpu)


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def default_device() -> torch.device:
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
