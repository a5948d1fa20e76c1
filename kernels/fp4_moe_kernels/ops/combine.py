"""Combine: each token's expert outputs, weighted and summed in FP32, in the order of its choices."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4_moe_kernels.ops.launch import Launch, bind
from fp4_moe_kernels.ops.numerics import follow_previous_kernel, narrow, widen
from fp4_moe_kernels.ops.route import Router, Routing, local_expert
from fp4_moe_kernels.target import Features


@dataclass(frozen=True)
class CombinePlan:
    router: Router
    hidden: int
    width: int  # of the second GEMM's rows
    split: int
    chunk: int  # columns to a program
    features: Features


@triton.jit
def _combine_kernel(
    y_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    routing: Routing,
    out_ptr: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """The second GEMM leaves its input's row scales and its bias to this kernel."""
    ROUTER: tl.constexpr = PLAN.router
    CHUNKS: tl.constexpr = triton.cdiv(PLAN.hidden, PLAN.chunk)
    token = (tl.program_id(0) // CHUNKS).to(tl.int64)
    column = tl.program_id(0) % CHUNKS * PLAN.chunk + tl.arange(0, PLAN.chunk)

    # The rows were placed before the second GEMM let this grid start, so the routing is read before the wait.
    choices = ()  # type: tl.tuple
    for choice in tl.static_range(tl.constexpr(ROUTER.top_k)):
        pair = token * ROUTER.top_k + choice
        expert = local_expert(tl.load(routing.ids + pair), routing.expert_map, ROUTER)
        row = pair if routing.row_of_pair is None else tl.load(routing.row_of_pair + pair).to(tl.int64)
        weight = tl.where(expert < ROUTER.num_local, tl.load(weights_ptr + pair), 0.0)
        choices += ((expert, row, weight),)
    follow_previous_kernel(PLAN.features.dependent_launch, HAND_OVER=True)

    total = tl.zeros(column.shape, tl.float32)
    for choice in tl.static_range(tl.constexpr(ROUTER.top_k)):
        expert, row, weight = choices[choice]
        is_local = expert < ROUTER.num_local
        mask = is_local & (column < PLAN.hidden)
        if bias_ptr is not None:
            total += weight * widen(tl.load(bias_ptr + expert * PLAN.width + column, mask=mask, other=0.0))
        if row_scales_ptr is not None:
            weight *= tl.load(row_scales_ptr + row, mask=is_local, other=0.0)
        for part in tl.static_range(tl.constexpr(PLAN.split)):
            y = tl.load(y_ptr + (row * PLAN.split + part) * PLAN.width + column, mask=mask, other=0.0)
            total += weight * widen(y)
    out = narrow(total, out_ptr.dtype.element_ty)
    tl.store(out_ptr + token * PLAN.hidden + column, out, mask=column < PLAN.hidden)


@dataclass(frozen=True)
class Combine:
    launch: Launch
    dtype: torch.dtype

    def __call__(
        self,
        y: Tensor,
        weights: Tensor,
        routing: Routing,
        *,
        row_scales: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """[tokens, hidden], from what the second GEMM gave and the router's FP32 weights [tokens, top_k].

        row_scales: FP32 [pairs], of that GEMM's input. bias: [experts, width].
        """
        plan = self.launch.plan
        num_tokens = weights.shape[0]
        out = torch.empty(num_tokens, plan.hidden, dtype=self.dtype, device=y.device)
        self.launch(num_tokens * math.ceil(plan.hidden / plan.chunk), y, row_scales, bias, weights, routing, out)
        return out


def plan_combine(
    router: Router, *, hidden: int, width: int, split: int, tokens: int, dtype: torch.dtype, features: Features
) -> Combine:
    is_large = tokens > 16
    plan = CombinePlan(router, hidden, width, split, chunk=1024 if is_large else 256, features=features)
    launch = bind(_combine_kernel, plan, dependent=features.dependent_launch, num_warps=4 if is_large else 2)
    return Combine(launch, dtype)
