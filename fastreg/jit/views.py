"""The arguments of `fastreg.jit`, read alike by Python and, from their types, by numba."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from fastreg.data.device import is_on_device, unsupported
from fastreg.data.parts import Floats, Integers
from fastreg.data.rows import DTYPE_CODES, table_entry
from fastreg.kernels.internals import numpy_dtype, typing_error
from fastreg.kernels.ols.jit_ols import NO_VIEW

Implementation = Callable[..., Any]
_NOT_NUMBERS = "X, y and weights must be arrays of real numbers, with one or two dimensions"
_NOT_FLOATS = "out and work must be writable float64 arrays, work as workspace() makes it"
_NOT_FOLDS = "cv must be a number of folds, or a vector of integers with each row's fold"


def _is_none(kind: types.Type | None) -> bool:
    return kind is None or isinstance(kind, types.NoneType | types.Omitted)


def readable(values: Any) -> Any:
    """Return an array that kernels can read, which must outlive its `view`. None stays None."""
    if values is None:
        return None
    if is_on_device(values):
        raise unsupported("fastreg.jit")
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2):
        raise TypeError(f"{_NOT_NUMBERS}, not {array.dtype} of shape {array.shape}.")
    if array.dtype not in DTYPE_CODES:
        array = array.astype("f4" if array.dtype.kind == "f" and array.itemsize <= 4 else "f8")
    return np.where(values.mask, np.nan, array) if np.ma.is_masked(values) else array


@overload(readable, strict=False)  # type: ignore[untyped-decorator]
def _readable(values: types.Type) -> Implementation:
    return lambda values: values


def view(array: Any) -> tuple[int, ...]:
    return NO_VIEW if array is None else (*table_entry(array), len(array))


@overload(view, strict=False)  # type: ignore[untyped-decorator]
def _view(array: types.Type) -> Implementation:
    if _is_none(array):
        return lambda array: NO_VIEW
    is_table = isinstance(array, types.Array) and array.ndim in (1, 2)
    if not is_table or (code := DTYPE_CODES.get(numpy_dtype(array.dtype))) is None:
        raise typing_error(f"{_NOT_NUMBERS}, not {array}.")
    is_matrix = array.ndim == 2
    return lambda array: (
        np.int64(array.ctypes.data), array.strides[0], array.strides[-1],
        array.shape[-1] if is_matrix else 1, code, len(array),
    )  # fmt: skip


def floats(given: Any, shape: tuple[int, ...]) -> Floats:
    """Return the caller's array, or else a new one of this shape."""
    if given is None:
        return np.empty(shape)
    is_floats = isinstance(given, np.ndarray) and given.dtype == float and given.ndim == len(shape)
    if not (is_floats and given.flags.writeable):
        raise TypeError(f"{_NOT_FLOATS}.")
    return given


@overload(floats, strict=False)  # type: ignore[untyped-decorator]
def _floats(given: types.Type, shape: types.Type) -> Implementation:
    if _is_none(given):
        return lambda given, shape: np.empty(shape)
    is_floats = isinstance(given, types.Array) and given.dtype == types.float64
    if not (is_floats and given.ndim == len(shape) and given.mutable):
        raise typing_error(f"{_NOT_FLOATS}, not {given}.")
    return lambda given, shape: given


def room(work: Any, length: int) -> Floats:
    """Return the caller's workspace, or else a new one of this length."""
    space = floats(work, (length,))
    if not space.flags.c_contiguous:
        raise TypeError(f"{_NOT_FLOATS}.")
    return space


@overload(room, strict=False)  # type: ignore[untyped-decorator]
def _room(work: types.Type, length: types.Type) -> Implementation:
    if getattr(work, "layout", "C") != "C":
        raise typing_error(f"{_NOT_FLOATS}, not {work}.")
    return lambda work, length: floats(work, (length,))


def count_and_labels(cv: Any, work: Floats) -> tuple[int, Integers]:
    """Return a number of folds and no labels, or else no number and a label for each row."""
    if isinstance(cv, Integral):
        return int(cv), np.zeros(0, np.int64)
    labels = np.asarray(cv)
    if labels.dtype.kind not in "iu" or labels.ndim != 1:
        raise TypeError(f"{_NOT_FOLDS}.")
    return 0, labels.astype(np.int64, copy=False)


@overload(count_and_labels, strict=False)  # type: ignore[untyped-decorator]
def _count_and_labels(cv: types.Type, work: types.Type) -> Implementation:
    if isinstance(cv, types.Integer):
        return lambda cv, work: (np.int64(cv), work[:0].view(np.int64))
    if not (isinstance(cv, types.Array) and cv.ndim == 1 and isinstance(cv.dtype, types.Integer)):
        raise typing_error(f"{_NOT_FOLDS}, not {cv}.")
    if cv.dtype == types.int64:
        return lambda cv, work: (0, cv)
    return lambda cv, work: (0, cv.astype(np.int64))


def can_raise() -> bool:
    """Say whether an error is sure to reach Python: whether this thread holds the GIL."""
    return True


@overload(can_raise, strict=False)  # type: ignore[untyped-decorator]
def _can_raise() -> Implementation:
    holds_gil = types.ExternalFunction("PyGILState_Check", types.intc())
    return lambda: holds_gil() != 0
