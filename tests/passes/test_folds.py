"""Every form of cv=, and the summaries of its folds against plain products."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection

from fastreg.core.inputs import Inputs, open_source
from fastreg.core.training import Data
from fastreg.data.folds import read_folds
from fastreg.kernels.rows.fold_gram import fold_of
from fastreg.passes.fold_moments import held_out_sum_sq, summarise_folds

N = 3001
SPLITTERS = [
    model_selection.KFold(4),
    model_selection.RepeatedKFold(n_splits=5, n_repeats=3, random_state=0),
    model_selection.TimeSeriesSplit(4, gap=7, max_train_size=900),
    model_selection.ShuffleSplit(5, train_size=0.5, test_size=0.2, random_state=0),
]


def summarised(first, second, folds, weights=None, threads=None):
    source, missing = open_source(Inputs(first, second))
    data = Data(source, weights, None, missing, threads)
    return data.first_pass(lambda _, rows: summarise_folds(rows, folds, centre=True))


@pytest.mark.parametrize("splitter", SPLITTERS, ids=lambda splitter: type(splitter).__name__)
def test_a_splitter_keeps_its_rows(splitter):
    folds = read_folds(splitter, N)
    for masks, pair in zip(folds.masks(), splitter.split(np.zeros(N)), strict=True):
        for mask, rows in zip(masks, pair, strict=True):
            assert_array_equal(np.flatnonzero(mask), np.sort(rows))


def test_shuffled_folds_are_even_and_depend_only_on_seed_and_position():
    (partition,) = read_folds(7, N, seed=3).partitions
    cells = partition.cells(0, N)
    assert np.ptp(np.bincount(cells)) == 1
    assert_array_equal(cells, [fold_of(row, 7, partition.seed) for row in range(N)])
    assert_array_equal(read_folds(7, 10 * N, seed=3).partitions[0].cells(500, N), cells[500:])
    assert 0.1 < np.mean(read_folds(7, N).partitions[0].cells(0, N) == cells) < 0.2


@pytest.mark.parametrize("cv", [3, model_selection.GroupKFold(3)], ids=["count", "splitter"])
def test_groups_stay_together(cv):
    groups = np.arange(N) % 11
    for train, test in read_folds(cv, N, groups=groups).masks():
        assert set(groups[train]) == set(range(11)) - set(groups[test])


@pytest.mark.parametrize(
    "cv", [1, 7, 2.5, True, "lo", [0] * 6, [0, 1], [0, 1, None] * 2, [([0, 1], [1])], [([0], [9])]]
)
def test_bad_folds_are_refused(cv):
    with pytest.raises((ValueError, TypeError), match="cv"):
        read_folds(cv, 6)


@pytest.mark.parametrize("cv", [2, 10, 300, np.arange(N) // 700, *SPLITTERS])
@pytest.mark.parametrize("plain", [True, False])
def test_summaries_equal_plain_products(cv, plain):
    rng = np.random.default_rng(0)
    x, z, y = rng.normal(5, 1, (3, N))
    g, weights = rng.integers(0, 3, N), None if plain else rng.integers(0, 3, N) * 1.5
    if not plain:
        x[::17] = np.nan
    folds = read_folds(cv, N)
    formula = "y ~ x + z" if plain else "y ~ x + factor(g) + z"
    _, result = summarised(formula, {"x": x, "z": z, "g": g, "y": y}, folds, weights)
    columns = np.column_stack([np.ones(N), x, *([] if plain else [g == 1, g == 2]), z, y])
    w = np.ones(N) if plain else weights * ~np.isnan(x)
    masks = list(folds.masks())
    for summary in result:
        for moments, mask in zip(summary[-2:], masks[summary.number], strict=True):
            used = mask & (w > 0)
            shifted = columns[used] - moments.shift
            assert_allclose(moments.products, shifted.T * w[used] @ shifted, atol=1e-9)
            assert moments.nobs == used.sum()
            assert_allclose(moments.log_weights, np.log(w[used]).sum(), atol=1e-9)
    assert summary.number == len(folds) - 1


def test_a_nearly_perfect_fit_is_scored_from_the_rows():
    rng = np.random.default_rng(1)
    X, noise, weights = rng.normal(size=(N, 2)), 1e-7 * rng.normal(size=N), rng.uniform(1, 2, N)
    folds = read_folds(3, N)
    training, result = summarised(X, X @ [1, 2] + noise, folds, weights)
    direction = np.array([0.0, -1, -2, 1])
    direction[0] = direction @ result.total.shift
    for summary, (_, test) in zip(result, folds.masks(), strict=True):
        found = held_out_sum_sq(training.rows, summary, direction[None])
        assert_allclose(found, weights[test] @ noise[test] ** 2, rtol=1e-7)


def test_threads_do_not_change_the_summaries():
    X = np.random.default_rng(2).normal(size=(100_000, 6))
    one, two = (summarised(X, X[:, 0], read_folds(5, len(X)), threads=n)[1] for n in (1, 2))
    assert_array_equal(one.total.products, two.total.products)


def test_moments_add_about_different_shifts():
    X = np.random.default_rng(3).normal(size=(90, 3)) + np.arange(90)[:, None]
    first, second, both = (
        summarised(part[:, :2], part[:, 2], read_folds(2, len(part)))[1].total
        for part in (X[:40], X[40:], X)
    )
    assert (first + second).matches(both)
