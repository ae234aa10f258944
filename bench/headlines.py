"""Copy the headline ratios from docs/benchmarks/ to the README, and draw their chart.

After updating those pages, run `python -m bench.headlines`.
"""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
README, CHART = ROOT / "README.md", ROOT / "docs/figures/benchmarks.png"
_SECONDS = {"s": 1.0, "ms": 1e-3, "µs": 1e-6}
_TABLE = re.compile(r"^\| Work \|.*\n(?:\|.*\n)+", re.MULTILINE)

# A title, the page and its row, and the library that most people would call. † marks a row
# from the AVX2 machine.
_CHOSEN = [
    ("Least squares, 10M×5", "lm", "10M×5, C", "scikit-learn"),
    ("Least squares, 1M×100", "lm", "1M×100, C", "scikit-learn"),
    ("Logistic regression, 1M×50 †", "glm", "logistic 1M×50, C", "scikit-learn"),
    ("Three absorbed factors, 1M×5", "absorbed", "three factors, random moves", "fixest"),
    ("Lasso path, 500k×100 †", "penalised", "path, 500k×100, C", "glmnet"),
    ("Lasso with 10-fold CV, 500k×100 †", "penalised", "10-fold CV, 500k×100, C", "glmnet"),
    ("Stepwise selection, 50k×40 †", "selection", "step 50k×40, C", "R"),
    ("Median regression, 500k×20", "robust", "median, 500k×20", "quantreg"),
    ("10,000 groups, 2M×5", "many_fits", "10,000 groups, 2M×5, shuffled, arrays", "polars-ds"),
    ("Tree, 500k×20", "trees", "tree 500k×20, C", "scikit-learn"),
]


class Rival(NamedTuple):
    name: str
    ratio: float

    def __str__(self) -> str:
        return f"{float(f'{self.ratio:.2g}'):,g}× {self.name}"


class Headline(NamedTuple):
    title: str
    ours: str  # a time, with its unit
    fastest: Rival
    usual: Rival


def _seconds(time: str) -> float:
    number, unit = time.split()
    return float(number) * _SECONDS[unit]


def _cells(page: str, *start: str) -> list[str]:
    """Return the rest of the first row of a table that starts with these cells."""
    lead = f"| {' | '.join(start)} | "
    for line in (ROOT / f"docs/benchmarks/{page}.md").read_text("utf-8").splitlines():
        if line.startswith(lead):
            return line.removeprefix(lead).split(" | ")
    raise LookupError(f"docs/benchmarks/{page}.md has no row that starts {lead!r}.")


def _headline(title: str, page: str, row: str, usual: str) -> Headline:
    ours, fastest, *_ = _cells(page, row)
    problem = re.sub(r", (C|arrays)$", "", row)
    rivals = fastest.rsplit(", ", 1), (usual, _cells(page, problem, usual)[1])
    return Headline(title, ours, *(Rival(n, _seconds(t) / _seconds(ours)) for n, t in rivals))


def headlines() -> list[Headline]:
    return [_headline(*chosen) for chosen in _CHOSEN]


def refreshed(readme: str) -> str:
    rows = (f"| {h.title} | {h.ours} | {h.usual} | {h.fastest} |\n" for h in headlines())
    header = "| Work | fastreg | Against the usual library | Against the fastest other way |\n"
    table = header + "|---|---|---|---|\n" + "".join(rows)
    return _TABLE.sub(table, readme, count=1)


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    shown = headlines()[::-1]
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes, titles = figure.subplots(), [each.title for each in shown]
    for place, label, colour, rivals in (
        (0.2, "Against the usual library", "#9dbbd4", [each.usual for each in shown]),
        (-0.2, "Against the fastest other way", "#2b6a9e", [each.fastest for each in shown]),
    ):
        places, lengths = [k + place for k in range(len(shown))], [r.ratio - 1 for r in rivals]
        bars = axes.barh(places, lengths, 0.38, left=1, color=colour, label=label)
        axes.bar_label(bars, list(map(str, rivals)), padding=4, fontsize=8)
    axes.set_yticks(range(len(shown)), titles)
    longest = max(each.usual.ratio for each in shown)
    axes.set(xscale="log", xlim=(1, 4 * longest), xlabel="Times as fast")
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    README.write_text(refreshed(README.read_text("utf-8")), "utf-8")
    draw(CHART)
