"""fastreg.jit, from Python and from compiled code, against the library's own fits."""

import pickle
import warnings

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from numba.core.runtime import _nrt_python, rtsys
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg import jit
from reference.exact import exact_fit
from reference.hard import DERIVED, HARD, polynomial, respond

SHAPES = [(8, 1), (100, 5), (700, 11), (20_000, 4)]
UPGRADE = "from fastreg.jit import linking; linking._RELEASE = 'later'"


def sample(rng, n=100, p=5):
    X = rng.standard_normal((n, p)) * rng.uniform(0.5, 20, p) + rng.uniform(-5, 5, p)
    return X, respond(rng, X, noise=2), rng.uniform(0.2, 3, n) * (np.arange(n) != 3)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(("n", "p"), SHAPES)
def test_each_function_gives_the_answer_of_the_library(rng, n, p, weighted, intercept):
    X, y, w = sample(rng, n, p)
    options = {"weights": w if weighted else None, "intercept": intercept}
    work = jit.workspace(n, p)
    work.fill(np.nan)
    fit, found = fr.lm(X, y, **options), jit.ols_summary(X, y, work=work, **options)
    for name, value in found._asdict().items():
        assert_allclose(value, getattr(fit, name), rtol=1e-10)
    assert_array_equal(jit.ols(X, y, **options), found.coef)
    cook = jit.cooks_distance(X, y, work=work, **options)
    assert_allclose(cook, fit.influence().cooks_distance, rtol=1e-7, atol=1e-15)
    for cv in 4, np.arange(n) % 3:
        rmse = fr.cross_validate(fit, cv).pooled["rmse"]
        assert_allclose(jit.kfold_mse(X, y, cv, work=work, **options), rmse**2, rtol=1e-9)
    if intercept and p > 1:
        assert_allclose(jit.vif(X, options["weights"], work=work), fit.vif()["vif"], rtol=1e-10)
    for standardize in True, False:
        path = fr.lasso(X, y, standardize=standardize, **options)
        for lam in 1e3, 0.7, 0.01, 1e-8, 0:
            found = jit.lasso(X, y, lam, standardize=standardize, work=work, **options)
            assert_allclose(found, path.at(lam).coef, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("n", [50, 3000])
@pytest.mark.parametrize("make", HARD)
def test_hard_designs_match_exact_arithmetic(rng, make, n):
    X, y, w = make(rng, n)
    exact, found = exact_fit(X, y, w), jit.ols_summary(X, y, w)
    assert_allclose(found.coef, exact.coef, rtol=1e-11)
    assert_allclose(found.stderr, exact.stderr, rtol=1e-9)
    assert_allclose(jit.lasso(X, y, 0.0, w), exact.coef, rtol=1e-9)


@pytest.mark.parametrize("n", [50, 20_000])
@pytest.mark.parametrize("make", DERIVED)
def test_a_derived_column_is_aliased(rng, make, n):
    derived = make(rng, n)
    X = np.c_[derived, rng.integers(0, 9, n).astype(derived.dtype)]
    y = respond(rng, X[:, [0, 1, 3]].astype(float))
    with warnings.catch_warnings(action="ignore", category=fr.FitWarning):
        fit = fr.lm(X, y)
        cook, vif = fit.influence().cooks_distance, fit.vif()["vif"]
    assert_allclose(jit.ols(X, y), fit.coef, rtol=1e-8)
    assert_allclose(jit.cooks_distance(X, y), cook, rtol=1e-5, atol=1e-12)
    assert_allclose(jit.vif(X), vif, rtol=1e-7)


def test_diagnostics_and_a_weak_lasso_keep_their_digits(rng):
    X, y, _ = polynomial(rng, 60)
    fit = fr.lm(X, y)
    assert_allclose(jit.cooks_distance(X, y), fit.influence().cooks_distance, rtol=1e-6)
    assert_allclose(jit.vif(X), fit.vif()["vif"], rtol=1e-7)
    assert_allclose(jit.kfold_mse(X, y), fr.cross_validate(fit).pooled["rmse"] ** 2, rtol=1e-7)
    for lam in 1e-3, 1e-6, 1e-9:
        assert_allclose(jit.lasso(X, y, lam), fr.lasso(X, y).at(lam).coef, rtol=1e-4)


@pytest.mark.parametrize("lam", [0.5, 1e-2, 1e-7])
def test_a_wide_lasso_with_copied_and_constant_columns_is_optimal(rng, lam):
    X, y, _ = sample(rng, 20, 40)
    X[:, 1], X[:, 2] = X[:, 0], 4.0
    coef = jit.lasso(X, y, lam, standardize=False)
    scores = X.T @ (y - coef[0] - X @ coef[1:]) / len(y)
    assert abs(scores).max() <= lam * 1.001
    assert_allclose(scores[coef[1:] != 0], lam * np.sign(coef[1:][coef[1:] != 0]), rtol=1e-3)


def test_degenerate_fits():
    x = np.arange(1.0, 9)
    y, z = np.array([2.0, 3, 7, 6, 11, 10, 15, 17]), np.array([3.0, 1, 4, 1, 5, 9, 2, 6])
    few = jit.ols_summary(np.c_[x, z, x * x][:3], y[:3])
    assert_allclose(few.coef, [-2, 2.2, 0.6, np.nan])
    assert np.isnan(few.stderr).all()
    flat = jit.ols_summary(x, np.full(8, 0.1))
    assert (flat.coef.tolist(), np.isnan(flat.r2)) == ([0.1, 0], True)
    assert jit.lasso(x, np.full(8, 0.1), 0.0).tolist() == [0.1, 0]
    assert_allclose(jit.cooks_distance(np.c_[x, x == 8], y)[6:], [0.328736, np.nan], rtol=1e-5)
    assert np.isnan(jit.cooks_distance(x, 0.1 * x + 0.3)).all()
    powers = np.arange(21.0)[:, None] ** np.arange(1, 6)
    assert not jit.ols_summary(powers, 1 + powers.sum(axis=1)).stderr.any()
    assert_allclose(jit.ols(np.empty((8, 0)), y), [y.mean()])


@numba.njit
def compiled_ols(X, y):
    return jit.ols(X, y)


def test_any_layout_and_dtype(rng):
    X, y = rng.integers(0, 100, (300, 3)), rng.integers(0, 100, 300)
    expected, frozen = fr.lm(X, y).coef, np.asfortranarray(X, np.float32)
    frozen.setflags(write=False)
    strided = np.repeat(X[::-1], 2, axis=1).astype(np.int16)[::-1, ::2]
    for matrix in frozen, strided:
        assert_allclose(compiled_ols(matrix, y), expected, rtol=1e-13)
    for matrix in frozen, strided, X.tolist(), X.astype(">f8"), X.astype(np.float16):
        assert_allclose(jit.ols(matrix, y[:, None]), expected, rtol=1e-13)
    with pytest.raises(TypingError, match="real numbers"):
        compiled_ols(X.astype(complex), y)
    with pytest.raises(ValueError, match="one value for each row"):
        compiled_ols(frozen, y[1:])


def test_a_loop_with_a_workspace_allocates_nothing(rng):
    @numba.njit
    def loop(X, y, w, work, lines, by_row):
        total = 0.0
        for _ in range(3):
            total += jit.ols_summary(X, y, w, out=lines, work=work).sigma
            total += jit.lasso(X, y, 0.1, standardize=False, out=lines[0], work=work)[1]
            total += jit.vif(X, out=lines[1, 1:], work=work)[0]
            total += jit.cooks_distance(X, y, out=by_row, work=work)[0]
            total += jit.kfold_mse(X, y, 5, work=work)
        return total

    arguments = *sample(rng), jit.workspace(100, 5), np.empty((2, 6)), np.empty(100)
    assert loop(*arguments) == loop.py_func(*arguments)
    _nrt_python.memsys_enable_stats()
    before = rtsys.get_allocation_stats().alloc
    loop(*arguments)
    assert rtsys.get_allocation_stats().alloc - before == len(arguments)  # numba wraps each
    _nrt_python.memsys_disable_stats()


def test_a_cached_parallel_caller_gets_nan_for_bad_input(tmp_path, run_python):
    (tmp_path / "caller.py").write_text(
        "import numba, numpy as np, fastreg as fr\n"
        "@numba.njit(parallel=True, cache=True)\n"
        "def fit_each(X, Y, n_lines, out):\n"
        "    for i in numba.prange(len(Y)):\n"
        "        fit = fr.jit.ols_summary(X, Y[i], out=np.empty((n_lines[i], 3)))\n"
        "        out[i] = fit.sigma\n"
    )
    program = f"""
        import sys, warnings
        sys.path.insert(0, {str(tmp_path)!r})
        warnings.simplefilter("error")
        from caller import *
        rng = np.random.default_rng(0)
        X, Y, out = rng.random((30, 2)), rng.random((40, 30)), np.zeros(40)
        expected, n_lines = np.array([fr.lm(X, y).sigma for y in Y]), np.full(40, 2)
        Y[[0, 25], 3] = expected[[0, 25, 5, 30]] = np.nan
        n_lines[[5, 30]] = 1, 3
        fit_each(X, Y, n_lines, out)
        print(np.allclose(out, expected, equal_nan=True), len(fit_each.stats.cache_hits))
    """
    look_again = "print(fit_each._cache.load_overload(*fit_each.signatures, fit_each.targetctx))"
    assert run_python(program) == "True 0"
    assert run_python(program, UPGRADE, look_again) == "True 1\nNone"


def test_an_upgrade_reaches_the_caller_of_a_cached_caller(tmp_path, run_python):
    (tmp_path / "caller.py").write_text(
        "import numba, numpy as np, fastreg as fr\n"
        "@numba.njit(cache=True)\n"
        "def near(): return fr.jit.ols(np.arange(3.0), np.ones(3))[0]\n"
        "@numba.njit(cache=True)\n"
        "def far(): return near()\n"
        "@numba.njit(cache=True)\n"
        "def room(): return fr.jit.workspace(9, 1)\n"
    )
    start = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from caller import *"
    report = "room(); print(far(), [len(f.stats.cache_hits) for f in (near, far, room)])"
    run_python(start, "near()")
    assert run_python(start, report) == "1.0 [1, 0, 0]"
    assert run_python(start, report) == "1.0 [0, 1, 1]"
    assert run_python(start, UPGRADE, report) == "1.0 [0, 0, 0]"


@pytest.mark.parametrize("cv", [2, 9, 32, 33, np.arange(300) % 4 * 2])
@pytest.mark.parametrize("kind", ["plain", "outlier", "rare", "near perfect", "weightless fold"])
def test_folds_that_products_cannot_score_are_refitted(rng, kind, cv):
    X, y, w = sample(rng, 300, 3)
    if kind == "outlier":
        X[50, 0], y[50] = 1e12, 3e12
    elif kind == "rare":
        X[:, 1] = np.arange(300) == 50
    elif kind == "near perfect":
        y = X @ [1, 2, 3] + 1e-5 * rng.standard_normal(300)
    elif kind == "weightless fold":
        w[::4] = 0
    with warnings.catch_warnings(action="ignore", category=fr.FitWarning):
        rmse = fr.cross_validate(fr.lm(X, y, weights=w), cv).pooled["rmse"]
    assert_allclose(jit.kfold_mse(X, y, cv, w), rmse**2, rtol=1e-8)


@pytest.mark.parametrize(("n", "p"), [(4, 1), (9, 2), (257, 7), (300, 98), (300, 99)])
def test_nothing_is_written_beyond_the_workspace(rng, n, p):
    X, y, w = (array[::-1] for array in sample(rng, n, p))
    length = len(jit.workspace(n, p))
    for start in range(1, 9):
        memory = np.full(length + 5000, 7.0)
        work = memory[start : start + length]
        assert jit.kfold_mse(X, y, min(n, 32), work=work) == jit.kfold_mse(X, y, min(n, 32))
        assert_array_equal(jit.lasso(X, y, 0.1, w, work=work), jit.lasso(X, y, 0.1, w))
        assert_array_equal(jit.cooks_distance(X, y, work=work), jit.cooks_distance(X, y))
        work.fill(7.0)
        assert (memory == 7).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200])
