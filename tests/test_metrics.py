import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as theirs

from fastreg import metrics


@pytest.mark.parametrize("n_rows", [5, 100_000])
@pytest.mark.parametrize("weighted", [False, True])
def test_errors(rng, n_rows, weighted):
    actual, noise = np.sort(rng.standard_normal(n_rows)), rng.standard_normal(n_rows)
    pair, weights = (actual, actual + noise + 1), rng.random(n_rows) if weighted else None
    covariance = np.cov(*pair, aweights=weights)
    expected = {
        metrics.rmse: theirs.root_mean_squared_error(*pair, sample_weight=weights),
        metrics.mae: theirs.mean_absolute_error(*pair, sample_weight=weights),
        metrics.r2: theirs.r2_score(*pair, sample_weight=weights),
        metrics.cor2: covariance[0, 1] ** 2 / covariance.diagonal().prod(),
    }
    for score, value in expected.items():
        assert score(*pair, weights=weights) == pytest.approx(value, rel=1e-11, abs=1e-12)


def test_large_means_small_integers_and_constants():
    actual, predicted = np.array([1.0, 2, 4, 3]), np.array([1.0, 3, 4, 2])
    assert metrics.r2(1e15 + actual, 1e15 + predicted) == pytest.approx(0.6)
    assert metrics.mae(np.uint8([0, 200]), np.uint8([200, 0])) == 200
    assert np.isnan(metrics.cor2(actual, 0.1))
    assert np.isnan(metrics.r2(np.full(100_000, 0.1), np.arange(100_000)))


def test_a_column_is_not_broadcast_and_series_are_aligned():
    actual = pd.Series([1.0, 2, 4])
    assert metrics.rmse(actual.to_numpy()[:, None], actual.to_numpy()) == 0
    assert metrics.rmse(actual, actual[::-1]) == 0


def test_class_scores(rng):
    chance, weights = rng.random(500).round(1) * 0.9 + 0.01, rng.random(500)
    actual, called = rng.random(500) < chance, chance > 0.5
    expected = {
        metrics.precision: theirs.precision_score(actual, called, sample_weight=weights),
        metrics.recall: theirs.recall_score(actual, called, sample_weight=weights),
        metrics.sensitivity: theirs.recall_score(actual, called, sample_weight=weights),
        metrics.specificity: theirs.recall_score(~actual, ~called, sample_weight=weights),
        metrics.auc: theirs.roc_auc_score(actual, chance, sample_weight=weights),
        metrics.log_loss: theirs.log_loss(actual, chance, sample_weight=weights),
    }
    for score, value in expected.items():
        for labels in actual, np.where(actual, "yes", "no"):
            assert score(labels, chance, weights=weights) == pytest.approx(value)


def test_labels_and_the_choice_of_event():
    actual, predicted = list("aabbb"), list("abbaa")
    assert metrics.precision(actual, predicted) == 1 / 2
    assert metrics.precision(actual, predicted, positive="a") == 1 / 3
    assert metrics.recall([1, 1, 2, 2, 2], [1, 2, 2, 1, 1], positive=2) == 1 / 3
    assert metrics.recall([0, 0, 1], [0, 1, 1], positive=0) == 1 / 2
    assert metrics.recall([0, 1, 1], [0.1, 0.3, 0.6], threshold=0.2) == 1


def test_proportions_count_as_their_trials():
    grouped = metrics.auc([1 / 3, 1 / 2], [0.2, 0.7], weights=[3, 2])
    assert grouped == pytest.approx(metrics.auc([1, 0, 0, 1, 0], [0.2, 0.2, 0.2, 0.7, 0.7]))


def test_edges():
    assert np.isnan(metrics.precision([0, 1], [0, 0]))
    assert np.isnan(metrics.auc([1, 1], [0.2, 0.4]))
    assert metrics.log_loss([0, 1], [0, 1]) == 0
    assert metrics.log_loss([0, 1], [1, 1]) == np.inf
    assert metrics.rmse([1, np.nan, 3], [2, 2, 4], missing="drop") == 1


@pytest.mark.parametrize(
    ("score", "actual", "predicted", "message"),
    [
        (metrics.rmse, [1, 2], [1, 2, 3], "'predicted' has 3 values"),
        (metrics.rmse, [1, np.nan], [1, 2], "actual has a missing value in row 1"),
        (metrics.mae, [1, 2], [1, np.inf], "predicted is infinite"),
        (metrics.r2, [], [], "nothing to score"),
        (metrics.auc, [1, 2], [0.1, 0.9], "actual holds 2.*positive="),
        (metrics.auc, [0.2, 0.9], [0, 1], "actual holds 0.2"),
        (metrics.recall, list("abc"), list("abc"), "must be two classes"),
        (metrics.log_loss, [0, 1], [-2, 3], "must hold probabilities"),
    ],
)
def test_bad_input(score, actual, predicted, message):
    with pytest.raises(ValueError, match=message):
        score(actual, predicted)


@pytest.mark.parametrize("digits", [0, 2, 15])
def test_class_scores_of_many_rows_with_ties(rng, digits):
    chance = rng.random((150_000, 2)).round(digits)[:, 0]  # not contiguous
    actual = rng.random(len(chance)) < 0.2 + 0.5 * chance
    assert metrics.auc(actual, chance) == pytest.approx(theirs.roc_auc_score(actual, chance), 1e-13)
    assert metrics.auc(actual, chance, weights=np.full(len(chance), 2.0)) == pytest.approx(
        metrics.auc(actual, chance), 1e-13
    )
    assert metrics.precision(actual, chance) == theirs.precision_score(actual, chance > 0.5)
    assert metrics.specificity(actual, chance) == theirs.recall_score(~actual, chance <= 0.5)
