"""The manual's Python runs as written, its links lead somewhere, and it agrees with the code."""

import importlib
import re
import runpy
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest

from fastreg.core.files import KINDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def pages(paths):
    return pytest.mark.parametrize("page", paths, ids=lambda page: str(page.relative_to(ROOT)))


def run(page):
    names = {}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, str(page), "exec"), names)
    return names


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


# tests/gpu runs the GPU's page.
@pages([page for page in PAGES if BLOCK.search(page.read_text("utf-8")) and page.stem != "gpu"])
def test_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with patch.dict(KINDS):  # a recipe registers a kind of its own
        assert "fr" in run(page)


def test_the_recipe_makes_a_model_that_saves_and_knows_its_rows(tmp_path):
    with patch.dict(KINDS):
        names = run(ROOT / "docs/architecture.md")
        fit, cars = names["fit"], names["cars"]
        fit.save(tmp_path / "fit.json")
        loaded = names["fr"].load(tmp_path / "fit.json")
    assert list(loaded.with_data(cars).residuals) == list(fit.residuals)
    with pytest.raises(ValueError, match="not the rows"):
        loaded.with_data(cars | {"mpg": [21 + 1e-9, *cars["mpg"][1:]]})


def test_translated_calls_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/translation.md"
    names, tables = run(page), page.read_text("utf-8").partition("## Deliberate")[0]
    calls = re.findall("`(.*?)`", "".join(re.findall(r"(?:\\\||[^|\n])*\|$", tables, re.MULTILINE)))
    calls = [call.replace(r"\|", "|") for call in calls]
    assert [call for call in calls if eval(call, names) is None] == ['fit.save("fit.json")']


@pages(PAGES)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_api.py"))
    assert script["PAGE"].read_text("utf-8") == script["reference"](), "python docs/write_api.py"


def test_the_headline_ratios_are_those_of_the_benchmarks():
    refreshed = runpy.run_path(str(ROOT / "bench/headlines.py"))["refreshed"]
    readme = PAGES[0].read_text("utf-8")
    assert "| Speed-up |" in readme
    assert refreshed(readme) == readme, "python -m bench.headlines"


LIMITS = {
    "Columns of least squares": "data.limits.MAX_SUMMARY_COLUMNS",
    "Columns of any design": "data.limits.MAX_COLUMNS",
    "Terms of a formula": "formula.parser.MAX_TERMS",
    "Nesting of a formula": "formula.expressions.MAX_DEPTH",
    "Degree of": "formula.transforms.MAX_DEGREE",
    "Values of λ": "penalised.options.MOST_LAMBDAS",
    "Folds of a path": "penalised.tuning.MOST_FOLDS",
    "Columns of a path": "penalised.gaussian_paths._MOST_SUMMARISED",
    "Block of a group": "penalised.blocks.LARGEST_BLOCK",
    "Refits": "core.refitting._MOST_REFITS",
    "Columns of `lm_by`": "linear.many._MOST_COLUMNS",
    "Rows of `lm_by`": "data.keys._MOST_ROWS",
    "Rows of a tree": "kernels.trees.sorting.MOST_ROWS",
    "Classes": "trees.reading.MOST_CLASSES",
    "Columns of Mardia": "diagnostics.multivariate._MOST_MARDIA_COLUMNS",
    "Columns in `plots.pairs`": "plots._MOST_PAIRED",
    "Boxes": "plots._MOST_BOXES",
    "Curves": "diagnostics.figures.curve._MOST_LINES",
    "Leaves": "trees.report._MOST_ENDS",
    "Nesting of an expression": "core.saved_formulas._MOST_NESTED",
}


@pytest.mark.parametrize("row", LIMITS)
def test_a_stated_limit_is_the_one_in_the_code(row):
    module, _, name = LIMITS[row].rpartition(".")
    limit = getattr(importlib.import_module(f"fastreg.{module}"), name)
    page = (ROOT / "docs/numerics.md").read_text("utf-8")
    assert re.search(rf"^\| {row}[^|]*\| {limit:,}(?!,?\d)", page, re.MULTILINE)


def test_ci_has_the_oldest_versions_that_are_allowed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = (
        project["optional-dependencies"][name] for name in ("plot", "sklearn", "arrow", "dask")
    )
    bounds = re.findall(r"([\w-]+)(?:\[.*?\])?>=([\d.]+)", str([project["dependencies"], *extras]))
    pins = re.findall(r"([\w-]+)==([\d.]+)", (ROOT / ".ci/oldest.txt").read_text("utf-8"))
    assert dict(bounds) == {name: re.sub(r"(\.0)+$", "", own) for name, own in pins} | {
        "numpy": "2.0"
    }
