"""What the hardware can do, and which software ran on it."""

import os
import platform
import re
import shutil
import subprocess
import timeit
import tomllib
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cpuinfo import get_cpu_info
from threadpoolctl import threadpool_info


class Machine(NamedTuple):
    cores: int
    bytes_per_second: float
    flops_per_second: float

    def floor(self, bytes_read: float, flops: float) -> float:
        return max(bytes_read / self.bytes_per_second, flops / self.flops_per_second)


def measure_machine() -> Machine:
    def best(run) -> float:
        return min(timeit.repeat(run, number=1, repeat=5))

    beyond_cache = np.ones(100_000_000)
    square = beyond_cache[: 2000**2].reshape(2000, 2000)
    product = np.empty_like(square)
    return Machine(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        beyond_cache.nbytes / best(lambda: beyond_cache @ beyond_cache),
        2 * len(square) ** 3 / best(lambda: np.matmul(square, square, out=product)),
    )


def describe(machine: Machine) -> str:
    blas = ", ".join(
        f"{pool['internal_api']} {pool['version']}, {pool.get('architecture')} kernel, "
        f"{pool['num_threads']} threads"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    )
    return (
        f"- Hardware: {get_cpu_info().get('brand_raw', platform.machine())}, "
        f"{machine.cores} cores; reads {machine.bytes_per_second / 1e9:.0f} GB/s, "
        f"dgemm {machine.flops_per_second / 1e9:.0f} GFLOP/s\n"
        f"- NumPy's BLAS: {blas}\n"
        f"- Versions: {', '.join(_versions())}"
    )


def _versions():
    yield f"Python {platform.python_version()}"
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    yield f"fastreg {project['version']}"
    for requirement in project["dependencies"] + project["optional-dependencies"]["bench"]:
        name = re.match(r"[\w.-]+", requirement)[0]
        try:
            yield f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            yield f"{name} absent"
    if shutil.which("Rscript"):
        reply = subprocess.run(
            ["Rscript", "-e", "cat(format(getRversion()))"],
            env=os.environ | {"OPENBLAS_VERBOSE": "2"},
            capture_output=True,
            text=True,
        )
        kernel = re.search(r"Core: (\w+)", reply.stderr)
        yield f"R {reply.stdout}" + (f" (openblas, {kernel[1]} kernel)" if kernel else "")
