"""A label is a value, however it is stored or spelt, and wherever it is used."""

import datetime as dt
import json
import pickle
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from fastreg.core.files import checksum

CODES = np.array([2, 0, 1] * 8)
Y = 10.0 * CODES + np.tile([0, 0, 0, 1, 1, 1], 4)  # so the groups' means are 0.5, 10.5 and 20.5
IDS = [10**18, 10**18 + 1, 10**18 + 2]
NANOSECONDS = pl.Series([10**18, 10**18 + 1, 10**18 + 2])
INSTANTS = pd.to_datetime(["2020-10-25 00:30", "2020-10-25 01:00", "2020-10-26 00:00"], utc=True)
SPANS = pd.to_timedelta([-1, 2, 10], "D")
FINE = [Decimal("0.1"), Decimal("0.10000000000000000001"), Decimal("0.10000000000000000002")]
TENTHS = np.array([0.1, 0.2, 0.3], "f4")

# Three rising labels, in several forms that all mean the same three.
FORMS = {
    "large ids": [
        np.array(IDS),
        pd.Series(IDS, dtype="Int64"),
        pd.Series(map(Decimal, IDS)),
        pa.array(map(Decimal, IDS), pa.decimal128(38, 0)),
        pl.Series(IDS, dtype=pl.Int128),
        pl.Series(IDS).cast(pl.Decimal(38, 0)),
    ],
    "fine decimals": [pd.Series(FINE), pa.array(FINE), pl.Series(pa.array(FINE))],
    "tenths": [
        np.array([0.1, 0.2, 0.3]),
        np.array([0.1, 0.2, 0.1 + 0.2]),
        TENTHS,
        TENTHS.astype("f2"),
        pd.Series(TENTHS, dtype="Float32"),
        pd.Series(TENTHS).astype("category"),
        pl.Series(TENTHS),
        pa.array(TENTHS),
        pd.Series(map(Decimal, ["0.10", "0.2", "0.3"])),
    ],
    "nanoseconds": [
        NANOSECONDS.cast(pl.Datetime("ns")),
        NANOSECONDS.cast(pl.Datetime("ns")).to_arrow(),
        np.array(NANOSECONDS, "M8[ns]"),
    ],
    "times of day": [(NANOSECONDS % 10**9).cast(pl.Time), pa.array([0, 1, 2], pa.time64("ns"))],
    "instants": [
        pd.Series(INSTANTS.tz_convert("Europe/Paris")),  # whose clocks go back between two of them
        pd.Series(INSTANTS),
        pl.from_pandas(pd.Series(INSTANTS.tz_convert("Asia/Tokyo"))),
        pa.array(INSTANTS.tz_convert("America/Lima")),
    ],
    "durations": [
        pd.Series(SPANS),
        SPANS.to_numpy(),
        pl.Series([dt.timedelta(days) for days in (-1, 2, 10)]),
        pa.array([dt.timedelta(days) for days in (-1, 2, 10)]),
    ],
    "bytes": [
        np.array([b"B\xe4r", b"B\xf6r", b"B\xfcr"]),
        pl.Series([b"B\xe4r", b"B\xf6r", b"B\xfcr"]),
        pa.array([b"B\xe4r", b"B\xf6r", b"B\xfcr"]),
    ],
    "bytes that look blank": [pd.Series([b"\t\x01", b"\n\x01", b"\x0b\x01"])],
    "a spreadsheet's": [pd.Series([1, 2, "3+"], dtype=object), np.array(["1", "2", "3+"])],
}


def at(form, codes):
    if isinstance(form, pd.Series):
        return form.iloc[codes].reset_index(drop=True)
    return form.take(codes) if isinstance(form, pa.Array) else form[codes]


def reloaded(fit, tmp_path):
    fit.save(tmp_path / "fit.json")
    return fr.load(tmp_path / "fit.json")


@pytest.mark.parametrize("kind", FORMS)
def test_factors_and_groups_know_a_label_in_every_form(kind, tmp_path):
    for form in FORMS[kind]:
        table = {"y": Y, "v": at(form, CODES)}
        factor, groups = fr.lm("y ~ factor(v)", table), fr.lm_by("y ~ 1", table, by="v")
        assert_allclose(factor.coef, [0.5, 10, 20])
        assert_allclose(groups.coef[:, 0], [0.5, 10.5, 20.5])
        for fit in factor, groups:
            for kept in fit, pickle.loads(pickle.dumps(fit)), reloaded(fit, tmp_path):
                for other in FORMS[kind]:
                    for codes in np.array([1]), np.array([1, 0]), np.arange(600) % 3:
                        assert_allclose(kept.predict({"v": at(other, codes)}), 10 * codes + 0.5)


