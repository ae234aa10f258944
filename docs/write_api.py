"""Write api.md from the public names and their docstrings: `python docs/write_api.py`."""

import inspect
import re
import textwrap
from pathlib import Path
from types import ModuleType
from typing import Any

from sklearn import linear_model

import fastreg
import fastreg.jit
import fastreg.sklearn

PAGE = Path(__file__).with_name("api.md")
MODULES = fastreg, fastreg.diagnostics, fastreg.metrics, fastreg.plots, fastreg.jit, fastreg.sklearn
HEADING = """# API reference

Every public name, from its docstring; `python docs/write_api.py` rewrites this page. Anything that
is not here is private. Vectors are float64 NumPy arrays, and tables are pandas frames. Results are
immutable, and are made by the functions, never by calling their classes."""
_FIELDS = re.compile(r"^(?:Args|Attributes):\n((?: {4}.*\n?)+)", re.MULTILINE)


def _one_line(text: str) -> str:
    """Join a docstring's lines, and escape what Markdown would take for a cell's end or a tag."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([*<])", r"\\\1", prose) for prose in parts[::2]]
    return "`".join(parts).replace("|", r"\|")


def _split(docstring: str | None) -> tuple[list[str], dict[str, str]]:
    """Return the paragraphs, and the meanings in any section of arguments or attributes."""
    text = inspect.cleandoc(docstring or "")
    fields = textwrap.dedent("".join(_FIELDS.findall(text)))
    pairs = (entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", fields) if entry)
    paragraphs = filter(None, map(_one_line, _FIELDS.sub("", text).split("\n\n")))
    return list(paragraphs), {names: _one_line(meaning) for names, meaning in pairs}


def _signature(name: str, function: Any) -> str:
    parameters = inspect.signature(getattr(function, "py_func", function)).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _table(heading: str, rows: dict[str, str]) -> list[str]:
    lines = (f"| `{name}` | {meaning} |" for name, meaning in rows.items())
    return ["\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])] if rows else []


def _member(cls: type, bases: list[type], name: str) -> tuple[str, str]:
    """Return a member as it is written, and its meaning in the nearest class that gives one."""
    for base in bases:
        for names, meaning in _split(base.__doc__)[1].items():
            if name in names.split(", "):
                return names, meaning
        if name in vars(base) and (docstring := getattr(base, name).__doc__):
            paragraphs, arguments = _split(docstring)
            paragraphs += [f"`{argument}`: {meaning}" for argument, meaning in arguments.items()]
            member = getattr(cls, name)
            return _signature(name, member) if callable(member) else name, " ".join(paragraphs)
    raise ValueError(f"{cls.__name__}.{name} needs a docstring, or a line in Attributes.")


def _members(cls: type) -> list[tuple[str, str]]:
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fastreg")]
    names = {name for base in ours for name in vars(base) if hasattr(cls, name)}
    names.update(*map(inspect.get_annotations, ours))
    return [_member(cls, ours, name) for name in sorted(names) if not name.startswith("_")]


def _entry(module: ModuleType, name: str) -> list[str]:
    value = getattr(module, name)
    paragraphs, arguments = _split(value.__doc__)
    if not paragraphs:
        raise ValueError(f"{module.__name__}.{name} needs a docstring.")
    if module is fastreg.sklearn and hasattr(linear_model, name):
        return [
            f"### {name}",
            "As scikit-learn's; see [the differences](scikit-learn.md).",
        ]
    if inspect.isclass(value) and module is not fastreg.sklearn:
        return [f"### {name}", *paragraphs, *_table("Member", dict(_members(value)))]
    call = textwrap.fill(_signature(name, value), 100, subsequent_indent=" " * (len(name) + 1))
    return [f"### {name}", f"```text\n{call}\n```", *paragraphs, *_table("Argument", arguments)]


def reference() -> str:
    blocks = [HEADING]
    for module in MODULES:
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        names = [name for name in names if getattr(module, name).__module__.startswith("fastreg")]
        names.sort(key=lambda name: (name[0].isupper(), name))
        blocks += [f"## {module.__name__}", *_split(module.__doc__)[0]]
        blocks.append(", ".join(f"`{name}`" for name in names) + ".")
        for name in names:
            blocks += _entry(module, name)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
