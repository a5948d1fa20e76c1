"""GPTQ's inner loop: a panel of columns, a block at a time. A block is rounded under each candidate scale.

It is a long chain of small steps, so it is compiled for the CPU even when the matrices around it are on a GPU.
One vector holds 16 rows' weights of one column.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp4_moe_kernels.backends.cpu.compiler import entry, inlined, outlined
from fp4_moe_kernels.backends.cpu.floats import round_to_grid
from fp4_moe_kernels.backends.cpu.team import (
    GOVERNOR,
    Progress,
    new_progress,
    run_in_team,
    seconds_worked,
    share_out,
    thread_number,
)
from fp4_moe_kernels.backends.cpu.vectors import (
    LANES,
    Floats,
    at_least,
    at_most,
    floats,
    load_floats,
    magnitude,
    multiply_add,
    store_floats,
    where,
)
from fp4_moe_plugin.rounding.grids import Grid


class Rounded(NamedTuple):
    """values: FP32 [matrices, columns, rows]. scales: int32 [matrices, blocks, rows], as places in the grid's table."""

    values: Tensor
    scales: Tensor


def round_panel(aims: Tensor, feedback: Tensor, factors: Tensor, grid: Grid, old: Rounded, revises: bool) -> Rounded:
    """Gives each block of each row the values that it finds with the least `|factor @ (aim - values)|^2`.

    aims: FP32 [matrices, columns, rows], with a multiple of 16 rows. They hold while the panel has its `old` values.
    feedback: [matrices, columns, columns]. When a column's value rises, each later block's aim falls by so much.
    factors: lower triangular [matrices, blocks, block, block].
    revises: whether the old values are on the grid, and so may stay.
    """
    assert aims.shape[2] % LANES == 0
    diagonals = factors.diagonal(dim1=2, dim2=3)
    job = _Job(
        aims=_copy_of(aims),
        values=_copy_of(old.values),
        scales=_copy_of(old.scales),
        feedback=_copy_of(feedback),
        carried=_copy_of(factors / diagonals[..., None]),
        importance=_copy_of(diagonals.square()),
        multipliers=_copy_of(grid.multipliers),
        changes=np.empty((GOVERNOR.threads, aims.shape[1], LANES), dtype=np.float32),
        trials=np.empty((GOVERNOR.threads, len(grid.offsets) + 1, _ERRORS + grid.block, LANES), dtype=np.float32),
        first_offset=grid.offsets.start,
        mantissa_bits=grid.element.mantissa_bits,
        min_exponent=grid.element.min_exponent,
        largest=grid.element.largest,
        revises=revises,
    )
    GOVERNOR.run(_round, job)
    return Rounded(torch.from_numpy(job.values).to(aims.device), torch.from_numpy(job.scales).to(aims.device))


def _copy_of(tensor: Tensor) -> np.ndarray:
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True).numpy()


# The vectors of a trial. From `_ERRORS` on, there is each column's aim less its value.
_SCALE = 0
_MULTIPLIER = 1
_STEP = 2
_LOSS = 3
_ERRORS = 4


class _Job(NamedTuple):
    """The kernel changes `aims`, `values` and `scales`.

    carried: [matrices, blocks, block, block], the share of each earlier column's error that a column takes on.
    importance: [matrices, blocks, block], of what each column then misses.
    changes, trials: each thread's scratch. Trial 0 holds the old values, and the others a candidate scale each.
    """

    aims: np.ndarray
    values: np.ndarray
    scales: np.ndarray
    feedback: np.ndarray
    carried: np.ndarray
    importance: np.ndarray
    multipliers: np.ndarray
    changes: np.ndarray
    trials: np.ndarray
    first_offset: int
    mantissa_bits: int
    min_exponent: int
    largest: float
    revises: bool


class _Place(NamedTuple):
    """One block of 16 rows. `start` is its first column."""

    matrix: int
    row: int
    block: int
    start: int


@entry
def _round(job: _Job, threads: int) -> float:
    progress = new_progress()
    run_in_team(_work, (job, progress), threads)
    return seconds_worked(progress)


@outlined
def _work(shared: tuple[_Job, Progress]) -> None:
    job, progress = shared
    num_items = len(job.aims) * job.aims.shape[2] // LANES
    share_out(_round_items, job, num_items, num_items, progress)


@inlined
def _round_items(job: _Job, items: range) -> None:
    """An item is 16 rows of one matrix. The trials take turns, so that each one's chain of steps hides the others'."""
    trials = job.trials[thread_number()]
    changes = job.changes[thread_number()]
    size = job.carried.shape[2]
    for item in items:
        matrix, row = divmod(item * LANES, job.aims.shape[2])
        for block in range(job.scales.shape[1]):
            place = _Place(matrix, row, block, block * size)
            _begin_trials(job, place, _update_aims(job, place, changes), trials)
            for column in range(size):
                for trial in range(len(trials)):
                    _round_column(job, place, column, trials[trial], trial == 0)
            _keep_the_best(job, place, trials, changes)


