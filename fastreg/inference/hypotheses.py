"""Linear hypotheses, read from text by the formula's expression parser, and their Wald tests."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.core.records import TestResult
from fastreg.data.input_errors import explain_absence
from fastreg.data.parts import Floats, Mask
from fastreg.diagnostics.collinearity import term_numbers
from fastreg.exceptions import RankWarning, listed, warn
from fastreg.formula.arithmetic import ROW_FUNCTIONS
from fastreg.formula.expressions import (
    Call,
    ExpressionParser,
    Literal,
    Name,
    Node,
    Tokens,
    backticked,
)
from fastreg.formula.source import report_labels
from fastreg.inference.covariance import f_tail
from fastreg.inference.parameters import NOT_ESTIMABLE, Estimates, Parameters
from fastreg.lazy import lazy
from fastreg.passes.blas import one_blas_thread

if TYPE_CHECKING:
    import pandas as pd

_QUOTED = r"`(?:[^`\\]|\\.)*`"
_NUMBER = re.compile(r"[-+.\de]+")
_DEPENDENT = 1e-10
UNDEFINED = "The covariance is singular there, as with fewer clusters than restrictions"


def _spelt(term: str) -> list[str]:
    return sorted("".join(term.split()).split(":"))


def columns_named(design: Any, name: str) -> Mask | None:
    """Mark the columns after the constant that are a term's, or else that read a variable."""
    owners, formula = term_numbers(design)[1:], design.formula
    for labels in design.terms, report_labels(design)[1]:
        if name in labels:
            return owners == labels.index(name)
    for labels in design.terms, report_labels(design)[1]:
        same = [j for j, own in enumerate(labels if formula else ()) if _spelt(own) == _spelt(name)]
        if len(same) == 1:
            return owners == same[0]
    terms = enumerate(formula.terms if formula else ())
    readers = [j for j, term in terms if any(name in own.columns for own in term.variables)]
    return np.isin(owners, readers) if readers else None


class _Reader:
    """Each linear form is a row of the parameters' multiples, and then a constant."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters, self._size = parameters, len(parameters.coef)

    @lazy
    def _places(self) -> dict[str, Sequence[int]]:
        """A column of a multinomial model stands for its coefficient in each class."""
        parameters, found = self._parameters, dict[str, Any]()
        design = parameters.design
        for names in report_labels(design)[0], design.names:
            found |= zip(names[design.intercept :], parameters.blocks.T, strict=True)
            found |= dict.fromkeys(names[: design.intercept], parameters.places[:, 0])
        return found | {name: [place] for place, name in enumerate(parameters.names)}

    def _with_quotes(self, text: str) -> str:
        """Put backticks round the names in a text, the longest first."""
        names = (name for name in self._places if name in text and not _NUMBER.fullmatch(name))
        choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
        pattern = rf"(?<![\w.])({choices})(?![\w.(\[])|{_QUOTED}"
        return re.sub(pattern, lambda match: backticked(match[1]) if match[1] else match[0], text)

    def _form(self, node: Node, text: str) -> Floats:
        if isinstance(node, Name):
            if node.name not in self._places:
                raise self._unknown(node.name)
            places = self._places[node.name]
            return 1.0 * (np.arange(self._size + 1) == np.array(places)[:, None])
        if isinstance(node, Literal) and not isinstance(node.value, str):
            return np.append(np.zeros(self._size), node.value)[None]
        if isinstance(node, Call) and node.function in ROW_FUNCTIONS and not node.keywords:
            forms = [self._form(each, text) for each in node.arguments]
            varies, apply = [own[:, :-1].any() for own in forms], ROW_FUNCTIONS[node.function].apply
            if node.function in ("+", "-"):
                return apply(*forms)
            if forms and not any(varies) and (len(forms) == 1 or node.function in "*/^"):
                return np.append(np.zeros(self._size), apply(*(own[0, -1] for own in forms)))[None]
            if sum(varies) == 1 and (node.function == "*" or (node.function == "/" and varies[0])):
                return apply(
                    *(own if v else own[0, -1] for own, v in zip(forms, varies, strict=True))
                )
        raise ValueError(f"{text!r} is not linear in the coefficients: add and scale them only.")

    def _unknown(self, name: str) -> ValueError:
        cause = explain_absence(name, tuple(self._parameters.names)).replace("column", "name")
        if columns_named(self._parameters.design, name) is not None:
            cause = "It is a term; name one of its coefficients, as the fit's `names` has them."
        return ValueError(f"The fit has no coefficient {name!r}. {cause}")

    def sides(self, text: str) -> list[Floats]:
        quoted = self._with_quotes(text)
        if stray := re.search(r"[\w.]+(\([^()]*\))?\[[^\]]*\]", re.sub(_QUOTED, " ", quoted)):
            raise self._unknown(stray[0])
        try:
            tokens = Tokens(quoted)
            tokens.all = [
                own._replace(text="=") if own.symbol == "==" else own for own in tokens.all
            ]
            parser = ExpressionParser(tokens, self._places)
            nodes = [parser.expression()]
            while tokens.accept("="):
                nodes.append(parser.expression())
            if tokens.next.kind != "end":
                raise tokens.unexpected("an operator")
        except ValueError as error:
            raise ValueError(str(error).replace("the formula", "the hypothesis", 1)) from None
        with np.errstate(all="ignore"):
            return [self._form(node, text) for node in nodes]

    def forms(self, given: Any) -> Floats:
        """Read an expression, equations, or a matrix with a column for each parameter."""
        if isinstance(given, str):
            sides = self.sides(given)
            result = np.vstack([left - right for left, right in pairwise(sides)] or sides)
            result = result[result.any(axis=1) | ~result.any()]  # a class may equal itself
        else:
            try:
                result = np.pad(np.array(given, float, ndmin=2), ((0, 0), (0, 1)))
            except (TypeError, ValueError):
                result = np.zeros((0, 0))
            if result.shape[1] != self._size + 1:
                raise ValueError(
                    "A hypothesis is text such as 'a = b', or a matrix with a column for each of "
                    f"the {self._size:,} rows of tidy()."
                )
        if not (np.isfinite(result).all() and result[:, :-1].any(axis=1).all()):
            raise ValueError(f"{given!r} must involve a coefficient, and only finite numbers.")
        return result


def unpacked(given: Sequence[Any], purpose: str) -> list[Any]:
    """A list of texts stands for its items."""
    result: list[Any] = []
    for each in given:
        is_listed = isinstance(each, list | tuple) and all(isinstance(own, str) for own in each)
        result += each if is_listed else [each]
    if not result:
        raise TypeError(f"{purpose} needs a hypothesis, such as 'a - b'.")
    return result


def wald_test(parameters: Parameters, effects: Floats, axes: Floats, note: str = "") -> TestResult:
    """Test by F where the fit's own tests are t, and otherwise by χ²."""
    covariance, count = parameters.covariance, axes.shape[1]
    if not count:
        return TestResult.undefined(f"It involves {NOT_ESTIMABLE}")
    ratio = covariance.wald(effects, axes)
    pvalue, note = float(f_tail(ratio, count, covariance.df)), UNDEFINED if ratio != ratio else note
    if math.isinf(covariance.df):
        return TestResult(ratio * count, pvalue, count, note=note)
    return TestResult(ratio, pvalue, (count, int(covariance.df)), note=note)


