"""A fit says nothing of a level that its rows lack, or of rows that come later."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from reference.many import quietly


@pytest.fixture(params=["side by side", "alone"])
def route(request, monkeypatch):
    if request.param == "alone":
        monkeypatch.setattr("fastreg.linear.batched._LONGEST_CALL", 0)


@pytest.fixture
def stores(rng):
    """The second store has every level, the first has no a, and the third no c."""
    table = pd.DataFrame(
        {"g": list("abc") * 120, "h": list("uv") * 180, "s": np.arange(360) // 120}
    )
    table["x"], table["w"] = rng.normal(100, 1, 360), rng.uniform(1, 2, 360)
    table["y"] = table.g.map({"a": 0, "b": 10, "c": 30}) + table.x + rng.normal(size=360)
    return table[~(table.s.astype(str) + table.g).isin(["0a", "2c"])]


@pytest.mark.parametrize(
    ("right", "lost"),
    [
        ("x + g", ["Intercept", "g[T.b]", "g[T.c]"]),
        ("h + g + x", ["Intercept", "g[T.b]", "g[T.c]"]),
        ("0 + g + x", ["g[a]"]),
        ("h + x * g", ["Intercept", "x", "g[T.b]", "g[T.c]", "x:g[T.b]", "x:g[T.c]"]),
    ],
)
@pytest.mark.parametrize("shuffled", [False, True])
def test_contrasts_keep_their_meaning(stores, route, right, lost, shuffled, tmp_path):
    stores = stores.sample(frac=1, random_state=0) if shuffled else stores
    with pytest.warns(fr.RankWarning, match="absent level"):
        fits = fr.lm_by(f"y ~ {right}", stores, by="s", weights="w")
    fits.save(tmp_path / "fits.json")
    for kept in fits, fr.load(tmp_path / "fits.json").with_data(stores):
        assert kept.to_frame().columns[np.isnan(kept.coef[0])].tolist() == lost
        for store, rows in stores.groupby("s"):
            own = fr.lm(f"y ~ {right}", rows, weights="w")
            known = ~np.isnan(kept.coef[store])
            assert_allclose(
                kept.to_frame().iloc[store][known], own.tidy().estimate[np.array(kept.names)[known]]
            )
            assert_allclose([kept.sigma[store], kept.r2[store]], [own.sigma, own.r2])
            assert_allclose(kept.predict(rows), own.fitted)
        new = {"s": [0, 0, 1, 2, 2], "g": list("abaca"), "h": "u", "x": 100}
        assert np.isnan(kept.predict(new)).tolist() == [True, False, False, True, False]


def test_windows_do_the_same(stores):
    fits = quietly(fr.lm_rolling, "y ~ x + g", stores, window=40)
    assert np.isnan(fits.coef[60]).tolist() == [True, False, True, True]
    assert_allclose(fits.coef[60, 1], fr.lm("y ~ x + g", stores[21:61]).coef[1])
    assert np.isnan(fits.predict({"g": list("abc"), "x": 100})).tolist() == [False, False, True]


def test_windows_taken_a_step_at_a_time_are_the_same(rng, monkeypatch):
    X, y = rng.normal(size=(1500, 3)), rng.normal(size=1500)
    expected = fr.lm_rolling(X, y, window=200).coef
    monkeypatch.setattr("fastreg.linear.batched.TASK_TIME", 1.0)
    assert np.array_equal(fr.lm_rolling(X, y, window=200).coef, expected, equal_nan=True)


@pytest.mark.parametrize(
    "term", ["scale(x)", "poly(x, 2)", "I(x - mean(x))", "I(x / max(x))", "ranked(x)"]
)
def test_a_window_never_learns_from_later_rows(stores, term):
    with pytest.raises(ValueError, match="later ones"):
        fr.lm_rolling(f"y ~ {term}", stores, window=40, functions={"ranked": np.argsort})


@pytest.mark.parametrize("term", ["scale(x, 100, 2)", "poly(x - 100, 2, raw=TRUE)", "total(x)"])
def test_but_it_may_use_constants_and_earlier_rows(stores, term):
    whole, early = (
        fr.lm_rolling(f"y ~ {term}", rows, window=40, functions={"total": np.cumsum})
        for rows in (stores, stores[:51])
    )
    assert_allclose(whole.coef[50], early.coef[50])


def test_a_rounded_sum_is_pointed_out_by_every_kind_of_fit(rng, route):
    parts = rng.uniform(1, 100, (200, 2)).astype("f4")
    X, y = np.c_[parts, parts.sum(axis=1), rng.random(200, "f4")], rng.poisson(3, 200)
    for fit in (
        lambda: fr.lm(X, y),
        lambda: fr.lm(X, np.c_[y, -y]),
        lambda: fr.glm(X, y, family="poisson"),
        lambda: fr.lm_by(X, y, by=np.arange(200) % 2),
        lambda: fr.lm_rolling(X, y, window=50),
    ):
        with pytest.warns(fr.FitWarning, match="The VIF of x0, x1, x2 (is|in)"):
            fit()
