import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr
from reference.refits import awkward_designs, quiet_lm
from reference.stored import r_table

DESIGNS = awkward_designs()


@pytest.fixture
def wide(rng):
    X = rng.standard_normal((400, 8))
    return X, X @ [2, 0, 0, 1, -1, 0, 0, 1] + rng.standard_normal(400)


def columns_of(fit):
    return [int(term[1:]) for term in fit.terms]


@pytest.mark.parametrize("name", DESIGNS)
def test_single_terms_match_refits(name):
    X, y, rtol = DESIGNS[name]
    dropped = quiet_lm(X, y).drop1()
    smaller = fr.step(quiet_lm(X, y), start=["x0", "x1"], direction="backward", keep=["x0", "x1"])
    added = smaller.add1()
    for j in range(X.shape[1]):
        without = quiet_lm(np.delete(X, j, axis=1), y)
        assert dropped.loc[f"x{j}", "deviance"] == pytest.approx(without.deviance, rel=rtol)
        assert dropped.loc[f"x{j}", "df"] == quiet_lm(X, y).rank - without.rank
        if j > 1:
            larger = quiet_lm(X[:, [0, 1, j]], y)
            assert added.loc[f"x{j}", "deviance"] == pytest.approx(larger.deviance, rel=rtol)
            assert added.loc[f"x{j}", "df"] == larger.rank - smaller.rank


@pytest.mark.parametrize("start", [None, "1"])
@pytest.mark.parametrize("criterion", ["aic", "bic", "adj_r2"])
@pytest.mark.parametrize("name", DESIGNS)
def test_every_step_is_a_fit_and_the_last_has_no_better_neighbour(name, criterion, start):
    X, y, rtol = DESIGNS[name]
    chosen = fr.step(quiet_lm(X, y), criterion=criterion, start=start)
    columns = set() if start else set(range(X.shape[1]))
    for move in chosen.steps.itertuples():
        columns ^= {int(move.term[1:])} if move.term else set()
        refit = quiet_lm(X[:, sorted(columns)], y)
        assert (move.deviance, move.df_resid) == pytest.approx(
            (refit.deviance, refit.df_resid), rel=rtol
        )
        assert getattr(move, criterion) == pytest.approx(getattr(refit, criterion), abs=200 * rtol)
    assert columns_of(chosen) == sorted(columns)
    assert_allclose(chosen.fitted, refit.fitted, rtol=0, atol=1e3 * rtol * refit.sigma)
    sign = -1 if criterion == "adj_r2" else 1
    for j in range(X.shape[1]):
        neighbour = quiet_lm(X[:, sorted(columns ^ {j})], y)
        assert sign * (getattr(neighbour, criterion) - getattr(chosen, criterion)) > -200 * rtol


def test_many_nearly_collinear_rows_take_the_same_care(rng):
    X = rng.standard_normal((60_000, 6))
    y = X[:, 1] + X[:, 2] + rng.standard_normal(len(X))
    X[:, 1] = X[:, 0] + 1e-8 * X[:, 1]
    chosen = fr.step(fr.lm(X, y), criterion="bic")
    assert chosen.terms == ("x0", "x1", "x2")
    assert_allclose(chosen.coef, fr.lm(X[:, :3], y).coef, rtol=1e-8)


def test_a_perfect_fit_keeps_only_the_columns_that_make_it(wide):
    X = wide[0]
    for start in None, "1":
        for criterion in "aic", "pvalue":
            chosen = fr.step(fr.lm(X, 3 + X[:, 1] - X[:, 5] / 7), start=start, criterion=criterion)
            assert chosen.terms == ("x1", "x5")


@pytest.mark.filterwarnings("ignore:No coefficient for")
@pytest.mark.parametrize(
    "formula",
    ["y ~ 0 + g + h + x", "y ~ x:g + x:h + z", "y ~ g:h + x", "y ~ g / x + h", "y ~ 0 + g + x"],
)
def test_dropping_a_term_that_changes_the_coding_of_others(table, formula):
    fit = quiet_lm(formula, table.assign(h=np.where(table["site"] < 3, "p", "q")))
    for term, row in fit.drop1().iloc[1:].iterrows():
        smaller = fit.update(f". ~ . - {term}")
        assert (row["deviance"], row["df"]) == pytest.approx(
            (smaller.deviance, fit.rank - smaller.rank)
        )


