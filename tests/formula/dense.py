"""A slow, obvious reading of a design's parts, and a small table to try formulas on."""

import numpy as np

from fastreg.data.parts import Dense, take
from fastreg.formula.source import FormulaSource

i = np.arange(1, 121)
DATA = {
    "y": np.sin(i),
    "x": 2 + np.cos(3 * i),
    "z": i * 7 % 11 + 1,
    "flag": i * i % 7 < 2,
    "g": np.array(list("abc"))[i % 3],
    "h": np.array(list("pqrs"))[i // 3 % 4],
}


def dense(source, keep=None):
    """Return the design and its matrix, with NaN in the rows that are left out."""
    design, columns = source.bind(keep)
    n_rows = columns.n_rows
    X = np.zeros((n_rows, 1 + sum(design.term_widths)))
    X[:, 0] = 1
    for part in columns.parts:
        values = np.ones(n_rows) if part.values is None else take(part.values, 0, n_rows)
        if isinstance(part, Dense):
            X[:, part.positions] = values.reshape(n_rows, len(part.positions))
            continue
        for row, code in enumerate(take(part.codes, 0, n_rows)):
            if code >= 0 and part.positions[code] >= 0:
                X[row, part.positions[code]] = values[row]
    if columns.keep is not None:
        X[~columns.keep] = np.nan
    return design, X[:, 1 - design.intercept :]


def design_of(formula, data=DATA, **options):
    return FormulaSource(formula, data, **options).bind(None)[0]


def matrix_of(formula, data=DATA, **options):
    return dense(FormulaSource(formula, data, **options))[1]


def new_matrix(design, data):
    return dense(design.read(data))[1]