@pytest.mark.parametrize("kind", FORMS)
def test_clusters_and_folds_do_too(kind, rng):
    fit = fr.lm(rng.normal(size=len(Y)), Y)
    for form in FORMS[kind]:
        labels = at(form, CODES)
        assert_allclose(*(fit.robust("HC1", cluster=each).stderr for each in (labels, CODES)))
        for argument in "cv", "groups":
            options = ({"cv": 3, argument: each} for each in (labels, CODES))
            assert_allclose(*(fr.cross_validate(fit, **each).scores for each in options))


@pytest.mark.parametrize(
    ("kind", "middle"), [("large ids", IDS[1]), ("tenths", 0.2), ("tenths", 0.3)]
)
@pytest.mark.parametrize("test", ["==", "!=", "<", ">=", "%in%"])
def test_a_comparison_agrees_with_the_levels(kind, middle, test):
    place = 2 if middle == 0.3 else 1
    truth = eval(f"np.arange(3) {test.replace('%in%', '==')} place")
    expected = np.array([Y[truth[CODES] == side].mean() for side in truth])
    forms = [form for form in FORMS[kind] if str(getattr(form, "dtype", "")) != "category"]
    for form in forms:
        fit = fr.lm(f"y ~ I(v {test} {middle})", {"y": Y, "v": at(form, CODES)})
        for other in forms:
            for codes in np.array([place]), np.arange(3), np.arange(600) % 3:
                assert_allclose(fit.predict({"v": at(other, codes)}), expected[codes])


def test_two_columns_of_large_ids_are_compared_exactly():
    table = {"y": Y, "a": np.array(IDS)[CODES], "b": [IDS[0]] * len(Y)}
    fit = fr.lm("y ~ I(a > b)", table)
    assert_allclose(fit.coef, [0.5, 15])
    assert_allclose(fit.predict({"a": IDS[1], "b": IDS[0]}), [15.5])


def test_a_list_of_large_ids_with_a_gap_is_not_rounded():
    table = {"y": [*Y, 0.0], "v": [*(IDS[code] for code in CODES), np.nan]}
    assert_allclose(fr.lm("y ~ factor(v)", table).coef, [0.5, 10, 20])


def test_floats_that_agree_to_15_digits_are_one_group():
    by = np.array([0.3, 0.1 + 0.2, 0.7])[CODES]
    assert fr.lm_by("y ~ 1", {"y": Y}, by=by).keys.tolist() == [0.3, 0.7]


def test_true_is_one():
    table = {"y": Y, "b": 1 * (CODES > 0)}
    for term in "I(b %in% c(1))", "I(b %in% c(TRUE))", "relevel(factor(b), ref=TRUE)":
        assert_allclose(fr.lm(f"y ~ {term}", table).predict({"b": [False, True]}), [0.5, 15.5])


def test_a_literal_is_composed_as_the_data_is():
    city = unicodedata.normalize("NFD", "Zürich")
    table = {"y": Y, "c": np.array(["Bern", city, city])[CODES]}
    for term in f'I(c == "{city}")', f'I(c %in% c("{city}"))':
        assert_allclose(fr.lm(f"y ~ {term}", table).coef, [0.5, 15])


def test_an_id_that_the_fit_has_not_met_is_not_rounded_to_one_that_it_has(tmp_path):
    fit = fr.lm("y ~ factor(v)", {"y": Y, "v": 2**60 + 4096 * CODES})
    with pytest.raises(ValueError, match="has not seen"):
        reloaded(fit, tmp_path).predict({"v": [2**60 + 1]})


@pytest.mark.parametrize(
    ("levels", "form"),
    [
        (TENTHS.tolist(), TENTHS),
        ([0.1, 0.2, 0.1 + 0.2], np.array([0.1, 0.2, 0.1 + 0.2])),
        (
            [{"integer": str(int(float(k)))} for k in (IDS[1], 2 * IDS[1], 3 * IDS[1])],
            pd.Series([Decimal(k * IDS[1]) for k in (1, 2, 3)]),
        ),
        (["-1 day, 0:00:00", "2 days, 0:00:00", "10 days, 0:00:00"], FORMS["durations"][2]),
        (list(map(str, FORMS["instants"][0])), FORMS["instants"][0]),
        (["B\ufffdr", "C\ufffdr", "D\ufffdr"], np.array([b"B\xe4r", b"C\xf6r", b"D\xfcr"])),
    ],
)
def test_levels_that_an_earlier_release_saved_still_match(levels, form, tmp_path):
    path = tmp_path / "fit.json"
    fr.lm("y ~ factor(v)", {"y": Y, "v": CODES}).save(path)
    document = json.loads(path.read_text())
    document["fit"]["design"]["formula"]["variables"][0]["levels"] = levels
    document["sha256"] = checksum(document["kind"], document["fit"])
    path.write_text(json.dumps(document))
    for fit in fr.load(path), reloaded(fr.load(path), tmp_path):
        assert_allclose(fit.predict({"v": form}), [0.5, 10.5, 20.5])


