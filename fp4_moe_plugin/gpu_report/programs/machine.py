"""Describes this machine as a `Host`."""

import contextlib
import json
import os
import platform
import subprocess
import sys
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version

import torch

from fp4_moe_plugin.gpu_report.host import Host
from fp4_moe_plugin.serving.cpu import uses_gpu

_PACKAGES = (
    "torch",
    "triton",
    "vllm",
    "flashinfer-python",
    "transformers",
    "safetensors",
    "typer",
    "rich",
    "pytest",
    "pytest-xdist",
    "hypothesis",
)


def _first_line_of(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.split("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return None


def describe() -> Host:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            versions[package] = version(package)
    has_gpu = uses_gpu()
    capability = 0
    if has_gpu:
        major, minor = torch.cuda.get_device_capability()
        capability = 10 * major + minor
    return Host(
        gpu=torch.cuda.get_device_name() if has_gpu else None,
        capability=capability,
        free_gib=round(torch.cuda.mem_get_info()[0] / 2**30, 1) if has_gpu else 0.0,
        driver=_first_line_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        cores=len(os.sched_getaffinity(0)),
        python=f"{platform.python_version()} ({sys.executable})",
        commit=_first_line_of("git", "describe", "--always", "--dirty"),
        versions=versions,
    )


if __name__ == "__main__":
    print(json.dumps(asdict(describe())))
