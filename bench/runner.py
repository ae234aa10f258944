"""Run each contestant in a process of its own, since thread pools disturb each other."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from bench.cases import Case
from bench.targets import Result

ABSENT, FAILED, WRONG = "absent", "failed", "wrong"
Outcome = Result | str

HERE = Path(__file__).parent


def run_cases(area: str, cases: Sequence[Case], scale: float) -> dict[str, Outcome]:
    by_process = defaultdict(list)
    for case in cases:
        by_process[case.entry.contestant, case.entry.python_variable].append(case.key)
    outcomes = {}
    with TemporaryDirectory() as scratch:
        for (contestant, variable), keys in by_process.items():
            print(f"{area}: {contestant}", end=" ", file=sys.stderr, flush=True)
            start = perf_counter()
            python = os.environ.get(variable) if variable else sys.executable
            job = {"area": area, "keys": keys, "scale": scale, "scratch": scratch}
            outcomes |= _run_job(python, job) if python else dict.fromkeys(keys, ABSENT)
            print(f"({perf_counter() - start:.0f} s)", file=sys.stderr)
    for case in cases:
        if isinstance(result := outcomes[case.key], Result) and case.is_wrong(result.error):
            outcomes[case.key] = f"{WRONG}: its error is {result.error:.0e}"
    return outcomes


def _run_job(python: str, job: dict) -> dict[str, Outcome]:
    report = Path(job["scratch"], "report.json")
    report.write_text("")
    plugin = ["-p", "pytest_benchmark.plugin", f"--benchmark-json={report}"]
    process = subprocess.run(
        [python, "-m", "pytest", HERE / "measure.py", "-q", "--tb=short", "-Wignore", *plugin],
        env=os.environ
        | {"FASTREG_BENCH_JOB": json.dumps(job), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=HERE.parent,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        print(process.stdout, process.stderr, file=sys.stderr)
    outcomes = dict.fromkeys(job["keys"], FAILED if process.returncode else ABSENT)
    for benchmark in json.loads(report.read_text() or "{}").get("benchmarks", []):
        if info := benchmark["extra_info"]:
            key = info.pop("key")
            outcomes[key] = Result(**{"seconds": benchmark["stats"]["median"]} | info)
    return outcomes
