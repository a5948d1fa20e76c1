"""Unquantized experts in plain PyTorch, for the layers that a checkpoint leaves in 16 bits."""

from typing import NamedTuple

from torch import Tensor

from fp4_moe_kernels import Activation
from fp4_moe_plugin.checkpoint.dense import Expert
from fp4_moe_plugin.checkpoint.names import ExpertName, Stacking, split_projections
from fp4_moe_plugin.modeling.dense_moe import dense_moe
from fp4_moe_plugin.modeling.wide_products import WideProducts


class FusedExperts(NamedTuple):
    """As engines hold them. w13: [experts, rows of gate and up, hidden]. w2: down, likewise. Biases lack the last axis.

    interleaved: gate and up rows alternate, instead of gate's coming first.
    """

    w13: Tensor
    w2: Tensor
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    interleaved: bool


def run_fused(fused: FusedExperts, activation: Activation, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """x and the result: [tokens, hidden]. topk_ids: [tokens, top_k], this rank's own numbers or -1."""
    stacking = Stacking(interleaved=fused.interleaved)
    w13_name = ExpertName(layer="", expert=0, stored="gate_up_proj" if activation.gated else "up_proj", suffix="weight")

    def by_projection(w13: Tensor | None, w2: Tensor | None, expert: int) -> dict[str, Tensor]:
        if w13 is None or w2 is None:
            return {}
        return dict(split_projections(w13_name, w13[expert], stacking), down=w2[expert])

    def fetch(expert: int) -> Expert:
        return Expert(by_projection(fused.w13, fused.w2, expert), by_projection(fused.w13_bias, fused.w2_bias, expert))

    with WideProducts():
        return dense_moe(fetch, activation, x, topk_weights, topk_ids)
