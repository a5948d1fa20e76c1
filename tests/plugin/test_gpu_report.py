"""`scripts/gpu_report.sh`: its steps' processes, its verdict, and its plan for a GPU."""

import json
import os
import subprocess
import sys
import time
import venv
from dataclasses import replace

import psutil
import pytest

from fp4_moe_plugin.gpu_report import plan
from fp4_moe_plugin.gpu_report.command import Supervisor
from fp4_moe_plugin.gpu_report.document import REHEARSAL, Report
from fp4_moe_plugin.gpu_report.environment import ROOT, step_environment
from fp4_moe_plugin.gpu_report.host import Host
from fp4_moe_plugin.gpu_report.results import read_tests, read_timings
from fp4_moe_plugin.gpu_report.steps import Stage, Step, StepResult

SCRIPT = ROOT / "scripts" / "gpu_report.sh"
PACKAGES = "torch triton vllm transformers safetensors typer rich pytest pytest-xdist hypothesis"
H100 = Host("H100", 90, 79.0, "580", 16, "3.12", None, dict.fromkeys(PACKAGES.split(), "1"))
NO_GPU = replace(H100, gpu=None, capability=0, free_gib=0)
TIMES = {"auto": 30, "fp4_moe-auto": 20}

# It and its child ignore interrupts, and its last line is half written.
HANGS = """
import json, signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"])
print(json.dumps({"child": child.pid}), '{"ha', sep="\\n", end="", flush=True)
time.sleep(900)
"""


def step(name, code, **options):
    def read(records):
        return StepResult(failures=[record["failure"] for record in records if "failure" in record])

    return Step(name, name, [sys.executable, "-S", "-u", "-c", code], read, **options)


def supervise(folder, *stages, host=H100, time_is_up=lambda supervisor: False, grace_seconds=0.1):
    """Runs each list of steps as a stage. When `time_is_up`, the clock jumps by one stage's share."""
    report = Report(folder)
    report.host = host
    supervisor = Supervisor(report, 3600.0 * len(stages), grace_seconds)
    jumps = []
    clock = time.monotonic

    def jumping_clock():
        if not jumps and time_is_up(supervisor):
            jumps.append(3600)
        return clock() + sum(jumps)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", jumping_clock)
        shares = [Stage(steps, (index + 1) / len(stages)) for index, steps in enumerate(stages)]
        supervisor.run(shares, step_environment(folder, rehearsal=False))
    report.finished = True
    report.save()
    return report.verdict().exit_status, saved(folder)


def saved(folder):
    return json.loads((folder / "report.json").read_text())


def statuses(content):
    return [entry["status"] for entry in content["steps"]]


def once_written(path, text):
    return lambda supervisor: path.exists() and text in path.read_text()


