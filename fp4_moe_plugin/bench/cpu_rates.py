"""The most that a CPU's threads can read and multiply: two loops that do nothing else."""

import numpy as np
import torch

from fp4_moe_kernels.backends.cpu.compiler import entry, outlined
from fp4_moe_kernels.backends.cpu.dots import decode_block, dot
from fp4_moe_kernels.backends.cpu.memory import allocate
from fp4_moe_kernels.backends.cpu.team import run_in_team, seconds, team_size, thread_number
from fp4_moe_kernels.backends.cpu.vectors import LANES, bits_of, floats, load_floats, store_floats

_READ_BYTES = 2**30
_STREAMS = 8  # for each thread. On Zen 3, one stream reads a quarter less
_BLOCKS = 2**22  # that each thread multiplies
_TRIES = 20


def read_bytes_per_us() -> float:
    memory = allocate(np.uint8, _READ_BYTES)
    memory[:] = 1
    threads = torch.get_num_threads()
    results = allocate(np.float32, threads, LANES)
    return _READ_BYTES / min(_time_reading(memory, results, threads) for _ in range(_TRIES)) / 1e6


def flops_per_us() -> float:
    """Of 8-bit dot products, with the weights in registers. A multiplication and its addition count as two."""
    threads = torch.get_num_threads()
    operands = np.ones((threads, 4096), dtype=np.uint8)
    results = allocate(np.float32, threads, LANES)
    flops = 2 * threads * _BLOCKS * LANES * LANES
    return flops / min(_time_multiplying(operands, results, threads) for _ in range(_TRIES)) / 1e6


@entry
def _time_reading(memory: np.ndarray, results: np.ndarray, threads: int) -> float:
    began = seconds()
    run_in_team(_read, (memory, results), threads)
    return seconds() - began


@outlined
def _read(job: tuple[np.ndarray, np.ndarray]) -> None:
    memory, results = job
    length = (len(memory) // (team_size() * _STREAMS * 64) - 1 | 1) * 64  # odd lines, so streams share no cache set
    first = thread_number() * _STREAMS * length
    seen = bits_of(floats(0))
    for offset in range(first, first + length, 64):
        for stream in range(_STREAMS):
            seen = seen | bits_of(load_floats(memory, offset + stream * length))
    store_floats(results[thread_number()], 0, floats(seen))


@entry
def _time_multiplying(operands: np.ndarray, results: np.ndarray, threads: int) -> float:
    began = seconds()
    run_in_team(_multiply, (operands, results), threads)
    return seconds() - began


@outlined
def _multiply(job: tuple[np.ndarray, np.ndarray]) -> None:
    operands, results = job
    operands = operands[thread_number()]
    weights = decode_block(operands, 0)
    total = bits_of(floats(0))
    for _ in range(_BLOCKS * LANES // len(operands)):
        for start in range(0, len(operands), LANES):
            total = total + dot(weights, operands, start)
        operands[0] = 1  # or the compiler might do the inner loop only once
    store_floats(results[thread_number()], 0, floats(total))
