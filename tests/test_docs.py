"""The manual's Python runs as written, its links lead somewhere, and it agrees with the code."""

import importlib
import io
import os
import re
import runpy
import tomllib
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest

import fastreg as fr
from fastreg.core.files import KINDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r'^```python\n(.*?)^```\n(?:\n```text title="Output([^"]*)"\n(.*?)^```\n)?',
    re.MULTILINE | re.DOTALL,
)
NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")


def pages(paths):
    return pytest.mark.parametrize("page", paths, ids=lambda page: str(page.relative_to(ROOT)))


def run(page):
    """Compare the numbers that each block prints with the page's, or on request rewrite those."""
    names, rewrites = {}, "FASTREG_WRITE_OUTPUT" in os.environ

    def one(found):
        code, remark, shown = found.groups()
        wide = pd.option_context("display.width", 100, "display.max_columns", 20)
        with wide, redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, str(page), "exec"), names)
        text = "".join(line.rstrip() + "\n" for line in printed.getvalue().splitlines())
        if shown is None:
            return found[0]
        if not (remark or rewrites):
            ours, theirs = ([*map(float, NUMBER.findall(each))] for each in (text, shown))
            assert ours == pytest.approx(theirs, rel=0.02, abs=0.011), "FASTREG_WRITE_OUTPUT=1"
        return found[0][: found.start(3) - found.start()] + text + "```\n"

    rewritten = BLOCK.sub(one, page.read_text("utf-8"))
    if rewrites:
        page.write_text(rewritten, "utf-8")
    return names


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


# tests/gpu runs the GPU's page.
@pages([page for page in PAGES if BLOCK.search(page.read_text("utf-8")) and page.stem != "gpu"])
def test_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with patch.dict(KINDS):  # a recipe registers a kind of its own
        assert run(page)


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


def test_the_reference_has_every_result():
    listed = re.findall(r"- (\w+)", (ROOT / "docs/reference/results.md").read_text("utf-8"))
    assert listed == sorted(name for name in fr.__all__ if name[0].isupper())


@pytest.mark.parametrize("module", [fr, fr.diagnostics, fr.jit, fr.metrics, fr.plots])
def test_every_public_name_has_a_docstring(module):
    for value in (getattr(module, name) for name in module.__all__):
        assert value.__doc__, value
        bases = [own for own in getattr(value, "__mro__", ()) if "fastreg" in own.__module__]
        described = "".join(base.__doc__ or "" for base in bases)
        for name in {name for base in bases for name in vars(base) if name[0] != "_"}:
            docs = (getattr(base, name).__doc__ for base in bases if name in vars(base))
            assert name in described or any(docs), (value, name)


def test_the_headline_ratios_are_those_of_the_benchmarks():
    refreshed = runpy.run_path(str(ROOT / "bench/headlines.py"))["refreshed"]
    readme = PAGES[0].read_text("utf-8")
    assert "| Against the fastest other way |" in readme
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
    "Data sets": "selection.benchmark_result._MOST_PANELS",
    "Leaves": "trees.report._MOST_ENDS",
    "Nesting of an expression": "core.saved_formulas._MOST_NESTED",
}


@pytest.mark.parametrize("row", LIMITS)
def test_a_stated_limit_is_the_one_in_the_code(row):
    module, _, name = LIMITS[row].rpartition(".")
    limit = getattr(importlib.import_module(f"fastreg.{module}"), name)
    page = (ROOT / "docs/limits.md").read_text("utf-8")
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
