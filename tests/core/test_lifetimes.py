"""After the data has changed, a result is that of the old data, or else is refused."""

import pickle
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr


def data_of(width):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, width)) + 2
    offset = rng.normal(size=80) / 4
    y = rng.poisson(np.exp(X[:, 0] - 1 + offset)).astype(float)
    return {"X": X, "y": y, "offset": offset, "weights": rng.uniform(1, 2, 80)}


def fitted_by(function, **options):
    return lambda X, y, **vectors: function(X, y, **vectors, **options)


def by_formula(X, y, offset, weights):
    table = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": y, "o": offset, "w": weights}
    return fr.glm("I(y + 1) ~ a + b + c + offset(o)", table, family="poisson", weights="w")


def one_of(make):
    return lambda *data, **vectors: (path := make(*data, **vectors)).at(path.lambdas[20])


MODELS = {
    "lm": (3, fr.lm),
    "glm": (3, fitted_by(fr.glm, family="poisson")),
    "glm by formula": (3, by_formula),
    "subset": (3, lambda *data, **vectors: fr.subsets(*data, **vectors).select()),
    "tall lasso": (3, fr.lasso),
    "wide lasso": (300, fr.lasso),
    "wide ridge": (300, one_of(fr.ridge)),
    "tall Poisson path": (3, fitted_by(fr.lasso, family="poisson")),
    "wide Poisson path": (300, fitted_by(fr.lasso, family="poisson")),
    "wide Poisson fit": (300, one_of(fitted_by(fr.lasso, family="poisson"))),
    "tree": (3, fr.tree),
    "model tree": (3, fr.model_tree),
    "groups": (3, fitted_by(fr.lm_by, by=np.arange(80) % 2)),
    "windows": (3, fitted_by(fr.lm_rolling, window=30)),
}
RESULTS = [
    *(
        lambda fit, name=name: getattr(fit, name)
        for name in ("fitted", "residuals", "response", "df")
    ),
    lambda fit: fit.at(0.0123).coef,
    lambda fit: fit.drop1(),
    lambda fit: fit.update(". ~ .").coef,
    lambda fit: fit.robust().stderr,
    lambda fit: fit.influence().cooks_distance,
    lambda fit: fr.step(fit).coef,
    lambda fit: fr.cross_validate(fit, cv=2).pooled,
]
CHANGES = {
    "centred": lambda data: np.subtract(data["X"], data["X"].mean(axis=0), out=data["X"]),
    "sign of the last column": lambda data: np.negative(data["X"][:, -1], out=data["X"][:, -1]),
    "y": lambda data: data["y"].__setitem__(3, 9.0),
    "offset": lambda data: np.multiply(data["offset"], 5, out=data["offset"]),
    "weights": lambda data: data["weights"].__setitem__(3, 9.0),
}


def attempts(fit):
    for result in RESULTS:
        try:
            yield np.asarray(result(fit), float)
        except (AttributeError, TypeError):  # the model has no such result
            yield None


@pytest.mark.parametrize("name", MODELS)
def test_old_and_new_data_are_never_mixed(name):
    width, make = MODELS[name]
    expected = list(attempts(make(**data_of(width))))
    for change in CHANGES.values():
        for result, right in zip(RESULTS, expected, strict=True):
            if right is not None:
                fit = make(**(data := data_of(width)))
                change(data)
                try:
                    assert_allclose(result(fit), right, rtol=1e-7, atol=1e-9)
                except ValueError as error:
                    assert "has changed" in str(error)  # noqa: PT017


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", [name for name in MODELS if name != "glm by formula"])
def test_saving_needs_no_rows_and_restoring_needs_the_same(name, change, tmp_path):
    (width, make), path = MODELS[name], tmp_path / "fit.json"
    fit, by = (
        make(**(data := data_of(width))),
        {"by": np.arange(80) % 2} if name == "groups" else {},
    )
    new = {"new": data_of(width)["X"], "offset": np.zeros(80), **by}
    expected = fit.predict(**new)
    CHANGES[change](data)
    fit.save(path)
    for kept in fr.load(path), pickle.loads(pickle.dumps(fit)):
        assert_allclose(kept.predict(**new), expected)
        same = data_of(width)
        kept.with_data(np.asfortranarray(same.pop("X")), **same, **by)
        if (name, change) != ("subset", "sign of the last column"):  # which it does not use
            with pytest.raises(ValueError, match="not the rows"):
                kept.with_data(
                    data["X"], data["y"], offset=data["offset"], weights=data["weights"], **by
                )


@pytest.mark.parametrize("layout", [sparse.csc_array, sparse.csr_array])
def test_a_sparse_path_has_the_checksum_of_its_passes(layout, rng):
    X = layout(sparse.random_array((60, 400), density=0.05, random_state=rng))
    path = fr.lasso(X, y := rng.normal(size=60), weights=(weights := rng.random(60)))
    fit = path.at(path.lambdas[30])
    assert_allclose(fit.fitted, fit.predict(X))
    for same in X.tocsc(), X.tocsr(), X.toarray():
        pickle.loads(pickle.dumps(path)).with_data(same, y, weights=weights)
    X.data[7] *= -1
    with pytest.raises(ValueError, match="has changed"):
        path.at(0.0123)


