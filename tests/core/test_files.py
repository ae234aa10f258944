import contextlib
import io
import json
import os
import stat
import warnings
from decimal import Decimal

import numpy as np
import pytest

import fastreg as fr
from fastreg.core.fields import portable
from fastreg.core.files import checksum
from reference import saved

LINEAR = (saved.FOLDER / "linear.json").read_text()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.json"


def stored(name):
    return json.loads((saved.FOLDER / f"{name}.json").read_text())


def forge(path, document):
    """Write an edited file whose checksum is right, so that only the readers' checks remain."""
    fit = portable(document["fit"])
    path.write_text(json.dumps(document | {"sha256": checksum(document["kind"], fit)}))


def test_the_file_is_strict_json_that_may_be_reformatted(path):
    fit = saved.fit_of("linear_robust", saved.rows())
    fr.model_tree("y ~ x", saved.rows(), extrapolation=np.inf).save(path)
    assert json.loads(path.read_text(), parse_constant=pytest.fail)["version"] == 1
    fit.save(str(path))
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True))
    assert repr(fr.load(path)) == repr(fit)


def as_javascript_writes(text):
    """Every number passes through a float64, and a whole one is then written as an integer."""

    def read(number):
        value = float(number)
        return int(Decimal(repr(value))) if value.is_integer() and abs(value) < 1e21 else value

    return json.dumps(json.loads(text, parse_int=read, parse_float=read), ensure_ascii=False)


def as_floats(text):
    return json.dumps(json.loads(text, parse_int=float), indent=1, sort_keys=True)


@pytest.mark.parametrize("rewrite", [as_javascript_writes, as_floats])
def test_another_tool_may_write_the_file_again(path, rewrite):
    table = saved.rows()
    fits = [saved.fit_of(name, table) for name in ("linear", "grouped_keys", "subsets_stream")]
    fits.append(fr.tree("I(y * 1e9) ~ x + factor(serial)", table, cv=3, seed=2**70 + 1))
    fits.append(fr.lm_by("I(-0 * y) ~ I(x * 1e9)", table, by=np.where(table.flag, -0.0, np.inf)))
    for fit in fits:
        fit.save(path)
        original = path.read_text()
        path.write_text(rewrite(original), encoding="utf-8-sig", newline="\r\n")
        fr.load(path).save(path)
        assert path.read_text() == original


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        (LINEAR[:-200], "cut short"),
        ("\x80\x04cos\nsystem", "not valid JSON"),
        ("[" * 200_000, "nested too deeply"),
        ("[1]", "not a fit"),
        (LINEAR.replace('"n_rows": 90', '"n_rows": 91'), "checksum"),
        (LINEAR.replace('"n_rows": 90', '"n_rows": NaN'), "not valid JSON"),
        (LINEAR.replace('"n_rows": 90', '"n_rows": 1e999'), "damaged"),
        (LINEAR.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
        (LINEAR.replace('"version": 1', '"version": "1"'), "no valid version"),
    ],
    ids=range(10),
)
def test_a_bad_file_gets_a_clear_error(path, content, message):
    path.write_bytes(content.encode("latin-1"))
    with pytest.raises(ValueError, match=f"fit.json.*{message}"):
        fr.load(path)


def test_a_file_cannot_name_code(path):
    forge(path, stored("linear") | {"kind": "os.system"})
    with pytest.raises(ValueError, match="newer than this release"):
        fr.load(path)
    forge(path, json.loads(LINEAR.replace('"call": "scale"', '"call": "exec"')))
    with pytest.raises(ValueError, match=r"exec\(\) is unknown"):
        fr.load(path)


def test_functions_must_be_given_again():
    path = saved.FOLDER / "linear_functions.json"
    with pytest.raises(ValueError, match=r"^This fit's formula calls half\(\).*functions="):
        fr.load(path)
    with pytest.raises(TypeError, match="functions must map"):
        fr.load(path, functions={"half": 2})


