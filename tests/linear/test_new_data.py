import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr


def test_a_weighted_fit_warns_when_new_rows_have_no_weight(table):
    fit = fr.lm("y ~ x", table, weights="w")
    with pytest.warns(fr.FitWarning, match="a weight of 1"):
        assumed = fit.predict_interval(table)
    assert_allclose(assumed, fit.predict_interval(table, weights=[1] * 60))


def test_a_saved_fit_can_be_updated_on_other_data(table):
    saved = pickle.loads(pickle.dumps(fr.lm("y ~ x", table, weights="w")))
    expected = fr.lm("y ~ x + g", table[:40], weights="w")
    assert_allclose(saved.update(". ~ . + g", table[:40]).coef, expected.coef)


@pytest.mark.parametrize("errors", [None, "HC1", "HC3"])
def test_intervals_for_a_few_rows_among_many_levels(rng, errors):
    x = rng.normal(size=400)
    data = {"x": x, "near": x + 1e-5 * rng.normal(size=400), "g": np.arange(400) % 97}
    data["g"][0], data["y"] = 99, x + rng.normal(size=400)
    with warnings.catch_warnings(action="ignore"):  # level 99 has a leverage of 1
        fit = fr.lm("y ~ x + near + factor(g)", data)
        fit = fit.robust(errors) if errors else fit
    few = {name: values[:4] for name, values in data.items()}

    assert_allclose(fit.predict_interval(few), fit.predict_interval(data)[:4], rtol=1e-8)
