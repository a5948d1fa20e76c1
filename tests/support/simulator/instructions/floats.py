"""Floating-point arithmetic and conversions. Results round to nearest even when they are written."""

import numpy as np

from support.simulator.instructions.integers import COMPARISONS
from support.simulator.instructions.table import instruction
from support.simulator.numbers import E2M1_VALUES, INTEGERS

FLOAT = r"(?P<type>(f32|f16|bf16)(x2)?)"
SCALAR = "f32|f16|bf16"
FLUSH = r"(?P<flush>\.ftz)?"
ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "neg": np.negative,
    "abs": np.abs,
    "ex2": np.exp2,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,  # the product is exact
    "copysign": lambda sign, size: np.copysign(size, sign),
    "tanh": lambda a: np.tanh(a).astype(np.float16),  # the instruction is good to 2^-11
}
TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _flushed(values):
    return np.where(np.abs(values) < 2.0**-126, values * 0, values)


@instruction(rf"(?P<name>add|sub|mul|fma|neg|abs|copysign)(\.rn)?{FLUSH}\.{FLOAT}")
@instruction(rf"(?P<name>div|rcp|ex2|tanh)\.(rn|full|approx){FLUSH}\.(?P<type>f32)")
def elementwise(warp, result, *sources, name, flush, type):
    values = [warp.read(source, type) for source in sources]
    if flush:
        warp.write(result, _flushed(ELEMENTWISE[name](*map(_flushed, values))), type)
    else:
        warp.write(result, ELEMENTWISE[name](*values), type)


@instruction(rf"(?P<name>min|max)(?P<keeps_nan>\.NaN)?(?P<by_size>\.xorsign\.abs)?\.{FLOAT}")
def extreme(warp, result, *sources, name, keeps_nan, by_size, type):
    if keeps_nan:
        choose = np.minimum if name == "min" else np.maximum
    else:
        choose = np.fmin if name == "min" else np.fmax
    values = np.stack([warp.read(source, type) for source in sources])
    if by_size:
        size = choose.reduce(np.abs(values))
        warp.write(result, np.where(np.logical_xor.reduce(np.signbit(values)), -size, size), type)
    else:
        warp.write(result, choose.reduce(values), type)


@instruction(rf"setp\.(?P<relation>eq|ne|lt|le|gt|ge)(?P<or_nan>u)?\.(?P<type>{SCALAR})")
def compare(warp, result, first, second, *, relation, or_nan, type):
    a = warp.read(first, type)
    b = warp.read(second, type)
    warp.write(result, np.where(np.isnan(a) | np.isnan(b), bool(or_nan), COMPARISONS[relation](a, b)), "pred")


@instruction(rf"setp\.(?P<relation>nan|num)\.(?P<type>{SCALAR})")
def find_nan(warp, result, a, b, *, relation, type):
    has_nan = np.isnan(warp.read(a, type)) | np.isnan(warp.read(b, type))
    warp.write(result, has_nan if relation == "nan" else ~has_nan, "pred")


@instruction(rf"cvt(\.rn)?\.(?P<to>{SCALAR})\.(?P<type>{SCALAR}|[su]\d+)")
@instruction(r"cvt\.rn\.(?P<to>f16x2)\.(?P<type>e4m3x2)")
@instruction(r"cvt\.rn\.satfinite\.(?P<to>e4m3x2)\.(?P<type>f16x2)")
def convert(warp, result, source, *, to, type):
    warp.write(result, warp.read(source, type), to)


@instruction(r"cvt\.rz\.f16\.f32")
def truncate_to_fp16(warp, result, source):
    values = warp.read(source, "f32")
    nearest = values.astype(np.float16)
    went_up = np.abs(nearest) > np.abs(values)
    warp.write(result, np.where(went_up, np.nextafter(nearest, np.float16(0)), nearest), "f16")


@instruction(r"cvt\.rn\.(?P<to>f16x2|bf16x2)\.f32")
@instruction(r"cvt\.rn\.satfinite\.(?P<to>e4m3x2)\.f32")
def convert_pair(warp, result, high, low, *, to):
    warp.write(result, np.stack([warp.read(low, "f32"), warp.read(high, "f32")], axis=1).ravel(), to)


@instruction(r"cvt\.rn\.satfinite\.e2m1x2\.f32")
def convert_pair_to_fp4(warp, result, high, low):
    warp.write(result, _nearest_e2m1(warp.read(high, "f32")) << 4 | _nearest_e2m1(warp.read(low, "f32")), "b8")


def _nearest_e2m1(values):
    """Ties go to the even code, since `argmin` takes the first. NaN becomes the largest positive value."""
    even_first = np.array([0, 2, 4, 6, 1, 3, 5, 7], np.uint8)
    sizes = np.fmin(np.abs(values), 6).astype(np.float64)
    codes = even_first[np.abs(sizes[:, None] - E2M1_VALUES[even_first]).argmin(1)]
    return np.where(np.signbit(values) & ~np.isnan(values), codes | 8, codes)


@instruction(r"cvt\.(?P<rounding>r[nzmp]i)\.(?P<to>f32|[su](8|16|32))\.f32")
def round_to_whole(warp, result, source, *, rounding, to):
    values = TO_WHOLE[rounding](warp.read(source, "f32"))
    if to in INTEGERS:  # which saturate, and take NaN as 0
        limits = np.iinfo(INTEGERS[to])
        values = np.nan_to_num(values.astype(np.float64)).clip(limits.min, limits.max).astype(np.int64)
    warp.write(result, values, to)
