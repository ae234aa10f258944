"""Two-stage least squares, against the textbook's matrices."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from reference.panels import panel


@pytest.fixture
def data():
    return panel()


def residuals_on(columns, of):
    return of - columns @ np.linalg.lstsq(columns, of)[0]


@pytest.mark.parametrize("factors", ["", "worker + firm"])
@pytest.mark.parametrize("weighted", [False, True])
def test_against_the_matrices(data, factors, weighted):
    data["second"] = data.z + data.tax + data.loss / 9
    formula = f"y ~ x {'| ' * bool(factors)}{factors} | price + second ~ cost + tax + z"
    fit = fr.lm(formula, data, weights="w" if weighted else None, offset="share")

    root, n = np.sqrt(data[["w"]].to_numpy()) ** weighted, len(data)
    dummies = pd.get_dummies(data[["worker", "firm"]].astype(str), drop_first=True)
    given = np.c_[np.ones(n), dummies if factors else dummies.iloc[:, :0], data.x] * root
    own, y = data[["price", "second"]].to_numpy() * root, (data.y - data.share) * root[:, 0]
    Z, X = np.c_[given, data[["cost", "tax", "z"]] * root], np.c_[given, own]
    fitted = X - residuals_on(Z, X)
    coef, bread = np.linalg.lstsq(fitted, y)[0], np.linalg.inv(fitted.T @ fitted)
    errors, df, shown = (y - X @ coef).to_numpy(), n - X.shape[1], slice(-len(fit.names), None)

    assert_allclose(fit.coef, coef[shown])
    assert_allclose(fit.cov, (bread * (errors @ errors) / df)[shown, shown])
    assert_allclose(fit.residuals * root[:, 0], errors, atol=1e-9)
    assert_allclose(fit.predict(data.drop(columns=["cost", "tax"])), data.y - fit.residuals)
    scores = fitted * errors[:, None]
    assert_allclose(fit.robust().cov, (bread @ scores.T @ scores @ bread * n / df)[shown, shown])

    tests, left = fit.iv_tests().statistic, residuals_on(Z, own)
    rss = [(residuals_on(columns, y) ** 2).sum() for columns in (X, np.c_[X, left])]
    assert_allclose(tests["wu_hausman"], (rss[0] / rss[1] - 1) * (df - 2) / 2)
    assert_allclose(
        tests["sargan"], n * (1 - (residuals_on(Z, errors) ** 2).sum() / (errors @ errors))
    )
    explained = residuals_on(given, own) - left
    ratios = np.linalg.solve(left.T @ left, explained.T @ explained) * (n - Z.shape[1]) / 3
    assert_allclose(tests["cragg_donald"], np.linalg.eigvals(ratios).min())
    assert_allclose(
        tests["weak: price"], (explained**2).sum(0)[0] / (left**2).sum(0)[0] * (df - 1) / 3
    )


def test_first_stages_are_ordinary_fits_with_the_same_rows_and_errors(data):
    data.loc[3, "y"] = data.loc[9, "tax"] = np.nan
    fit = fr.lm("y ~ x | worker | price ~ cost + tax", data).robust(cluster="firm")
    plain = fr.lm("price ~ x + cost + tax | worker", data.dropna()).robust(cluster="firm")
    first = fit.first_stage["price"]

    assert_allclose(first.tidy(), plain.tidy())
    assert_allclose(first.predict(data.dropna().drop(columns="price")), plain.fitted)
    assert_allclose(first.with_data(data).residuals, first.residuals)
    wald = plain.coef[1:] @ np.linalg.solve(plain.cov[1:, 1:], plain.coef[1:]) / 2
    assert_allclose(fit.iv_tests().statistic["weak: price"], wald)
    assert "weak: price" in repr(fit.summary())


def test_factors_and_products_can_be_instrumented(data):
    fit = fr.lm("y ~ z | g + price:x ~ factor(year) + cost:x", data)
    by_hand = data.assign(b=1.0 * (data.g == "b"), c=1.0 * (data.g == "c"), px=data.price * data.x)
    twin = fr.lm("y ~ z | b + c + px ~ factor(year) + cost:x", by_hand)

    assert list(fit.first_stage) == ["g[T.b]", "g[T.c]", "price:x"]
    assert_allclose(fit.robust().tidy(), twin.robust().tidy())
    assert_allclose(fit.robust().iv_tests(), twin.robust().iv_tests())


def test_a_redundant_instrument_changes_nothing(data):
    plain = fr.lm("y ~ x | price ~ cost + tax", data)
    fit = fr.lm("y ~ x | price ~ cost + tax + I(cost - tax) + x + I(2 * x)", data)

    assert_allclose(fit.iv_tests(), plain.iv_tests())
    assert np.isnan(fr.lm("y ~ x | price ~ cost", data).iv_tests().statistic["sargan"])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x | price + z ~ cost", "too few instruments"),
        ("y ~ x | price + z ~ cost + I(2 * cost)", "too few instruments"),
        ("y ~ x | worker | price ~ I(sin(worker))", "too few instruments"),
        ("y ~ x | price ~ x", "no instrument"),
        ("y ~ 1 | price ~ useless", "do not identify price"),
        ("y ~ price | price ~ cost", "is instrumented"),
        ("y ~ x | poly(price, 2) ~ cost + tax", "several columns"),
        ("cbind(y, z) ~ x | price ~ cost", "one response"),
    ],
)
def test_refusals(data, formula, message):
    data["useless"] = fr.lm("cost ~ price", data).residuals
    with pytest.raises(ValueError, match=message):
        fr.lm(formula, data)


@pytest.mark.parametrize("factors", ["", "| firm"])
def test_the_rest_of_a_fit_works(data, factors, tmp_path):
    formula = f"y ~ x + g {factors} | price ~ cost + tax"
    fit = fr.lm(formula, data)
    folds = np.arange(len(data)) % 3
    held_out = fr.cross_validate(fit, cv=folds).predictions

    assert_allclose(held_out[folds == 0], fr.lm(formula, data[folds > 0]).predict(data[folds == 0]))
    assert_allclose(fit.update(". ~ . - g").coef, fr.lm(formula.replace("+ g", ""), data).coef)
    assert_allclose(fit.anova().statistic["price"], fit.statistic[-1] ** 2)
    assert fit.influence().leverage.sum() == pytest.approx(fit.nobs - fit.df_resid)
    assert "independence" in fit.check().table.index
    assert fit.r2 == pytest.approx(1 - fit.deviance / data.y.var(ddof=0) / len(data))
    fit.robust().save(tmp_path / "fit.json")
    loaded = fr.load(tmp_path / "fit.json")
    assert_allclose(loaded.iv_tests(), fit.robust().iv_tests())
    assert_allclose(loaded.with_data(data).residuals, fit.residuals, atol=1e-9)
    streamed = fr.lm(formula, lambda: (data[i : i + 70] for i in range(0, 300, 70)))
    assert_allclose(*(own.robust(cluster="worker").iv_tests() for own in (streamed, fit)))
    with pytest.raises(TypeError, match="does not minimise"):
        fr.step(fit)
    assert_allclose(fit.drop1().pvalue[1:], fit.anova().pvalue[:-1])


@pytest.mark.parametrize("part", ["treated ~ cost", "g ~ factor(firm)", "price:g ~ cost:g"])
def test_instrumented_dummies_predict_many_rows(data, part):
    data = pd.concat([data] * 3).assign(treated=lambda d: d.price > d.price.median())
    fit = fr.lm(f"y ~ x | {part}", data)
    assert_allclose(fit.predict(data), data.y - fit.residuals)


def test_a_perfect_fit_has_no_tests_of_its_residuals(data):
    tests = fr.lm("y ~ x | price ~ cost + tax", data.assign(y=data.x + data.price)).iv_tests()
    assert tests.statistic.isna().tolist() == [False, True, True]