def wald(
    parameters: Parameters, given: Sequence[Any], value: Any, absorbed: Sequence[str]
) -> TestResult:
    reader, size = _Reader(parameters), len(parameters.coef)
    in_terms, forms = np.zeros(parameters.blocks.shape[1], bool), []
    for each in unpacked(given, "wald()"):
        name = each.strip() if isinstance(each, str) else None
        if name and (own := columns_named(parameters.design, name)) is not None:
            in_terms |= own
        elif name in absorbed:
            return TestResult.undefined(f"{name} is absorbed; write it as a term to test it")
        else:
            forms.append(reader.forms(each))
    zeros = parameters.of_slopes(np.eye(len(in_terms))[in_terms])
    equations = np.vstack([np.zeros((0, size + 1)), *forms])
    if value is not None:
        if any(isinstance(each, str) for each in given) or np.size(value) not in (
            1,
            len(equations),
        ):
            raise ValueError("value is for a matrix, and has one number for each of its rows.")
        equations[:, -1] = -np.ravel(value)
    if not parameters.is_estimable(equations[:, :-1]).all():
        return TestResult.undefined(f"It involves {NOT_ESTIMABLE}")
    axes = parameters.axes(zeros)[0]
    note = f"Part is left out, since it involves {NOT_ESTIMABLE}" * (axes.shape[1] < len(zeros))
    if not len(equations):
        return wald_test(parameters, parameters.effects, axes, note)
    columns = parameters.combined(equations[:, :-1])
    gaps = parameters.values(equations[:, :-1]) + equations[:, -1]
    with one_blas_thread():
        lengths = np.sqrt((columns**2).sum(axis=0))
        gaps = np.append(parameters.effects @ axes, gaps / lengths)
        axes, sizes, rotation = np.linalg.svd(np.hstack([axes, columns / lengths]), False)
        rank = np.count_nonzero(sizes > _DEPENDENT)
        along = rotation[:rank] @ gaps
        if (
            abs(gaps - along @ rotation[:rank]).max()
            > 1e-8 * abs(np.append(gaps, parameters.effects)).max()
        ):
            raise ValueError("The hypotheses contradict each other.")
        return wald_test(parameters, axes[:, :rank] @ (along / sizes[:rank]), axes[:, :rank], note)


def estimates_of(
    parameters: Parameters, values: Floats, rows: Floats, labels: Sequence[Any], more: Any = 0.0
) -> Estimates:
    """Give functions of the parameters their errors, by the delta method.

    `rows` are their gradients, and `more` is any variance that has another source.
    """
    is_lost = ~parameters.is_estimable(rows) & np.isfinite(values)
    if is_lost.any():
        names = listed(map(str, labels), is_lost)
        warn(f"{names} cannot be estimated: each involves {NOT_ESTIMABLE}.", RankWarning)
    values = np.where(is_lost, np.nan, values)
    errors = np.sqrt((parameters.covariance.variances(parameters.combined(rows)) + more).clip(0.0))
    return Estimates(values, errors + 0 * values, parameters.covariance.df)


def contrast(
    parameters: Parameters, given: Sequence[Any], level: float, exponentiate: bool
) -> pd.DataFrame:
    reader, forms, labels = _Reader(parameters), [], list[Any]()
    for each in unpacked(given, "contrast()"):
        forms.append(own := reader.forms(each))
        if not isinstance(each, str):
            labels += range(len(labels), len(labels) + len(own))
        elif len(own) == len(parameters.predictors):
            labels += [f"{label}: {each}" for label in parameters.predictors]
        else:
            labels += [each] * len(own)
    rows, constants = np.hsplit(np.vstack(forms), [-1])
    values = parameters.values(rows) + constants[:, 0]
    return estimates_of(parameters, values, rows, labels).tidy(labels, level, exponentiate)
