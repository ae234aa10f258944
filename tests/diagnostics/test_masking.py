"""check() against a high-breakdown fit."""

import numpy as np
import pandas as pd
import pytest

import fastreg as fr
from reference.stored import r_table


def finding(fit):
    return fit.check().table.loc["robust fit"]


def test_the_giant_stars_are_named_with_the_cure():
    stars = r_table("robustbase", "starsCYG")
    found = finding(fr.lm("log.light ~ log.Te", stars))
    assert not found.ok
    assert all(f" {row} (" in found.evidence for row in (10, 19, 29, 33))
    assert "fr.rlm('log.light ~ log.Te', data, method='mm')" in found.remedy


@pytest.mark.parametrize(("n", "p"), [(30, 2), (100, 8), (3000, 4)])
def test_clean_data_passes(n, p):
    rng = np.random.default_rng(0)
    fits = (fr.lm(rng.normal(size=(n, p)), rng.normal(size=n)) for _ in range(30))
    assert sum(finding(fit).ok for fit in fits) >= 29


def test_a_cluster_is_found_in_a_sample_of_a_stream():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=30_000), "g": rng.choice([*"abc"], 30_000)})
    table["y"], table["w"] = table.x + rng.normal(size=30_000), rng.integers(0, 3, 30_000)
    table.loc[25_000:, ["x", "y"]] += [10, -5]
    whole, streamed = (
        finding(fr.lm("y ~ x + g", own, weights="w"))
        for own in (table, lambda: (table[i : i + 7000] for i in range(0, 30_000, 7000)))
    )
    assert not whole.ok
    assert "sampled" in whole.evidence
    assert whole.evidence == streamed.evidence


def test_it_does_not_apply_to_mostly_equal_responses():
    rng = np.random.default_rng(0)
    assert finding(fr.lm(rng.normal(size=300), rng.random(300) < 0.2)).ok is pd.NA


@pytest.mark.parametrize(("n", "p"), [(500, 10), (2000, 20)])
def test_masking_among_many_columns(n, p):
    rng = np.random.default_rng(0)
    for _ in range(5):
        y = (X := rng.normal(size=(n, p))).sum(axis=1) + rng.normal(size=n)
        X[: n // 10, 0] += 10
        assert not finding(fr.lm(X, y)).ok


def test_huge_responses_are_no_exact_fit():
    rng = np.random.default_rng(0)
    assert not finding(fr.lm(rng.normal(size=200), np.r_[[1e12] * 10, rng.normal(size=190)])).ok