@pytest.mark.parametrize(
    "labels",
    [["AA", "Aa", "aa"], ["AABb", "AaBb", "aabb"], ["<5", *"56789", "10+"], ["NA", "DE", "FR"]],
)
def test_real_codes_are_factors(labels):
    table = {"g": labels * 20, "y": np.sin(np.arange(20 * len(labels)))}
    assert len(fr.lm("y ~ g", table).names) == len(labels)


@pytest.mark.parametrize("labels", [[*"12345", "NA"], ["0", "1", "N/A"], ["1", "2", "3+", "."]])
def test_a_mark_for_missing_among_numbers_is_no_level(labels):
    with pytest.raises(ValueError, match="numbers stored as text"):
        fr.lm("y ~ g", {"g": labels * 20, "y": np.sin(np.arange(20 * len(labels)))})


def test_rounding_takes_the_nearer_float():
    values = np.array([0.15, 0.25, 0.35, 0.45, 2.5, -0.15, 1e300])  # R: round(values, 1)
    fit = fr.lm("y ~ 0 + offset(round(v, 1))", {"y": values[:2], "v": values[:2]})
    assert fit.predict({"v": values}).tolist() == [0.1, 0.2, 0.3, 0.4, 2.5, -0.1, 1e300]


@pytest.mark.parametrize("call", ["max(y, 10)", "min(y, y)", "mean(y, 0.1)"])
def test_a_second_argument_is_not_ignored(call):
    with pytest.raises(ValueError, match="takes one column"):
        fr.lm(f"y ~ I(y / {call})", {"y": Y})


def test_a_third_reply_counts_only_in_a_complete_row():
    x, replies = (
        [1, 2, 3, 4, 5, 6, 7, np.nan],
        ["no", "yes", "no", "yes", "yes", "no", "yes", "refused"],
    )
    table, options = {"x": x, "r": replies}, {"family": "binomial", "missing": "drop"}
    fit = fr.glm("r ~ x", table, **options)
    for each in (
        fit,
        fr.glm(x, replies, **options),
        pickle.loads(pickle.dumps(fit)).with_data(table),
    ):
        assert_allclose(each.coef, [-0.915972176, 0.307561368], rtol=1e-6)  # R's
        assert "'yes'" in repr(each)
    assert len(fit.drop1()) == 2
    with pytest.raises(ValueError, match="third label"):
        fit.update(". ~ 1")
    with pytest.raises(ValueError, match="two labels"):
        fr.glm("r ~ x", {"x": range(8), "r": replies}, **options)


@pytest.mark.parametrize(
    "hold",
    [
        pd.DataFrame,
        pa.table,
        lambda t: pl.DataFrame(
            {"y": t["y"], "o": pl.Series(list(t["o"]), dtype=pl.Enum(["low", "mid", "high"]))}
        ),
    ],
)
def test_a_tree_cuts_an_ordered_factor_only_in_its_order(hold, tmp_path):
    levels = pd.Categorical.from_codes(np.repeat([0, 1, 2], 10), ["low", "mid", "high"], True)
    table = hold({"o": levels, "y": np.repeat([1.0, 9, 2], 10)})
    fit = reloaded(fr.tree("y ~ o", table, max_depth=1), tmp_path).with_data(table)
    assert_allclose(fit.fitted[::10], [1, 5.5, 5.5])
    assert len(set(fr.cross_validate(fit, cv=np.arange(30) % 2).predictions[10:])) == 1


def test_a_level_that_a_node_lacks_goes_by_its_order():
    codes, x = (
        np.array([0] * 30 + [1] * 10 + [3] * 10 + [0, 1, 2, 3, 4] * 10),
        np.repeat([0, 1], 50),
    )
    table = pd.DataFrame({"o": pd.Categorical.from_codes(codes, list("abcde"), True), "x": x})
    fit = fr.tree("y ~ x + o", table.assign(y=np.where(x, 50, codes > 2)), cp=0)
    assert_allclose(fit.predict({"x": 0, "o": list("abde")}), [0, 0, 1, 1])
