"""What chose a fit is not forgotten, and a criterion that cannot choose says so."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr

TUNED = {
    "lasso": lambda table, groups: fr.lasso("y ~ x + z", table, cv=3, groups=groups).select(),
    "tree": lambda table, groups: fr.tree("y ~ x + z", table, cv=3, groups=groups),
    "subset": lambda table, groups: fr.subsets("y ~ x + z", table, cv=3, groups=groups).select(),
}


@pytest.mark.parametrize("name", TUNED)
def test_validation_keeps_the_groups_that_tuned_a_fit(name, table):
    for groups in "site", table.site.to_numpy():
        fit = TUNED[name](table, groups)
        expected = fr.cross_validate(fit, cv=3, groups="site")
        assert_allclose(fr.cross_validate(fit, cv=3).predictions, expected.predictions)
        compared = fr.compare({"tuned": fit, "plain": fr.lm("y ~ x", table)}, cv=3)
        assert compared.table.loc["tuned", "rmse"] == pytest.approx(expected.pooled["rmse"])
    with pytest.raises(ValueError, match="different groups"):
        fr.compare({"a": fit, "b": TUNED[name](table, np.arange(60) % 6)}, cv=3)


def test_and_so_on_a_stream(table):
    fit = TUNED["lasso"](lambda: [table[:25], table[25:]], "site")
    assert_allclose(*(fr.cross_validate(fit, cv=3, groups=each).pooled for each in (None, "site")))


@pytest.mark.parametrize("rule", ["aic", "bic"])
@pytest.mark.parametrize("solve", [fr.lasso, fr.elastic_net])
def test_a_criterion_does_not_choose_to_interpolate(rule, solve, rng):
    with pytest.raises(ValueError, match="cv="):
        solve(rng.normal(size=(50, 500)), rng.normal(size=50)).select(rule)


def test_a_lasso_counts_repeated_columns_once_however_many_enter(rng, monkeypatch):
    X = sparse.random_array((200, 300), density=0.05, random_state=rng, format="csc")
    y = rng.normal(size=200)
    for options in {}, {"family": "binomial"}:
        given = sparse.hstack([X, -3 * X], "csc"), y > 0
        expected = fr.lasso(*given, n_lambdas=8, lambda_min_ratio=0.2, **options).df
        with monkeypatch.context() as patch:
            patch.setattr("fastreg.penalised.freedom._MOST_RANKED", 0)
            assert_allclose(
                fr.lasso(*given, n_lambdas=8, lambda_min_ratio=0.2, **options).df, expected
            )
