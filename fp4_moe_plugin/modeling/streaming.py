"""A model that runs from its files, a layer at a time, so that memory does not grow with its depth."""

import ctypes
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from fp4_moe_kernels.backends.cpu.dense import has_instructions_for
from fp4_moe_plugin.checkpoint.config import dtype_of
from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.modeling.hf_model import load_without_experts


def fast_type(device: torch.device) -> torch.dtype:
    """For products whose last bits do not matter: BF16, unless the processor would have to emulate it."""
    return torch.bfloat16 if device.type != "cpu" or has_instructions_for(torch.bfloat16) else torch.float32


class StreamedModel:
    """Each of the decoder's layers is read as it is about to run, and dropped after. The caller fills the `slots`.

    It computes in `fast_type`. With gradients on, a layer keeps only its input, and runs again on the way back.
    model, slots, stored_names: as in `Hollow`.
    """

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self.model, self.slots, self.stored_names = load_without_experts(checkpoint)
        self._names = {module: name for name, module in self.model.named_modules()}
        # The decoder holds the list of layers: it is `model` in `model.layers.0.mlp.experts`.
        first_slot, _ = self.slots[0]
        self.decoder = self.model.get_submodule(re.split(r"\.\w+\.\d+\.", self._names[first_slot])[0])
        for module in self.decoder.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.bring_in(self.decoder, recurse=False)
        for child in self.decoder.children():
            if not isinstance(child, nn.ModuleList):
                self.bring_in(child)
                continue
            for layer in child:
                layer.forward = functools.partial(self._run_layer, layer, layer.forward)

    def bring_in(self, module: nn.Module, recurse: bool = True) -> None:
        """Puts a module's parameters on the device."""
        parameters = module.named_parameters(recurse=recurse)
        loaded = {name: self._read(f"{self._names[module]}.{name}", tensor) for name, tensor in parameters}
        module.load_state_dict(loaded, strict=False, assign=True)

    def _read(self, name: str, parameter: Tensor) -> Tensor:
        """From the file if it can, since mapped pages stay in the process's memory once they are touched."""
        stored = self.checkpoint.tensors.get(self.stored_names.get(name, ""))
        values = stored.read() if stored is not None and stored.dtype == parameter.dtype else parameter
        is_16_bit = parameter.dtype == dtype_of(self.checkpoint.config)
        return values.to(self.device, fast_type(self.device) if is_16_bit else parameter.dtype)

    def _run_layer(self, layer: nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        def run(*arguments: Any) -> Any:
            resting = dict(layer.named_parameters())
            self.bring_in(layer)
            try:
                return forward(*arguments, **options)
            finally:
                layer.load_state_dict(resting, strict=False, assign=True)
                ctypes.CDLL(None).malloc_trim(0)  # glibc would keep the holes that each layer leaves in its heap

        return recomputed(run, *arguments, use_reentrant=False) if torch.is_grad_enabled() else run(*arguments)
