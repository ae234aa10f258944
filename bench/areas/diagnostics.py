"""Influence, collinearity, robust errors, check() and plot()."""

import io
from functools import partial

import numpy as np

from bench.cases import Entry, Problem, Work, ours
from bench.data import Sample, fortran, linear_sample, named_columns, row_blocks, with_ones
from bench.external import RSession
from bench.targets import faster, lean, within

N_COMPARED = 1000  # rows whose Cook's distances are compared, so that R need not print them all


def work(sample: Sample, n_passes: int = 1) -> Work:
    n, p = sample.X.shape
    return Work(sample.X.nbytes + sample.y.nbytes, n_passes * n * p**2)


def pandas_frame(sample: Sample):
    import pandas as pd

    return pd.DataFrame(named_columns(sample.X) | {"y": sample.y}, copy=False)


# Fit and Cook's distance


def trusted_cooks(sample: Sample) -> np.ndarray:
    basis = np.linalg.qr(with_ones(sample.X, "F"))[0]
    return cooks_from(sample.y - basis @ (sample.y @ basis), (basis**2).sum(axis=1), basis.shape[1])


def cooks_from(residuals, leverage, rank):
    variance = residuals @ residuals / (len(residuals) - rank)
    return ((residuals / (1 - leverage)) ** 2 * leverage / (rank * variance))[:N_COMPARED]


def our_cooks(sample, layout=np.asarray):
    import fastreg as fr

    X = layout(sample.X)
    return lambda: fr.lm(X, sample.y).influence().cooks_distance[:N_COMPARED].copy()


def our_formula_cooks(sample):
    import fastreg as fr

    frame = pandas_frame(sample)
    return lambda: fr.lm("y ~ .", frame).influence().cooks_distance[:N_COMPARED].copy()


def numpy_cooks(sample, order):
    design = with_ones(sample.X, order)

    def run():
        basis = np.linalg.inv(np.linalg.cholesky(design.T @ design)) @ design.T
        residuals = sample.y - (basis @ sample.y) @ basis
        return cooks_from(residuals, np.einsum("ij,ij->j", basis, basis), len(basis))

    return run


def statsmodels_cooks(sample):
    from statsmodels.api import OLS

    design = with_ones(sample.X, "F")
    return lambda: OLS(sample.y, design).fit().get_influence().cooks_distance[0][:N_COMPARED]


def r_cooks(sample):
    return RSession(f"cooks.distance(lm(y ~ X))[1:{N_COMPARED}]", X=sample.X, y=sample.y)


# VIF


def inverse_correlations(sample, layout=np.asarray):
    X = layout(sample.X)
    return lambda: np.linalg.inv(np.corrcoef(X, rowvar=False)).diagonal()


def our_vif(sample, layout=np.asarray):
    import fastreg as fr

    X = layout(sample.X)
    return lambda: fr.vif(X)["vif"].to_numpy()


# check() and plot(). The answer is the fit's sigma, which shows only that the work was of this fit.


def trusted_sigma(sample: Sample) -> np.ndarray:
    blocks = (
        np.c_[with_ones(sample.X[rows], "C"), sample.y[rows]] for rows in row_blocks(sample.X)
    )
    lower = np.linalg.cholesky(sum(block.T @ block for block in blocks))
    return np.array([lower[-1, -1] / np.sqrt(len(sample.y) - len(lower) + 1)])


def our_fit(sample):
    import fastreg as fr

    return lambda: [fr.lm(sample.X, sample.y).sigma]


def after_fit(sample, action):
    import fastreg as fr

    fit = fr.lm(sample.X, sample.y)

    def run():
        action(fit)
        return [fit.sigma]

    return run


our_check = partial(after_fit, action=lambda fit: str(fit.check()))
our_plot = partial(after_fit, action=lambda fit: fit.plot().savefig(io.BytesIO(), format="png"))

LAGS = 20


def our_hac(sample):
    import fastreg as fr

    return lambda: fr.lm(sample.X, sample.y).robust("HAC", lags=LAGS).stderr


def statsmodels_hac(sample):
    from statsmodels.api import OLS

    model = partial(OLS, sample.y, with_ones(sample.X, "F"))
    options = {"maxlags": LAGS, "use_correction": True}
    return lambda: model().fit(cov_type="HAC", cov_kwds=options).bse


def clusters(sample: Sample) -> list[np.ndarray]:
    return [
        np.arange(len(sample.y)) // 10,
        np.random.default_rng(0).integers(0, 4300, len(sample.y)),
    ]


def our_two_way(sample):
    import fastreg as fr

    ways = clusters(sample)
    return lambda: fr.lm(sample.X, sample.y).robust(cluster=ways).stderr


def statsmodels_two_way(sample):
    from statsmodels.api import OLS

    model, groups = partial(OLS, sample.y, with_ones(sample.X, "F")), np.array(clusters(sample)).T
    return lambda: model().fit(cov_type="cluster", cov_kwds={"groups": groups}).bse


COOK_TARGETS = faster(4, "NumPy"), faster(30, "R", "statsmodels")
VIF_TARGET = faster(4, "NumPy")
PROBLEMS = [
    Problem(
        "Cook 1M×20",
        partial(linear_sample, 1_000_000, 20),
        trusted_cooks,
        [
            ours("C", our_cooks, *COOK_TARGETS, lean(1 / 21 + 0.05)),  # the output, and 5%
            ours("Fortran", partial(our_cooks, layout=fortran), *COOK_TARGETS),
            ours("formula", our_formula_cooks, *COOK_TARGETS),
            *(Entry("NumPy", order, partial(numpy_cooks, order=order)) for order in "CF"),
            Entry("statsmodels", "OLSInfluence", statsmodels_cooks),
            Entry("R", "cooks.distance", r_cooks),
        ],
        partial(work, n_passes=2),
    ),
    Problem(
        "VIF 500k×40",
        partial(linear_sample, 500_000, 40),
        lambda sample: inverse_correlations(sample)(),
        [
            ours("C", our_vif, VIF_TARGET, lean(0.05)),
            ours("Fortran", partial(our_vif, layout=fortran), VIF_TARGET),
            Entry("NumPy", "C", inverse_correlations),
            Entry("NumPy", "Fortran", partial(inverse_correlations, layout=fortran)),
        ],
        work,
    ),
    Problem(
        "Newey-West 500k×20, 20 lags",
        partial(linear_sample, 500_000, 20),
        lambda sample: statsmodels_hac(sample)(),
        [ours("C", our_hac, faster(20)), Entry("statsmodels", "OLS", statsmodels_hac)],
    ),
    Problem(  # statsmodels scales each way by its own count, which moves the fourth digit
        "Two-way clusters 1M×5",
        partial(linear_sample, 1_000_000, 5),
        None,
        [ours("C", our_two_way, faster(2)), Entry("statsmodels", "OLS", statsmodels_two_way)],
    ),
    Problem(
        "10k×20",
        partial(linear_sample, 10_000, 20),
        trusted_sigma,
        [ours("check", our_check), ours("plot", our_plot)],
    ),
    Problem(
        "10M×20",
        partial(linear_sample, 10_000_000, 20),
        trusted_sigma,
        [
            ours("fit", our_fit),
            ours("check", our_check, within(10, "10M×20, fit", called="the fit"), lean(0.05)),
            ours("plot", our_plot, within(3, "10k×20, plot", called="10k rows"), lean(0.05)),
        ],
        work,
    ),
]
