"""Runs the CUDA tests and the timings within ten minutes, and writes one JSON report.

Each stage is a process with a time limit, so a crash or a hang loses only that stage.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

SECONDS = 560
# A stage, and the most of those that it may take. The goals come before the comparisons.
STAGES = {
    "tests": 200,
    "models": 120,
    "verify": 90,
    "draft": 90,
    "services": 200,
    "heads": 150,
    "families": 90,
    "ranks": 120,
    "quantised": 120,
    "transformers": 60,
}
H100_GOALS = {
    "verify_8_rows_ms": ("at_most", 6.5),
    "draft_step_ms": ("at_most", 1.2),
    "plain_tokens_per_second_64_streams": ("at_least", 5000),
    "eagle3_round_over_plain": ("at_most", 1.35),
    "dflash_round_over_plain": ("at_most", 1.35),
}
_GRACE_SECONDS = 5


def run(command, seconds):
    """How a command ended. Nothing that it started outlives it, or holds the GPU."""
    started, status = time.monotonic(), "out of time"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            status = "failed" if child.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGINT)  # pytest then reports what it has run
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        log.seek(0)
        outcome = {"status": status, "seconds": round(time.monotonic() - started, 1)}
        return outcome if status == "ok" else outcome | {"output": log.read()[-4000:]}


def run_tests(folder, seconds):
    """Only files with tests of the CUDA ops are collected: others import a browser, and more."""
    files = sorted(Path("tests").rglob("test_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-m", "triton", "-p", "no:cacheprovider"]
    command += [file for file in files if re.search("triton|each_ops", file.read_text())]
    command += ["--continue-on-collection-errors", "--tb=short", f"--junitxml={folder}/tests.xml"]
    workers = min(8, len(os.sched_getaffinity(0)) // 2)  # most of the time goes into compiling
    if workers > 1 and importlib.util.find_spec("xdist"):
        command += ["-n", str(workers)]
    outcome = run(command, seconds) | {"passed": 0, "skipped": 0, "failures": {}}
    with contextlib.suppress(OSError, ElementTree.ParseError):
        for case in ElementTree.parse(folder / "tests.xml").iterfind(".//testcase[@name]"):
            if faults := [*case.iter("failure"), *case.iter("error")]:
                name = f"{case.get('classname')}::{case.get('name')}"
                outcome["failures"][name] = (faults[0].text or "")[-1500:]
            else:
                outcome["passed" if case.find("skipped") is None else "skipped"] += 1
    return outcome


def run_timing(stage, folder, seconds, arguments):
    """A stage writes a line for each finding as it goes, so those before a failure are kept."""
    findings = folder / f"{stage}.jsonl"
    findings.touch()
    command = [sys.executable, "-m", "benchmarks.gpu.stages", stage, folder, arguments.device]
    outcome = run([*command, "toy" if arguments.toy else "real"], seconds)
    lines = findings.read_text().splitlines()
    return outcome, {name: value for line in lines for name, value in json.loads(line).items()}


def beside_goals(figures, is_toy):
    goals = {}
    for name, (kind, goal) in H100_GOALS.items():
        value, is_met = figures.get(name), None
        if value is not None and not is_toy:
            is_met = value <= goal if kind == "at_most" else value >= goal
        goals[name] = {"measured": value, kind: goal, "met": is_met}
    return goals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="for the timings")
    parser.add_argument("--toy", action="store_true", help="tiny shapes, to rehearse on a CPU")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all stages")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running stage is ended

    deadline, stages, figures = time.monotonic() + arguments.seconds, {}, {}
    with tempfile.TemporaryDirectory() as name:
        for stage in (stage for stage in STAGES if stage in arguments.stages):
            allowed = STAGES[stage] * arguments.seconds / SECONDS
            seconds = min(allowed, deadline - time.monotonic() - _GRACE_SECONDS)
            if seconds <= 0:
                stages[stage] = {"status": "not started"}
            elif stage == "tests":
                stages[stage] = run_tests(Path(name), seconds)
            else:
                stages[stage], found = run_timing(stage, Path(name), seconds, arguments)
                figures |= found
            print(f"{stage}: {stages[stage]['status']}", flush=True)
            goals = beside_goals(figures, arguments.toy)
            report = {"toy": arguments.toy, "h100_goals": goals, "figures": figures}
            arguments.report.write_text(json.dumps(report | {"stages": stages}, indent=2) + "\n")

    for name, row in goals.items():
        print(f"{name}: {json.dumps(row)}")
    print(f"The report is in {arguments.report}")
    sys.exit(any(outcome["status"] != "ok" for outcome in stages.values()))


if __name__ == "__main__":
    main()
