"""The same values give the same answer, whatever holds them and whichever way they go.

Each example draws a model, a way to fit it, a way to keep the fit, a result, and a way to hold any
new rows. The answer must be that of plain float64 arrays in memory. Every model, container and
result belongs in the tables here.
"""

import functools
import pickle
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr

N_ROWS, WIDTH = 240, 12
NAMES = [f"x{j}" for j in range(WIDTH)]
FORMULA = " + ".join([*NAMES[:4], "g", "factor(dose)", "I(dose > 0.2):x0"])


@functools.cache
def table_of(seed, n_rows):
    """Values that float32 holds exactly, apart from `dose`, which is only ever a label.

    X is thin enough to be read as sparse, though its first column is full and far from zero.
    """
    rng = np.random.default_rng(seed)
    X = rng.integers(-64, 64, (n_rows, WIDTH)) / 32 * (rng.random((n_rows, WIDTH)) < 0.04)
    X[:, 0] = 50 + rng.integers(-64, 64, n_rows) / 32
    X[: 3 * WIDTH, 1:] += np.tile(np.eye(WIDTH)[:, 1:], (3, 1))[:n_rows] * (n_rows == N_ROWS)
    signal = (X[:, 0] - 50 + X[:, 1] - X[:, 2]) / 2
    grade = np.random.default_rng([seed, 1]).binomial(2, 1 / (1 + np.exp(-signal)))
    return dict(zip(NAMES, X.T.copy(), strict=True)) | {
        "g": np.array(["a", "b", "c"])[np.arange(n_rows) * 7 % 3],
        "dose": rng.choice([0.1, 0.2, 0.3], n_rows),
        "site": np.arange(n_rows) % 2 * 1.0,
        "w": rng.integers(1, 5, n_rows) / 2,
        "y": np.round(16 * (signal + rng.normal(size=n_rows))) / 16,
        "count": 1.0 + rng.poisson(np.exp(signal)),
        "share": rng.binomial(8, 1 / (1 + np.exp(-signal))).clip(1, 7) / 8,
        "grade": np.where(np.arange(n_rows) < 3 * WIDTH, np.arange(n_rows) // WIDTH, grade) / 2,
    }


def matrix_of(table):
    return np.column_stack([table[name] for name in NAMES])


def single(table):
    return {name: v.astype("f4") if v.dtype == float else v for name, v in table.items()}


def in_chunks(table):
    whole = pa.table(table)
    return pa.concat_tables([whole.slice(0, 5), whole.slice(5)])


def frozen_csc(X):
    matrix = sparse.csc_array(X)
    for array in matrix.data, matrix.indices, matrix.indptr:
        array.flags.writeable = False
    return matrix


MATRICES = {
    "float64": np.array,
    "Fortran float32": lambda X: np.asfortranarray(X, "f4"),
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "masked": np.ma.array,
    "list": np.ndarray.tolist,
    "CSR": sparse.csr_array,
    "read-only CSC": frozen_csc,
    "COO float32": lambda X: sparse.coo_array(X.astype("f4")),
    "pandas": lambda X: pd.DataFrame(X, columns=NAMES),
    "polars float32": lambda X: pl.DataFrame(X.astype("f4"), NAMES),
}
TABLES = {
    "dict": dict,
    "dict of float32": single,
    "dict of lists": lambda table: {name: v.tolist() for name, v in table.items()},
    "pandas": pd.DataFrame,
    "pandas nullable": lambda table: pd.DataFrame(single(table)).convert_dtypes(),
    "pandas categories": lambda table: pd.DataFrame(table).astype({"g": "category"}),
    "pandas objects": lambda table: pd.DataFrame(table).astype(object),
    "polars float32": lambda table: pl.DataFrame(single(table)),
    "Arrow chunks": in_chunks,
    "Arrow float32": lambda table: pa.table(single(table)),
}
MATRIX_STREAMS = {"Dask array": lambda X: da.from_array(X, (70, WIDTH))}
TABLE_STREAMS = {
    "function": lambda table: lambda: (in_chunks(table).slice(i, 100) for i in (0, 100, 200)),
    "LazyFrame": lambda table: pl.LazyFrame(single(table)),
    "dataset": lambda table: ds.dataset(in_chunks(table)),
    "Dask frame": lambda table: dd.from_pandas(pd.DataFrame(table), npartitions=3),
}


def computed(value):
    return np.asarray(value.compute() if hasattr(value, "compute") else value, float)


ON_NEW_ROWS = {
    "predict": lambda fit, new, **by: fit.predict(new, **by),
    "interval": lambda fit, new, **by: fit.predict_interval(new, "confidence", **by),
    "robust interval": lambda fit, new: fit.robust("HC1").predict_interval(new, "confidence"),
    "margins there": lambda fit, new, **by: fit.marginal_effects("x0", new, **by),
    "leaf": lambda fit, new: fit.leaf_of(new),
}
ON_OWN_ROWS = {
    **{
        name: lambda fit, name=name: getattr(fit, name)
        for name in ("coef", "coefs", "stderr", "aic", "df", "importance", "fitted", "residuals")
    },
    "anova": lambda fit: fit.anova(),
    "robust anova": lambda fit: fit.robust().anova(),
    "type 3": lambda fit: fit.anova(3),
    "Wald": lambda fit: fit.wald("x1 = x2", "x3").statistic,
    "margins": lambda fit: fit.marginal_effects(),
    "means": lambda fit: fit.marginal_means("x1", "grid", at=[0, 1]),
    "HAC": lambda fit: fit.robust("HAC", lags=3).stderr,
    "two-way": lambda fit: fit.robust(cluster=np.divmod(np.arange(N_ROWS), 15)).stderr,
    "serial": lambda fit: fr.diagnostics.breusch_godfrey(fit, 2).statistic,
    "effects": lambda fit: next(iter(fit.effects.values())),
    "instruments": lambda fit: fit.robust().iv_tests(),
    "vif": lambda fit: fit.vif(),
    "cook": lambda fit: fit.influence().top(5),
    "check": lambda fit: fit.check().table[["pvalue", "effect"]],
    "validation": lambda fit: fr.cross_validate(fit, cv=3).pooled,
    "between": lambda fit: fit.at(0.0123).coef,
    "step": lambda fit: fr.step(fit).coef,
}
ANY_FIT = "predict", "fitted", "residuals"
TESTS = "type 3", "Wald", "margins", "means", "margins there"
INFERENTIAL = (
    *TESTS, *ANY_FIT, "coef", "stderr", "aic", "interval", "robust interval", "anova",
    "robust anova", "vif", "cook", "check", "validation", "step", "HAC", "two-way",
)  # fmt: skip
LINEAR = *INFERENTIAL, "serial"
ABSORBED = *(name for name in INFERENTIAL if name not in ("robust interval", "check")), "effects"
INSTRUMENTED = *(name for name in ABSORBED if name not in ("aic", "step")), "instruments"
# A stream's clusters are names, which tests/inference compares.
NEED_MEMORY = "HAC", "two-way", "serial"
CLASSES = *TESTS, *ANY_FIT, "coef", "stderr", "aic", "anova", "validation", "step", "HAC", "two-way"
RESISTANT = *(name for name in CLASSES if name not in ("aic", "step")), "robust interval"
ONE_LAMBDA = *ANY_FIT, "coef", "df", "aic", "validation"
PATH = "predict", "coefs", "df", "between"
TREE = *ANY_FIT, "importance", "leaf", "validation"


class Model(NamedTuple):
    fit: object
    results: tuple[str, ...]
    response: str = "y"
    streams: bool = False
    parts: str = ""  # of a formula, after its terms. Arrays absorb `site` if the formula does.


def chosen(path, **options):
    return lambda *data, **more: path(*data, **options, **more).at(0.02)


PRECISE = {"lambdas": [0.1, 0.02], "tol": 1e-10}
MODELS = {
    "lm": Model(fr.lm, LINEAR, streams=True),
    "lm by QR": Model(functools.partial(fr.lm, solver="qr"), LINEAR, streams=True),
    "splines": Model(fr.lm, LINEAR, streams=True, parts="+ ns(share, 3) + cut(count, 2)"),
    "responses": Model(fr.lm, (*ANY_FIT, "coef", "stderr", "aic"), "cbind(y, count)"),
    "logistic": Model(functools.partial(fr.glm, family="binomial"), INFERENTIAL, "share", True),
    "gamma": Model(
        functools.partial(fr.glm, family="gamma", link="log"), INFERENTIAL, "count", True
    ),
    "negative binomial": Model(
        functools.partial(fr.glm, family="negative_binomial"), INFERENTIAL, "count", True
    ),
    "Tweedie": Model(
        functools.partial(fr.glm, family="tweedie", power=1.5), INFERENTIAL, "count", True
    ),
    "Firth": Model(
        functools.partial(fr.glm, family="binomial", firth=True), INFERENTIAL, "share", True
    ),
    "multinomial": Model(functools.partial(fr.glm, family="multinomial"), CLASSES, "grade", True),
    "ordinal": Model(functools.partial(fr.glm, family="ordinal"), CLASSES, "grade", True),
    "absorbed": Model(fr.lm, ABSORBED, streams=True, parts="| site"),
    "absorbed Poisson": Model(
        functools.partial(fr.glm, family="poisson"), ABSORBED, "count", True, "| site"
    ),
    "absorbed responses": Model(
        fr.lm, (*ANY_FIT, "coef", "stderr"), "cbind(y, count)", parts="| site"
    ),
    "instruments": Model(fr.lm, INSTRUMENTED, streams=True, parts="| site | share ~ count + x5"),
    "Huber": Model(fr.rlm, RESISTANT),
    "MM": Model(functools.partial(fr.rlm, method="mm"), (*ANY_FIT, "coef", "stderr")),
    "quantile": Model(functools.partial(fr.rq, tau=0.4), RESISTANT),
    "quantiles": Model(functools.partial(fr.rq, tau=[0.3, 0.5]), (*ANY_FIT, "coef", "stderr")),
    "lasso path": Model(functools.partial(fr.lasso, **PRECISE), PATH, streams=True),
    "ridge": Model(chosen(fr.ridge, **PRECISE), ONE_LAMBDA, streams=True),
    "Poisson path": Model(
        functools.partial(fr.lasso, family="poisson", **PRECISE), PATH, "count", True
    ),
    "logistic net": Model(
        chosen(fr.elastic_net, family="binomial", **PRECISE), ONE_LAMBDA, "share", True
    ),
    "bounded Tweedie path": Model(
        functools.partial(fr.lasso, family="tweedie", power=1.5, upper=0.1, **PRECISE),
        PATH,
        "count",
        True,
    ),
    "multinomial lasso": Model(
        chosen(fr.lasso, family="multinomial", **PRECISE), ONE_LAMBDA, "grade", True
    ),
    "group lasso": Model(functools.partial(fr.group_lasso, **PRECISE), PATH, streams=True),
    "tree": Model(fr.tree, TREE),
    "model tree": Model(fr.model_tree, TREE),
    "groups": Model(fr.lm_by, (*ANY_FIT, "coef", "stderr")),
    "fading windows": Model(
        functools.partial(fr.lm_rolling, window=None, min_periods=200, halflife=300),
        (*ANY_FIT, "coef", "stderr"),
    ),
    "windows": Model(functools.partial(fr.lm_rolling, window=200), (*ANY_FIT, "coef", "stderr")),
}


def arguments(name, is_formula, hold, table, weighted):
    """Return the formula or nothing, the data, and the vectors that go with it."""
    response, vectors = MODELS[name].response, {"weights": "w"} if weighted else {}
    vectors |= {"by": "site"} if name == "groups" else {}
    if is_formula:
        return [f"{response} ~ {FORMULA} {MODELS[name].parts}"], [hold(table)], vectors
    vectors |= {"absorb": "site"} if MODELS[name].parts else {}
    y = table[response] if response in table else np.c_[table["y"], table["count"]]
    return [], [hold(matrix_of(table)), y], {key: table[v] for key, v in vectors.items()}


def saved(fit):
    with tempfile.TemporaryDirectory() as folder:
        fit.save(Path(folder, "fit.json"))
        return fr.load(Path(folder, "fit.json"))


KEEPING = {
    "as fitted": None,
    "pickled": lambda fit: pickle.loads(pickle.dumps(fit)),
    "saved": saved,
}


def answer(name, is_formula, holds, keep, result, seed, weighted, n_new):
    """`holds` make the data of the fit, that which restores it, and the new rows."""
    table = table_of(seed, N_ROWS)
    formula, data, vectors = arguments(name, is_formula, holds[0], table, weighted)
    fit = MODELS[name].fit(*formula, *data, **vectors)
    if keep is not None:
        fit = keep(fit).with_data(
            *arguments(name, is_formula, holds[1], table, weighted)[1], **vectors
        )
    if result in ON_OWN_ROWS:
        return computed(ON_OWN_ROWS[result](fit))
    new = table_of(seed + 100, n_new)
    by = {"by": new["site"]} if name == "groups" and not is_formula else {}
    by |= {"absorb": new["site"]} if "absorb" in vectors else {}
    rows = holds[2](new if is_formula else matrix_of(new))
    return computed(ON_NEW_ROWS[result](fit, rows, **by))


@pytest.mark.filterwarnings(
    "ignore:The multiway covariance had negative", "ignore:.*folds. The classes are sep"
)
@pytest.mark.parametrize(
    ("name", "is_formula"),
    [
        (name, own)
        for name in MODELS
        for own in (False, True)
        if own or name not in ("instruments", "splines")
    ],
)
@given(data=st.data())
@settings(max_examples=30)
def test_every_route_gives_the_plain_answer(name, is_formula, data):
    def draw(label, choices):
        return choices[data.draw(st.sampled_from(list(choices)), label=label)]

    model, plain = MODELS[name], TABLES["dict"] if is_formula else MATRICES["float64"]
    in_memory, streams = (TABLES, TABLE_STREAMS) if is_formula else (MATRICES, MATRIX_STREAMS)
    result = data.draw(st.sampled_from(model.results), label="result")
    if model.parts and (not is_formula or result == "validation"):
        streams = {}
    if result in ("step", "anova", "type 3") and model.fit is not fr.lm:  # hundreds of passes
        streams = {key: streams[key] for key in streams if key == "function"}
    for_fits = in_memory | (streams if model.streams and result not in NEED_MEMORY else {})
    for_new = in_memory | ({} if result == "leaf" else streams)
    holds = draw("fit", for_fits), draw("with_data", for_fits), draw("new rows", for_new)
    keep = draw("keeping", KEEPING)
    rest = (
        result,
        *data.draw(st.tuples(st.integers(0, 3), st.booleans(), st.sampled_from([1, 9, 290]))),
    )
    with warnings.catch_warnings(action="ignore", category=fr.RankWarning):
        expected = answer(name, is_formula, [plain] * 3, None, *rest)
        found = answer(name, is_formula, holds, keep, *rest)
    assert np.isfinite(expected).any()
    assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


@given(data=st.data())
@settings(max_examples=30)
def test_a_scan_gives_the_plain_answer(data):
    hold, hold_covariates, keep = (
        choices[data.draw(st.sampled_from(list(choices)))]
        for choices in (MATRICES, TABLES, KEEPING)
    )
    table = table_of(data.draw(st.integers(0, 3)), N_ROWS)
    X, covariates = matrix_of(table), {name: table[name] for name in ("w", "g")}
    expected = fr.scan(X, table["y"], covariates=covariates)
    found = fr.scan(hold(X), table["y"], covariates=hold_covariates(covariates))
    assert np.isfinite(expected.coef).all()
    assert_allclose((keep(found) if keep else found).tidy(), expected.tidy(), rtol=1e-6, atol=1e-7)
