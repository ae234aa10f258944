import pickle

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
