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
from fp4_moe_kernels.backends.cpu.product import TILE_ROWS, GemmRows, GemmWeights, encode_row, multiply_tile
from fp4_moe_kernels.backends.cpu.quantize import Quantizer, quantize_row
from fp4_moe_kernels.backends.cpu.team import run_in_team, seconds_worked, share_out, thread_number
from fp4_moe_kernels.backends.cpu.vectors import (
    LANES,
    first_lane,
    load_floats,
    load_one_float,
    load_one_int32,
    load_one_int64,
    store_floats,
)

_QUANTIZE = 0
_FIRST_GEMM = 1
_ACTIVATE = 2
_SECOND_GEMM = 3
_COMBINE = 4
NUM_PHASES = 5

_ROWS_AT_ONCE = 8  # the most that a thread claims, outside the GEMMs

# The columns of `Scratch.tiles`.
_EXPERT = 0
_FIRST_ROW = 1
_END_ROW = 2
TILE_COLUMNS = 3


class LayerData(NamedTuple):
    """What stays the same from one call of a layer to the next.

    first_scale, second_scale: FP32 [1], the global scale of each GEMM's input. Only `nvfp4_static` reads them.
    """

    first: GemmWeights
    second: GemmWeights
    curve: Curve
    quantizer: Quantizer
    first_scale: np.ndarray
    second_scale: np.ndarray


class Batch(NamedTuple):
    """Contiguous tensors by address, where 0 stands for none.

    x, out: [tokens, hidden], of the types that `x_type` and `model_type` number.
    topk_weights: FP32 [tokens, top_k].
    topk_ids: [tokens, top_k] integers of `id_size` bytes.
    expert_map: [num_ids] integers of `map_size` bytes.
    block_scales, row_scales: if the tokens arrived quantized, x holds their elements, and these their FP32 scales,
        [tokens, hidden / 16] and [tokens].
    first_half: [tokens * top_k, intermediate] of the model's type, which gets a copy of the activation's results.
    gate_up: [tokens * top_k, outputs of the first GEMM] of the model's type, which is added to that GEMM's sums.
    """

    num_tokens: int
    top_k: int
    x: int
    x_type: int
    out: int
    model_type: int
    topk_weights: int
    topk_ids: int
    id_size: int
    expert_map: int
    map_size: int
    num_ids: int
    block_scales: int
    row_scales: int
    first_half: int
    gate_up: int


class Scratch(NamedTuple):
    """`memory.scratch_for` gives each array's shape and purpose."""

    tokens: GemmRows
    activated: GemmRows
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

    layer: LayerData
    batch: Batch
    scratch: Scratch
    first_token: int
    num_tokens: int
    num_tiles: int


@entry
def run_layer(layer_and_scratch: Converted, batch: Batch, threads: int) -> float:
    """Fill `batch.out`, and return the seconds that the calling thread spent working."""
    layer, scratch = contents(layer_and_scratch)
    worked = 0.0
    tokens_at_once = len(scratch.sums) // batch.top_k
    for first_token in range(0, batch.num_tokens, tokens_at_once):
        num_tokens = min(tokens_at_once, batch.num_tokens - first_token)
        num_tiles = _route(batch, first_token * batch.top_k, num_tokens * batch.top_k, scratch)
        scratch.progress[:] = 0
        run_in_team(_work, _Job(layer, batch, scratch, first_token, num_tokens, num_tiles), threads)
        for phase in range(NUM_PHASES):
            worked += seconds_worked(scratch.progress[phase])
    return worked


@inlined
def _integer(address: int, index: int, size: int) -> int:
    """One element of an array of integers that have `size` bytes each."""
    if size == 4:
        return load_one_int32(address, 4 * index)
    return load_one_int64(address, 8 * index)


@inlined
def _local_expert(batch: Batch, pair: int, num_experts: int) -> int:
    """The pair's expert on this rank, or -1."""
    expert = _integer(batch.topk_ids, pair, batch.id_size)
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
    """What each thread runs.

    It is a loop so that the GEMM is compiled once. With a call for each phase, the GEMM's loops spill registers, and
    one 16-bit token takes 4% longer.
    """
    for phase in range(len(job.scratch.progress)):
        if phase in (_FIRST_GEMM, _SECOND_GEMM):  # an item is one strip of one tile
            weights = job.layer.first if phase == _FIRST_GEMM else job.layer.second
            largest_share = weights.codes.shape[1]
            num_items = job.num_tiles * largest_share
        else:
            largest_share = _ROWS_AT_ONCE
            num_items = job.num_tokens * job.batch.top_k if phase == _ACTIVATE else job.num_tokens
        share_out(_work_on_items, (job, phase), num_items, largest_share, job.scratch.progress[phase])


@inlined
def _work_on_items(job_and_phase: tuple[_Job, int], items: range) -> None:
    job, phase = job_and_phase
    if phase == _QUANTIZE:
        _quantize_tokens(job, items)
    elif phase == _ACTIVATE:
        _activate_pairs(job, items)
    elif phase == _COMBINE:
        _combine_tokens(job, items)
    else:
        weights = job.layer.first if phase == _FIRST_GEMM else job.layer.second
        rows = job.scratch.tokens if phase == _FIRST_GEMM else job.scratch.activated
        _multiply(job, weights, rows, items)


