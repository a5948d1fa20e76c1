"""The distribution, its layering, and the command line of `fp4-moe serve`."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fp4_moe_plugin.errors import InputError
from fp4_moe_plugin.serving.vllm import cpu
from fp4_moe_plugin.serving.vllm.command import serve_command
from support.server import serving

ROOT = Path(__file__).parents[2]
PACKAGES = ("fp4_moe_plugin", "model_patches/fp4_moe_patches", "kernels/fp4_moe_kernels")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for name in (*PACKAGES, "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=copy, check=True, capture_output=True)
    return zipfile.ZipFile(next(copy.glob("dist/*.whl")))


def test_the_wheel_holds_every_module_and_the_entry_points(wheel):
    sources = {str(path.relative_to((ROOT / name).parent)) for name in PACKAGES for path in (ROOT / name).rglob("*.py")}
    assert {name for name in wheel.namelist() if name.endswith(".py")} == sources
    assert "fp4_moe_plugin/convert/varied.txt" in wheel.namelist()
    entries = wheel.read(next(name for name in wheel.namelist() if name.endswith("entry_points.txt"))).decode()
    groups = (
        "vllm.general_plugins",
        "vllm.platform_plugins",
        "sglang.srt.plugins",
        "sglang.srt.platforms",
        "fp4-moe =",
    )
    assert all(group in entries for group in groups)


@pytest.mark.slow
@pytest.mark.server
def test_the_wheel_serves_outside_the_checkout(wheel, tiny, tmp_path, monkeypatch):
    wheel.extractall(tmp_path / "site")
    monkeypatch.chdir(tmp_path)
    site = {"PYTHONPATH": str(tmp_path / "site")}
    where = [sys.executable, "-c", "import fp4_moe_plugin as a, fp4_moe_kernels as b; print(a.__file__, b.__file__)"]
    assert str(ROOT) not in subprocess.check_output(where, env=os.environ | site, text=True)
    with serving(tiny("modelopt").folder, tmp_path / "log", environment=site) as server:
        assert server.generate()[1].isfinite().all()


@pytest.fixture(scope="module")
def imports():
    """For each of our modules, all that it imports, in functions too. Importing a module imports its packages."""
    graph = {}
    for package in PACKAGES:
        for path in (ROOT / package).rglob("*.py"):
            module = ".".join(path.relative_to((ROOT / package).parent).with_suffix("").parts)
            names = [module]
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    names += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    assert node.level == 0, f"{path} has a relative import"
                    names += [f"{node.module}.{alias.name}" for alias in node.names]
            with_packages = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
            graph[module.removesuffix(".__init__")] = with_packages
    return graph


def is_within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


OFFLINE_TOOLS = [f"fp4_moe_plugin.{name}" for name in ("convert", "evaluate", "bench", "gpu_report", "check", "cli")]


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("fp4_moe_kernels", ["fp4_moe_plugin", "fp4_moe_patches", "vllm", "transformers", "safetensors"]),
        ("fp4_moe_patches", ["fp4_moe_plugin", "vllm"]),
        ("fp4_moe_plugin.loading", ["vllm", "fp4_moe_plugin.serving", *OFFLINE_TOOLS]),
        ("fp4_moe_plugin.serving", OFFLINE_TOOLS),
        ("fp4_moe_plugin.serving.sglang", ["vllm", "fp4_moe_plugin.serving.vllm"]),
        ("fp4_moe_plugin.serving.vllm", ["sglang", "fp4_moe_plugin.serving.sglang"]),
        ("fp4_moe_plugin.rounding", OFFLINE_TOOLS),
        ("fp4_moe_plugin.checkpoint", OFFLINE_TOOLS),
    ],
)
def test_imports_run_one_way_even_through_other_modules(imports, package, forbidden):
    chains = {module: [module] for module in imports if is_within(module, package)}
    assert chains
    waiting = list(chains)
    while waiting:
        importer = waiting.pop()
        for module in imports.get(importer, set()) - chains.keys():
            chains[module] = [*chains[importer], module]
            assert not is_within(module, *forbidden), " imports ".join(chains[module])
            waiting.append(module)


def test_only_its_own_package_and_the_benchmark_import_vllm(imports):
    importers = [module for module in imports if "vllm" in imports[module]]
    assert importers
    assert [
        name for name in importers if not is_within(name, "fp4_moe_plugin.serving.vllm", "fp4_moe_plugin.bench")
    ] == []


def test_the_cpu_platform_is_opt_in(monkeypatch):
    monkeypatch.delenv(cpu.SWITCH, raising=False)
    assert cpu.platform() is None


def test_serve_adds_only_the_flag_on_a_gpu():
    command, environment = serve_command(["model", "--port", "1"], {"A": "b"}, has_gpu=True)
    assert (command[3:], environment) == (["serve", "model", "--port", "1", "--quantization", "fp4_moe"], {"A": "b"})


def test_serve_stays_on_loopback_on_a_cpu_and_yields_to_the_users_flags():
    command, environment = serve_command(["model", "--max_model_len=9"], {}, has_gpu=False)
    assert command[command.index("--host") + 1] == environment["VLLM_HOST_IP"] == "127.0.0.1"
    assert "--max-model-len" not in command and environment[cpu.SWITCH] == "1"
    with pytest.raises(InputError, match="always uses"):
        serve_command(["model", "-q", "awq"], {}, has_gpu=False)
