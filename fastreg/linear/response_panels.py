"""Least squares for many responses on one factorisation, each with the care that one would get."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastreg.data.arrays import numbered
from fastreg.data.design import Columns, Design, Source
from fastreg.data.device import is_on_device, unsupported
from fastreg.data.frames import Frame, is_frame, read_numbers
from fastreg.data.limits import check_width
from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Computed, Dense, Floats, Mask, Values, take
from fastreg.data.rows import Piece, Rows
from fastreg.data.storage import is_instance
from fastreg.kernels.ols.orthogonalise import SHIFT_GROWTH, SHIFT_TRIES
from fastreg.kernels.ols.refine import add_gradients, take_steps, unshift_directions
from fastreg.kernels.rows.chunk import Scratch, padded
from fastreg.kernels.rows.gram import add_cross_products
from fastreg.linalg.least_squares import MOST_STEPS, Accuracy, assemble, orthogonal_columns
from fastreg.linalg.solution import Solution, express
from fastreg.passes.blas import matmul
from fastreg.passes.driver import Cost, reduce_rows, row_time
from fastreg.passes.products import Change, WorkingColumns, first_shift
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.threads import run_in_order

_PANEL = 256  # responses; a block of their rows stays in the second-level cache


def has_several_columns(y: Any) -> bool:
    if isinstance(y, Mapping):
        return len(y) > 1
    if isinstance(y, list | tuple):
        return bool(y) and isinstance(y[0], list | tuple | np.ndarray) and np.size(y[0]) > 1
    shape: Any = getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1


class ResponseEffects(NamedTuple):
    """What an `Absorbed` has of its one response, with a last axis for several."""

    shift: Floats
    table: Floats
    sum_sq: Floats

    def in_rows(self, codes: Any, chosen: Any, start: int, stop: int) -> Floats:
        columns = np.arange(len(self.shift))[chosen]
        return (
            sum(self.table[np.ix_(own, columns)] for own in codes[:, start:stop])
            + self.shift[chosen]
        )


class Responses:
    """A source of predictors, and responses that are one matrix or a list of columns.

    It binds to rows whose own response is zero, for the work that all the responses share.
    """

    checked_panels: list[Panel]  # those of a finished fit, which know their checksums
    effects: ResponseEffects | None = None  # that its panels lose

    def __init__(self, source: Source, names: Sequence[str], columns: Array | list[Values]) -> None:
        if len(set(names)) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"Several responses are named {repeated!r}; rename or drop one.")
        self.source, self.names, self._columns = source, tuple(names), columns
        self.n_rows, self.frame = source.n_rows, source.frame

    @classmethod
    def of_table(cls, source: Source, Y: Any) -> Responses:
        """Read a matrix or a frame, with a row for each of the source's."""
        if is_on_device(Y):
            raise unsupported("Fitting several responses")
        names: Sequence[str]
        if is_frame(Y):
            frame = Frame(Y)
            names, n_rows, columns = frame.names, frame.n_rows, _frame_columns(Y, frame, source)
        else:
            columns = _matrix(Y)
            check_width(columns.shape[1], "y")
            names, n_rows = numbered("y", columns.shape[1]), len(columns)
        if n_rows != source.n_rows:
            raise ValueError(
                f"y has {n_rows:,} rows but X has {source.n_rows:,}; pass a row of responses for "
                "each row."
            )
        return cls(source, names, columns)

    @property
    def numbers(self) -> Mapping[str, Values]:
        if not isinstance(self._columns, list):
            return {**self.source.numbers, "y": self.select(slice(None))[0]}
        known = {id(values) for values in self.source.numbers.values()}
        pairs = zip(self.names, self._columns, strict=True)
        own = {f"Response {name!r}": values for name, values in pairs if id(values) not in known}
        return {**self.source.numbers, **own}

    def bind(self, keep: Mask | None) -> tuple[Design, Columns]:
        design, columns = self.source.bind(keep)
        if any(is_on_device(part[0]) for part in columns.parts):
            raise unsupported("Fitting several responses")
        return design, columns._replace(response=np.broadcast_to(0.0, self.n_rows))

    def less(self, effects: ResponseEffects | None) -> Responses:
        responses = copy.copy(self)
        responses.effects = effects
        return responses

    def select(self, chosen: slice | Array) -> list[Values]:
        """Return some responses: as one matrix, or a column each."""
        columns = self._columns
        if isinstance(columns, list):
            return columns[chosen] if isinstance(chosen, slice) else [columns[j] for j in chosen]
        if isinstance(chosen, slice) and not isinstance(columns, np.ma.MaskedArray):
            return [columns[:, chosen]]
        return [Computed(lambda start, stop: _filled(columns[start:stop, chosen]), [columns])]

    def column(self, index: int) -> Values:
        columns = self._columns
        if isinstance(columns, list):
            return columns[index]
        return read_numbers(columns[:, index], "y", self.n_rows, None)

    def panels(self, rows: Rows, chosen: Mask | None = None) -> list[Panel]:
        """Divide the responses, or the chosen ones, among panels that go with the shared rows."""
        numbers = np.arange(len(self.names)) if chosen is None else np.flatnonzero(chosen)
        n_panels = -(-len(numbers) // _PANEL)
        width = -(-len(numbers) // (8 * n_panels)) * 8  # whole cache lines
        return [Panel(self, rows, numbers[j : j + width]) for j in range(0, len(numbers), width)]


class Panel:
    """Rows whose columns are [1, predictors, some responses less the offset]."""

    def __init__(self, responses: Responses, shared: Rows, numbers: Array) -> None:
        first, last = int(numbers[0]), int(numbers[-1])
        self.chosen = slice(first, last + 1) if last - first < len(numbers) else numbers
        self.width, self.first = len(numbers), len(shared.slots) - 1
        values = responses.select(self.chosen)
        if shared.offset is not None:
            values = [_less(each, shared.offset) for each in values]
        if (effects := responses.effects) is not None:
            values = [
                Computed(partial(_within, values, partial(effects.in_rows, shared.codes, numbers)))
            ]
        positions = np.arange(self.first, self.first + self.width).reshape(len(values), -1)
        parts = [*shared.parts, *map(Dense, values, positions)]
        columns = Columns(shared.n_rows, parts, keep=shared.keep, codes=shared.codes)
        self.rows = Rows(columns, self.first + self.width, shared.weights, shared.threads)


def _filled(block: Array) -> Array:
    return np.ma.filled(block.astype(float), np.nan) if np.ma.isMaskedArray(block) else block


def _within(
    values: list[Values], effects: Callable[[int, int], Floats], start: int, stop: int
) -> Floats:
    return np.column_stack([take(each, start, stop) for each in values]) - effects(start, stop)


def _less(values: Values, offset: Values) -> Computed:
    def compute(start: int, stop: int) -> Floats:
        with np.errstate(invalid="ignore"):
            vectors = take(values, start, stop).T
            return np.subtract(vectors, take(offset, start, stop), dtype=float).T

    return Computed(compute)


def _frame_columns(Y: Any, frame: Frame, source: Source) -> Any:
    index = getattr(source.frame, "index", None)
    if index is not None and frame.index is not None and not index.equals(frame.index):
        labelled = zip(frame.names, (column for _, column in Y.items()), strict=True)
        return [read_numbers(y, f"y ({name!r})", len(index), source.frame) for name, y in labelled]
    matrix = frame.matrix(frame.names)
    return [frame.numbers(name) for name in frame.names] if matrix is None else matrix


def _matrix(Y: Any) -> Array:
    if is_instance(Y, "scipy.sparse", "sparray", "spmatrix"):
        raise TypeError("y is sparse; pass the responses as a dense array, with y.toarray().")
    try:
        matrix = Y if isinstance(Y, np.ma.MaskedArray) else np.asarray(Y)
        matrix = matrix.astype(float) if matrix.dtype == object else matrix
    except (TypeError, ValueError) as error:
        raise TypeError(f"y must be a table of numbers with rows of one length: {error}") from None
    if matrix.dtype.kind not in "biuf" or matrix.ndim != 2:
        raise TypeError(
            f"y must be rows and columns of real numbers, not {matrix.dtype} of shape "
            f"{matrix.shape}."
        )
    return matrix


T = TypeVar("T")

_MANY_PANELS = 4
_FEW_ROWS = 4096  # too few for threads to share


class Cross(NamedTuple):
    """What the moments of each response have beyond those of the predictors."""

    shift: Floats
    products: Floats  # a vector for each response: with [1, predictors], and last with itself


def for_panels(panels: Sequence[Panel], work: Callable[[Panel], T]) -> list[T]:
    """Return the result of `work` on each panel. Threads take whole ones if the rows are few."""
    rows, results = panels[0].rows, list[T]()
    by_panel = len(panels) >= _MANY_PANELS and rows.n_rows <= _FEW_ROWS
    tasks = [[panel] for panel in panels]
    run_in_order(
        tasks, lambda task: list(map(work, task)), results.extend, rows.threads if by_panel else 1
    )
    return results


def cross_products(panel: Panel, shift: Floats, change: Change | None = None) -> Floats:
    """Return the `products` of a `Cross`, after any change of the predictors' basis."""
    rows, width, working = panel.rows, panel.width, None
    n_dense, slots, shift_by_slot = rows.n_dense, rows.slots, rows.shift_by_slot(shift)
    if change is not None:
        directions = np.pad(change.directions[:, :-1], ((0, 0), (0, width)))
        working = WorkingColumns(rows, shift, Change(change.positions, directions))
        n_dense, slots, shift_by_slot = working.n_dense, working.slots, np.zeros(working.n_dense)
    n_leading, n_sparse = n_dense - width, len(rows.sparse_positions)
    n_vectors = padded(n_dense) + n_sparse if n_sparse else padded(n_leading)

    def add_piece(piece: Piece, scratch: Scratch, sums: Floats) -> int:
        checksum = add_cross_products(
            piece.chunk, shift_by_slot, n_leading, scratch, sums, sums[-1]
        )
        if not np.isfinite(sums[-1, n_leading:n_dense]).all():
            raise NotFiniteError
        return checksum

    n_made = 0 if working is None else n_dense
    time = row_time(rows, n_leading + n_made) + rows.entries_per_row * width
    total = reduce_rows(
        rows,
        Cost(time, n_vectors * n_dense + 256 * n_dense, n_made),
        lambda: np.zeros((n_vectors + 1, padded(n_dense))),
        add_piece,
        recombined=working,
    )
    return np.ascontiguousarray(total[np.append(slots[: panel.first], -1), n_leading:n_dense].T)


def summarise_panel(panel: Panel, leading: Floats, total_weight: float, centre: bool) -> Cross:
    """Return the responses' products: about points near their means if `centre`.

    `leading` is the shift of [1, predictors].
    """
    shift = first_shift(panel.rows)[panel.first :] if centre else np.zeros(panel.width)
    products = cross_products(panel, np.append(leading, shift))
    for _ in range(SHIFT_TRIES if centre else 0):
        leads, sum_sq = products[:, 0] / total_weight, products[:, -1]
        if not (lost := sum_sq / SHIFT_GROWTH > sum_sq - leads * products[:, 0]).any():
            break
        shift = shift + leads * lost
        products = cross_products(panel, np.append(leading, shift))
    return Cross(shift, products)


def exact_gradients(panel: Panel, directions: Floats) -> tuple[Floats, Floats]:
    """Return what `exact_gradient` does, for each response and its vector of `directions`."""
    rows, width = panel.rows, panel.width
    vectors, zeros = rows.by_slot(directions[:, :-1]), np.zeros(rows.n_slots)
    n_leading, slots = rows.n_dense - width, rows.slots[: panel.first]

    def add_piece(piece: Piece, scratch: Scratch, sums: list[tuple[Floats, Floats]]) -> int:
        return add_gradients(piece.chunk, zeros, n_leading, vectors, scratch, *sums[0])

    parts = reduce_rows(
        rows,
        Cost(width * (1 + n_leading / 2 + 10 * rows.entries_per_row), 20 * vectors.size),
        lambda: [(np.zeros((2 * width, rows.n_slots)), np.zeros(width))],
        add_piece,
        list.extend,
    )
    gradients = [gradient[:, slots].reshape(width, 2, -1) for gradient, _ in parts]
    sums_sq = np.sum([sum_sq for _, sum_sq in parts], axis=0)
    return np.ascontiguousarray(np.concatenate(gradients, axis=1)), sums_sq


@dataclass(frozen=True)
class Solutions:
    """The members of a `Solution` that depend on the response, with a vector for each."""

    effects: Floats
    coef: Floats
    residual_directions: Floats
    rss: Floats

    def of(self, index: int, shared: Solution, shift: Floats) -> Solution:
        return replace(
            shared,
            shift=shift,
            effects=self.effects[index],
            coef=self.coef[index],
            residual_direction=self.residual_directions[index],
            rss=float(self.rss[index]),
        )


def summarise_responses(panels: list[Panel], shared: Moments, centre: bool) -> Cross:
    """`shared` are the moments of the same rows with any response."""
    known = shared.shift[:-1], shared.total_weight, centre
    parts = for_panels(panels, lambda panel: summarise_panel(panel, *known))
    return Cross(*map(np.concatenate, zip(*parts, strict=True)))


def moments_of(index: int, shared: Moments, cross: Cross) -> Moments:
    """Return one response's moments."""
    products, shift = shared.products.copy(), np.append(shared.shift[:-1], cross.shift[index])
    products[-1] = products[:, -1] = cross.products[index]
    return replace(shared, products=products, shift=shift)


def solve_responses(
    responses: Responses,
    rows: Rows,
    panels: list[Panel],
    summary: tuple[Moments, Cross],
    intercept: bool,
    solver: str,
) -> tuple[Solution, Solutions]:
    """Return the solution for a response of zeros, which has all that is shared, and each one's."""
    moments, cross = summary
    factor, change = orthogonal_columns(rows, moments, intercept, solver)
    basis, size = express(factor.basis, change), len(moments.shift)
    basis[-1] = factor.lower[-1] = 0.0
    shared = assemble(moments, factor, change, basis, np.zeros(size - 1), 0.0)
    shared = replace(shared, shift=np.append(moments.shift[:-1], 0.0))
    shifts = np.tile(moments.shift, (len(cross.shift), 1))
    shifts[:, -1] = cross.shift

    def changed_products(panel: Panel) -> Floats:
        shift = np.append(moments.shift[:-1], cross.shift[panel.chosen])
        return cross_products(panel, shift, change)

    products = cross.products
    if len(change.positions):
        products = np.vstack(for_panels(panels, changed_products))
    effects, sum_sq = matmul(products, shared.whitening.T), cross.products[:, -1]
    shifted = shared.shifted(-matmul(effects, shared.whitening))
    shifted[:, -1] = 1.0
    directions = shifted.copy()
    unshift_directions(shifts, directions)

    accuracy = Accuracy(rows, moments, factor, basis, solver)
    spreads = np.sqrt(matmul(shifted[:, :-1] ** 2, moments.products.diagonal()[:-1]) + sum_sq)
    rss = (sum_sq - np.einsum("ij,ij->i", effects, effects)).clip(0.0)
    errors, rss_is_right = accuracy.of_products(spreads, rss)

    def refine(panel: Panel) -> None:
        chosen = panel.chosen
        own, own_shifted, falls = directions[chosen], shifted[chosen], np.empty(panel.width)
        parts, sums_sq = exact_gradients(panel, own)
        vectors, space = parts.reshape(-1, size - 1), (falls, np.empty((2, size)))
        take_steps(vectors, shifts[chosen], basis.copy(), factor.lower, own, own_shifted, *space)
        directions[chosen], shifted[chosen] = own, own_shifted
        rss[chosen] = (sums_sq - falls).clip(0.0)
        errors[chosen], rss_is_right[chosen] = accuracy.of_step(falls, rss[chosen])

    for _ in range(MOST_STEPS):
        unsettled: Mask = ~(rss_is_right & accuracy.suffices(errors, directions, rss))
        if not unsettled.any():
            break
        for_panels(panels if unsettled.all() else responses.panels(rows, unsettled), refine)
    return shared, Solutions(effects, 0.0 - directions[:, :-1], shifted, rss)