@inlined
def _multiply(job: _Job, weights: GemmWeights, rows: GemmRows, items: range) -> None:
    """Write these items of a GEMM to `scratch.sums`. They may span several tiles."""
    scratch = job.scratch
    num_strips = weights.codes.shape[1]
    for index in range(items.start // num_strips, (items.stop - 1) // num_strips + 1):
        tile = scratch.tiles[index]
        first = tile[_FIRST_ROW]
        end = tile[_END_ROW]
        first_item = index * num_strips
        multiply_tile(
            weights=weights,
            expert=tile[_EXPERT],
            strips=range(max(items.start - first_item, 0), min(items.stop - first_item, num_strips)),
            rows=GemmRows(rows.blocks[first:end], rows.scales[first:end]),
            is_wide=not job.layer.quantizer.is_fp4,
            out=scratch.sums[first:end],
            totals=scratch.totals[thread_number()],
        )


@inlined
def _quantize_tokens(job: _Job, tokens: range) -> None:
    """Each token is quantized once, and written to the row of each of its pairs."""
    layer = job.layer
    batch = job.batch
    scratch = job.scratch
    width = layer.second.row_scales.shape[1]
    num_blocks = width // LANES
    block_scales = scratch.block_scales[thread_number()]
    values = scratch.values[thread_number(), :width]
    for token in tokens:
        batch_token = job.first_token + token
        for column in range(0, width, LANES):
            store_floats(values, column, load_typed(batch.x, batch_token * width + column, batch.x_type))
        if batch.row_scales:  # its sender has quantized it
            for block in range(num_blocks):
                scale = load_one_float(batch.block_scales, 4 * (batch_token * num_blocks + block))
                block_scales[block] = first_lane(scale)
            row_scale = first_lane(load_one_float(batch.row_scales, 4 * batch_token))
        else:
            row_scale = quantize_row(layer.quantizer, layer.first_scale[0], values, block_scales)

        blocks = scratch.tokens.blocks
        encoded_row = -1
        for row in scratch.row_of_pair[token * batch.top_k : (token + 1) * batch.top_k]:
            if row < 0:
                continue
            scratch.tokens.scales[row] = row_scale
            if encoded_row < 0:
                encode_row(values, block_scales, not layer.quantizer.is_fp4, blocks[row])
                encoded_row = row
            else:  # copy its bytes, a vector at a time
                for start in range(0, blocks.shape[1], 4 * LANES):
                    store_floats(blocks[row], start, load_floats(blocks[encoded_row], start))


@inlined
def _activate_pairs(job: _Job, pairs: range) -> None:
    """Turn rows of the first GEMM's sums into the second's input. A row holds the gate's sums, then up's."""
    layer = job.layer
    batch = job.batch
    scratch = job.scratch
    first_outputs = layer.first.row_scales.shape[1]
    width = first_outputs // 2 if layer.curve.gated else first_outputs
    block_scales = scratch.block_scales[thread_number()]
    values = scratch.values[thread_number(), :width]
    for pair in pairs:
        row = scratch.row_of_pair[pair]
        if row < 0:
            continue
        sums = scratch.sums[row]
        batch_pair = job.first_token * batch.top_k + pair
        if batch.gate_up:
            for column in range(0, first_outputs, LANES):
                delta = load_typed(batch.gate_up, batch_pair * first_outputs + column, batch.model_type)
                store_floats(sums, column, load_floats(sums, column) + delta)
        for column in range(0, width, LANES):
            gate = load_floats(sums, column)
            up = load_floats(sums, first_outputs - width + column)
            activated = round_to_type(activate(layer.curve, gate, up), batch.model_type)
            store_floats(values, column, activated)
            if batch.first_half:
                store_typed(batch.first_half, batch_pair * width + column, activated, batch.model_type)
        scratch.activated.scales[row] = quantize_row(layer.quantizer, layer.second_scale[0], values, block_scales)
        encode_row(values, block_scales, not layer.quantizer.is_fp4, scratch.activated.blocks[row])


@inlined
def _combine_tokens(job: _Job, tokens: range) -> None:
    """Sum each token's rows in the order of its choices, so that the experts' numbering cannot change a result."""
    batch = job.batch
    scratch = job.scratch
    width = job.layer.second.row_scales.shape[1]
    totals = scratch.values[thread_number(), :width]
    for token in tokens:
        batch_token = job.first_token + token
        totals[:] = 0
        for choice in range(batch.top_k):
            row = scratch.row_of_pair[token * batch.top_k + choice]
            if row < 0:
                continue
            sums = scratch.sums[row]
            weight = load_one_float(batch.topk_weights, 4 * (batch_token * batch.top_k + choice))
            for column in range(0, width, LANES):
                store_floats(totals, column, load_floats(totals, column) + load_floats(sums, column) * weight)
        for column in range(0, width, LANES):
            store_typed(batch.out, batch_token * width + column, load_floats(totals, column), batch.model_type)
