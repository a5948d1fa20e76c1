"""A vLLM worker extension that logs the rows and bytes of each all-to-all, on every rank."""

import os
from pathlib import Path

import torch.distributed as dist

_all_to_all = dist.all_to_all_single


def _logged(output, source, *args, **kwargs):
    with Path(os.environ["TRAFFIC_LOG"]).open("a") as log:
        log.write(f"{len(source)} {source.nbytes}\n")
    return _all_to_all(output, source, *args, **kwargs)


dist.all_to_all_single = _logged


class Spy:
    """vLLM imports this module to find the class."""
