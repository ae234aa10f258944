"""Least squares: the entry point."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastreg.annotations import Functions, Missing, Solver, TableLike, VectorLike
from fastreg.arguments import check_choice, explains_keywords
from fastreg.core.inputs import Inputs, warn_of_trimmings
from fastreg.core.training import Data, Options, Sample, Training
from fastreg.data.arrays import ArrayDesign, ArraySource
from fastreg.data.input_errors import looks_swapped, swapped
from fastreg.data.parts import Array
from fastreg.exceptions import warn
from fastreg.kernels.ols.ols_single_call import COEF
from fastreg.linalg.least_squares import SOLVERS
from fastreg.linear.multi_response import fit_responses, open_responses
from fastreg.linear.response_panels import Responses
from fastreg.linear.result import LinearFit, fit_linear
from fastreg.linear.schema import LinearState
from fastreg.linear.single_call import try_small, unpack_small
from fastreg.passes.threads import count_threads


@explains_keywords
def lm(
    X: TableLike,
    y: TableLike | None = None,
    *,
    data: TableLike | None = None,
    weights: VectorLike | None = None,
    offset: VectorLike | None = None,
    absorb: TableLike | None = None,
    intercept: bool = True,
    missing: Missing | None = None,
    solver: Solver = "auto",
    functions: Functions | None = None,
    threads: int | None = None,
) -> LinearFit | Any:
    """Fit a linear model by least squares, as `lm(formula, data)` or `lm(X, y)`.

    Args:
        X: An R formula, or the predictors as an array, a frame or a sparse matrix. A formula that
            ends in `| price ~ cost` has instruments, and gives an `InstrumentedFit`.
        y: The formula's data, or the response. Several columns, like `cbind(y, z) ~` in a formula,
            give a `MultiResponseFit` in place of a `LinearFit`.
        data: The formula's data, if not given second.
        weights: Each row's precision, as a vector or a column's name.
        offset: A known part of each prediction, as a vector or a column's name.
        absorb: For (X, y), factors to fit without columns: a vector or a column's name, or a list
            of them. A formula says `y ~ x | worker + firm`.
        intercept: Whether (X, y) gets a constant column; a formula says `- 1` instead.
        missing: "drop" or "raise". By default a formula drops incomplete rows and arrays raise.
        solver: "auto" returns to the rows when the normal equations would leave under about 10
            digits, "normal" only under 7, and "qr" always.
        functions: Functions that the formula may call, by name.
        threads: By default, the cores that this process may use.
    """
    if (
        type(X) is np.ndarray
        and (intercept is True or intercept is False)
        and offset is functions is data is absorb is None
        and (missing is None or missing in ("drop", "raise"))
        and (threads is None or (type(threads) is int and threads > 0))
        and solver == "auto"
        and (fit := _small_fit(X, y, weights, intercept, missing or "raise", threads)) is not None
    ):
        return fit
    check_choice("solver", solver, SOLVERS)
    source, missing = open_responses(
        Inputs.of(X, y, data, intercept, missing, functions, absorb, takes_parts=True)
    )
    if isinstance(source, Responses):
        if looks_swapped(X, y):
            warn(f"{swapped(y)} For several responses, give X the shape (rows, 1).")
        with (given := Data(source, weights, offset, missing, threads, absorb)).progress():
            return fit_responses(given, solver)
    if (
        type(source) is ArraySource
        and source.frame is not None
        and offset is absorb is None
        and solver == "auto"
        and (arrays := source.as_arrays())
        and (fit := _small_fit(*arrays, weights, bool(intercept), missing, threads, source))
    ):
        count_threads(threads)  # refuses a wrong value
        warn_of_trimmings(source.frame, *source.bind(None))
        return fit
    return fit_linear(Data(source, weights, offset, missing, threads, absorb), solver)


def _small_fit(
    X: Array,
    y: Any,
    weights: Any,
    intercept: bool,
    missing: str,
    threads: int | None,
    source: ArraySource | None = None,
) -> LinearFit | None:
    """Find the coefficients in one call if that can be done, and all else when it is asked for.

    `source` is given if X is a view of its frame.
    """
    if not (small := try_small(X, y, weights, intercept)):
        return None
    (results, checksum), n_rows, width = small, len(X), X.size // len(X)

    def get_state() -> LinearState:
        design = source.design if source else ArrayDesign.unnamed(width, intercept)
        known = design, Options(missing, threads, weights is not None), Sample(n_rows)
        return LinearState(*known, "auto", *unpack_small(results, width))

    def get_training() -> Training:
        data = Data(source or ArraySource(X, y, intercept), weights, None, missing, threads)
        training = Training(data, *data.bind())
        training.rows.verify(checksum)
        return training

    coef = results[COEF, 1 - intercept : width + 1]
    return LinearFit._lazily(get_state, get_training, coef=coef)