@inlined
def _update_aims(job: _Job, place: _Place, changes: np.ndarray) -> Floats:
    """Makes up for the panel's earlier blocks, four columns at once. Returns each row's largest aim."""
    largest = floats(0)
    for column in range(place.start, place.start + job.carried.shape[2], 4):
        feedback = job.feedback[place.matrix, column:]
        a = b = c = d = floats(0)
        for earlier in range(place.start):
            change = load_floats(changes[earlier], 0)
            a = multiply_add(change, feedback[0, earlier], a)
            b = multiply_add(change, feedback[1, earlier], b)
            c = multiply_add(change, feedback[2, earlier], c)
            d = multiply_add(change, feedback[3, earlier], d)
        for offset, made_up in enumerate((a, b, c, d)):
            aims = job.aims[place.matrix, column + offset, place.row :]
            aim = load_floats(aims, 0) - made_up
            store_floats(aims, 0, aim)
            largest = at_least(largest, magnitude(aim))
    return largest


@inlined
def _begin_trials(job: _Job, place: _Place, largest_aims: Floats, trials: np.ndarray) -> None:
    table = job.multipliers[place.matrix]
    store_floats(trials[0, _STEP], 0, largest_aims)
    for lane in range(LANES):
        first = _last_that_clips(table, trials[0, _STEP, lane], job.largest) + job.first_offset
        trials[0, _SCALE, lane] = job.scales[place.matrix, place.block, place.row + lane]
        for trial in range(1, len(trials)):
            scale = min(max(first + trial - 1, 0), len(table) - 1)
            trials[trial, _SCALE, lane] = scale
            trials[trial, _MULTIPLIER, lane] = table[scale]
    store_floats(trials[0, _LOSS], 0, floats(0 if job.revises else np.inf))
    for trial in range(1, len(trials)):
        multiplier = load_floats(trials[trial, _MULTIPLIER], 0)
        store_floats(trials[trial, _STEP], 0, where(multiplier > 0, floats(1) / multiplier, 0.0))
        store_floats(trials[trial, _LOSS], 0, floats(0))


@inlined
def _last_that_clips(table: np.ndarray, size: float, limit: float) -> int:
    """The last place whose multiplier takes `size` to `limit` or beyond, or 0. Multipliers fall from place 1 on."""
    place = 0
    for bit in range(7, -1, -1):
        further = min(place + (1 << bit), len(table) - 1)
        place = further if table[further] * size >= limit else place
    return place


@inlined
def _round_column(job: _Job, place: _Place, column: int, trial: np.ndarray, is_old: bool) -> None:
    aim = load_floats(job.aims[place.matrix, place.start + column, place.row :], 0)
    carried = job.carried[place.matrix, place.block, column]
    wanted = aim
    for earlier in range(column):
        wanted = multiply_add(load_floats(trial[_ERRORS + earlier], 0), carried[earlier], wanted)
    if is_old:
        value = load_floats(job.values[place.matrix, place.start + column, place.row :], 0)
    else:
        scaled = at_least(at_most(wanted * load_floats(trial[_MULTIPLIER], 0), job.largest), -job.largest)
        value = round_to_grid(scaled, job.mantissa_bits, job.min_exponent) * load_floats(trial[_STEP], 0)
    missed = wanted - value
    importance = job.importance[place.matrix, place.block, column]
    store_floats(trial[_LOSS], 0, multiply_add(missed * missed, importance, load_floats(trial[_LOSS], 0)))
    store_floats(trial[_ERRORS + column], 0, aim - value)


@inlined
def _keep_the_best(job: _Job, place: _Place, trials: np.ndarray, changes: np.ndarray) -> None:
    best = trials[0]
    for trial in range(1, len(trials)):
        is_better = load_floats(trials[trial, _LOSS], 0) < load_floats(best[_LOSS], 0)
        for part in range(len(best)):
            store_floats(
                best[part], 0, where(is_better, load_floats(trials[trial, part], 0), load_floats(best[part], 0))
            )
    for lane in range(LANES):
        job.scales[place.matrix, place.block, place.row + lane] = best[_SCALE, lane]
    for column in range(place.start, place.start + job.carried.shape[2]):
        values = job.values[place.matrix, column, place.row :]
        aim = load_floats(job.aims[place.matrix, column, place.row :], 0)
        value = aim - load_floats(best[_ERRORS + column - place.start], 0)
        store_floats(changes[column], 0, value - load_floats(values, 0))
        store_floats(values, 0, value)