LOSSES = {
    "a shorter file": """
        np.save(name, X); X = np.load(name, mmap_mode="r")
        def lose(): np.save(name, np.zeros(3))
    """,
    "a frame on a shorter file": """
        import pandas as pd
        np.save(name, X); X = pd.DataFrame(np.load(name, mmap_mode="r"), copy=False)
        def lose(): np.save(name, np.zeros(3))
    """,
    "closed shared memory": """
        from multiprocessing.shared_memory import SharedMemory
        memory, values = SharedMemory(create=True, size=X.nbytes), X
        X = np.ndarray(X.shape, buffer=memory.buf); X[:] = values
        def lose(): memory.unlink(); memory.close()
    """,
    "Arrow's map of a shorter file": """
        import pyarrow as pa, pyarrow.feather as feather
        table = pa.table(list(X.T), names=list("abc"))
        feather.write_feather(table, name, "uncompressed", chunksize=9999)
        X = pa.ipc.open_file(pa.memory_map(name)).read_all()
        def lose(): open(name, "wb").close()
    """,
}


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot shrink there")
@pytest.mark.parametrize("loss", LOSSES)
def test_memory_that_has_gone_is_an_error_and_no_crash(loss, run_python, tmp_path):
    start = f"""
        import numpy as np, pickle, fastreg as fr
        name, rng = {str(tmp_path / "X.npy")!r}, np.random.default_rng(0)
        X, y = rng.normal(size=(30000, 3)), rng.poisson(2, 30000)
    """
    ask = """
        fits = [fr.lm(X, y), fr.glm(X, y, family="poisson"), fr.tree(X, y), fr.lm(X, np.c_[y, -y])]
        fits += [fr.lasso(X, y, family="poisson").at(0.01), fr.lm_by(X, y, by=y > 1)]
        influence = fits[0].influence()
        lose()
        asks = [lambda fit=fit: fit.residuals for fit in fits]
        for ask in *asks, fits[0].summary, fits[1].anova, lambda: influence.leverage:
            try:
                ask()
            except ValueError as error:
                print("memory map" in str(error))
        pickle.dumps(fits)
    """
    assert run_python(start, LOSSES[loss], ask).split() == ["True"] * 9


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal")
@pytest.mark.parametrize(
    "call", ["lm_rolling(X, y, window=1000)", "lm_by(X, y, by=np.arange(len(y)) % 3)"]
)
def test_ctrl_c_is_heard_between_wide_fits(call):
    program = f"""if True:
        import signal, numpy as np, fastreg as fr
        signal.signal(signal.SIGINT, signal.default_int_handler)
        X, y = np.split(np.random.default_rng(0).normal(size=(3000, 501)), [500], axis=1)
        X, y, wide = X[:, :3], y[:, 0], X
        fr.{call}
        X = wide
        print(flush=True)
        while True:
            fr.{call}
    """
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **options) as child:
        try:
            child.stdout.readline()
            time.sleep(1)
            child.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in child.communicate(timeout=20)[1]
        finally:
            child.kill()


@pytest.mark.parametrize("n_groups", [2, 40])
def test_groups_never_hold_every_dummy_of_every_row(rng, n_groups):
    table = pd.DataFrame(
        {"y": rng.normal(size=200_000), "g": pd.Categorical(rng.integers(0, 200, 200_000))}
    )
    by = np.arange(200_000) % n_groups
    fr.lm_by("y ~ g", table, by=by)
    tracemalloc.start()
    fits = fr.lm_by("y ~ g", table, by=by)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # a third of those dummies
    assert_allclose(fits.coef[-1], fr.lm("y ~ g", table[by == n_groups - 1]).coef)


def test_windows_and_repeats_past_their_limits_are_refused_at_once(monkeypatch, rng):
    monkeypatch.setattr("fastreg.linear.sliding.memory_size", lambda: 2e9)
    with pytest.raises(ValueError, match="Windows of 600 columns"):
        fr.lm_rolling(np.broadcast_to(rng.random(600), (60000, 600)), np.ones(60000), window=1000)
    with pytest.raises(ValueError, match="limit is 20,000"):
        fr.cross_validate(fr.lm(*rng.random((2, 50))), repeats=10**8)


@pytest.mark.parametrize("make", [fr.tree, fitted_by(fr.lasso, family="poisson")])
def test_the_sign_of_zero_or_nan_is_no_change(make, rng):
    X, y = rng.normal(size=(90, 3)).round(), rng.poisson(2, 90)
    X[7, 1] = -np.nan
    fit = pickle.loads(pickle.dumps(make(X, y, missing="drop")))
    fit.with_data(np.where(np.isnan(X), np.nan, X + 0.0), y)