@pytest.mark.parametrize(
    ("name", "keys", "value", "message"),
    [
        ("linear", "solution.shift", [0.0], "shift must be"),
        ("linear", "solution.change.positions", [99], "positions must be"),
        ("linear", "design.formula.variables.0.width", 1, "must be"),
        ("linear", "design.formula.variables.0.expression.arguments.1.number", 3, "learnt"),
        ("linear", "design.formula.learnt.0.recurrence", [1.0] * 20, "another degree"),
        ("linear_step_array", "selection.stepwise.design.array.columns", [*"abcd"], "same X"),
        ("grouped_keys", "keys.0.type", "int8", "of the type int8"),
        ("grouped_keys", "keys.1.type", "uint8", "of the type uint8"),
        ("grouped_keys", "keys.1.labels.0.integer", "1e9", "whole number"),
        ("tree", "nodes.feature.0", -1, "one whole tree"),
        ("tree", "nodes.feature.0", 3, "feature must be"),
        ("tree", "nodes.count.1", 1, "count must be"),
        ("tree", "nodes.thresholds.0", "NaN", "must be finite"),
        ("tree", "nodes.levels.0", [], "some levels"),
        ("model_tree", "trees.0.terms.0.feature", 9, "feature must be"),
        ("model_tree", "trees.0.equations", [], "equations must be"),
        ("model_tree_classifier", "classes", ["a", "b", "c", "d"], "4 items"),
    ],
)
def test_sizes_and_indices_are_checked(path, name, keys, value, message):
    document = stored(name)
    *way, last = (int(key) if key.isdigit() else key for key in keys.split("."))
    part = document["fit"]
    for key in way:
        part = part[key]
    part[last] = value
    forge(path, document)
    with pytest.raises(ValueError, match=f"damaged or has been edited.*{message}"):
        fr.load(path)


def places_in(part):
    keys = list(part) if isinstance(part, dict) else range(min(len(part), 2))
    for key in keys:
        yield part, key
        if isinstance(part[key], dict | list):
            yield from places_in(part[key])


@pytest.mark.parametrize("name", saved.RECIPES)
def test_any_forged_value_is_refused_or_harmless(path, name, rng):
    document, table, n_refused = stored(name), saved.rows(), 0
    places = list(places_in(document["fit"]))
    for index in rng.permutation(len(places))[:40]:
        part, key = places[index]
        old = part[key]
        others = [None, -1, 0, 1, 10**9, "x", "NaN", True, [], {}]
        others += [old[:-1], old * 2] * 5 if isinstance(old, list) else []
        part[key] = others[rng.integers(len(others))]
        forge(path, document)
        part[key] = old
        try:
            fit = fr.load(path, functions=saved.FUNCTIONS)
        except ValueError:
            n_refused += 1
            continue
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(TypeError, ValueError):
            assert len(saved.predictions(name, fit, table)) == len(table)
            assert saved.summary(fit)
    assert n_refused >= 10


@pytest.mark.parametrize("failure", [OSError(28, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_no_other(path, arrays, monkeypatch, failure):
    def fail(_):
        raise failure

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        fr.lm(*arrays).save(path)
    assert [(file.name, file.read_text()) for file in path.parent.iterdir()] == [
        ("fit.json", "old")
    ]


@pytest.mark.skipif(os.name != "posix", reason="modes and links")
def test_saving_treats_modes_and_links_as_a_plain_write_would(path, arrays):
    fit, plain, link = fr.lm(*arrays), path.with_name("plain"), path.with_name("link")
    plain.write_text("")
    fit.save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    plain.chmod(0o600)
    link.symlink_to(plain)
    fit.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(plain.stat().st_mode) == 0o600
    assert plain.read_text() == path.read_text()


def test_bad_paths_are_named(tmp_path, arrays):
    fit = fr.lm(*arrays)
    with pytest.raises(FileNotFoundError, match=r"nowhere.fit\.json"):
        fit.save(tmp_path / "nowhere" / "fit.json")
    with pytest.raises(IsADirectoryError):
        fit.save(tmp_path)
    for other in 3, io.StringIO():
        with pytest.raises(TypeError, match="path must be"):
            fit.save(other)
    assert not list(tmp_path.iterdir())
