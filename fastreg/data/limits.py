"""Refusing work that cannot fit in memory, before any of it is done."""

import functools
import os
from pathlib import Path

MAX_COLUMNS = 30_000
_SQUARE_MATRICES = 8  # alive at once while a fit is solved and its covariance formed


@functools.cache
def memory_size() -> float:
    """Return the bytes of memory that this machine or container has."""
    sizes = [float("inf")]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        sizes.append(int(limit))
    return min(sizes)


def check_width(n_columns: int, detail: str = "") -> None:
    """Raise if a design of this many columns is too wide. `detail` says where they come from."""
    needed = _SQUARE_MATRICES * 8 * n_columns**2
    if n_columns > MAX_COLUMNS or needed > memory_size():
        raise ValueError(
            f"The design has {n_columns:,} columns{f' ({detail})' if detail else ''}, which is "
            f"too wide: fitting it needs {needed / 1e9:,.1f} GB, and the limits are "
            f"{MAX_COLUMNS:,} columns and this machine's {memory_size() / 1e9:,.1f} GB. "
            "Use fewer columns, or merge levels."
        )
