"""What the engines' CPU platforms share. It imports no engine."""

import os

SWITCH = "FP4_MOE_CPU"


def is_switched_on() -> bool:
    return os.environ.get(SWITCH) == "1"


def uses_gpu() -> bool:
    """Whether to use a GPU: there is one, and `FP4_MOE_CPU=1` is not set."""
    import torch

    return not is_switched_on() and torch.cuda.is_available()
