"""Runs vLLM's default backend as the benchmark will, so that its kernels are in the compilers' caches by then.

Other processes share the GPU meanwhile, so the times are thrown away.
"""

import argparse

from fp4_moe_kernels.target import default_device
from fp4_moe_plugin.bench.layers import time_layers
from fp4_moe_plugin.bench.shapes import parse_shape
from fp4_moe_plugin.bench.timing import Machine


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--shape", nargs="+", required=True)
    parser.add_argument("--tokens", nargs="+", type=int, required=True)
    arguments = parser.parse_args()
    device = default_device()
    machine = Machine.measure(device)
    for name in arguments.shape:
        shape = parse_shape(name, None)
        list(time_layers(name, shape, ["auto"], arguments.tokens, skewed=False, machine=machine, device=device))


if __name__ == "__main__":
    main()
