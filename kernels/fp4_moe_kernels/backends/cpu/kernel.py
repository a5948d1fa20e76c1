"""The layer as one compiled call, in five phases that the whole team shares.

    quantize the tokens -> first GEMM -> activate and quantize -> second GEMM -> combine

A *pair* is a token with one of its experts. Pairs are sorted by expert, and a pair's *row* is its place in that order.
"""

from typing import NamedTuple

import numpy as np

from fp4_moe_kernels.backends.cpu.activation import Curve, activate
from fp4_moe_kernels.backends.cpu.arguments import Converted, contents
from fp4_moe_kernels.backends.cpu.compiler import entry, inlined, outlined
from fp4_moe_kernels.backends.cpu.floats import load_typed, round_to_type, store_typed
from fp4_moe_kernels.backends.cpu.product import TILE_ROWS, Rows, Weights, encode_row, multiply_tile
from fp4_moe_kernels.backends.cpu.quantize import Quantizer, quantize_row
from fp4_moe_kernels.backends.cpu.team import claim, finish, run_in_team, seconds, seconds_worked, thread_number
from fp4_moe_kernels.backends.cpu.vectors import (
    LANES,
    first_lane,
    load_floats,
    load_one_float,
    load_one_int32,
    load_one_int64,
    store_floats,
)

_TOKENS, _FIRST_GEMM, _ACTIVATION, _SECOND_GEMM, _COMBINE = PHASES = range(5)
_ROWS_AT_ONCE = 8

# The columns of `Scratch.tiles`.
_EXPERT, _FIRST_ROW, _END_ROW = TILE_FIELDS = range(3)


class Experts(NamedTuple):
    """first_scale, second_scale: FP32 [1], the static G of each GEMM's input, if the quantizer needs one."""

    first: Weights
    second: Weights
    curve: Curve
    quantizer: Quantizer
    first_scale: np.ndarray
    second_scale: np.ndarray


class Batch(NamedTuple):
    """Contiguous tensors by address, where 0 stands for none.

    x, out: [tokens, hidden], of the types that `x_type` and `model_type` number.
    weights: FP32 [tokens, top_k]. ids: likewise, integers of `id_size` bytes.
    expert_map: [num_ids] integers of `map_size` bytes.
    block_scales, row_scales: if the tokens arrived quantized, x holds their elements, and these their FP32 scales,
        [tokens, hidden / 16] and [tokens].
    hidden: FP32 [tokens * top_k, intermediate], to keep the first half's result in.
    """

    num_tokens: int
    top_k: int
    x: int
    x_type: int
    out: int
    model_type: int
    weights: int
    ids: int
    id_size: int
    expert_map: int
    map_size: int
    num_ids: int
    block_scales: int
    row_scales: int
    hidden: int


class Scratch(NamedTuple):
    """`memory.scratch_for` gives each array's shape and purpose."""

    tokens: Rows
    activated: Rows
    sums: np.ndarray
    row_of_pair: np.ndarray
    tiles: np.ndarray
    next_row: np.ndarray
    progress: np.ndarray
    values: np.ndarray
    block_scales: np.ndarray
    totals: np.ndarray


class _Job(NamedTuple):
    """A part of the batch. `scratch` numbers its pairs from the part's first token."""

    experts: Experts
    batch: Batch
    scratch: Scratch
    first_token: int
    num_tokens: int
    num_tiles: int


@entry
def run_layer(layer: Converted, batch: Batch, threads: int) -> float:
    """Fill `batch.out`, and return the seconds that the calling thread spent working. `layer` is (Experts, Scratch)."""
    experts, scratch = contents(layer)
    worked = 0.0
    step = len(scratch.sums) // batch.top_k
    for first_token in range(0, batch.num_tokens, step):
        num_tokens = min(step, batch.num_tokens - first_token)
        num_tiles = _route(batch, first_token * batch.top_k, num_tokens * batch.top_k, scratch)
        scratch.progress[:] = 0
        run_in_team(_work, _Job(experts, batch, scratch, first_token, num_tokens, num_tiles), threads)
        for phase in range(len(scratch.progress)):
            worked += seconds_worked(scratch.progress[phase])
    return worked


@inlined
def _integer(address: int, index: int, size: int) -> int:
    return load_one_int32(address, 4 * index) if size == 4 else load_one_int64(address, 8 * index)


@inlined
def _local_expert(batch: Batch, pair: int, num_experts: int) -> int:
    expert = _integer(batch.ids, pair, batch.id_size)
    if not 0 <= expert < batch.num_ids:
        return -1
    if batch.expert_map:
        expert = _integer(batch.expert_map, expert, batch.map_size)
    return expert if 0 <= expert < num_experts else -1


@inlined
def _route(batch: Batch, first_pair: int, num_pairs: int, scratch: Scratch) -> int:
    """Sort the pairs by counting, cut each expert's rows into even tiles, and return the number of tiles."""
    next_row = scratch.next_row
    num_experts = len(next_row)
    next_row[:] = 0
    for pair in range(num_pairs):
        expert = _local_expert(batch, first_pair + pair, num_experts)
        scratch.row_of_pair[pair] = expert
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

    for pair in range(num_pairs):
        expert = scratch.row_of_pair[pair]
        if expert >= 0:
            scratch.row_of_pair[pair] = next_row[expert]
            next_row[expert] += 1
    return num_tiles