def has_ended(pid):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_a_hung_step_is_ended_with_its_children_and_keeps_its_results(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        time_is_up = once_written(tmp_path / "logs/hangs.jsonl", "ha")
        status, content = supervise(tmp_path, [step("hangs", HANGS)], [step("next", "")], time_is_up=time_is_up)
        assert bystander.poll() is None
        bystander.communicate(b"\n")
    assert (status, content["verdict"], statuses(content)) == (3, "incomplete", ["cut short", "passed"])
    (record,) = content["steps"][0]["records"]
    assert has_ended(record["child"])


@pytest.mark.parametrize(
    ("before", "status"),
    [
        ("", 3),
        ("""print('{"failure": "wrong"}')""", 1),
        ("print('fp4-moe: failed: a layer: wrong', file=sys.stderr)", 1),
    ],
)
def test_a_failure_counts_if_it_came_before_the_cut(tmp_path, before, status):
    code = f"""
import signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
{before}
try:
    print("waiting")
    time.sleep(900)
except KeyboardInterrupt:
    print('{{"failure": "interrupted"}}')
"""
    time_is_up = once_written(tmp_path / "logs/slow.jsonl", "waiting")
    exit_status, content = supervise(tmp_path, [step("slow", code)], time_is_up=time_is_up, grace_seconds=60)
    assert (exit_status, statuses(content), content["steps"][0]["exit_status"]) == (status, ["cut short"], 0)


def test_it_goes_on_after_a_failure_and_saves_as_it_goes(tmp_path):
    peeks = f"import json; print(json.dumps(json.load(open({str(tmp_path / 'report.json')!r}))))"
    stages = [step("breaks", "raise OSError('no such kernel')")], [step("peeks", peeks)]
    status, content = supervise(tmp_path, *stages, [step("blocked", "", obstacle="no vllm")])
    assert (status, statuses(content)) == (1, ["failed", "passed", "not run"])
    (meanwhile,) = content["steps"][1]["records"]
    assert (meanwhile["finished"], statuses(meanwhile)[0]) == (False, "failed")
    text = (tmp_path / "report.md").read_text()
    assert "**FAILED.**" in text and "OSError: no such kernel" in text and "| no vllm |" in text


def test_an_interrupt_ends_the_run(tmp_path):
    def interrupt(supervisor):
        if once_written(tmp_path / "logs/hangs.jsonl", "ha")(supervisor):
            supervisor.stop.set()

    status, content = supervise(tmp_path, [step("hangs", HANGS)], [step("next", "")], time_is_up=interrupt)
    assert (status, statuses(content)) == (3, ["cut short", "not run"])
    assert content["steps"][0]["gaps"] == ["It was stopped because the run was interrupted."]


@pytest.mark.parametrize(("host", "status"), [(H100, 0), (NO_GPU, 3)])
def test_only_a_gpu_can_pass_and_a_warm_up_decides_nothing(tmp_path, host, status):
    warm_ups = [step("hangs", HANGS, is_check=False), step("breaks", "1 / 0", is_check=False)]
    exit_status, content = supervise(tmp_path, [step("fine", ""), *warm_ups], host=host)
    assert (exit_status, statuses(content), content["rehearsal"]) == (status, ["passed"], host is NO_GPU)
    assert (REHEARSAL in (tmp_path / "report.md").read_text()) == (host is NO_GPU)


def test_a_new_run_withdraws_the_last_verdict_at_once(tmp_path):
    assert supervise(tmp_path, [step("fine", "")])[1]["verdict"] == "passed"
    Report(tmp_path)
    assert saved(tmp_path)["verdict"] == "unfinished"


def pytest_step(folder, source, *flags):
    (folder / "test_sample.py").write_text(f"import pathlib, time, pytest\n{source}")
    command = [sys.executable, "-m", "pytest", str(folder / "test_sample.py"), "--rootdir", str(folder), *flags]
    command += ["-p", "fp4_moe_plugin.gpu_report.programs.pytest_records"]
    return Step("tests", "Tests", command, read_tests, prints_records=False)


@pytest.mark.parametrize("flags", [(), ("--numprocesses", "1", "--dist", "loadgroup")], ids=["alone", "xdist"])
def test_each_tests_outcome_survives_a_cut(tmp_path, flags):
    source = """
@pytest.fixture
def bad_ending():
    yield
    raise OSError("at teardown")
def test_passes(): pass
def test_fails(): assert 1 == 2
def test_ends_badly(bad_ending): pass
def test_skips(): pytest.skip("needs sm_100")
def test_hangs(): time.sleep(900)
def test_never_starts(): pass
"""
    time_is_up = once_written(tmp_path / "logs/tests.jsonl", "sm_100")
    tests = pytest_step(tmp_path, source, *flags)
    status, content = supervise(tmp_path, [tests], time_is_up=time_is_up, grace_seconds=5)
    (entry,) = content["steps"]
    assert (status, entry["status"]) == (1, "cut short")
    assert entry["summary"] == "1 of 6 passed, 2 failed, 1 skipped, 2 unfinished"
    assert [failure.partition("::")[2] for failure in entry["failures"]] == [
        "test_fails: assert 1 == 2",
        "test_ends_badly: OSError: at teardown",
    ]


def test_a_skipped_test_is_not_a_pass(tmp_path):
    tests = pytest_step(tmp_path, "def test_passes(): pass\ndef test_skips(): pytest.skip('needs 40 GB')")
    status, content = supervise(tmp_path, [tests])
    assert (status, statuses(content)) == (3, ["incomplete"])
    assert content["steps"][0]["gaps"] == ["1 skipped: needs 40 GB."]


def test_a_benchmark_without_vllms_times_is_not_a_pass():
    rows = [{"shape": "s", "backend": name, "tokens": 1, "us": us, "floor_us": 1} for name, us in TIMES.items()]
    expected = {"shapes": ["s"], "backends": list(TIMES), "tokens": [1]}
    whole = read_timings(rows, **expected)
    assert not whole.gaps and "fp4_moe-auto over auto: geometric mean 1.50x" in whole.summary
    assert read_timings(rows[1:], **expected).gaps == ["s lacks timings of auto."]


def planned(host, tmp_path):
    return {each.name: each for stage in plan.later_stages(host, tmp_path, tmp_path) for each in stage.steps}


def test_on_a_gpu_compiling_is_spread_out_and_what_is_timed_runs_alone(tmp_path):
    stages = plan.later_stages(H100, tmp_path, tmp_path)
    assert [[each.name for each in stage.steps] for stage in stages] == [
        ["kernel-tests", "warm-up-1", "warm-up-2"],
        ["bench"],
        ["servers"],
        ["large-tests"],
        ["server-tests"],
    ]
    ends = [stage.ends_by for stage in [plan.FIRST_STAGE, *stages]]
    assert ends == sorted(ends) and ends[-1] == 1
    assert "--numprocesses 9" in " ".join(stages[0].steps[0].command)
    assert "--numprocesses 3" in " ".join(planned(replace(H100, free_gib=23), tmp_path)["kernel-tests"].command)
    assert planned(H100, tmp_path)["bench"].read([]).gaps[0].endswith("fp4_moe-bf16, auto.")


def test_a_python_without_vllm_or_xdist_still_tests_the_kernels(tmp_path):
    versions = {name: "1" for name in H100.versions if name not in ("vllm", "pytest-xdist")}
    steps = planned(replace(H100, versions=versions), tmp_path)
    assert [name for name, each in steps.items() if each.obstacle is None] == ["kernel-tests", "large-tests"]
    assert "lacks vllm" in steps["servers"].obstacle
    assert "--numprocesses" not in steps["kernel-tests"].command


def test_vllm_finds_the_plugin_with_nothing_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    environment = step_environment(tmp_path, rehearsal=False)
    code = """
import importlib.metadata, importlib.util
(plugin,) = importlib.metadata.entry_points(group="vllm.general_plugins")
print(plugin.load().__name__, importlib.util.find_spec("fp4_moe_kernels").origin)
"""
    output = subprocess.check_output([sys.executable, "-S", "-c", code], env=environment, cwd=tmp_path, text=True)
    assert output.split(maxsplit=1) == ["register", f"{ROOT / 'kernels/fp4_moe_kernels/__init__.py'}\n"]
    assert "TRITON_INTERPRET" not in environment and environment["VLLM_HOST_IP"] == "127.0.0.1"


def run_script(*arguments, cwd, python=sys.executable, **variables):
    environment = os.environ | {"PYTHON": str(python), **variables}
    return subprocess.run([SCRIPT, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


def test_a_python_without_pytorch_still_gets_a_report(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    run = run_script(cwd=tmp_path, python=tmp_path / "bare/bin/python", PYTHONPATH="")
    assert (run.returncode, run.stderr) == (1, "")
    text = (tmp_path / "gpu-report/report.md").read_text()
    assert "No module named 'torch'" in text and "name another in PYTHON" in text


@pytest.mark.parametrize(
    ("arguments", "python", "message"),
    [
        (["file/out"], sys.executable, "cannot write to file/out"),
        (["--minutes", "0"], sys.executable, "Give 3 or more"),
        ([], "no-such-python", "no-such-python is not Python 3.11 or later"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, arguments, python, message):
    (tmp_path / "file").touch()
    run = run_script(*arguments, cwd=tmp_path, python=python)
    assert run.returncode == 2 and message in run.stderr and run.stderr.count("\n") == 1


@pytest.mark.slow
@pytest.mark.server
def test_a_whole_rehearsal(tmp_path):
    run = run_script("out", "--minutes", "60", cwd=tmp_path, FP4_MOE_CPU="1")
    content = saved(tmp_path / "out")
    assert run.returncode == 3 and REHEARSAL in run.stdout, run.stdout + run.stderr
    assert statuses(content) == ["passed", "incomplete", "passed", "passed", "incomplete", "incomplete"]

    def tests_in(lines):
        return sorted(line for line in lines if "::" in line)

    listing = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-m", "gpu"]
    every_gpu_test = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    due = [test for entry in content["steps"] for record in entry["records"] for test in record.get("collected", [])]
    assert tests_in(due) == tests_in(every_gpu_test)
