"""A formula in a file, as a tree of expressions with what they learnt. No text is parsed again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastreg.core.fields import Field, Json, floats, label, number, optional
from fastreg.data.arrays import ArrayDesign
from fastreg.data.factors import Factor
from fastreg.data.frames import Frame
from fastreg.data.levels import EXACT_UP_TO, Level
from fastreg.data.limits import MAX_COLUMNS, check_width
from fastreg.data.parts import Floats
from fastreg.data.storage import BOOLEAN, CATEGORY, NUMBER, TEXT
from fastreg.formula.evaluator import Evaluator, Learnt
from fastreg.formula.expressions import Call, Literal, Name, Node, columns_in, walk
from fastreg.formula.layout import Axis
from fastreg.formula.source import FormulaDesign
from fastreg.formula.terms import Formula, Term, Variable
from fastreg.formula.transforms import TRANSFORMS, State, Table

_MOST_NESTED = 120
_KINDS = {"number": NUMBER, "boolean": BOOLEAN, "text": TEXT, "category": CATEGORY}
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}


def _write_node(node: Node) -> Json:
    if isinstance(node, Name):
        return {"column": node.name}
    if isinstance(node, Call):
        keywords = [{"name": name, "value": _write_node(value)} for name, value in node.keywords]
        arguments = list(map(_write_node, node.arguments))
        return {"call": node.function, "arguments": arguments, "keywords": keywords}
    if isinstance(node.value, str | bool):
        return {"text" if isinstance(node.value, str) else "boolean": node.value}
    return (
        {"whole": label(node.value)} if type(node.value) is int else {"number": number(node.value)}
    )


def _read_node(field: Field, depth: int = 0) -> Node:
    if depth > _MOST_NESTED:
        raise ValueError(f"the formula is nested more than {_MOST_NESTED} deep.")
    if field["column"]:
        return Name(field["column"].text())
    if field["text"]:
        return Literal(field["text"].text())
    if field["boolean"]:
        return Literal(field["boolean"].flag())
    if field["whole"]:
        return Literal(field["whole"].whole(EXACT_UP_TO, 10**308))
    if field["number"]:
        return Literal(field["number"].number())
    arguments = [_read_node(item, depth + 1) for item in field["arguments"]]
    keywords = [
        (item["name"].text(), _read_node(item["value"], depth + 1)) for item in field["keywords"]
    ]
    return Call(field["call"].text(), tuple(arguments), tuple(keywords))


def _write_variable(variable: Variable) -> Json:
    return {"label": variable.label, "expression": _write_node(variable.node)}


def _read_variable(field: Field) -> Variable:
    return Variable(_read_node(field["expression"]), field["label"].text())


def _write_learnt(call: Call, state: State) -> Json:
    keys = TRANSFORMS[call.function].keys
    written = {key: (floats if table else number)(state[key]) for key, table in keys.items()}
    return {"expression": _write_node(call)} | written


def _read_entry(field: Field, table: Table | None) -> float | Floats:
    if table is None:
        return field.number()
    values, allowed = field.finite(-1, table.width), table.n_rows
    field.require(len(values) in allowed, f"from {allowed[0]:,} to {allowed[-1]:,} rows")
    return values


def _read_learnt(field: Field) -> dict[Call, State]:
    states: dict[Call, State] = {}
    for item in field:
        call = _read_node(item["expression"])
        if not isinstance(call, Call):
            raise item["expression"].error("a call")
        if call.function in TRANSFORMS:  # evaluating any other will say that it is unknown
            keys = TRANSFORMS[call.function].keys
            states[call] = {key: _read_entry(item[key], table) for key, table in keys.items()}
    return states


def _write_labels(levels: Sequence[Level]) -> list[Any]:
    return list(map(label, levels))


def write_formula(design: FormulaDesign) -> Json:
    formula, learnt = design.formula, design.learnt
    places = {variable: place for place, variable in enumerate(formula.variables)}
    widths = {axis.variable: axis.matrix_width for axes in design.axes for axis in axes}
    return {
        "text": formula.text,
        "response": _write_variable(formula.response),
        "intercept": formula.intercept,
        "variables": [
            _write_variable(variable)
            | {
                "levels": optional(_write_labels, design.levels.get(variable)),
                "dropped_levels": optional(_write_labels, design.dropped_levels.get(variable)),
                "width": widths[variable],
                "ordered": variable in design.ordered or None,
            }
            for variable in places
        ],
        "terms": [
            [{"variable": places[axis.variable], "contrasts": axis.contrasts} for axis in axes]
            for axes in design.axes
        ],
        "offsets": list(map(_write_variable, formula.offsets)),
        "subtracted": list(map(_write_variable, formula.subtracted)),
        "columns": [
            {"name": name, "kind": _KIND_NAMES.get(kind, "other")}
            for name, kind in learnt.kinds.items()
        ],
        "learnt": [_write_learnt(*pair) for pair in learnt.numbers.items()],
        "functions": [{"name": name, "row_wise": flag} for name, flag in learnt.row_wise.items()],
        "missing": design.missing,
        "absorbed": [list(map(_write_variable, own.variables)) for own in formula.absorbed] or None,
        "n_instruments": formula.n_instruments or None,
        "n_instrumented": formula.n_instrumented or None,
        "all_levels": formula.all_levels or None,
    }


def _read_axes(term: Field, whole: Sequence[Axis]) -> tuple[Axis, ...]:
    axes = []
    for item in term:
        axis, contrasts = whole[item["variable"].whole(0, len(whole) - 1)], item["contrasts"].flag()
        item["contrasts"].require(axis.levels or not contrasts, "false for a number")
        axes.append(Axis(axis.variable, axis.levels, axis.matrix_width, contrasts))
    term.require(0 < len({axis.variable for axis in axes}) == len(axes), "distinct variables")
    return tuple(axes)


def read_formula(field: Field, array_design: ArrayDesign | None) -> FormulaDesign:
    whole, levels, dropped, ordered = [], {}, {}, []
    for item in field["variables"]:
        variable, width = _read_variable(item), None
        if item["levels"]:
            levels[variable] = item["levels"].labels(2)
            dropped[variable] = item["dropped_levels"].labels()
            ordered += [variable] * bool(item["ordered"] and item["ordered"].flag())
        elif item["width"]:
            width = item["width"].whole(1, MAX_COLUMNS)
        whole.append(Axis(variable, levels.get(variable), width, False))
    axes = tuple(_read_axes(term, whole) for term in field["terms"])
    formula = Formula(
        response=_read_variable(field["response"]),
        terms=tuple(Term(tuple(axis.variable for axis in own)) for own in axes),
        intercept=field["intercept"].flag(),
        offsets=tuple(map(_read_variable, field["offsets"])),
        subtracted=tuple(map(_read_variable, field["subtracted"])),
        text=field["text"].text(),
        absorbed=tuple(Term(tuple(map(_read_variable, own))) for own in field["absorbed"] or ()),
        all_levels=bool(field["all_levels"] and field["all_levels"].flag()),
    )
    if field["n_instrumented"]:
        count = field["n_instrumented"].whole(1, len(axes))
        n_instruments = field["n_instruments"].whole(1, len(axes) - count)
        formula = replace(formula, n_instruments=n_instruments, n_instrumented=count)
    is_listed = formula.variables == tuple(axis.variable for axis in whole)
    field["variables"].require(is_listed, "those of the terms, in order of first appearance")
    field["offsets"].require(all(each.is_offset for each in formula.offsets), "calls of offset()")
    learnt = Learnt(
        {
            item["name"].text(): _KINDS.get(item["kind"].choice([*_KINDS, "other"]), "other values")
            for item in field["columns"]
        },
        _read_learnt(field["learnt"]),
        {item["name"].text(): item["row_wise"].flag() for item in field["functions"]},
    )
    functions = {name: field.function(name) for name in learnt.row_wise}
    missing = field["missing"].choice(("drop", "raise"))
    design = FormulaDesign(
        formula, learnt, levels, dropped, axes, functions, missing, array_design, tuple(ordered)
    )
    check_width(sum(design.term_widths), "the formula")
    _check_variables(field, design, whole)
    return design


def _check_variables(field: Field, design: FormulaDesign, whole: Sequence[Axis]) -> None:
    """Check what can be without the user's functions. Their results are checked on each use."""
    kinds = design.learnt.kinds
    no_rows = Frame({name: np.empty(0) for name in kinds})  # enough to show types and widths
    evaluator = Evaluator(no_rows, {}, design.learnt, learning=False)
    for axis in *whole, *(Axis(offset, None, None, False) for offset in design.formula.offsets):
        node = axis.variable.node
        field["columns"].require(all(name in kinds for name in columns_in(node)), "complete")
        if any(isinstance(part, Call) and part.function in design.functions for part in walk(node)):
            continue
        if isinstance(node, Name) and kinds[node.name] == NUMBER:
            is_right = axis.levels is None and axis.matrix_width is None
        else:
            try:
                value = evaluator.evaluate(axis.variable)
            except TypeError as error:
                raise ValueError(str(error)) from None
            if isinstance(value, Factor):
                is_right = axis.levels is not None
            elif value.logical:
                is_right = axis.levels == (False, True)
            else:
                is_right = axis.levels is None and axis.matrix_width == value.width
        field["variables"].require(is_right, f"true to the expression {axis.variable.label}")