@pytest.mark.parametrize("place", range(3))
def test_bad_values_raise_and_spoil_the_output(rng, place, bad):
    arrays, out = sample(rng), np.zeros(6)
    arrays[place][70] = -1 if (place, bad) == (2, 1e200) else bad
    X, y, w = arrays
    for call in (
        lambda: jit.ols(X, y, w, out=out),
        lambda: jit.lasso(X, y, 0.1, w),
        lambda: jit.cooks_distance(X, y, w),
        lambda: jit.kfold_mse(X, y, 3, w),
        lambda: jit.vif(np.c_[X, y], w),
    ):
        with pytest.raises(ValueError, match="NaN, infinity, a negative weight"):
            call()
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: jit.ols(X[:0], y[:0]), "no rows"),
        (lambda X, y: jit.ols(X, X), "y must be a vector"),
        (lambda X, y: jit.ols(X, None), "y must be a vector"),
        (lambda X, y: jit.ols(X, y, y[1:]), "weights must be a vector"),
        (lambda X, y: jit.ols(X, y, 0 * y), "weights are zero"),
        (lambda X, y: jit.lasso(X, y, 1, 0 * y), "weights are zero"),
        (lambda X, y: jit.ols(X * 1e-170, y), "spread"),
        (lambda X, y: jit.ols(np.ma.masked_less(X, 0), y), "NaN"),
        (lambda X, y: jit.ols(X[None], y), "one or two dimensions"),
        (lambda X, y: jit.ols(X, y, out=np.empty(2)), "out must have"),
        (lambda X, y: jit.ols(X, y, out=np.empty(3, int)), "float64"),
        (lambda X, y: jit.ols_summary(X, y, out=np.empty((1, 3))), "two rows"),
        (lambda X, y: jit.ols(X, y, work=jit.workspace(60, 1)[:999]), "work is too small"),
        (lambda X, y: jit.ols(X, y, work=jit.workspace(60, 2)[::-1]), "work as workspace"),
        (lambda X, y: jit.cooks_distance(X, y, out=np.empty(3)), "out must have"),
        (lambda X, y: jit.vif(X[:, :0]), "must have columns"),
        (lambda X, y: jit.lasso(X, y, -1), "lam must be"),
        (lambda X, y: jit.lasso(X, y, np.nan), "lam must be"),
        (lambda X, y: jit.kfold_mse(X, y, 61), "cv must"),
        (lambda X, y: jit.kfold_mse(X, y, [0, 1]), "cv must"),
        (lambda X, y: jit.kfold_mse(X, y, np.ones(60, int)), "same fold"),
        (lambda X, y: jit.kfold_mse(X, y, y), "cv must"),
    ],
)
def test_bad_arguments_are_named(arrays, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*arrays)


def test_a_cache_that_names_the_stamp_of_an_earlier_layout_is_passed_over():
    with pytest.raises(OSError, match="another release"):  # at which numba compiles afresh
        pickle.loads(b"cfastreg.solvers.linking\nStamp\n(Vearlier\ntR.")
