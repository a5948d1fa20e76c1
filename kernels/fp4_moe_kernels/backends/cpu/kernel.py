"""The layer as one compiled call, in five phases that the whole team shares.

    quantize the tokens -> first GEMM -> activate and quantize -> second GEMM -> combine

A *pair* is a token with one of its experts. Pairs are sorted by expert, and a pair's *row* is its place in that order.
"""

from typing import NamedTuple

import numpy as np

from fp4_moe_kernels.backends.cpu.activation import Curve, activate
from fp4_moe_kernels.backends.cpu.compiler import entry, inlined, outlined
from fp4_moe_kernels.backends.cpu.floats import load_typed, round_to_type, store_typed
from fp4_moe_kernels.backends.cpu.product import TILE_ROWS, Rows, Weights, encode_row, multiply_tile
from fp4_moe_kernels.backends.cpu.quantize import Quantizer, quantize_row
from fp4_moe_kernels.backends.cpu.team import claim, run_in_team, seconds, thread_number, wait_for_all
from fp4_moe_kernels.backends.cpu.vectors import LANES, floats, load_floats, store_floats

_TOKENS, _FIRST_GEMM, _ACTIVATION, _SECOND_GEMM, _COMBINE = PHASES = range(5)
_ROWS_AT_ONCE = 8

# The columns of `Scratch.tiles`.
_EXPERT, _FIRST_ROW, _END_ROW = TILE_FIELDS = range(3)


class Experts(NamedTuple):
    """first_scale, second_scale: the static G of each GEMM's input, if the quantizer needs one."""

    first: Weights
    second: Weights
    curve: Curve
    quantizer: Quantizer
    first_scale: float
    second_scale: float


class Batch(NamedTuple):
    """x, out: the bytes of [tokens, hidden], of the types that `x_type` and `model_type` number.

    weights: FP32 [tokens, top_k]. ids: int64, likewise. expert_map: int64 [ids].
    block_scales, row_scales: if the tokens arrived quantized, x holds their elements, and these their FP32 scales,
        [tokens, hidden / 16] and [tokens]. Otherwise they are empty.
    hidden: FP32 [tokens * top_k, intermediate], which gets the first half's result unless it is empty.
    """

    x: np.ndarray
    x_type: int
    weights: np.ndarray
    ids: np.ndarray
    expert_map: np.ndarray
    out: np.ndarray
    model_type: int
    block_scales: np.ndarray
    row_scales: np.ndarray
    hidden: np.ndarray


class Scratch(NamedTuple):
    """`new_scratch` gives each array's shape and purpose."""

    tokens: Rows
    activated: Rows
    sums: np.ndarray
    row_of_pair: np.ndarray
    token_of_row: np.ndarray
    pair_of_row: np.ndarray
    every_row: np.ndarray
    tiles: np.ndarray
    next_row: np.ndarray
    progress: np.ndarray
    values: np.ndarray
    block_scales: np.ndarray
    starts: np.ndarray
    totals: np.ndarray
    worked: np.ndarray


class _Job(NamedTuple):
    experts: Experts
    batch: Batch
    scratch: Scratch
    num_rows: int
    num_tiles: int


@entry
def run_layer(arguments: tuple[Experts, Batch, Scratch], threads: int) -> float:
    """Fill `batch.out`, and return the seconds that the calling thread spent working."""
    experts, batch, scratch = arguments
    began = seconds()
    num_rows, num_tiles = _route(batch, len(experts.first.codes), scratch)
    scratch.progress[:] = 0
    scratch.worked[0] = seconds() - began
    run_in_team(_work, _Job(experts, batch, scratch, num_rows, num_tiles), threads)
    return scratch.worked[0]


@inlined
def _local_expert(expert_map: np.ndarray, id: int, num_experts: int) -> int:
    if 0 <= id < len(expert_map) and 0 <= expert_map[id] < num_experts:
        return expert_map[id]
    return -1


@inlined
def _route(batch: Batch, num_experts: int, scratch: Scratch) -> tuple[int, int]:
    """Sort the pairs by counting, cut each expert's rows into even tiles, and return the numbers of rows and tiles."""
    num_tokens, top_k = batch.ids.shape
    next_row = scratch.next_row
    next_row[:] = 0
    for token in range(num_tokens):
        for choice in range(top_k):
            expert = _local_expert(batch.expert_map, batch.ids[token, choice], num_experts)
            scratch.row_of_pair[token * top_k + choice] = expert
            if expert >= 0:
                next_row[expert] += 1

    num_rows = 0
    num_tiles = 0
    for expert in range(num_experts):
        count = next_row[expert]
        pieces = (count + TILE_ROWS - 1) // TILE_ROWS
        for piece in range(pieces):
            tile = scratch.tiles[num_tiles]
            tile[_EXPERT] = expert
            tile[_FIRST_ROW] = num_rows + count * piece // pieces
            tile[_END_ROW] = num_rows + count * (piece + 1) // pieces
            num_tiles += 1
        next_row[expert] = num_rows
        num_rows += count

    for pair in range(num_tokens * top_k):
        expert = scratch.row_of_pair[pair]
        if expert >= 0:
            row = next_row[expert]
            next_row[expert] += 1
            scratch.row_of_pair[pair] = row
            scratch.pair_of_row[row] = pair
            scratch.token_of_row[row] = pair // top_k
    return num_rows, num_tiles


