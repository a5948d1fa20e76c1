"""PTX's number types, by their PTX names: from the bits of a register to values, and back.

Floats narrower than FP32 are FP32 while they are values. A pair such as `bf16x2` gives two values for each
thread, the low half first, so that elementwise code need not know about pairs.
"""

import numpy as np
import torch

INTEGERS = {
    f"{kind}{bits}": np.dtype(f"{'int' if kind == 's' else 'uint'}{bits}") for kind in "bus" for bits in (8, 16, 32, 64)
} | {"pred": np.dtype(bool)}

# How a register holds each type.
STORAGE = {name: INTEGERS[name.replace("s", "u")] for name in INTEGERS} | {
    "s16x2": INTEGERS["u32"],
    "u16x2": INTEGERS["u32"],
    "e4m3": INTEGERS["u8"],
    "e4m3x2": INTEGERS["u16"],
    "bf16": INTEGERS["u16"],
    "bf16x2": INTEGERS["u32"],
    "f16": INTEGERS["u16"],
    "f16x2": INTEGERS["u32"],
    "f32": INTEGERS["u32"],
    "f32x2": INTEGERS["u64"],
}

E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
E8M0_VALUES = np.append(np.exp2(np.arange(255) - 127.0), np.nan)


def decode(bits, type):
    """The values in `bits`, which has the type's `STORAGE`."""
    if type in INTEGERS:
        return bits.view(INTEGERS[type])
    if type.endswith("x2"):
        half = type.removesuffix("x2")
        return decode(np.ascontiguousarray(bits).view(STORAGE[half]), half)
    if type == "f32":
        return bits.view(np.float32)
    if type == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if type == "f16":
        return bits.view(np.float16).astype(np.float32)
    assert type == "e4m3"
    return E4M3_VALUES[bits]


def encode(values, type):
    """The bits of `values`. Integers wrap. Floats round to nearest even, and E4M3 saturates."""
    if type in INTEGERS:
        return values.astype(STORAGE[type], copy=False)
    if type.endswith("x2"):
        return np.ascontiguousarray(encode(values, type.removesuffix("x2"))).view(STORAGE[type])
    if type == "f16":
        return values.astype(np.float16).view(np.uint16)
    values = values.astype(np.float32, copy=False)
    bits = values.view(np.uint32)
    if type == "f32":
        return bits
    if type == "bf16":
        rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
        return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)
    assert type == "e4m3"
    codes = torch.from_numpy(values.clip(-448, 448)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    return np.where(np.isnan(values), 0x7F, codes)


def decode_bytes(data, type):
    """FP64 values from rows of packed bytes, as a tensor core reads them."""
    data = np.ascontiguousarray(data)
    if type == "e2m1":
        codes = np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], -1)
        return E2M1_VALUES[codes].astype(np.float64)
    if type == "ue8m0":
        return E8M0_VALUES[data]
    if type == "ue4m3":
        return E4M3_VALUES[data & 0x7F].astype(np.float64)
    return decode(data.view(STORAGE[type]), type).astype(np.float64)
