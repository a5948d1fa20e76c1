"""The twin of `Activation`, for the first GEMM's epilogue."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 2.0 / (1.0 + tl.exp(-2.0 * x)) - 1.0


@triton.jit
def times_sigmoid(value: tl.tensor, x: tl.tensor, SLOPE: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    """value * sigmoid(SLOPE * x). The fast form is one special-function instruction, good to 2^-11."""
    if FAST:
        half = 0.5 * value
        return half * tanh((0.5 * SLOPE) * x, True) + half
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
def curve(g: tl.tensor, A: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    """All of an activation that has no gate, and the gate's side of one that has."""
    if A.limit is not None and A.function != "silu_step":
        g = at_most(g, A.limit)
    if A.function == "silu":
        y = times_sigmoid(g, g, A.alpha, FAST)
    elif A.function == "silu_step":
        y = at_most(times_sigmoid(g, g, 1.0, FAST), A.limit)
    elif A.function == "gelu":
        y = 0.5 * g * (1.0 + tl.erf(g * 0.7071067811865476))
    elif A.function == "gelu_tanh":  # (1 + tanh(z)) / 2 = sigmoid(2z), with z scaled by sqrt(2 / pi)
        y = times_sigmoid(g, g + 0.044715 * g * g * g, 1.5957691216057308, FAST)
    elif A.function == "relu2":
        y = at_least(g, 0.0) * g
    else:
        y = times_sigmoid(A.gate_cap * tanh(g * (1 / A.gate_cap), FAST), g, 1.0, FAST)
    return y


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, A: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    if A.limit is not None:
        up = at_least(at_most(up, A.limit), -A.limit)
    if A.up_cap is not None:
        up = A.up_cap * tanh(up * (1 / A.up_cap), FAST)
    if A.beta != 0:
        up += A.beta
    return curve(gate, A, FAST) * up


@triton.jit
def activate_tile(z: tl.tensor, A: tl.constexpr, FAST: tl.constexpr) -> tl.tensor:
    """FP32 [weight rows, tokens]. Gate and up rows alternate in eights, so one thread holds both."""
    if A.gated:
        N: tl.constexpr = z.shape[0]
        M: tl.constexpr = z.shape[1]
        gate, up = z.reshape(N // 16, 2, 8, M).permute(0, 2, 3, 1).reshape(N // 2, M, 2).split()
        return gated(gate, up, A, FAST)
    else:
        return curve(z, A, FAST)
