"""What this machine has, and refusing work that cannot fit before any of it is done."""

import functools
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

MAX_COLUMNS = 5_000_000
MAX_SUMMARY_COLUMNS = 30_000
_CONTROL_GROUP = Path("/sys/fs/cgroup")
_SQUARE_MATRICES = 8  # alive at once while a fit is solved and its covariance formed


def _container_limit(name: str) -> list[int]:
    """Return the numbers in a control group's limit, or none if it has no such limit."""
    try:
        words = (_CONTROL_GROUP / name).read_text().split()
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


@functools.cache
def memory_size() -> float:
    """Return the bytes of memory that this machine or container has."""
    sizes = [math.inf, *_container_limit("memory.max")]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(sizes)


@functools.cache
def _core_quota() -> int:
    limit = _container_limit("cpu.max")
    return math.ceil(limit[0] / limit[1]) if len(limit) == 2 else sys.maxsize


def usable_cores() -> int:
    """Return the cores that this process may run on, within its container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return min(len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1, _core_quota())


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
        raise ValueError(
            f"The design has {n_columns:,} columns{detail}, which is too wide: fitting it needs "
            f"{needed / 1e9:,.1f} GB, and the limits are {MAX_SUMMARY_COLUMNS:,} columns and this "
            f"machine's {memory_size() / 1e9:,.1f} GB. Use fewer columns, or merge levels."
        )
