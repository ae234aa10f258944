"""Trees grown and pruned in the slow, obvious way."""

from itertools import combinations

import numpy as np

POWERS = {"sse": 1.0, "sdr": 0.5, "balanced": 0.25}


def risk(y, w):
    return w @ (y - np.average(y, weights=w)) ** 2 if np.ptp(y) else 0.0


def left_sides(column):
    """Give every way to send rows left: each threshold, or each subset of the levels."""
    values = np.unique(column)
    if column.dtype.kind == "f":
        return [column < value for value in values[1:]]
    sizes = range(1, len(values))
    return [np.isin(column, some) for size in sizes for some in combinations(values, size)]


def grow(columns, y, w, criterion="sse", max_depth=30, min_split=20, min_leaf=7, rows=None):
    """Return a leaf's rows, or a pair of subtrees."""
    rows = np.arange(len(y)) if rows is None else rows

    def impurity(some):
        return w[some].sum() * (risk(y[some], w[some]) / w[some].sum()) ** POWERS[criterion]

    share = 0.1 if len(rows) < 150 else 0.2
    fewest = max(min_leaf, int(share * len(rows)) if criterion == "balanced" else 0)
    least, best = impurity(rows), None
    for column in columns if len(rows) >= min_split and max_depth else ():
        for left in left_sides(column[rows]):
            if min(left.sum(), (~left).sum()) >= fewest:
                after = impurity(rows[left]) + impurity(rows[~left])
                if after < least - 1e-10 * impurity(rows):
                    least, best = after, (rows[left], rows[~left])
    if best is None:
        return rows
    options = criterion, max_depth - 1, min_split, min_leaf
    return tuple(grow(columns, y, w, *options, side) for side in best)


def leaves(tree, y, w, price=0.0):
    """Return the rows of each leaf of the subtree with the least risk plus price for each leaf."""
    if not isinstance(tree, tuple):
        return [tree]
    below = [rows for side in tree for rows in leaves(side, y, w, price)]
    whole = [np.concatenate(below)]
    costs = [sum(risk(y[rows], w[rows]) + price for rows in own) for own in (whole, below)]
    return whole if price and costs[0] <= costs[1] else below


def fitted(parts, y, w):
    result = np.empty(len(y))
    for rows in parts:
        result[rows] = np.average(y[rows], weights=w[rows])
    return result
