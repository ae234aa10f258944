"""The vocabulary in which an area declares its cases."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bench import areas
from bench.targets import Target

OURS = "fastreg"
PEER_BOUND = 0.25  # a peer may stop as early as it likes, unless its answer is another one

# Does the untimed work on a problem's data (imports, layout), and returns the function to time.
# That function returns the answer, with lazy results forced. A missing import means "absent".
Prepare = Callable[[Any], Callable[[], Any]]


@dataclass(frozen=True)
class Entry:
    """One way to solve a problem. Each of ours is a row; of a peer's, the fastest counts."""

    contestant: str  # entries of one contestant share a process
    variant: str
    prepare: Prepare
    targets: Sequence[Target] = ()
    once: bool = False  # slow: repeated only if it takes under a few seconds
    python_variable: str | None = None  # names the environment variable with another interpreter


def ours(variant: str, prepare: Prepare, *targets: Target, once: bool = False) -> Entry:
    return Entry(OURS, variant, prepare, targets, once)


def relative_error(data: Any, answer: np.ndarray, trusted: np.ndarray) -> float:
    return float(np.abs(answer - trusted).max() / (np.abs(trusted).max() or 1))


class Work(NamedTuple):
    """The least that any solver must do."""

    bytes_read: float
    flops: float


@dataclass(frozen=True)
class Problem:
    """Seeded data, the right answer, and everyone who competes on it."""

    name: str
    make: Callable[[float], Any]  # takes the share of the full size to generate
    trusted: Callable[[Any], np.ndarray] | None  # None if the answers cannot be compared
    entries: Sequence[Entry]
    work: Callable[[Any], Work] | None = None  # without it, no floor or memory is shown
    error: Callable[[Any, np.ndarray, np.ndarray], float] = relative_error
    bound: float | None = 1e-6  # of our error; None where the error is no distance from a truth
    seconds: float = 0.6  # for which each entry is repeated


class Case(NamedTuple):
    problem: Problem
    entry: Entry

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.problem.name, self.entry.variant)))

    @property
    def key(self) -> str:
        return f"{self.entry.contestant}: {self.label}"

    def is_wrong(self, error: float | None) -> bool:
        if error is None or self.problem.bound is None:
            return False
        return not error <= (self.problem.bound if self.entry.contestant == OURS else PEER_BOUND)


def area_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(areas.__path__)]


def cases_of(area: str) -> Iterator[Case]:
    for problem in importlib.import_module(f"{areas.__name__}.{area}").PROBLEMS:
        for entry in problem.entries:
            yield Case(problem, entry)
