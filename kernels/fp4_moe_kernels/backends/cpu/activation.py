"""`Activation` on vectors. Each curve is within a few FP32 roundings of PyTorch's."""

import math
from typing import NamedTuple

import numpy as np

from fp4_moe_kernels.activation import FUNCTIONS, Activation
from fp4_moe_kernels.backends.cpu.compiler import inlined
from fp4_moe_kernels.backends.cpu.floats import round_to_integer
from fp4_moe_kernels.backends.cpu.vectors import (
    Floats,
    at_least,
    at_most,
    floats,
    from_bits,
    ints,
    magnitude,
    multiply_add,
    where,
)

_SILU = FUNCTIONS.index("silu")
_SILU_STEP = FUNCTIONS.index("silu_step")
_GELU = FUNCTIONS.index("gelu")
_GELU_TANH = FUNCTIONS.index("gelu_tanh")
_RELU2 = FUNCTIONS.index("relu2")

_LN2_HIGH = 355 / 512  # so short that its product with any exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(6, -1, -1))
# Abramowitz and Stegun 7.1.26: erfc(z) = t * series(t) * exp(-z^2) within 1.5e-7, with t = 1 / (1 + p * z).
_ERFC_P = 0.3275911
_ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_TANH_SERIES = (-17 / 315, 2 / 15, -1 / 3, 1.0)  # of tanh(x) / x, in x^2


class Curve(NamedTuple):
    """An `Activation`, as compiled code can read it. A limit or a cap that is not set is infinite."""

    function: int
    gated: bool
    alpha: float
    beta: float
    limit: float
    gate_cap: float
    up_cap: float

    @classmethod
    def of(cls, activation: Activation) -> "Curve":
        def bound(value: float | None) -> float:
            return math.inf if value is None else float(value)

        return cls(
            function=FUNCTIONS.index(activation.function),
            gated=bool(activation.gated),
            alpha=float(activation.alpha),
            beta=float(activation.beta),
            limit=bound(activation.limit),
            gate_cap=bound(activation.gate_cap),
            up_cap=bound(activation.up_cap),
        )


@inlined
def activate(curve: Curve, gate: Floats, up: Floats) -> Floats:
    """Without a gate, both arguments are the up projection's."""
    curved = _apply(curve, gate)
    if not curve.gated:
        return curved
    up = at_least(at_most(up, curve.limit), -curve.limit)
    if curve.up_cap < np.inf:
        up = curve.up_cap * tanh(up / curve.up_cap)
    return curved * (up + curve.beta)


@inlined
def _apply(curve: Curve, x: Floats) -> Floats:
    if curve.function == _SILU_STEP:
        return at_most(x * _sigmoid(x), curve.limit)
    x = at_most(x, curve.limit)
    if curve.function == _SILU:
        return x * _sigmoid(curve.alpha * x)
    if curve.function == _RELU2:
        return at_least(x, 0) * at_least(x, 0)
    if curve.function == _GELU:
        tail = 0.5 * _erfc(magnitude(x) * math.sqrt(0.5))
        return x * where(x < 0, tail, 1 - tail)
    if curve.function == _GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return curve.gate_cap * tanh(x / curve.gate_cap) * _sigmoid(x)


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Floats) -> Floats:
    """The highest power comes first."""
    total = floats(coefficients[0])
    for coefficient in coefficients[1:]:
        total = multiply_add(total, x, coefficient)
    return total


@inlined
def exp(x: Floats) -> Floats:
    """2^n * exp(r), with |r| at most ln(2) / 2. It is 0 below -87 and infinite above 88."""
    n = round_to_integer(where(magnitude(x) < 89, x, 0) * (1 / math.log(2)))
    r = (x - n * _LN2_HIGH) - n * _LN2_LOW
    result = _polynomial(_EXP_SERIES, r) * from_bits((ints(n) + 127) << 23)
    return where(x < -87, 0, where(x > 88, np.inf, result))


@inlined
def _sigmoid(x: Floats) -> Floats:
    return 1 / (1 + exp(0 - x))


@inlined
def tanh(x: Floats) -> Floats:
    """Near zero the closed form would cancel."""
    return where(magnitude(x) < 0.2, x * _polynomial(_TANH_SERIES, x * x), 2 * _sigmoid(2 * x) - 1)


@inlined
def _erfc(z: Floats) -> Floats:
    """For z from zero up."""
    t = 1 / multiply_add(z, _ERFC_P, 1)
    return t * _polynomial(_ERFC_SERIES, t) * exp(0 - z * z)
