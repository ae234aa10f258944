import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import fastreg as fr


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_tables_keep_their_container_and_order(container):
    data = container({"id": np.arange(40), "twice": list(range(0, 80, 2))})
    train, test = fr.train_test_split(data, seed=1)
    assert type(train) is type(test) is type(data)
    ids = [np.asarray(part["id"]).tolist() for part in (train, test)]
    assert ids[1] == sorted(ids[1]) == fr.train_test_split(list(range(40)), seed=1)[1]
    assert sorted(ids[0] + ids[1]) == list(range(40))
    assert np.asarray(test["twice"]).tolist() == [2 * row for row in ids[1]]


def test_several_arrays_are_split_alike():
    X = np.arange(200.0).reshape(100, 2)
    _, X_test, _, y_test, _, sparse_test = fr.train_test_split(
        X, pd.Series(X[:, 0]), sparse.csc_array(X), test_size=0.07
    )
    assert len(X_test) == 7
    assert (X_test[:, 0] == y_test).all()
    assert sparse_test.format == "csc"
    assert (sparse_test.toarray() == X_test).all()


def test_strata_groups_and_time(table):
    assert set(fr.train_test_split(table, test_size=15, stratify="g")[1]["g"].value_counts()) == {5}
    train, test = fr.train_test_split(table, test_size=2, groups="site")
    assert test["site"].nunique() == 2
    assert not set(train["site"]) & set(test["site"])
    assert list(fr.train_test_split(table, test_size=3, shuffle=False)[1].index) == [57, 58, 59]


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ((), {"test_size": 1.0}, "test_size must be"),
        ((), {"test_size": 60}, "some of the 60 rows"),
        ((), {"seed": -1}, "seed must be"),
        ((), {"stratify": "g", "shuffle": False}, "only one of"),
        (([1, 2],), {}, "same number of rows"),
        ((0.2,), {}, "Pass options by name"),
    ],
)
def test_bad_arguments(table, more, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fr.train_test_split(table, *more, **options)
