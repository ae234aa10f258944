"""Outcomes as Markdown tables."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from bench.cases import OURS, Case
from bench.machine import Machine
from bench.runner import Outcome
from bench.targets import Result, Standing

SLOWDOWN = 1.25  # beyond the noise of a shared machine
MET = {True: "yes", False: "**no**", None: "?"}


def time_text(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def _error_and_memory(result: Result) -> list[str]:
    memory = "" if result.extra_bytes is None else f"{result.extra_bytes / 1e6:,.0f} MB"
    return ["" if result.error is None else f"{result.error:.0e}", memory]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    padded = ([*cells, *[""] * (len(header) - len(cells))] for cells in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def _best_of_each_peer(cases: Sequence[Case], outcomes: Mapping[str, Outcome]) -> list[Case]:
    variants = defaultdict(list)
    for case in cases:
        if case.entry.contestant != OURS:
            variants[case.problem.name, case.entry.contestant].append(case)
    return [
        min(group, key=lambda case: getattr(outcomes[case.key], "seconds", float("inf")))
        for group in variants.values()
    ]


def _our_row(label: str, standing: Standing, targets) -> list[str]:
    result, peers = standing.result, standing.peers
    rival = ["", ""]
    if peers:
        name = min(peers, key=lambda name: peers[name].seconds)
        seconds = peers[name].seconds
        rival = [f"{name}, {time_text(seconds)}", f"{seconds / result.seconds:.2f}×"]
    verdicts = [target(standing) for target in targets]
    return [
        label,
        time_text(result.seconds),
        *rival,
        "; ".join(f"{verdict.goal} ({verdict.measured})" for verdict in verdicts),
        "; ".join(MET[verdict.met] for verdict in verdicts),
        *_error_and_memory(result),
        time_text(standing.floor),
    ]


def our_table(cases: Sequence[Case], outcomes: Mapping[str, Outcome], machine: Machine) -> str:
    measured = [case for case in cases if isinstance(outcomes[case.key], Result)]
    ours = {case.label: outcomes[case.key] for case in measured if case.entry.contestant == OURS}
    peers = defaultdict(dict)
    for case in _best_of_each_peer(measured, outcomes):
        peers[case.problem.name][case.entry.contestant] = outcomes[case.key]
    rows = []
    for case in cases:
        if case.entry.contestant != OURS:
            continue
        result = outcomes[case.key]
        if not isinstance(result, Result):
            rows.append([case.label, result])
            continue
        floor = result.bytes_read and machine.floor(result.bytes_read, result.flops)
        standing = Standing(result, peers[case.problem.name], ours, floor, machine.cores)
        rows.append(_our_row(case.label, standing, case.entry.targets))
    header = ["Work", OURS, "Fastest peer", "Speed-up", "Target (measured)", "Met"]
    return markdown([*header, "Error", "Extra memory", "Floor"], rows)


def peer_table(cases: Sequence[Case], outcomes: Mapping[str, Outcome]) -> str:
    rows = []
    for case in _best_of_each_peer(cases, outcomes):
        result = outcomes[case.key]
        cells = [result]
        if isinstance(result, Result):
            cells = [time_text(result.seconds), *_error_and_memory(result)]
        rows.append([case.problem.name, case.entry.contestant, case.entry.variant, *cells])
    header = ["Work", "Peer", "Best setting", "Time", "Error", "Extra memory"]
    return markdown(header, rows) if rows else ""


def comparison_table(before: Mapping[str, float], now: Mapping[str, float]) -> tuple[str, bool]:
    """Return our times beside those of a saved run, and whether any has slowed down."""
    ratios = {label: now[label] / before[label] for label in now if label in before}
    rows = [
        [
            label,
            time_text(before[label]),
            time_text(now[label]),
            f"{ratio:.2f}×",
            MET[ratio <= SLOWDOWN],
        ]
        for label, ratio in ratios.items()
    ]
    table = markdown(["Work", "Saved", "Now", "Ratio", f"Within {SLOWDOWN}×"], rows)
    return table, any(ratio > SLOWDOWN for ratio in ratios.values())
