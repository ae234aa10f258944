"""scan, against a loop of `lm`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr


def study(n=700, width=9, seed=0):
    rng = np.random.default_rng(seed)
    G, C = rng.binomial(2, 0.05, (n, width)).astype(float), rng.normal(size=(n, 3)) + 50
    return G, G[:, 0] + C[:, 0] + rng.normal(size=n), C


def assert_is_a_loop(found, G, y, C, rtol=1e-9, **options):
    for j, x in enumerate(G.T):
        fit = fr.lm(np.c_[C, x], y, missing="drop", **options)
        assert_allclose(
            found.tidy().iloc[j], [*fit.tidy().iloc[-1], fit.nobs], rtol=rtol, atol=1e-300
        )


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(700, 9), (45, 300), (40_000, 2)])
@pytest.mark.filterwarnings("ignore::fastreg.RankWarning")
def test_gaps_weights_and_offsets(shape, intercept):
    G, y, C = study(*shape)
    rng = np.random.default_rng(1)
    G[rng.random(shape) < 0.05], y[:3], C[9, 1] = np.nan, np.nan, np.nan
    options = {
        "weights": rng.integers(0, 3, len(y)),
        "offset": C[:, 2] ** 2,
        "intercept": intercept,
    }
    assert_is_a_loop(fr.scan(G, y, C, **options), G, y, C, 1e-8, **options)


@pytest.mark.parametrize(
    "hold",
    [
        lambda G: G.astype("i1"),
        lambda G: np.asfortranarray(G, "f4"),
        np.ma.array,
        np.ndarray.tolist,
        sparse.csr_array,
        pd.DataFrame,
        pl.DataFrame,
    ],
)
@pytest.mark.parametrize("width", [1, 600])
def test_any_container(hold, width):
    G, y, C = study(300, width)
    assert_allclose(fr.scan(hold(G), y, C).tidy(), fr.scan(G, y, C, threads=1).tidy(), rtol=1e-9)


@pytest.mark.filterwarnings("ignore::fastreg.FitWarning")
def test_hard_columns():
    G, y, C = study()
    C[:, 2] = np.arange(700) < 10
    G[:, 1], G[:, 2], G[:, 3] = 0.1, C[:, 0] - C[:, 1], C[:, 0] + 1e-7 * G[:, 3]
    G[:, 4], G[:10, 5], G[:, 6] = y + 1e-7 * G[:, 4], np.nan, G[:, 6] + 1e9
    G[:40, 7], G[4:, 8] = np.nan, np.nan
    with pytest.warns(fr.RankWarning, match="No coefficient for x1, x2:"):
        found = fr.scan(G, y, C)
    assert_is_a_loop(found, G, y, C, 1e-6)


def test_named_columns_and_factors(tmp_path):
    G, y, _ = study()
    table = pd.DataFrame(G[:, :3], columns=[*"abc"]).assign(height=y, y=np.tile([*"fm"], 350))
    expected = fr.lm("height ~ y + b", table).tidy().loc["b"]
    found = fr.scan(table, "height", ["y"])
    found.save(tmp_path / "scan.json")
    aligned = fr.scan(table[[*"abc"]], table.height, table[["y"]][::-1])
    for own in found, aligned, fr.load(tmp_path / "scan.json"):
        assert_allclose(own.tidy().loc["b"][:-1], expected)
    assert repr(found).splitlines()[3].startswith("a ")


def test_refusals():
    G, y, C = study()
    with pytest.raises(ValueError, match="covariates has 5 rows"):
        fr.scan(G, y, C[:5])
    with pytest.raises(ValueError, match="y is constant"):
        fr.scan(G, 0 * y + 0.1, C)
    G[3, 2] = np.inf
    with pytest.raises(ValueError, match="'x2' is infinite in row 3"):
        fr.scan(G, y)
