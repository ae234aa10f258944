"""scikit-learn's checks of X, y, weights and folds, without its copy or its scan of X."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.model_selection import KFold, check_cv
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from fastreg.data.device import is_on_device, unsupported
from fastreg.data.folds import Folds, Partition, read_folds
from fastreg.data.frames import Frame, is_frame
from fastreg.data.parts import Array, Floats
from fastreg.data.storage import is_instance
from fastreg.data.streams import refuse_streams
from fastreg.passes.threads import count_threads

_LARGE_FRAME = 2**20  # values; a smaller frame is quicker to copy than to read by column


def _is_real(values: Any) -> bool:
    return type(values) is np.ndarray and values.dtype.kind in "biuf" and values.size > 0


def _is_large_frame(X: Any) -> bool:
    """Say whether this is a large pandas or polars frame of dense numbers."""
    if not (is_frame(X) and hasattr(X, "dtypes")) or X.shape[0] * X.shape[1] < _LARGE_FRAME:
        return False
    if is_instance(X, "polars", "DataFrame"):
        return all(dtype.is_numeric() for dtype in X.dtypes)
    return all(dtype.kind in "biuf" and not hasattr(dtype, "fill_value") for dtype in set(X.dtypes))


def read_X(estimator: Any, X: Any, y: Any = "no_validation", *, reset: bool) -> Any:  # noqa: N802
    """Return an array, a sparse matrix or a frame of numbers, which may yet hold NaN."""
    if is_on_device(X):
        raise unsupported("fastreg.sklearn")
    checked = X
    if not ((_is_real(X) and X.ndim == 2) or _is_large_frame(X)):
        refuse_streams("An estimator of fastreg.sklearn", X)
        options = {"accept_sparse": ["csr", "csc"], "ensure_all_finite": False}
        checked = check_array(X, input_name="X", estimator=estimator, **options)
    validate_data(estimator, X if is_frame(X) else checked, y, reset=reset, skip_check_array=True)
    return checked


def result_dtype(X: Any) -> Any:
    """As in scikit-learn, float32 data gives float32 results."""
    if is_frame(X):
        frame = Frame(X)
        is_single = all(
            frame.column(name).float_type in (np.float32, np.float16) for name in frame.names
        )
    else:
        is_single = X.dtype == np.float32
    return np.float32 if is_single else np.float64


@contextmanager
def explaining_gaps(estimator: Any, X: Any) -> Iterator[None]:
    """Give scikit-learn's own error if the work fails and X has a value that is not finite."""
    try:
        yield
    except ValueError:
        try:
            check_array(X, accept_sparse="csr", input_name="X", estimator=estimator)
        except ValueError as error:
            raise error from None
        raise


def read_y(estimator: Any, X: Any, y: Any, *, several: bool) -> Array:
    if not (_is_real(y) and y.ndim <= 1 + several and np.isfinite(y.sum(dtype=float))):
        y = check_array(y, ensure_2d=False, dtype=float, input_name="y", estimator=estimator)
    y = y if several or y.ndim == 1 else column_or_1d(y, warn=True)
    if y.ndim == 0 or len(y) != X.shape[0]:
        check_consistent_length(X, y)
    return y


def read_classes(estimator: Any, X: Any, y: Any) -> tuple[Array, Array]:
    """Return the sorted labels, and each row's place among them."""
    if not (_is_real(y) and y.ndim == 1):
        y = column_or_1d(y, warn=True)
    check_consistent_length(X, y)
    if y.dtype.kind in "biuf":  # a few whole numbers need no sorting
        low, high = float(y.min()), float(y.max())
        if high - low < min(len(y) / 2, 2**16) and max(-low, high) < 2**24:
            codes = y.astype(np.intp)
            if y.dtype.kind != "f" or (codes == y).all():
                codes -= int(low)
                occurs = np.bincount(codes) > 0
                classes = (np.flatnonzero(occurs) + int(low)).astype(y.dtype)
                return classes, codes if occurs.all() else (np.cumsum(occurs) - 1)[codes]
    y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=estimator)
    check_classification_targets(y)
    classes = np.unique(y)
    return classes, np.searchsorted(classes, y)


def read_weights(X: Any, sample_weight: Any) -> Floats | None:
    if sample_weight is None:
        return None
    n_rows = X.shape[0]
    weights = np.full(n_rows, sample_weight) if isinstance(sample_weight, Real) else sample_weight
    if not _is_real(weights):
        weights = check_array(weights, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}; pass {n_rows:,} values.")
    if not (weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise ValueError(
            "Every sample_weight must be finite and not negative, and they must not all be zero."
        )
    return np.ascontiguousarray(weights, float)


def is_routing() -> bool:
    return bool(get_config()["enable_metadata_routing"])


def routed(estimator: Any, sample_weight: Any, params: dict[str, Any], to: str) -> dict[str, Any]:
    """Return the metadata for the "splitter" or the "scorer"."""
    given = {} if sample_weight is None else {"sample_weight": sample_weight}
    if is_routing():
        found = process_routing(estimator, "fit", **given, **params)
        return dict(found[to]["split" if to == "splitter" else "score"])
    if params:
        raise ValueError(
            f"{type(estimator).__name__}.fit takes {min(params)}= only with metadata routing; "
            "call sklearn.set_config(enable_metadata_routing=True)."
        )
    return given if to == "scorer" else {}


def folds_of(cv: Any, X: Any, y: Array, metadata: dict[str, Any]) -> Folds:
    """Read `cv` as scikit-learn does: a count, or None for 5, means folds of consecutive rows."""
    splitter, n_rows = check_cv(cv), len(y)
    if type(splitter) is KFold and not splitter.shuffle and splitter.n_splits <= n_rows:
        count = splitter.n_splits
        sizes = n_rows // count + (np.arange(count) < n_rows % count)
        codes = np.repeat(np.arange(count, dtype=np.min_scalar_type(count)), sizes)
        return Folds(n_rows, [Partition(count, codes)], range(count))
    pairs = splitter.split(X, y, **metadata)
    return read_folds([tuple(map(_positions, pair)) for pair in pairs], n_rows)


def _positions(rows: Any) -> Array:
    rows = np.asarray(rows)
    return np.flatnonzero(rows) if rows.dtype == bool else rows


def read_alphas(alphas: Any, name: str, *, allows_zero: bool = True) -> Floats:
    values = np.array(alphas, float, ndmin=1)
    least = "zero or more" if allows_zero else "positive"
    is_allowed = np.isfinite(values) & (values >= 0 if allows_zero else values > 0)
    if values.ndim != 1 or not len(values) or not is_allowed.all():
        raise ValueError(f"{name} must be one or more finite numbers, each {least}: {alphas!r}.")
    return values


def threads_of(n_jobs: Integral | None) -> int | None:
    """Count as joblib does, but None means all cores: scikit-learn's BLAS would use them too."""
    if n_jobs is None:
        return None
    if not isinstance(n_jobs, Integral) or not n_jobs:
        raise ValueError(f"n_jobs must be None, or an integer other than 0: {n_jobs!r}.")
    return int(n_jobs) if int(n_jobs) > 0 else max(count_threads(None) + 1 + int(n_jobs), 1)
