"""Measurements, and the goals that they are held to."""

from collections.abc import Callable, Mapping
from typing import NamedTuple


class Result(NamedTuple):
    seconds: float
    error: float | None
    extra_bytes: int | None
    bytes_read: float | None
    flops: float | None


class Standing(NamedTuple):
    """One of our results, with all that a target may compare it to."""

    result: Result
    peers: Mapping[str, Result]  # on the same problem, by contestant
    ours: Mapping[str, Result]  # by row label
    floor: float | None
    cores: int


class Verdict(NamedTuple):
    goal: str
    measured: str = "not measured"
    met: bool | None = None


Target = Callable[[Standing], Verdict]


def _at_most(goal: str, limit: float, value: float | None, unit: float | None) -> Verdict:
    if value is None or not unit:
        return Verdict(goal)
    return Verdict(goal, f"{value / unit:.2f}×", value <= limit * unit)


def faster(factor: float, *names: str, called: str | None = None) -> Target:
    """At least `factor` times as fast as the fastest of the named peers, or of all."""
    goal = f"{factor:g}× {called or ' and '.join(names) or 'every peer'}"

    def judge(standing: Standing) -> Verdict:
        peers = standing.peers
        times = [peers[name].seconds for name in names or peers if name in peers]
        if not times:
            return Verdict(goal)
        ratio = min(times) / standing.result.seconds
        return Verdict(goal, f"{ratio:.2f}×", ratio >= factor)

    return judge


def within(factor: float, label: str, *, called: str) -> Target:
    """At most `factor` times the time of another row of ours."""

    def judge(standing: Standing) -> Verdict:
        base = standing.ours.get(label)
        goal = f"within {factor:g}× of {called}"
        return _at_most(goal, factor, standing.result.seconds, base and base.seconds)

    return judge


def near_peer(factor: float, name: str) -> Target:
    """At most `factor` times the time of a peer that does less."""

    def judge(standing: Standing) -> Verdict:
        peer, goal = standing.peers.get(name), f"within {factor:g}× of {name}"
        return _at_most(goal, factor, standing.result.seconds, peer and peer.seconds)

    return judge


def near_floor(factor: float) -> Target:
    goal = f"within {factor:g}× of the floor"
    return lambda standing: _at_most(goal, factor, standing.result.seconds, standing.floor)


def under_seconds(limit: float) -> Target:
    def judge(standing: Standing) -> Verdict:
        seconds = standing.result.seconds
        return Verdict(f"under {limit:g} s", f"{seconds:.1f} s", seconds < limit)

    return judge


def lean(share: float, bytes_per_thread: float = 0) -> Target:
    """Extra memory under `share` of the input, plus an allowance for each thread."""

    def judge(standing: Standing) -> Verdict:
        result = standing.result
        limit = share * result.bytes_read + standing.cores * bytes_per_thread
        goal = f"memory under {limit / 1e6:,.0f} MB"
        if result.extra_bytes is None:
            return Verdict(goal)
        return Verdict(goal, f"{result.extra_bytes / 1e6:,.0f} MB", result.extra_bytes < limit)

    return judge
