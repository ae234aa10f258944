"""The tables, ranking and figure of a benchmark."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import nan
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastreg.arguments import check_choice
from fastreg.core.canvas import literal, new_figure
from fastreg.core.document import Document
from fastreg.core.fit import Printed
from fastreg.data.parts import Floats
from fastreg.selection.report import number_table
from fastreg.selection.scores import LOSSES, Scores
from fastreg.selection.standings import ranks

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_COSTS = ("fit_seconds", "predict_seconds", "peak_mb")
_LEVELS = ("dataset", "algorithm", "size")
_HIGHER_IS_BETTER = {
    **dict.fromkeys([*LOSSES, "mae", *_COSTS], False),
    **dict.fromkeys(
        ["r2", "cor2", "auc", "precision", "recall", "sensitivity", "specificity"], True
    ),
}
_MARKERS = "osD^vP*X<>"
_MOST_PANELS = 60


class Outcome(NamedTuple):
    """How one algorithm did on one data set. One that failed has only an `error`."""

    scores: Scores | None = None
    labels: Sequence[Any] = ()  # of the folds
    costs: Floats = np.zeros((0, len(_COSTS)))  # by fold
    first_seconds: float = nan
    rounding: float = 0.0
    error: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Benchmark(Printed):
    """The result of `benchmark`."""

    _title: str
    _table: pd.DataFrame
    _folds: pd.DataFrame
    _rounding: Floats  # for each row of the table

    @classmethod
    def of(cls, title: str, outcomes: Mapping[tuple[Any, Any, int | None], Outcome]) -> Benchmark:
        import pandas as pd

        depth = 2 if next(iter(outcomes))[2] is None else 3
        lines, fold_lines, names = {}, {}, {"rmse": None}
        for key, (scores, labels, costs, first, _, _) in outcomes.items():
            line = lines[key[:depth]] = {"first_seconds": first}
            if scores is None:
                continue
            names |= dict.fromkeys(scores.pooled)
            line |= scores.pooled | dict(zip(_COSTS, np.median(costs, axis=0), strict=True))
            by_fold = scores.by_fold | dict(zip(_COSTS, costs.T, strict=True))
            for i, label in enumerate(labels):
                fold_lines[*key[:depth], label] = {name: v[i] for name, v in by_fold.items()}

        def frame(rows: Mapping[Any, Any], levels: Sequence[str], *more: str) -> pd.DataFrame:
            index = pd.MultiIndex.from_tuples(list(rows), names=levels)
            return pd.DataFrame(list(rows.values()), index, [*names, *_COSTS, *more], float)

        table = frame(lines, _LEVELS[:depth], "first_seconds")
        errors = [each.error for each in outcomes.values()]
        table["error"] = pd.Series(errors, table.index, object)
        rounding = np.array([each.rounding for each in outcomes.values()])
        return cls(title, table, frame(fold_lines, [*_LEVELS[:depth], "fold"]), rounding)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each data set, algorithm and size.

        Scores pool the held-out predictions. `fit_seconds`, `predict_seconds` and `peak_mb` are
        medians over the folds, after a first fit that took `first_seconds`. `error` is None, or
        says why the algorithm failed.
        """
        return self._table.copy()

    @property
    def folds(self) -> pd.DataFrame:
        """The scores, times and memory of each fold, for those that did not fail."""
        return self._folds.copy()

    @property
    def _loss(self) -> str:
        """The squared error, since any numbers have one. Many classes have only an error rate."""
        is_classes = self._table["rmse"].isna().all() and "error_rate" in self._table
        return "error_rate" if is_classes else "rmse"

    def _in_order(self, level: str) -> list[Any]:
        return list(self._table.index.unique(level))

    def ranking(self, by: str | None = None, higher_is_better: bool | None = None) -> pd.DataFrame:
        """Rank the algorithms on each data set and size, and return a row for each, the best first.

        `mean_rank` counts a failure as last, and ties share their ranks. `difference` is how much
        worse than the first row's its score is, as a share of that, averaged over the data sets.
        `difference_se` is its standard error: over the data sets if there are several, and
        otherwise over the folds.

        Args:
            by: A column of `folds`; by default `rmse`.
            higher_is_better: Needed for your own metrics.
        """
        import pandas as pd

        by = self._loss if by is None else by
        check_choice("by", by, list(self._folds.columns))
        if higher_is_better is None and by not in _HIGHER_IS_BETTER:
            raise ValueError(f"To rank by {by!r}, pass higher_is_better=True or False.")
        is_gain = _HIGHER_IS_BETTER[by] if higher_is_better is None else higher_is_better
        sign, names = -1 if is_gain else 1, self._in_order("algorithm")
        # The rows are in the order of data set, size and algorithm.
        losses = sign * self._table[by].to_numpy().reshape(-1, len(names))
        roundings = self._rounding.reshape(losses.shape).max(axis=1) * (by in LOSSES or by == "mae")
        is_run = ~np.isnan(losses).all(axis=1)
        if not is_run.any():
            raise ValueError(f"No algorithm has a {by}; see the table's column 'error'.")
        places = np.mean([*map(ranks, losses[is_run], roundings[is_run])], axis=0)
        best = int(places.argmin())
        with np.errstate(all="ignore"):
            shares = (losses - losses[:, [best]]) / abs(losses[:, [best]])
        shares[losses == losses[:, [best]]] = 0.0
        cases = self._table.index.droplevel("algorithm")[:: len(names)]
        gaps = pd.DataFrame(shares, cases)[is_run].groupby("dataset").mean()
        paired = gaps
        if len(gaps) == 1:
            folds = self._folds[by].unstack("algorithm").reindex(columns=names)
            units = folds.iloc[:, best].groupby(list(cases.names)).transform("mean").abs()
            paired = folds.sub(folds.iloc[:, best], axis=0).div(units, axis=0)
        columns = {
            "mean_rank": places,
            "difference": gaps.mean().to_numpy(),
            "difference_se": paired.sem().to_numpy(),
            "failures": np.isnan(losses[is_run]).sum(axis=0),
        }
        table = pd.DataFrame(columns, pd.Index(names, name="algorithm", tupleize_cols=False))
        return table.sort_values("mean_rank", kind="stable")

    def summary(self) -> Document:
        """Return the main columns as a printable table, with the errors below."""
        table = self._table
        hidden = ("cor2", "precision", "recall", "sensitivity", "specificity", "error")
        shown = {name: table[name].to_numpy() for name in table if name not in hidden}
        labels = [", ".join(map(str, key)) for key in table.index]
        errors = [
            f"{label}: {error.strip().splitlines()[0]}"
            for label, error in zip(labels, table["error"], strict=True)
            if error
        ]
        return Document(
            [[self._title], number_table("", labels, shown, 4), *[errors] * bool(errors)]
        )

    def plot(self, by: str | None = None) -> Figure:
        """Draw a panel for each data set: a score against the time to fit, or that against size.

        Args:
            by: The column on the vertical axis; by default `rmse`, or with sizes `fit_seconds`.
        """
        table, datasets = self._table, self._in_order("dataset")
        has_sizes, names = "size" in table.index.names, self._in_order("algorithm")
        by = by or ("fit_seconds" if has_sizes else self._loss)
        check_choice("by", by, list(table.columns[:-1]))
        if len(datasets) > _MOST_PANELS:
            raise ValueError(f"A figure has room for {_MOST_PANELS} data sets; use ranking().")
        across = min(len(datasets), 3)
        down = -(-len(datasets) // across)
        figure, panels = new_figure(down, across, size=(3.3 * across + 2, 3 * down + 0.4))
        shape = len(datasets), -1, len(names)
        x = table.index.get_level_values("size") if has_sizes else table["fit_seconds"]
        xs, ys = x.to_numpy(float).reshape(shape), table[by].to_numpy().reshape(shape)
        for axes, dataset, x, y in zip(panels, datasets, xs, ys, strict=False):
            for j, name in enumerate(names):
                style = {"marker": _MARKERS[(j + j // 10) % len(_MARKERS)], "color": f"C{j % 10}"}
                line = "-" if has_sizes else ""
                axes.plot(
                    x[:, j], y[:, j], linestyle=line, label=literal(name), alpha=0.85, **style
                )
            axes.set(title=literal(dataset), ylabel=literal(LOSSES.get(by, by)))
            axes.set_xlabel("Rows" if has_sizes else "Seconds to fit")
            if np.isfinite(y).any():
                axes.set(xscale="log", yscale="log" if by.endswith("_seconds") else "linear")
                axes.tick_params(which="minor", labelbottom=False)
        for axes in panels[len(datasets) :]:
            axes.remove()
        figure.legend(handles=panels[0].lines, loc="outside right upper", frameon=False)
        return figure

    def _brief(self) -> Document:
        return self.summary()
