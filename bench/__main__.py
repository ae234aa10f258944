"""Time fastreg and its peers, and print Markdown tables.

Times are medians. An error is the largest difference from a trusted answer, relative to that
answer's largest value. The floor is the larger of bytes over measured bandwidth and flops over the
measured dgemm rate. The exit status is 1 if a case failed, if one of ours is past its bound of
error, or if one is slower than in the saved run.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from bench.cases import OURS, Case, area_names, cases_of
from bench.machine import describe, measure_machine
from bench.runner import FAILED, WRONG, run_cases
from bench.table import comparison_table, our_table, peer_table
from bench.targets import Result


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("area", nargs="?", choices=area_names(), help="default: all")
    add("rows", nargs="*", help="regular expressions; run the rows that match any, x for ×")
    add("--ours", action="store_true", help="leave out the peers")
    add("--list", action="store_true", help="only list the cases")
    add("--scale", type=float, default=1.0, help="share of the rows to generate, for a trial")
    add("--save", type=Path, metavar="FILE", help="write our times, as JSON")
    add("--compare", type=Path, metavar="FILE", help="check our times against a saved run")
    return parser


def select(area: str, patterns: list[str], with_peers: bool) -> list[Case]:
    """Return our rows that match, and the peers on their problems."""
    pattern = re.compile("|".join(patterns).replace("×", "x"))
    cases = list(cases_of(area))
    rows = [
        case
        for case in cases
        if case.entry.contestant == OURS and pattern.search(case.label.replace("×", "x"))
    ]
    contested = {case.problem.name for case in rows if with_peers}
    return rows + [
        case for case in cases if case.entry.contestant != OURS and case.problem.name in contested
    ]


def main() -> int:
    parser = make_parser()
    options = parser.parse_intermixed_args()
    areas = [options.area] if options.area else area_names()
    selected = {area: select(area, options.rows, not options.ours) for area in areas}
    if not any(selected.values()):
        parser.error("no row matches; see --list")
    if options.list:
        print(*(case.key for cases in selected.values() for case in cases), sep="\n")
        return 0
    saved = json.loads(options.compare.read_text()) if options.compare else None
    if saved and saved["scale"] != options.scale:
        parser.error(f"the saved run used --scale {saved['scale']}")

    machine = measure_machine()
    times, failed, slower = {}, False, False
    for area, cases in selected.items():
        outcomes = run_cases(area, cases, options.scale)
        note = "" if options.scale == 1 else f" ({options.scale:g} of the stated rows)"
        tables = our_table(cases, outcomes, machine), peer_table(cases, outcomes)
        print(f"## {area}{note}", *filter(None, tables), sep="\n\n", end="\n\n")
        failed |= FAILED in outcomes.values()
        for case in (case for case in cases if case.entry.contestant == OURS):
            if isinstance(outcome := outcomes[case.key], Result):
                times[f"{area}: {case.label}"] = outcome.seconds
            else:
                failed |= outcome.startswith(WRONG)
    description = describe(machine)
    print(description)

    if options.save:
        run = {"scale": options.scale, "machine": description, "seconds": times}
        options.save.write_text(json.dumps(run, indent=1))
    if saved:
        table, slower = comparison_table(saved["seconds"], times)
        print(f"\n{table}")
    return int(failed or slower)


sys.exit(main())
