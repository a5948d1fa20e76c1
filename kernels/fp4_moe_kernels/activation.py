"""The function between an expert's two matrix products."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

FUNCTIONS = ("silu", "silu_step", "gelu", "gelu_tanh", "relu2", "situ")


@dataclass(frozen=True)
class Activation:
    """f(gate) * (up + beta), or f(up) alone when not gated.

    function: f. `silu` is g * sigmoid(alpha * g). `situ` is sigmoid(g) times g softly capped.
    limit: caps gate from above and up on both sides; `silu_step` caps f(gate) instead of gate.
    gate_cap, up_cap: the soft caps of `situ`, c * tanh(v / c).
    """

    function: str = "silu"
    gated: bool = True
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    gate_cap: float | None = None
    up_cap: float | None = None

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise ValueError(f"Unknown activation {self.function!r}. Use one of: {', '.join(FUNCTIONS)}.")
        if self.function == "situ" and self.gate_cap is None:
            raise ValueError("The situ activation needs gate_cap.")
        if self.function == "silu_step" and self.limit is None:
            raise ValueError("The silu_step activation needs limit.")

    def __call__(self, gate: Tensor | None, up: Tensor) -> Tensor:
        """Element by element. `gate` is shaped like `up`, or None if not gated."""
        if gate is None:
            return self._curve(up)
        if self.limit is not None:
            up = up.clamp(-self.limit, self.limit)
        if self.up_cap is not None:
            up = self.up_cap * torch.tanh(up / self.up_cap)
        return self._curve(gate) * (up + self.beta)

    def _curve(self, x: Tensor) -> Tensor:
        if self.function == "silu_step":
            return functional.silu(x).clamp(max=self.limit)
        if self.limit is not None:
            x = x.clamp(max=self.limit)
        if self.function == "silu":
            return x * torch.sigmoid(self.alpha * x)
        if self.function == "relu2":
            return x.relu().square()
        if self.function == "situ":
            assert self.gate_cap is not None
            return self.gate_cap * torch.tanh(x / self.gate_cap) * torch.sigmoid(x)
        return functional.gelu(x, approximate="tanh" if self.function == "gelu_tanh" else "none")


SWIGLU = Activation()
SWIGLU_OAI = Activation(alpha=1.702, beta=1.0, limit=7.0)
