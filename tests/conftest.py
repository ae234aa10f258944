import importlib.util
import os
import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

# numba reads this when it is first imported.
if not (importlib.util.find_spec("cupy") and importlib.import_module("cupy").cuda.is_available()):
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"

# No deadline: whichever example comes first may compile the kernels.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def is_the_quick_run(config):
    return config.args_source == config.ArgsSource.TESTPATHS and not config.option.markexpr


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """A run of the whole suite uses a few processes, unless told otherwise."""
    is_worker, option = hasattr(config, "workerinput"), config.option
    is_whole = config.args_source == config.ArgsSource.TESTPATHS
    if is_whole and not is_worker and getattr(option, "numprocesses", 0) is None:
        option.numprocesses, option.maxprocesses, option.dist = "auto", 4, "worksteal"
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker("slow")
    if is_the_quick_run(config):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture
def rng():
    return np.random.default_rng(2718)


@pytest.fixture
def table(rng):
    """Sixty rows: numbers `x` and `z`, weights `w`, a factor `g`, clusters `site`, and `y`."""
    x, z, noise = rng.standard_normal((3, 60))
    level = rng.permutation(60) % 3
    return pd.DataFrame(
        {
            "y": 1 + 2 * x - z + level + noise,
            "x": x,
            "z": z,
            "w": rng.uniform(0.5, 3, 60),
            "g": np.array(["a", "b", "c"])[level],
            "site": rng.permutation(60) % 7,
        }
    )


@pytest.fixture
def arrays(table):
    """The table's `x` and `z` as a matrix, and its `y`; both may be changed."""
    return table[["x", "z"]].to_numpy(copy=True), table["y"].to_numpy(copy=True)


@pytest.fixture
def run_python():
    """Run a program in a new interpreter, which shares our compile cache, and return its output."""

    def run(*pieces: str) -> str:
        program = "\n".join(map(textwrap.dedent, pieces))
        done = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done.stdout.strip()

    return run