@outlined
def _work(job: _Job) -> None:
    """What each thread runs."""
    experts, batch, scratch = job.experts, job.batch, job.scratch
    thread = thread_number()
    for phase in range(len(scratch.progress)):
        began = seconds()
        weights = experts.first if phase == _FIRST_GEMM else experts.second
        is_gemm = phase in (_FIRST_GEMM, _SECOND_GEMM)
        if is_gemm:  # an item is one strip of one tile
            most = weights.codes.shape[1]
            total = job.num_tiles * most
        else:
            most = _ROWS_AT_ONCE
            total = job.num_tokens * batch.top_k if phase == _ACTIVATION else job.num_tokens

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
                    _activate_pair(job, item, thread)
                else:
                    _combine_token(job, item, thread)
        finish(scratch.progress[phase], began, done, total)


@inlined
def _multiply(job: _Job, is_first: bool, items: range, thread: int) -> None:
    scratch = job.scratch
    weights = job.experts.first if is_first else job.experts.second
    rows = scratch.tokens if is_first else scratch.activated
    num_strips = weights.codes.shape[1]
    for index in range(items.start // num_strips, (items.stop - 1) // num_strips + 1):
        tile = scratch.tiles[index]
        first, end = tile[_FIRST_ROW], tile[_END_ROW]
        strips = range(max(items.start - index * num_strips, 0), min(items.stop - index * num_strips, num_strips))
        multiply_tile(
            weights,
            tile[_EXPERT],
            strips,
            Rows(rows.blocks[first:end], rows.scales[first:end]),
            not job.experts.quantizer.is_fp4,
            scratch.sums[first:end],
            scratch.totals[thread],
        )


@inlined
def _prepare_token(job: _Job, token: int, thread: int) -> None:
    """It is quantized once, and copied to the rows of its other experts."""
    experts, batch, scratch = job.experts, job.batch, job.scratch
    width = experts.second.row_scales.shape[1]
    place = job.first_token + token
    block_scales = scratch.block_scales[thread]
    values = scratch.values[thread, :width]
    for column in range(0, width, LANES):
        store_floats(values, column, load_typed(batch.x, place * width + column, batch.x_type))
    if batch.row_scales:
        num_blocks = width // LANES
        for block in range(num_blocks):
            block_scales[block] = first_lane(load_one_float(batch.block_scales, 4 * (place * num_blocks + block)))
        row_scale = first_lane(load_one_float(batch.row_scales, 4 * place))
    else:
        row_scale = quantize_row(experts.quantizer, experts.first_scale[0], values, block_scales)

    blocks = scratch.tokens.blocks
    encoded = -1
    for row in scratch.row_of_pair[token * batch.top_k : (token + 1) * batch.top_k]:
        if row < 0:
            continue
        scratch.tokens.scales[row] = row_scale
        if encoded < 0:
            encode_row(values, block_scales, not experts.quantizer.is_fp4, blocks[row])
            encoded = row
        else:
            for start in range(0, blocks.shape[1], 64):
                store_floats(blocks[row], start, load_floats(blocks[encoded], start))


@inlined
def _activate_pair(job: _Job, pair: int, thread: int) -> None:
    """The first GEMM's sums are the gate's, then the up projection's."""
    experts, batch, scratch = job.experts, job.batch, job.scratch
    row = scratch.row_of_pair[pair]
    if row < 0:
        return
    first_outputs = experts.first.row_scales.shape[1]
    width = first_outputs // 2 if experts.curve.gated else first_outputs
    sums = scratch.sums[row]
    values = scratch.values[thread, :width]
    place = job.first_token * batch.top_k + pair
    for column in range(0, width, LANES):
        gate = load_floats(sums, column)
        up = load_floats(sums, first_outputs - width + column)
        activated = round_to_type(activate(experts.curve, gate, up), batch.model_type)
        store_floats(values, column, activated)
        if batch.hidden:
            store_floats(batch.hidden, 4 * (place * width + column), activated)
    block_scales = scratch.block_scales[thread]
    scratch.activated.scales[row] = quantize_row(experts.quantizer, experts.second_scale[0], values, block_scales)
    encode_row(values, block_scales, not experts.quantizer.is_fp4, scratch.activated.blocks[row])


@inlined
def _combine_token(job: _Job, token: int, thread: int) -> None:
    """In the order of the token's ids, so that the result does not depend on where its experts are held."""
    batch, scratch = job.batch, job.scratch
    width = job.experts.second.row_scales.shape[1]
    place = job.first_token + token
    totals = scratch.values[thread, :width]
    totals[:] = 0
    for choice in range(batch.top_k):
        row = scratch.row_of_pair[token * batch.top_k + choice]
        if row >= 0:
            sums = scratch.sums[row]
            weight = load_one_float(batch.weights, 4 * (place * batch.top_k + choice))
            for column in range(0, width, LANES):
                store_floats(totals, column, load_floats(totals, column) + load_floats(sums, column) * weight)
    for column in range(0, width, LANES):
        store_typed(batch.out, place * width + column, load_floats(totals, column), batch.model_type)
