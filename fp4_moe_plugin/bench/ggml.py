"""The part of ggml's C interface that an MoE layer needs. ggml is the tensor library of llama.cpp."""

import ctypes
import itertools
import sys
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4_moe_plugin.errors import InputError

# Values of `enum ggml_type`. GGUF files hold them, so they do not change.
F32 = 0
I32 = 26
FP4_TYPES = {"mxfp4": 39, "nvfp4": 40}

_REMEDY = "docs/benchmarking.md says how to build it."
_INSTRUCTION_SETS = ("avx2", "avx_vnni", "avx512", "avx512_vnni", "amx_int8", "neon", "dotprod", "sve")
_LOG_WARNING = 3
_LOG_ERROR = 4
_CONTEXT_BYTES = 2**20  # descriptions of tensors and a graph, without their data


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
def _log(level: int, text: bytes, _user_data: int) -> None:
    if level in (_LOG_WARNING, _LOG_ERROR):
        sys.stderr.write(text.decode(errors="replace"))


_HANDLE = c_void_p
# Each function, less its prefix `ggml_`: the type of its result, then those of its arguments.
_SIGNATURES: dict[str, list[Any]] = {
    "version": [c_char_p],
    "log_set": [None, c_void_p, c_void_p],
    "init": [_HANDLE, _InitParams],
    "free": [None, _HANDLE],
    "new_tensor_2d": [_HANDLE, _HANDLE, c_int, c_int64, c_int64],
    "new_tensor_3d": [_HANDLE, _HANDLE, c_int, c_int64, c_int64, c_int64],
    "view_2d": [_HANDLE, _HANDLE, _HANDLE, c_int64, c_int64, c_size_t, c_size_t],
    "repeat_4d": [_HANDLE, _HANDLE, _HANDLE, c_int64, c_int64, c_int64, c_int64],
    "get_rows": [_HANDLE, _HANDLE, _HANDLE, _HANDLE],
    "mul_mat_id": [_HANDLE, _HANDLE, _HANDLE, _HANDLE, _HANDLE],
    "add_id": [_HANDLE, _HANDLE, _HANDLE, _HANDLE, _HANDLE],
    "add": [_HANDLE, _HANDLE, _HANDLE, _HANDLE],
    "mul": [_HANDLE, _HANDLE, _HANDLE, _HANDLE],
    "relu": [_HANDLE, _HANDLE, _HANDLE],
    "sqr": [_HANDLE, _HANDLE, _HANDLE],
    "swiglu_split": [_HANDLE, _HANDLE, _HANDLE, _HANDLE],
    "geglu_split": [_HANDLE, _HANDLE, _HANDLE, _HANDLE],
    "swiglu_oai": [_HANDLE, _HANDLE, _HANDLE, _HANDLE, c_float, c_float],
    "new_graph": [_HANDLE, _HANDLE],
    "build_forward_expand": [None, _HANDLE, _HANDLE],
    "gallocr_new": [_HANDLE, _HANDLE],
    "gallocr_alloc_graph": [c_bool, _HANDLE, _HANDLE],
    "gallocr_free": [None, _HANDLE],
    "threadpool_params_init": [None, c_void_p, c_int],
    "threadpool_new": [_HANDLE, c_void_p],
    "threadpool_free": [None, _HANDLE],
    "backend_cpu_init": [_HANDLE],
    "backend_cpu_reg": [_HANDLE],
    "backend_cpu_buffer_type": [_HANDLE],
    "backend_cpu_set_n_threads": [None, _HANDLE, c_int],
    "backend_cpu_set_threadpool": [None, _HANDLE, _HANDLE],
    "backend_free": [None, _HANDLE],
    "backend_reg_dev_get": [_HANDLE, _HANDLE, c_size_t],
    "backend_reg_get_proc_address": [c_void_p, _HANDLE, c_char_p],
    "backend_buft_name": [c_char_p, _HANDLE],
    "backend_alloc_ctx_tensors_from_buft": [_HANDLE, _HANDLE, _HANDLE],
    "backend_buffer_free": [None, _HANDLE],
    "backend_supports_op": [c_bool, _HANDLE, _HANDLE],
    "backend_tensor_set": [None, _HANDLE, c_void_p, c_size_t, c_size_t],
    "backend_tensor_get": [None, _HANDLE, c_void_p, c_size_t, c_size_t],
    "backend_graph_compute": [c_int, _HANDLE, _HANDLE],
}


class Ggml:
    """A build of ggml with vector instructions. `ggml.add(...)` calls `ggml_add`; its handles are integers."""

    def __init__(self, folder: Path) -> None:
        try:
            ctypes.CDLL(str(folder.absolute() / "libggml-base.so"), ctypes.RTLD_GLOBAL)
            self._library = ctypes.CDLL(str(folder.absolute() / "libggml-cpu.so"))
        except OSError as error:
            raise InputError(f"{folder} holds no usable build of llama.cpp: {error}. {_REMEDY}") from None
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._library, f"ggml_{name}", None)
            if function is None:
                raise InputError(f"The llama.cpp in {folder} has no ggml_{name}. Use a newer one: {_REMEDY}")
            function.restype = result
            function.argtypes = arguments
        sets = [name for name in _INSTRUCTION_SETS if getattr(self._library, f"ggml_cpu_has_{name}", lambda: 0)()]
        if "avx2" not in sets and "neon" not in sets:
            raise InputError(
                f"The llama.cpp in {folder} was built without AVX2 or NEON, so beating it would mean nothing. "
                "Build it on this machine with -DGGML_NATIVE=ON."
            )
        self.log_set(_log, None)
        self.description = f"ggml {self.version().decode()} ({' '.join(sets)})"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        return getattr(self._library, f"ggml_{name}")

    def has_format(self, format: str) -> bool:
        return hasattr(self._library, f"dequantize_row_{format}")

    def new_context(self) -> int:
        return self.init(_InitParams(mem_size=_CONTEXT_BYTES, mem_buffer=None, no_alloc=True))

    def new_threadpool(self, threads: int) -> int:
        parameters = ctypes.create_string_buffer(4096)  # more than `struct ggml_threadpool_params` takes
        self.threadpool_params_init(parameters, threads)
        return self.threadpool_new(parameters)

    def repacking_buffer_types(self) -> list[int]:
        """Kinds of memory that rearrange weights for faster kernels, the best first."""
        registry = self.backend_cpu_reg()
        address = self.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
        get_types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)
        return list(itertools.takewhile(bool, get_types(self.backend_reg_dev_get(registry, 0))))  # ends with a null

    def write(self, tensor: int, values: Tensor) -> None:
        values = values.contiguous()
        self.backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)

    def read(self, tensor: int, shape: torch.Size) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32)
        self.backend_tensor_get(tensor, values.data_ptr(), 0, values.nbytes)
        return values
