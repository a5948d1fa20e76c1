"""Timing several backends in turns, so that a drift in the machine's speed falls on all alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from fp4_moe_plugin.bench.timing import microseconds

Step = Callable[[], object]

_ROUNDS = 3
_TURN_SECONDS = 0.3
_MOST_CALLS = 200  # in a turn
_PAUSE_SECONDS = 0.2  # a library's idle threads spin for a while, and would slow the next library


def microseconds_in_turns(steps: Mapping[str, Sequence[Step]], device: torch.device) -> dict[str, float]:
    """The median time of a step, for each backend. Its steps run in rotation, across its turns too."""
    if device.type == "cuda":
        return {backend: microseconds(own, device) for backend, own in steps.items()}
    rotations = {backend: itertools.cycle(own) for backend, own in steps.items()}
    seconds: dict[str, list[float]] = {backend: [] for backend in steps}
    for _ in range(_ROUNDS):
        for backend, rotation in rotations.items():
            if len(steps) > 1:
                time.sleep(_PAUSE_SECONDS)
            end_of_turn = time.perf_counter() + _TURN_SECONDS
            for step in itertools.islice(rotation, _MOST_CALLS):
                began = time.perf_counter()
                step()
                ended = time.perf_counter()
                seconds[backend].append(ended - began)
                if ended > end_of_turn:
                    break
    return {backend: 1e6 * statistics.median(times) for backend, times in seconds.items()}
