"""The few PTX instructions that the kernels embed, on arrays of 32-bit registers."""

import numpy as np
import torch


def _prmt(a, b, selector):
    table = a.astype(np.uint64) | b.astype(np.uint64) << np.uint64(32)
    result = np.zeros_like(a)
    for i in range(4):
        nibble = selector >> 4 * i & 15
        byte = (table >> (8 * (nibble & 7)).astype(np.uint64)).astype(np.uint32) & 255
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte).astype(np.uint32) << 8 * i
    return result


def _lop3(a, b, c, table):
    result = np.uint32(0)
    for i in range(8):
        if table >> i & 1:
            result = result | (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
    return result


def _mul_bf16x2(a, b):
    a, b = (torch.from_numpy(value.copy().view(np.int16)).view(torch.bfloat16).double() for value in (a, b))
    return (a * b).bfloat16().view(torch.int16).numpy().view(np.uint32)


def _tanh(a):
    """The instruction is good to 2^-11."""
    return np.tanh(a.copy().view(np.float32)).astype(np.float16).astype(np.float32).view(np.uint32)


_INSTRUCTIONS = {
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "prmt.b32": _prmt,
    "lop3.b32": _lop3,
    "mul.bf16x2": _mul_bf16x2,
    "tanh.approx.f32": _tanh,
}


def run(asm, inputs, num_outputs):
    registers = {f"${num_outputs + i}": value for i, value in enumerate(inputs)}
    for statement in asm.strip("{} \n").split(";"):
        words = statement.replace(",", " ").split()
        if words and words[0] != ".reg":
            op, target, *sources = words
            values = [registers[name] if name in registers else np.uint32(int(name, 0)) for name in sources]
            registers[target] = _INSTRUCTIONS[op](*values)
    return [registers[f"${i}"] for i in range(num_outputs)]
