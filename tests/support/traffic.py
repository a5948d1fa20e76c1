"""A vLLM worker extension that logs the bytes that each all-to-all sends to other ranks."""

import os
from pathlib import Path

import torch.distributed as dist

_all_to_all = dist.all_to_all_single


def _logged(output, source, bytes_from, bytes_to, group):
    with Path(os.environ["TRAFFIC_LOG"]).open("a") as log:
        log.write(f"{sum(bytes_to) - bytes_to[dist.get_rank(group)]}\n")
    return _all_to_all(output, source, bytes_from, bytes_to, group=group)


dist.all_to_all_single = _logged


class Spy:
    """vLLM imports this module to find the class."""
