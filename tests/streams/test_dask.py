import os
import pickle
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr
from fastreg.data.streams import cluster
from reference.streams import make_table


@pytest.fixture
def problem(rng):
    X = rng.standard_normal((2000, 5)) + np.linspace(0, 3, 2000)[:, None]
    return X, X @ np.arange(5) / 10 + rng.standard_normal(2000), rng.uniform(1, 2, 2000)


def test_arrays_in_any_blocks(problem):
    X, y, weights = problem
    blocks = da.from_array(X, ((300, 0, 1, 1699), (2, 3)))
    found = fr.lm(blocks, da.from_array(y, 170), weights=weights)
    expected = fr.lm(X, y, weights=weights)
    assert_allclose(found.stderr, expected.stderr)
    assert isinstance(found.residuals, da.Array)
    assert_allclose(found.residuals.compute(), expected.residuals, atol=1e-12)
    assert_allclose(found.predict(blocks).compute(), expected.predict(X))
    assert_allclose(fr.vif(blocks), fr.vif(X))
    assert str(found.check()) == str(expected.check())
    assert_allclose(fr.step(found).fitted, fr.step(expected).fitted)
    assert_allclose(fr.lm(blocks[:, 0], y).coef, fr.lm(X[:, 0], y).coef)


def test_arrays_of_unknown_lengths(problem):
    X, y, _ = problem
    X_blocks, y_blocks = da.from_array(X, (300, 5)), da.from_array(y, 300)
    chosen = X_blocks[:, 0] > 0
    found = fr.lasso(X_blocks[chosen], y_blocks[chosen], cv=5)
    assert_allclose(found.cv, fr.lasso(X[X[:, 0] > 0], y[X[:, 0] > 0], cv=5).cv, 1e-7)


def test_a_frame_with_series(rows):
    frame = dd.from_pandas(rows, npartitions=11)
    X, options = ["x", "z"], {"family": "binomial"}
    found = fr.glm(frame[X], frame.answer, weights=frame.exposure.round(), **options)
    expected = fr.glm(rows[X], rows.answer, weights=rows.exposure.round(), **options)
    assert repr(found) == repr(expected)
    assert_allclose(found.stderr, expected.stderr, 1e-7)
    assert_allclose(fr.lm(frame.x, frame.y).coef, fr.lm(rows.x, rows.y).coef)


def test_bad_arrays(problem):
    X, y, _ = problem
    blocks = da.from_array(X, 500)
    with pytest.raises(ValueError, match="y has 1,999 values but X has 2,000"):
        fr.lm(blocks, y[1:])
    with pytest.raises(TypeError, match="A formula needs named columns"):
        fr.lm("y ~ x", blocks)
    with pytest.raises(TypeError, match="fit a frame that holds the clusters"):
        fr.lm(blocks, y).robust("HC1", "x0")
    with pytest.raises(TypeError, match="Convert its blocks"):
        fr.lm(blocks.map_blocks(sparse.csr_matrix), y)
    y[1234] = np.nan
    with pytest.raises(ValueError, match=r"partition 2, whose row 0 is row 1,000.*in row 234"):
        fr.lm(blocks, y)
    assert fr.lm(blocks, y, missing="drop").n_dropped == 1


def traffic(n_rows, monkeypatch):
    """Return the most bytes that any task was sent, or gave back, in some fits."""
    import cloudpickle

    sizes, leaf = [], cluster._leaf

    def measured(job, *place):
        result = leaf(job, *place)
        sizes.extend([len(cloudpickle.dumps(job)), len(pickle.dumps(result))])
        return result

    with monkeypatch.context() as patch:
        patch.setattr(cluster, "_leaf", measured)
        frame = dd.from_pandas(make_table(n_rows), npartitions=4)
        fit = fr.lm("y ~ poly(x, 2) + gappy + g", frame, solver="qr")
        fr.cross_validate(fr.step(fit), 3)
        fit.influence().top()
        fit.robust("HC1", "site")
        fr.diagnostics.durbin_watson(fit)
        fr.lasso("y ~ x + g", frame, cv=3)
        fr.glm("answer ~ x + h", frame, family="binomial").robust()
    return max(sizes)


def test_traffic_does_not_grow_with_the_rows(monkeypatch):
    few, many = traffic(400, monkeypatch), traffic(100_000, monkeypatch)
    assert many < 1.05 * few < 30_000


def test_a_summary_is_of_the_size_of_its_products(rng, monkeypatch):
    sizes, branch = [], cluster._branch

    def measured(job, *children):
        sizes.extend(len(pickle.dumps(child)) for child in children)
        assert len(children) <= 8
        return branch(job, *children)

    monkeypatch.setattr(cluster, "_branch", measured)
    fr.lm(da.from_array(rng.standard_normal((20_000, 50)), (1000, 50)), rng.standard_normal(20_000))
    assert len(sizes) > 20  # some merges are of merges
    assert max(sizes) < 8 * 52 * 53 + 1000


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 60}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # or it wants a fixed port
    with (
        dask.config.set({"distributed.scheduler.http.routes": []}),
        LocalCluster(n_workers=2, threads_per_worker=1, scheduler_port=0, **options) as workers,
        Client(workers) as connected,
    ):
        yield connected


def test_on_worker_processes(client):
    table = make_table(24_000)
    frame, formula = (
        dd.from_pandas(table, npartitions=10).persist(),
        "y ~ poly(size, 2) + gappy + g",
    )
    found, expected = fr.lm(formula, frame, weights="w"), fr.lm(formula, table, weights="w")
    assert_allclose(found.stderr, expected.stderr)
    assert str(found.check()) == str(expected.check())
    assert_allclose(found.influence().rstudent, expected.influence().rstudent, atol=1e-10)
    assert_allclose(*(fr.cross_validate(fr.step(fit), 3).scores for fit in (found, expected)))
    assert_allclose(*(fr.ridge(formula, data, cv="loo").cv for data in (frame, table)))
    found, expected = (
        fr.glm("count ~ x + h + offset(log(exposure))", data, family="poisson")
        for data in (frame, table)
    )
    assert_allclose(found.robust().stderr, expected.robust().stderr, 1e-6)
    assert_allclose(*(fr.cross_validate(fit, 2).scores for fit in (found, expected)), 1e-6)
    assert_allclose(*(fit.robust("HC1", "site").stderr for fit in (found, expected)), 1e-6)
    with pytest.raises(TypeError, match="'g' holds text"):
        fr.lm("g ~ x", frame)


def test_a_worker_that_dies_during_a_fit(client, problem, tmp_path):
    X, y, _ = problem
    marker = str(tmp_path / "died")

    def dying(block, block_id=None):
        if block_id[0] == 13 and not Path(marker).exists():
            Path(marker).write_text(str(os.getpid()))
            os._exit(1)
        return block

    blocks = da.from_array(X, (100, 5)).map_blocks(dying, meta=X[:0])
    found = fr.lm(blocks, y)
    assert int(Path(marker).read_text()) != os.getpid()
    assert found.nobs == len(X)
    assert np.array_equal(found.coef, fr.lm(blocks, y).coef)
    assert_allclose(found.coef, fr.lm(X, y).coef)
