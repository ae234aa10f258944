"""A fit of each kind to save, and what a loaded one must still say.

`python -m reference.saved`, in tests/, adds to format1/ the files that are not there yet. Those
that are stand for files that users hold: never rewrite them.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import fastreg as fr

FOLDER = Path(__file__).parent / "format1"
FUNCTIONS = {"half": lambda x: x / 2}
RICH = "poly(x, 2) + scale(z) * g + flag + factor(k) + I(w - max(w)) + offset(z / 9)"


def rows(n_rows=90):
    """Plain arithmetic on integers, which no release of a library can change."""
    i = np.arange(n_rows)
    x, z, w, noise = ((i * i * step + i * 7) % 1009 / 503 for step in (13, 101, 211, 367))
    table = pd.DataFrame({"x": x, "z": z, "w": w + 0.5, "k": i % 4 / 2, "flag": i % 5 < 2})
    table["g"] = np.array(["a", "b", "ç"])[i // 2 % 3]
    table["y"] = 3 * abs(x - 1) + z + 2 * (table.g == "b") + noise
    table["count"] = (2 * table.y).astype(int)
    table["size"] = np.where(table.y > 4.5, "large", np.where(table.y > 3.3, "medium", "small"))
    table["gappy"] = table.z.where(i % 11 > 0)
    table["serial"] = 2**60 + i // 4 % 2
    table["h"] = table.g.where(i % 7 > 0)
    return table


def matrix(table):
    return table[["x", "z", "w"]].to_numpy()


def wide(table):
    return np.sin(np.outer(table.x + table.z, np.arange(1, 211)))


def inputs(name, table):
    """Return what `with_data` takes. The first is also what `predict` takes."""
    for ending, columns in ("_array", matrix), ("_wide", wide):
        if name.endswith(ending):
            return columns(table), table.y.to_numpy()
    return (table,)


RECIPES = {
    "linear": lambda d: fr.lm(f"y ~ {RICH}", d, weights="w"),
    "linear_array": fr.lm,
    "linear_aliased": lambda d: fr.lm("log(y) ~ 0 + g + gappy + I(2 * gappy)", d, solver="qr"),
    "linear_functions": lambda d: fr.lm("y ~ poly(half(x), 2)", d, functions=FUNCTIONS),
    "linear_splines": lambda d: fr.lm(
        "y ~ ns(x, 3) + bs(z, 4) + cut(w, 3) + cut(k, c(-Inf, 1, 2))", d
    ),
    "linear_robust": lambda d: fr.lm("y ~ x + I(x == 0)", d).robust(),
    "linear_clustered": lambda d: fr.lm("y ~ x + g", d).robust("HC1", cluster="k"),
    "linear_step": lambda d: fr.step(fr.lm("y ~ x + z + g + flag", d)),
    "linear_subset": lambda d: fr.subsets("y ~ x + z + g", d, cv=3).select(2),
    "linear_step_array": lambda X, y: fr.step(fr.lm(X, y)),
    "linear_absorbed": lambda d: fr.lm("y ~ x + gappy | g + k:flag + serial", d).robust(
        cluster="k"
    ),
    "glm_absorbed": lambda d: fr.glm("count ~ z | h", d, family="poisson"),
    "multi_response_absorbed": lambda d: fr.lm("cbind(y, w) ~ x | g + k", d),
    "instrumented": lambda d: fr.lm("y ~ x | z ~ w + g", d).robust(),
    "instrumented_absorbed": lambda d: fr.lm("y ~ x | k | z ~ w + g", d),
    "multi_response": lambda d: fr.lm("cbind(y, log(w)) ~ x + g", d),
    "moments_array": fr.Moments.of,
    "linear_moments_array": lambda X, y: fr.lm(fr.Moments.of(X, y)),
    "grouped": lambda d: fr.lm_by("y ~ poly(x, 2) + gappy", d, by=["g", "flag"], weights="w"),
    "grouped_keys": lambda d: fr.lm_by("y ~ x", d, by=["k", "serial"]),
    "rolling": lambda d: fr.lm_rolling("y ~ gappy", d, window=80),
    "rolling_panel": lambda d: fr.lm_rolling(
        "y ~ x", d, window=1.5, halflife=0.5, time="w", by="g"
    ),
    "scan": lambda d: fr.scan(d[["x", "gappy"]], d.y, d[["g"]]),
    "glm": lambda d: fr.glm("count ~ poly(x, 2) + g", d, family="poisson", offset="k"),
    "glm_robust": lambda d: fr.glm("y ~ x", d, family="gamma", link="log").robust(),
    "glm_step": lambda d: fr.step(
        fr.glm("ifelse(y > 4, 'up', 'down') ~ z + k", d, family="binomial")
    ),
    "glm_theta": lambda d: fr.glm("I(count^2) ~ x + g", d, family="negative_binomial"),
    "glm_tweedie": lambda d: fr.glm("y ~ x + g", d, family="tweedie", power=1.5),
    "glm_firth": lambda d: fr.glm("I(x > 1) ~ x", d, family="binomial", firth=True),
    "glm_multinomial": lambda d: fr.glm("size ~ w + gappy", d, family="multinomial").robust(),
    "glm_ordinal": lambda d: fr.step(fr.glm("k ~ z + g + y", d, family="ordinal")),
    "glm_separated": lambda d: fr.glm("I(x > 1) ~ x", d, family="binomial"),
    "m_estimate": lambda d: fr.rlm("y ~ x + g", d, method="mm", weights="w").robust(cluster="k"),
    "quantile": lambda d: fr.rq("y ~ x + gappy", d, tau=0.3),
    "quantiles": lambda d: fr.rq("y ~ x + g", d, tau=[0.3, 0.6]),
    "penalised_path": lambda d: fr.elastic_net("y ~ x + z + g", d, cv=3, n_lambdas=6),
    "penalised_path_wide": lambda X, y: fr.lasso(X, y, n_lambdas=3, lambda_min_ratio=0.5),
    "penalised_fit": lambda d: fr.lasso("y ~ x + g", d, cv=3, n_lambdas=5).select("1se"),
    "penalised_fit_root": lambda d: fr.ridge("y ~ x + I(x + z / 1e6)", d, lambdas=[1e-12]).at(
        1e-12
    ),
    "penalised_fit_glm": lambda d: fr.ridge("count ~ z + g", d, family="poisson").select("aic"),
    "penalised_path_levels": lambda d: fr.ridge(
        "y ~ x * g + I(z > 0)", d, cv=3, score="mae", n_lambdas=4
    ),
    "penalised_path_blocks": lambda d: fr.group_lasso("y ~ poly(x, 2) + g", d, n_lambdas=4),
    "penalised_path_classes": lambda d: fr.lasso(
        "size ~ w + g", d, family="multinomial", lambdas=[0.1, 0.02]
    ),
    "penalised_fit_bounds": lambda d: fr.lasso(
        "count ~ z + g", d, family="tweedie", power=1.5, lower={"z": 0.1}, lambdas=0.01
    ).at(0.01),
    "penalised_fit_stream": lambda d: fr.lasso(
        "y ~ poly(x, 2) + g", lambda: iter([d[:40], d[40:]]), cv=3, n_lambdas=5
    ).select(),
    "subsets": lambda d: fr.subsets("y ~ x + z + g", d, cv=3, force_in="z"),
    "subsets_stream": lambda d: fr.subsets("y ~ x + z", lambda: iter([d[:40], d[40:]]), cv=3),
    "subsets_array": fr.subsets,
    "tree": lambda d: fr.tree("y ~ x + gappy + h", d, cv=3, missing="impute", min_split=8),
    "tree_array": fr.tree,
    "model_tree": lambda d: fr.model_tree("y ~ x + z + g", d),
    "model_tree_classifier": lambda d: fr.model_tree("size ~ x + z + g", d, min_leaf=15),
}


def fit_of(name, table):
    with warnings.catch_warnings(action="ignore", category=fr.FitWarning):
        return RECIPES[name](*inputs(name, table))


def predictions(name, fit, table):
    if isinstance(fit, fr.Scan):
        return np.resize(fit.pvalue, len(table))
    fit = fit.select() if isinstance(fit, fr.Subsets) else fit
    fit = fr.lm(fit) if isinstance(fit, fr.Moments) else fit
    return getattr(fit, "predict_proba", fit.predict)(inputs(name, table)[0])


def summary(fit):
    return str(fit.summary() if hasattr(fit, "summary") else fit)


if __name__ == "__main__":
    for name in RECIPES:
        if not (path := FOLDER / f"{name}.json").exists():
            fit = fit_of(name, rows())
            fit.save(path)
            found = predictions(name, fit, rows().iloc[1:7]).tolist()
            path.with_suffix(".predictions").write_text(json.dumps(found) + "\n")
            text = summary(fr.load(path, functions=FUNCTIONS))
            path.with_suffix(".summary").write_text(text + "\n", encoding="utf-8")
