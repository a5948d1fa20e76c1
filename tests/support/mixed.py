"""Checkpoints of mixed precision, with a choice that the test fixes."""

import itertools
from unittest import mock

import torch

from fp4_moe_plugin.checkpoint.files import Checkpoint
from fp4_moe_plugin.convert.allocation import Allocation
from fp4_moe_plugin.convert.conversion import Conversion
from fp4_moe_plugin.convert.settings import Settings
from support import families, oracle
from support.checkpoints import load, save


def make_mixed(root, family):
    """Its layers of experts are FP4, FP8 and 16-bit in turn. All other matrices that can be FP8 are, but layer 1's."""
    sizes = families.FAMILIES[family] | ({"num_hidden_layers": 3} if family == "qwen3_moe" else {})
    with mock.patch.dict(families.FAMILIES, {family: sizes}):
        families.make_family(root / "source", family)
    conversion = Conversion(Checkpoint(root / "source"), Settings("nvfp4", "rtn", "compressed-tensors", size=10**9))
    allocation = Allocation(
        experts=dict(zip(conversion.layers, itertools.cycle(["fp4", "fp8", "16-bit"]), strict=False)),
        fp8_linears=[name for group in conversion.sizer._groups.values() for name in group if ".1." not in name],
    )
    conversion.sizer.allocate = lambda _survey: allocation
    conversion.run(root / "mixed")
    return root / "mixed"


def decoded_twin(folder, twin):
    """The same model with every matrix in FP32."""
    config, tensors = load(folder)
    for name in [name for name in tensors if name.endswith(".weight_scale")]:
        module = name.removesuffix(".weight_scale")
        scales = tensors.pop(name).float()
        if f"{module}.weight" in tensors:
            tensors[f"{module}.weight"] = tensors[f"{module}.weight"].float() * scales
        else:
            codes = tensors.pop(f"{module}.weight_packed").long()
            values = oracle.E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(1)].float()
            outer = tensors.pop(f"{module}.weight_global_scale")
            tensors[f"{module}.weight"] = values * scales.repeat_interleave(16, dim=1) / outer
    del config["quantization_config"], config["transformers_weights"]
    return save(twin, config, tensors)