@outlined
def _work(job: _Job) -> None:
    """What each thread runs."""
    experts, batch, scratch = job.experts, job.batch, job.scratch
    thread = thread_number()
    for phase in range(_COMBINE + 1):
        began = seconds()
        weights = experts.first if phase == _FIRST_GEMM else experts.second
        is_gemm = phase in (_FIRST_GEMM, _SECOND_GEMM)
        if is_gemm:  # an item is one strip of one tile
            most = weights.codes.shape[1]
            total = job.num_tiles * most
        else:
            most = _ROWS_AT_ONCE
            total = job.num_rows if phase == _ACTIVATION else len(batch.ids)

        done = 0
        while True:
            items = claim(scratch.progress[phase], total, most)
            if len(items) == 0:
                break
            done += len(items)
            if is_gemm:
                _multiply(job, phase == _FIRST_GEMM, items, thread)
                continue
            for item in items:
                if phase == _TOKENS:
                    _prepare_token(job, item, thread)
                elif phase == _ACTIVATION:
                    _activate_row(job, item, thread)
                else:
                    _combine_token(job, item, thread)
        if thread == 0:
            scratch.worked[0] += seconds() - began
        wait_for_all(scratch.progress[phase], done, total)


@inlined
def _multiply(job: _Job, is_first: bool, items: range, thread: int) -> None:
    scratch = job.scratch
    weights = job.experts.first if is_first else job.experts.second
    rows = scratch.tokens if is_first else scratch.activated
    sources = scratch.token_of_row if is_first else scratch.every_row
    num_strips = weights.codes.shape[1]
    for index in range(items.start // num_strips, (items.stop - 1) // num_strips + 1):
        tile = scratch.tiles[index]
        tile_rows = slice(tile[_FIRST_ROW], tile[_END_ROW])
        strips = range(max(items.start - index * num_strips, 0), min(items.stop - index * num_strips, num_strips))
        multiply_tile(
            weights,
            tile[_EXPERT],
            strips,
            rows,
            sources[tile_rows],
            not job.experts.quantizer.is_fp4,
            scratch.sums[tile[_FIRST_ROW] : tile[_END_ROW]],
            scratch.starts[thread],
            scratch.totals[thread],
        )


@inlined
def _prepare_token(job: _Job, token: int, thread: int) -> None:
    experts, batch, rows = job.experts, job.batch, job.scratch.tokens
    values = job.scratch.values[thread, : experts.second.row_scales.shape[1]]
    for column in range(0, len(values), LANES):
        store_floats(values, column, load_typed(batch.x[token], column, batch.x_type))
    if len(batch.row_scales):
        block_scales = batch.block_scales[token]
        rows.scales[token] = batch.row_scales[token]
    else:
        block_scales = job.scratch.block_scales[thread]
        rows.scales[token] = quantize_row(experts.quantizer, experts.first_scale, values, block_scales)
    encode_row(values, block_scales, not experts.quantizer.is_fp4, rows.blocks[token])


@inlined
def _activate_row(job: _Job, row: int, thread: int) -> None:
    """The first GEMM's sums are the gate's, then the up projection's."""
    experts, batch, scratch = job.experts, job.batch, job.scratch
    first_outputs = experts.first.row_scales.shape[1]
    width = first_outputs // 2 if experts.curve.gated else first_outputs
    sums = scratch.sums[row]
    values = scratch.values[thread, :width]
    for column in range(0, width, LANES):
        gate = load_floats(sums, column)
        up = load_floats(sums, first_outputs - width + column)
        activated = round_to_type(activate(experts.curve, gate, up), batch.model_type)
        store_floats(values, column, activated)
        if len(batch.hidden):
            store_floats(batch.hidden[scratch.pair_of_row[row]], column, activated)
    block_scales = scratch.block_scales[thread]
    scratch.activated.scales[row] = quantize_row(experts.quantizer, experts.second_scale, values, block_scales)
    encode_row(values, block_scales, not experts.quantizer.is_fp4, scratch.activated.blocks[row])


@inlined
def _combine_token(job: _Job, token: int, thread: int) -> None:
    """In the order of the token's ids, so that the result does not depend on where its experts are held."""
    batch, scratch = job.batch, job.scratch
    top_k = batch.ids.shape[1]
    totals = scratch.values[thread, : job.experts.second.row_scales.shape[1]]
    totals[:] = 0
    for choice in range(top_k):
        row = scratch.row_of_pair[token * top_k + choice]
        if row >= 0:
            sums = scratch.sums[row]
            weight = floats(batch.weights[token, choice])
            for column in range(0, len(totals), LANES):
                store_floats(totals, column, load_floats(totals, column) + load_floats(sums, column) * weight)
    for column in range(0, len(totals), LANES):
        store_typed(batch.out[token], column, load_floats(totals, column), batch.model_type)