def test_factors_with_empty_cells_move_whole():
    cars = r_table("datasets", "mtcars")
    small = fr.lm("mpg ~ factor(cyl) + factor(gear) + wt", cars)
    large = quiet_lm("mpg ~ factor(cyl) * factor(gear) + wt", cars)
    added, dropped = small.add1(". + factor(cyl):factor(gear)").iloc[1], large.drop1().iloc[2]
    assert added["df"] == dropped["df"] == 3
    assert (added["deviance"], dropped["deviance"]) == pytest.approx(
        (large.deviance, small.deviance)
    )
    assert added["pvalue"] == pytest.approx(fr.anova(small, large)["pvalue"][1])


def test_margins_stay_while_their_interaction_does(table):
    table["y"] = table["x"] * table["z"] + table["w"] / 100
    assert fr.step(fr.lm("y ~ x * z", table)).terms == ("x", "z", "x:z")
    assert list(fr.lm("y ~ x", table).add1("x * z").index) == ["<none>", "z"]


def test_by_p_value(wide):
    fit = fr.lm(*wide)
    backward = fr.step(fit, "backward", criterion="pvalue", p_remove=1e-3)
    forward = fr.step(fit, "forward", criterion="pvalue", start="1", p_enter=1e-3)
    assert backward.terms == forward.terms == ("x0", "x3", "x4", "x7")
    assert backward.steps["pvalue"][1] == pytest.approx(fit.pvalue[1:].max())
    assert forward.steps["term"][1] == "x0"


def test_the_strongest_term_enters_first_when_p_values_underflow(rng):
    X = rng.standard_normal((30_000, 3))
    fit = fr.lm(X, X @ [1, 3, 2] + rng.standard_normal(len(X)))
    assert list(fr.step(fit, start="1", criterion="pvalue").steps["term"]) == ["", "x1", "x2", "x0"]


def test_forward_with_more_columns_than_rows(rng):
    X = rng.standard_normal((30, 80))
    fit = quiet_lm(X, 5 * X[:, 70] - 4 * X[:, 50] + rng.standard_normal(30) / 10)
    assert fr.step(fit, start="1", criterion="pvalue", p_enter=1e-5).terms == ("x50", "x70")
    assert fr.step(fit, start="1").df_resid > 0
    with pytest.raises(ValueError, match=r'as many coefficients as its 30 rows.*start="1"'):
        fr.step(fit)


def test_the_rows_stay_fixed_and_can_be_restored(table):
    table.loc[:9, "w"] = np.nan
    chosen = fr.step(fr.lm("y ~ x + z + g + w", table), criterion="bic")
    assert (chosen.terms, chosen.nobs) == (("x", "z", "g"), 50)
    saved = pickle.loads(pickle.dumps(chosen))
    assert saved.steps.equals(chosen.steps)
    assert "follow stepwise selection by BIC" in str(saved.summary())
    assert_allclose(saved.with_data(table).residuals, chosen.residuals)
    assert np.isfinite(chosen.predict(table[["x", "z", "g"]])).all()
    with pytest.warns(fr.FitWarning, match="50 of the fit's 60 rows"):
        widened = fr.step(fr.lm("y ~ x", table), scope="z + g + w", criterion="bic")
    assert_allclose(widened.coef, chosen.coef)


