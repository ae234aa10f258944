"""What this machine has, and refusing work that cannot fit before any of it is done."""

import functools
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath

if sys.platform != "win32":
    import resource

MAX_COLUMNS = 5_000_000
MAX_SUMMARY_COLUMNS = 30_000
_CONTROL_GROUP, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_SQUARE_MATRICES = 8  # alive at once while a fit is solved and its covariance formed


def _group_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, of this process's control group and each one above it."""
    with suppress(OSError):  # joblib and Dask read only the topmost group
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):  # version 2 names none
                continue
            group = PurePosixPath(path.lstrip("/"))
            for folder in group, *group.parents:  # a container sees its own group as the root
                with suppress(OSError, ValueError):  # as for "max"
                    files = (_CONTROL_GROUP / controllers / folder / name for name in names)
                    yield [int(word) for file in files for word in file.read_text().split()]


@functools.cache
def _installed_memory() -> float:
    limits = (
        *_group_limits("memory", "memory.max"),
        *_group_limits("memory", "memory.limit_in_bytes"),
    )
    sizes = [math.inf, *chain.from_iterable(limits)]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(sizes)


def memory_size() -> float:
    """Return the bytes of memory that this process may use: the machine's, or any lower limit."""
    own = -1 if sys.platform == "win32" else resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(_installed_memory(), own if own > 0 else math.inf)


@functools.cache
def _core_quota() -> int:
    limits = (
        *_group_limits("cpu", "cpu.max"),
        *_group_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    quotas = [limit[0] / limit[1] for limit in limits if len(limit) == 2 and min(limit) > 0]
    return math.ceil(min(quotas, default=sys.maxsize))


def usable_cores() -> int:
    """Return the cores that this process may run on, within any quota and thread variable."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = min(
        len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1, _core_quota()
    )
    for name in "OMP_NUM_THREADS", "NUMBA_NUM_THREADS":  # joblib and Dask set them in workers
        if (limit := os.environ.get(name, "").partition(",")[0].strip()).isdecimal():
            cores = min(cores, int(limit) or cores)
    return cores


def check_width(n_columns: int, detail: str) -> None:
    """Raise if a design has too many columns for any model. `detail` says where they are from."""
    if n_columns > MAX_COLUMNS:
        raise ValueError(
            f"The design has {n_columns:,} columns ({detail}), which is too wide: the limit is "
            f"{MAX_COLUMNS:,}. Use fewer columns, or merge levels."
        )


def check_summary_size(terms: Sequence[str], term_widths: Sequence[int]) -> None:
    """Raise if the square matrices of a design with these terms would not fit in memory."""
    n_columns = sum(term_widths)
    needed = _SQUARE_MATRICES * 8 * n_columns**2
    if n_columns > MAX_SUMMARY_COLUMNS or needed > memory_size():
        width, term = max(zip(term_widths, terms, strict=True))
        detail = f" ({term} has {width:,})" if width > 1 else ""
        advice = "Use fewer columns, or merge levels."
        if width > 1:
            factor = re.sub(r"(?:as\.)?factor\(([\w.]+)\)", r"\1", term)
            advice += f" lm and glm can absorb a factor instead, as in y ~ x | {factor}."
        raise ValueError(
            f"The design has {n_columns:,} columns{detail}, which is too wide: fitting it needs "
            f"{needed / 1e9:,.1f} GB, and the limits are {MAX_SUMMARY_COLUMNS:,} columns and this "
            f"machine's {memory_size() / 1e9:,.1f} GB. {advice}"
        )
