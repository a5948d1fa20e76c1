"""Prints the instruction counts of docs/performance.md, with no GPU: `PYTHONPATH=tests python -m support.counts`."""

import torch

from fp4_moe_plugin.display import table_lines
from support import sass
from support.offline import Case, compile_layer

QWEN = {"hidden": 2048, "intermediate": 768, "experts": 128, "top_k": 8, "weights": "nvfp4"}
VALUES_TO_A_THREAD = 32  # in the quantizers of a large batch


def per_weight(binary):
    """The instructions of a GEMM's longest main loop, over the weights that one thread takes through it."""
    tile = binary.plan.tile
    return max(map(len, sass.main_loops(binary.sass))) / (tile.weight_rows * tile.step / (32 * tile.warps))


def per_value(binary):
    """All instructions of a quantizing kernel, over the values of one thread."""
    return len([op for op in sass.opcodes(binary.sass) if op != "NOP"]) / VALUES_TO_A_THREAD


def _gemm_row(gpu, gemm, name, formats):
    counts = []
    for activations, dtype in formats:
        binaries = compile_layer(Case(gpu, **QWEN, activations=activations, dtype=dtype, gemm=gemm), [32])
        first = next(binary for binary in binaries if "gemm" in binary.name)
        counts.append(f"{per_weight(first):.1f}" if name in first.name else "-")
    return [f"{gpu} {name}", *counts]


def _quantizer_row(gpu, activations):
    binaries = {binary.name: binary for binary in compile_layer(Case(gpu, **QWEN, activations=activations), [4096])}
    counts = (per_value(binaries[name]) for name in ("_requantize_kernel", "_dispatch_kernel"))
    return [f"{gpu} {activations}", *(f"{count:.1f}" for count in counts)]


def main():
    formats = [("bf16", torch.bfloat16), ("bf16", torch.float16), ("fp8", torch.bfloat16)]
    rows = [["A weight, on the smallest tile", "BF16", "FP16", "FP8"], _gemm_row("sm_90", "auto", "hopper", formats)]
    rows += [_gemm_row(gpu, "mma", "mma", formats) for gpu in ("sm_80", "sm_89", "sm_100", "sm_120")]
    rows.append(_gemm_row("sm_80", "portable", "portable", formats))
    print(*table_lines(rows), "", sep="\n", flush=True)
    quantizers = [("sm_90", "fp8"), ("sm_90", "nvfp4"), ("sm_100", "nvfp4"), ("sm_120", "nvfp4")]
    rows = [["A value", "Requantize", "Dispatch, with its sort"], *(_quantizer_row(*each) for each in quantizers)]
    print(*table_lines(rows), sep="\n")


if __name__ == "__main__":
    main()
