"""Fits among threads, forks, signals and interpreter shutdown."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info

import fastreg as fr

posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")

# Large enough to use threads.
PRELUDE = """
    import atexit, os, signal, sys, threading
    import numpy as np
    import fastreg as fr

    rng = np.random.default_rng(0)
    X, y = rng.random((300_000, 8)), rng.random(300_000)

    def fits_correctly(solver="auto"):
        coef = fr.lm(X, y, threads=2, solver=solver).coef
        residuals = y - coef[0] - np.einsum("ij,j", X, coef[1:])
        return bool(np.abs(np.einsum("i,ij", residuals, X)).max() < 1e-6)
"""


def test_many_threads_fit_at_once(rng):
    def answer(job):
        inputs, solver = job
        fit = fr.lm(*inputs, solver=solver, threads=2)
        return np.r_[fit.coef, fit.stderr, fit.residuals[-5:]]

    jobs = []
    for n, p in (40, 2), (200_000, 5), (20_000, 60):
        X, y = rng.random((n, p)), rng.random(n)
        data = {"y": y, "x": X[:, 0], "g": X[:, 1] > 0.5}
        jobs += [((X, y), "auto"), ((X, y), "qr"), (("y ~ poly(x, 2) * g", data), "auto")]
    expected = [answer(job) for job in jobs]
    pools_before = threadpool_info()
    with ThreadPoolExecutor(8) as pool:
        for actual, serial in zip(pool.map(answer, jobs * 4), expected * 4, strict=True):
            assert_array_equal(actual, serial)
    assert threadpool_info() == pools_before


def test_many_threads_share_one_fit(rng):
    X, y = rng.random((200_000, 3)), rng.random(200_000)
    shared, expected = fr.lm(X, y), fr.lm(X, y).residuals
    with ThreadPoolExecutor(8) as pool:
        for residuals in pool.map(lambda _: shared.residuals, range(8)):
            assert_array_equal(residuals, expected)


@posix_only
def test_a_child_fits_after_forking_from_a_busy_parent(run_python):
    program = """
        def keep_fitting():
            while not finished.is_set():
                fits_correctly("qr")

        assert fits_correctly()
        finished = threading.Event()
        threading.Thread(target=keep_fitting).start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(120)  # a deadlocked child must not outlive the test
                os._exit(0 if fits_correctly() and fits_correctly("qr") else 1)
            print(os.waitpid(child, 0)[1])
        finished.set()
    """
    assert run_python(PRELUDE, program).split() == ["0"] * 5


@pytest.mark.parametrize("before", ["pass", "fits_correctly()"])
def test_fits_after_the_main_thread_has_ended(run_python, before):
    program = """
        def fit_late():
            threading.main_thread().join()
            print(fits_correctly())

        threading.Thread(target=fit_late).start()
        atexit.register(lambda: print(fits_correctly()))
    """
    assert run_python(PRELUDE, before, program).split() == ["True", "True"]


@posix_only
@pytest.mark.parametrize(("threads", "solver"), [(1, "auto"), (2, "auto"), (2, "qr")])
def test_ctrl_c_stops_a_long_fit(run_python, threads, solver):
    program = f"""
        from numpy.lib.stride_tricks import sliding_window_view

        # Overlapping rows take no memory, and many minutes to fit.
        series = rng.random(20_000_000, dtype=np.float32)
        endless = sliding_window_view(series, 2000)
        assert fits_correctly({solver!r})

        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(60)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            fr.lm(endless, series[: len(endless)], threads={threads}, solver={solver!r})
        except KeyboardInterrupt:
            print("stopped", fits_correctly())
    """
    assert run_python(PRELUDE, program) == "stopped True"


def test_importing_loads_no_heavy_library(run_python):
    program = """
        import sys, fastreg
        heavy = "pandas matplotlib tqdm scipy.sparse scipy.linalg scipy.special scipy.stats"
        print(sorted(set(heavy.split()) & set(sys.modules)))
    """
    assert run_python(program) == "[]"


def test_arrays_need_no_library_of_frames(run_python):
    program = """
        fit = fr.lm(X, y, weights=y)
        fit.conf_int(), fit.pvalue, fit.residuals, fit.predict(X[:3]), str(fit.robust().summary())
        print(sorted({"pandas", "polars", "pyarrow"} & set(sys.modules)))
    """
    assert run_python(PRELUDE, program) == "[]"


@posix_only
def test_a_child_fits_after_forking_during_the_first_imports(run_python):
    program = """
        import time

        def fit():
            return str(fr.lm("y ~ x + g", {"y": y, "x": X[:, 0], "g": y > 0.5}).summary())

        fr.lm(X, y)
        (thread := threading.Thread(target=fit)).start()
        while "pandas" not in sys.modules and thread.is_alive():
            time.sleep(0.001)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if fit() else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(PRELUDE, program) == "0"


def test_validation_leaves_the_warnings_of_other_threads_alone(table):
    def note_filters(x):
        calls.append(list(warnings.filters))
        return x

    calls = []
    with warnings.catch_warnings(action="ignore", category=fr.FitWarning):
        fit = fr.glm("I(x > 0) ~ f(x) + z", table, family="binomial", functions={"f": note_filters})
        fr.cross_validate(fr.step(fit), cv=3)
        assert all(filters == warnings.filters for filters in calls)


def test_disabling_the_compiler_is_explained(run_python):
    program = """
        import os
        os.environ["NUMBA_DISABLE_JIT"] = "1"
        try:
            import fastreg
        except ImportError as error:
            print(error)
    """
    assert "NUMBA_DISABLE_JIT" in run_python(program)
