"""Reading each kind of step's records. They may stop anywhere, so what is absent counts as a gap."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from fp4_moe_plugin.gpu_report.host import Host
from fp4_moe_plugin.gpu_report.steps import Record, StepResult

WITH_FLAG = "fp4_moe"
WITHOUT_FLAG = "vllm"
WORKLOADS = ("decode, one client", "decode, many clients", "one long prompt")

# The RMS difference of two servers' log-probabilities, over their spread. Over 24 narrow layers scaled as the
# report's model is, FP4 activations on both sides gave 0.15, experts that add nothing 0.54, and another layer's 0.66.
MOST_DISAGREEMENT = 0.3


def read_host(records: list[Record]) -> StepResult:
    if not records:
        return StepResult(
            gaps=["Everything else, until PyTorch loads. If this Python lacks it, name another in PYTHON."]
        )
    host = Host(**records[0])
    summary = "no GPU" if host.gpu is None else f"{host.gpu}, {host.free_gib:.0f} GiB free"
    details = {"driver": host.driver, "cores": host.cores, "commit": host.commit, "python": host.python} | host.versions
    result = StepResult(summary, table=[f"{name:18} {value}" for name, value in details.items() if value is not None])
    if host.gpu is None and host.driver is not None:
        result.table.append("There is an NVIDIA driver, but this PyTorch does not use a GPU.")
    return result


def read_tests(records: list[Record]) -> StepResult:
    """Reads what `pytest_records` wrote. A test has passed only if its setup, body and teardown all did."""
    outcomes: dict[str, str] = {}
    failures = []
    skips: Counter[str] = Counter()
    for record in records:
        for test in record.get("collected", []):
            outcomes.setdefault(test, "unfinished")
        if "test" not in record:
            continue
        if outcomes.get(record["test"]) != "failed":
            outcomes[record["test"]] = record["outcome"]
        if record["outcome"] == "failed":
            failures.append(f"{record['test']}: {record['reason']}")
        elif record["outcome"] == "skipped":
            skips[record["reason"]] += 1
    counts = Counter(outcomes.values())
    gaps = [f"{count} skipped: {reason}." for reason, count in skips.items()]
    unfinished = Counter(test.partition("[")[0] for test, outcome in outcomes.items() if outcome == "unfinished")
    gaps += [f"{count} unfinished in {function}." for function, count in unfinished.items()]
    if not outcomes:
        gaps.append("No test was collected.")
    parts = [f"{counts['passed']} of {len(outcomes)} passed"]
    parts += [f"{counts[outcome]} {outcome}" for outcome in ("failed", "skipped", "unfinished") if counts[outcome]]
    return StepResult(", ".join(parts), failures=failures, gaps=gaps)


def read_timings(
    records: list[Record], *, shapes: Sequence[str], backends: Sequence[str], tokens: Sequence[int]
) -> StepResult:
    timed = {(record["shape"], record["backend"], record["tokens"]) for record in records}
    result = StepResult(f"{len(timed)} of {len(shapes) * len(backends) * len(tokens)} timings")
    for shape in shapes:
        absent = [backend for backend in backends if any((shape, backend, count) not in timed for count in tokens)]
        if absent:
            result.gaps.append(f"{shape} lacks timings of {', '.join(absent)}.")
    if records:  # then the benchmark's imports are installed
        from fp4_moe_plugin.bench.report import Timing, timing_lines

        result.table = list(timing_lines([Timing(**record) for record in records]))
        result.summary = "; ".join([result.summary, *(line for line in result.table if "geometric mean" in line)])
    return result


def read_servers(records: list[Record]) -> StepResult:
    result = StepResult()
    answered = []
    rates: dict[str, dict[str, float]] = defaultdict(dict)
    disagreement = None
    for record in records:
        if "failure" in record:
            result.failures.append(f"The {record['server']} server {record['failure']}")
        elif "model" in record:
            result.table.append(f"Model: {record['model']}")
        elif "kernels" in record:
            answered.append(record["server"])
            result.table.append(f"{record['server']}: answered after {record['seconds']:.0f} s. {record['kernels']}")
        elif "workload" in record:
            rates[record["workload"]][record["server"]] = record["tokens_per_second"]
        elif "disagreement" in record:
            disagreement = record["disagreement"]
    summary = [f"{len(answered)} of 2 answered"]
    if disagreement is None:
        result.gaps.append("The two servers' answers were not compared.")
    else:
        line = (
            f"Their log-probabilities differ by {disagreement:.2f} of their spread; the limit is {MOST_DISAGREEMENT}."
        )
        if disagreement < MOST_DISAGREEMENT:
            result.table.append(line)
        else:
            result.failures.append(line)
    if rates:
        result.table += ["", f"{'tokens a second':22}{WITHOUT_FLAG:>10}{WITH_FLAG:>10}{'ratio':>8}"]
    for workload in WORKLOADS:
        rate = rates[workload]
        cells = [f"{rate[server]:10.1f}" if server in rate else f"{'-':>10}" for server in (WITHOUT_FLAG, WITH_FLAG)]
        if len(rate) == 2:
            ratio = f"{rate[WITH_FLAG] / rate[WITHOUT_FLAG]:.2f}x"
            cells.append(f"{ratio:>8}")
            summary.append(f"{workload} {ratio}")
        else:
            result.gaps.append(f"Not timed on both servers: {workload}.")
        if rate:
            result.table.append(f"{workload:22}{''.join(cells)}")
    result.summary = "; ".join(summary)
    return result
