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

# A title, the page and its row, and the peer if not the fastest: LightGBM's splits are not exact.
_CHOSEN = [
    ("Least squares, 10M×5", "lm", "10M×5, C", None),
    ("Least squares, 1M×100", "lm", "1M×100, C", None),
    ("Logistic regression, 1M×50", "glm", "logistic 1M×50, C", None),
    ("Three absorbed factors, 1M×5", "absorbed", "three factors, random moves", None),
    ("Lasso path, 500k×100", "penalised", "path, 500k×100, C", None),
    ("Lasso with 10-fold CV, 500k×100", "penalised", "10-fold CV, 500k×100, C", None),
    ("Stepwise selection, 50k×40", "selection", "step 50k×40, formula", None),
    ("10,000 groups, 2M×5", "many_fits", "10,000 groups, 2M×5, shuffled, arrays", None),
    ("Tree with exact splits, 500k×20", "trees", "tree 500k×20, C", "rpart"),
]


class Headline(NamedTuple):
    title: str
    ours: str  # a time, with its unit
    peer: str
    theirs: str

    @property
    def ratio(self) -> float:
        return _seconds(self.theirs) / _seconds(self.ours)

    @property
    def speed_up(self) -> str:
        return f"{float(f'{self.ratio:.2g}'):,g}×"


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


def _headline(title: str, page: str, row: str, peer: str | None) -> Headline:
    ours, fastest, *_ = _cells(page, row)
    if peer is None:
        return Headline(title, ours, *fastest.rsplit(", ", 1))
    return Headline(title, ours, peer, _cells(page, row.rsplit(", ", 1)[0], peer)[1])


def headlines() -> list[Headline]:
    return [_headline(*chosen) for chosen in _CHOSEN]


def refreshed(readme: str) -> str:
    rows = (
        f"| {h.title} | {h.ours} | {h.peer}, {h.theirs} | {h.speed_up} |\n" for h in headlines()
    )
    table = "| Work | fastreg | Fastest peer | Speed-up |\n|---|---|---|---|\n" + "".join(rows)
    return _TABLE.sub(table, readme, count=1)


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    shown = headlines()[::-1]
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    lengths = [each.ratio - 1 for each in shown]
    bars = axes.barh([each.title for each in shown], lengths, 0.6, left=1, color="#2b6a9e")
    axes.bar_label(bars, [f"{each.speed_up} {each.peer}" for each in shown], padding=4)
    axes.set(xscale="log", xlim=(1, 8 * max(lengths)), xlabel="Times as fast as the fastest peer")
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    README.write_text(refreshed(README.read_text("utf-8")), "utf-8")
    draw(CHART)
