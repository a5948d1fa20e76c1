"""How many copies of a layer keep its weights out of a CPU's caches, and whether they fit in memory."""

import math
import os
from pathlib import Path

import torch

from fp4_moe_plugin.errors import InputError

_LEAST_COLD_BYTES = 2**27
_TIMES_THE_CACHE = 4
_MOST_COPIES = 64


def cache_bytes(processors: Path = Path("/sys/devices/system/cpu")) -> int:
    """The level-3 caches of the cores that this process may use, or 0 where Linux does not say."""
    sizes = {}
    for core in os.sched_getaffinity(0):
        cache = processors / f"cpu{core}/cache/index3"
        if (cache / "size").exists():
            kibibytes = int((cache / "size").read_text().strip().removesuffix("K"))
            sizes[(cache / "shared_cpu_list").read_text()] = 1024 * kibibytes
    return sum(sizes.values())


def cold_copies(weight_bytes: int, device: torch.device) -> int | None:
    """How many copies to call in rotation, or None for a layer so small that it is left in the cache.

    On a GPU one will do: the routings reach many times more of a real model's experts than its cache holds.
    """
    if device.type == "cuda":
        return 1
    copies = math.ceil(max(_LEAST_COLD_BYTES, _TIMES_THE_CACHE * cache_bytes()) / weight_bytes)
    return copies if copies <= _MOST_COPIES else None


def require_room(name: str, weight_bytes: int, backends: int, device: torch.device) -> None:
    """Beside each backend's copies there are the checkpoint's weights and the reference's."""
    needed = weight_bytes * (backends * (cold_copies(weight_bytes, device) or 1) + 2)
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > total:
        raise InputError(
            f"Timing {name} takes at least {needed / 2**30:.0f} GiB, and this device has {total / 2**30:.0f}. "
            "Give --shape H,I,E,K with fewer experts or smaller ones."
        )
