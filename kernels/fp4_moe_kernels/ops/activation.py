"""The twin of `Activation`, for the first GEMM's epilogue."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor, FAST_TANH: tl.constexpr) -> tl.tensor:
    if FAST_TANH:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        return 2.0 / (1.0 + tl.exp(-2.0 * x)) - 1.0


@triton.jit
def times_sigmoid(value: tl.tensor, x: tl.tensor, SLOPE: tl.constexpr, FAST_TANH: tl.constexpr) -> tl.tensor:
    """value * sigmoid(SLOPE * x). The fast form is one special-function instruction, good to 2^-11."""
    if FAST_TANH:
        half = 0.5 * value
        return half * tanh((0.5 * SLOPE) * x, FAST_TANH) + half
    else:
        return value / (1.0 + tl.exp(-SLOPE * x))


@triton.jit
def at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """A clamp must not turn NaN into a plausible number."""
    return tl.minimum(x, LIMIT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_least(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.maximum(x, LIMIT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def curve(gate: tl.tensor, ACTIVATION: tl.constexpr, FAST_TANH: tl.constexpr) -> tl.tensor:
    """The non-linear function. An activation with no gate applies it to its only input."""
    if ACTIVATION.limit is not None and ACTIVATION.function != "silu_step":
        gate = at_most(gate, ACTIVATION.limit)
    if ACTIVATION.function == "silu":
        y = times_sigmoid(gate, gate, ACTIVATION.alpha, FAST_TANH)
    elif ACTIVATION.function == "silu_step":
        y = at_most(times_sigmoid(gate, gate, 1.0, FAST_TANH), ACTIVATION.limit)
    elif ACTIVATION.function == "gelu":
        y = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476))
    elif ACTIVATION.function == "gelu_tanh":  # (1 + tanh(z)) / 2 = sigmoid(2z), with z scaled by sqrt(2 / pi)
        y = times_sigmoid(gate, gate + 0.044715 * gate * gate * gate, 1.5957691216057308, FAST_TANH)
    elif ACTIVATION.function == "relu2":
        y = at_least(gate, 0.0) * gate
    else:
        y = times_sigmoid(ACTIVATION.gate_cap * tanh(gate * (1 / ACTIVATION.gate_cap), FAST_TANH), gate, 1.0, FAST_TANH)
    return y


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, FAST_TANH: tl.constexpr) -> tl.tensor:
    if ACTIVATION.limit is not None:
        up = at_least(at_most(up, ACTIVATION.limit), -ACTIVATION.limit)
    if ACTIVATION.up_cap is not None:
        up = ACTIVATION.up_cap * tanh(up * (1 / ACTIVATION.up_cap), FAST_TANH)
    if ACTIVATION.beta != 0:
        up += ACTIVATION.beta
    return curve(gate, ACTIVATION, FAST_TANH) * up


@triton.jit
def activate_tile(sums: tl.tensor, ACTIVATION: tl.constexpr, FAST_TANH: tl.constexpr) -> tl.tensor:
    """FP32 [weight rows, pairs] to the same, or to half as many rows if the activation is gated.

    Gate and up rows alternate in eights, so one thread holds both.
    """
    if ACTIVATION.gated:
        ROWS: tl.constexpr = sums.shape[0]
        PAIRS: tl.constexpr = sums.shape[1]
        gate, up = sums.reshape(ROWS // 16, 2, 8, PAIRS).permute(0, 2, 3, 1).reshape(ROWS // 2, PAIRS, 2).split()
        return gated(gate, up, ACTIVATION, FAST_TANH)
    else:
        return curve(sums, ACTIVATION, FAST_TANH)