FORMS = {
    "C": lambda X: X,
    "Fortran": np.asfortranarray,
    "float32": lambda X: X.astype(np.float32),
    "masked": np.ma.masked_invalid,
    "sparse": lambda X: sparse.csr_array(np.vstack([X, np.zeros((4000, 8))])),
    "frame": lambda X: pd.DataFrame(X).add_prefix("x"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_chosen_columns_of_any_array_make_an_ordinary_fit(wide, form):
    X = FORMS[form](wide[0])
    y = np.append(wide[1], np.zeros(X.shape[0] - 400))
    chosen = fr.step(fr.lm(X, y), criterion="pvalue", p_enter=1e-12, p_remove=1e-12)
    assert chosen.names == ("Intercept", "x0", "x3", "x4", "x7")
    few = X[list(chosen.terms)] if form == "frame" else X[:, columns_of(chosen)]
    plain = fr.lm(few, y)
    assert_allclose(chosen.stderr, plain.stderr)
    assert_allclose(chosen.robust().stderr, plain.robust().stderr)
    for predicted in chosen.fitted, chosen.predict(X), chosen.predict(few):
        assert_allclose(predicted, plain.fitted, atol=1e-12)


def test_chosen_columns_can_be_updated_saved_and_restored(wide):
    X, y = wide
    X[3, 1] = np.nan
    chosen = fr.step(fr.lm(X, y, missing="drop"), criterion="bic")
    restored = pickle.loads(pickle.dumps(chosen)).with_data(X, y)
    assert restored.n_dropped == 1
    assert_allclose(restored.fitted, chosen.fitted)
    assert chosen.update(". ~ . + x2 - x0").terms == ("x3", "x4", "x7", "x2")
    assert list(chosen.add1("I(x0^2) + x2").index) == ["<none>", "I(x0^2)", "x2"]


def test_changed_data_is_noticed(rng):
    X = rng.standard_normal((100_000, 6))
    chosen = fr.step(fr.lm(X, X[:, 0] + rng.standard_normal(len(X))), criterion="bic")
    X[77, 0] += 1
    with pytest.raises(ValueError, match="has changed"):
        _ = chosen.residuals


def test_arrays_need_no_formula_machinery(run_python):
    program = """
        import sys, numpy as np, fastreg as fr
        X = np.random.default_rng(0).random((50, 4))
        fr.cross_validate(fr.step(fr.lm(X[:, 1:], X[:, 0])), cv=2)
        fr.subsets(X[:, 1:], X[:, 0], cv=2).select().fitted
        print("pandas" in sys.modules)
    """
    assert run_python(program) == "False"


def test_scope_start_and_keep(table):
    null = fr.lm("y ~ 1", table, weights="w")
    assert list(null.add1().index) == ["<none>", "x", "z", "g", "site"]
    assert fr.step(null, scope=". - site - g").terms == ("x", "z")
    assert fr.step(null, scope=["x", "site"], keep="site").terms == ("x", "site")
    assert list(fr.lm("y ~ x + z", table).add1("~ .^2").index) == ["<none>", "x:z"]
    with pytest.warns(fr.FitWarning, match='nothing to add. Pass start="1"'):
        assert fr.step(fr.lm("y ~ x + w", table), "forward").terms == ("x", "w")


def test_a_quasi_family_steps_by_p_value(table, rng):
    table["k"] = rng.poisson(np.exp(table["x"]))
    fit = fr.glm("k ~ x + w", table, family="quasipoisson")
    chosen = fr.step(fit, criterion="pvalue", p_enter=1e-3, p_remove=1e-3)
    assert chosen.terms == ("x",)
    assert "p-values are too small" in str(pickle.loads(pickle.dumps(chosen)).summary())
    with pytest.raises(ValueError, match="no likelihood"):
        fr.step(fit)


def test_a_logistic_search_on_arrays(wide):
    X, y = wide[0], wide[1] > 0
    chosen = fr.step(fr.glm(X, y, family="binomial"), criterion="bic")
    plain = fr.glm(X[:, columns_of(chosen)], y, family="binomial")
    assert chosen.terms == ("x0", "x3", "x4", "x7")
    assert_allclose(chosen.stderr, plain.stderr, rtol=1e-7)
    assert_allclose(chosen.predict(X), plain.fitted, rtol=1e-7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"direction": "up"}, "direction must be one of"),
        ({"criterion": "cp"}, "criterion must be one of"),
        ({"p_enter": 5}, "p_enter must be between"),
        ({"p_enter": 0.2}, "for ever"),
        ({"scope": "x + sites"}, "Did you mean 'site'"),
        ({"scope": "w ~ z"}, "only terms"),
        ({"scope": 3}, "scope must be text"),
        ({"keep": "w"}, "keep has 'w', which is not a term"),
    ],
)
def test_bad_arguments(table, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fr.step(fr.lm("y ~ x + z", table), **options)


def test_fits_that_cannot_be_searched(table):
    fit = fr.lm("y ~ x + z", table)
    with pytest.raises(ValueError, match="ignores robust errors"):
        fr.step(fit.robust())
    with pytest.raises(ValueError, match="saved without its rows"):
        fr.step(pickle.loads(pickle.dumps(fit)))
    with pytest.raises(TypeError, match="takes a fit made by lm or glm"):
        fr.step("y ~ x")
    with pytest.raises(ValueError, match="already has every term"):
        fit.add1("x")
    assert not hasattr(fit, "steps")
