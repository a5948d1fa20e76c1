"""The environment of the steps: this checkout, with nothing installed and nothing fetched."""

import os
import sys
import tomllib
from pathlib import Path

from fp4_moe_plugin.serving.vllm import cpu

ROOT = Path(__file__).resolve().parents[2]

_OFFLINE = {
    "NCCL_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "",  # or vLLM would ask whether that server can be reached
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would be compiled with nvcc first
}


def step_environment(scratch: Path, rehearsal: bool) -> dict[str, str]:
    environment = dict(os.environ) | cpu.LOOPBACK | _OFFLINE
    environment.pop("TRITON_INTERPRET", None)  # on a GPU, interpreted kernels would pass in place of the real ones
    environment.pop("PYTEST_ADDOPTS", None)  # it could leave tests out
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # without bytecode, each vLLM process starts several times slower
    environment["PYTHONUNBUFFERED"] = "1"
    # What a server tunes beside the report's other processes must not reach the user's own servers.
    environment["VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"] = str(scratch / "autotune")
    sources = [_declare_entry_points(scratch), ROOT, ROOT / "kernels", ROOT / "model_patches"]
    environment["PYTHONPATH"] = _put_first(sources, "PYTHONPATH")
    environment["PATH"] = _put_first([Path(sys.executable).parent], "PATH")
    if rehearsal:
        environment |= cpu.ENVIRONMENT
        environment["OMP_NUM_THREADS"] = "1"  # or the two servers' threads would spin against each other
    return environment


def _put_first(folders: list[Path], variable: str) -> str:
    """The value of a search-path variable, with these folders in front."""
    entries = [str(folder) for folder in folders]
    if os.environ.get(variable):
        entries.append(os.environ[variable])
    return os.pathsep.join(entries)


def _declare_entry_points(scratch: Path) -> Path:
    """A folder for `sys.path` with the package's metadata, through which vLLM finds a plugin."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    site = scratch / "site"
    metadata = site / f"{project['name'].replace('-', '_')}-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    version = project.get("version", "0")
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {version}\n")
    lines = []
    for group, entries in project["entry-points"].items():
        lines.append(f"[{group}]")
        lines += [f"{name} = {target}" for name, target in entries.items()]
    (metadata / "entry_points.txt").write_text("\n".join(lines) + "\n")
    return site
