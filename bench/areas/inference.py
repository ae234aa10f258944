"""Splines, margins and tests of terms. Margins and tests are timed on a fit that is made before."""

from functools import partial

import numpy as np

from bench.cases import Entry, Problem, Work, ours
from bench.external import RSession
from bench.targets import faster, lean

SPLINES = "y ~ ns(x0, 10) + bs(x1, 10) + x2"


def make(n, p, scale):
    import pandas as pd

    rng, n = np.random.default_rng(0), max(round(n * scale), min(n, 10_000))
    X = rng.standard_normal((n, p))
    eta = np.sin(X[:, 0]) + X @ rng.normal(size=p) / np.sqrt(p)
    more = {"y": eta + rng.normal(size=n), "event": 1.0 * (eta > rng.logistic(size=n))}
    groups = {name: pd.Categorical(rng.integers(k, size=n)) for name, k in (("g", 5), ("h", 8))}
    return pd.DataFrame(X).add_prefix("x").assign(**more, **groups)


def our_splines(frame):
    import fastreg as fr

    return lambda: fr.lm(SPLINES, frame).coef


def r_splines(frame):
    columns = {name: frame[name].to_numpy() for name in ("y", "x0", "x1", "x2")}
    return RSession(f"coef(lm({SPLINES}))", packages=["splines"], **columns)


def dense_splines(frame):
    import fastreg as fr

    return np.linalg.lstsq(fr.lm(SPLINES, frame).model_matrix(), frame.y)[0]


def our_margins(frame, formula=None):
    import fastreg as fr

    given = (formula, frame) if formula else (frame.filter(like="x"), frame.event)
    fit = fr.glm(*given, family="binomial")
    return lambda: fit.marginal_effects()[["estimate", "stderr"]].to_numpy()


def statsmodels_margins(frame):
    import statsmodels.api as sm

    fit = sm.Logit(frame.event, sm.add_constant(frame.filter(like="x"))).fit(disp=0, tol=1e-12)

    def run():
        found = fit.get_margeff()
        return np.c_[found.margeff, found.margeff_se]

    return run


def our_anova(frame, kind):
    import fastreg as fr

    fit = fr.lm("y ~ g * h + x0 * g + x1", frame)
    return lambda: np.sort(fit.anova(kind).sum_sq)


def statsmodels_anova(frame, kind):
    import statsmodels.api as sm

    fit = sm.OLS.from_formula("y ~ C(g, Sum) * C(h, Sum) + x0 * C(g, Sum) + x1", frame).fit()
    return lambda: np.sort(
        sm.stats.anova_lm(fit, typ=kind).sum_sq.drop("Intercept", errors="ignore")
    )


def dense_design(frame):
    """The target allows 5% of the 22 columns, and one more for the knots."""
    return Work(8 * 22 * len(frame), 22 * 22 * len(frame))


def splines(shape, n, *targets):
    entries = [ours("", our_splines, *targets), Entry("R", "", r_splines)]
    return Problem(
        f"lm with two splines, {shape}", partial(make, n, 3), dense_splines, entries, dense_design
    )


def margins(shape, n, p, *targets):
    entries = [ours("", our_margins, *targets), Entry("statsmodels", "", statsmodels_margins)]
    name = f"logistic marginal effects, {shape}"
    return Problem(name, partial(make, n, p), lambda frame: statsmodels_margins(frame)(), entries)


def anova(kind):
    peer = partial(statsmodels_anova, kind=kind)
    entries = [ours("", partial(our_anova, kind=kind)), Entry("statsmodels", "", peer)]
    name = f"type {kind} ANOVA, 100k rows"
    return Problem(name, partial(make, 100_000, 2), lambda frame: peer(frame)(), entries)


PROBLEMS = [
    splines("1M rows", 1_000_000, faster(10), lean(0.05 + 1 / 22)),
    splines("200 rows", 200),
    margins("300k×13", 300_000, 13, faster(20)),
    margins("50k×100", 50_000, 100),
    margins("200×5", 200, 5),
    Problem(
        "logistic marginal effects through a spline, factors and a product, 300k rows",
        partial(make, 300_000, 3),
        None,
        [ours("", partial(our_margins, formula="event ~ ns(x0, 5) + g * x1 + h + x2"))],
    ),
    anova(2),
    anova(3),
]
