"""Numbers and arrays as strict JSON, and reading JSON that nobody has vouched for.

Most JSON tools read every number as a float64 and may spell it anew, so a file means no more by a
number than that. What such a tool would lose is written as text.
"""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from typing import Any, NoReturn, TypeVar

import numpy as np

from fastreg.data.levels import Level, Rounded
from fastreg.data.parts import Floats, Integers, Mask

T = TypeVar("T")
Json = dict[str, Any]

LARGEST_COUNT = 2**53
_MOST_LISTED = 2500  # floats; more are written in base64, which is far quicker
_DECIMAL = re.compile(r"-?\d+\.\d+(E-\d{1,4})?", re.ASCII)
_SPELT = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf, "-0": -0.0}


def _parse_number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() and abs(value) <= LARGEST_COUNT else value


def _keep_digits(text: str) -> int | Json:
    return value if abs(value := int(text)) <= LARGEST_COUNT else {"integer": text}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def parse(content: bytes) -> Any:
    """Read JSON, in which a number is an int if it is whole, however it is spelt."""
    return json.loads(
        content, parse_int=_parse_number, parse_float=_parse_number, parse_constant=_refuse_constant
    )


def portable(written: Json) -> Json:
    """Return the form that `parse` reads back unchanged."""
    text = json.dumps(written, allow_nan=False)
    return json.loads(text, parse_int=_keep_digits, parse_float=_parse_number)


def number(value: Any) -> float | str:
    value = float(value)
    if math.isfinite(value):
        return "-0" if not value and math.copysign(1, value) < 0 else value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def floats(array: Any) -> list[float | str] | str:
    """Write an array of any shape flat, row by row."""
    flat = np.asarray(array, "<f8").ravel()
    if len(flat) > _MOST_LISTED:
        return base64.b64encode(flat.tobytes()).decode()
    return list(map(number, flat.tolist()))


def marked(mask: Mask) -> list[int]:
    return np.flatnonzero(mask).tolist()


def label(level: Level) -> Any:
    if isinstance(level, Decimal):
        return {"decimal": str(level)}
    if type(level) is int and abs(level) > LARGEST_COUNT:
        return {"integer": str(level), "exact": True}
    is_spelt = isinstance(level, float) and isinstance(number(level), str)
    return {"number": number(level)} if is_spelt else level


def optional(write: Callable[[T], Any], value: T | None) -> Any:
    return None if value is None else write(value)


class Field:
    """A value in a file. Each method returns it in one form, or raises a ValueError naming it."""

    def __init__(self, value: Any, path: str, functions: Callable[[str], Any]) -> None:
        self._value, self._path = value, path
        self.function = functions  # gives the user's function of that name

    def error(self, wanted: str) -> ValueError:
        return ValueError(f"{self._path} must be {wanted}.")

    def require(self, condition: Any, wanted: str) -> None:
        if not condition:
            raise self.error(wanted)

    def __getitem__(self, key: str) -> Field:
        """An absent key reads as null, so that a later release can add optional ones."""
        self.require(type(self._value) is dict, "an object")
        return Field(self._value.get(key), f"{self._path}.{key}", self.function)

    def __bool__(self) -> bool:
        return self._value is not None

    def __iter__(self) -> Iterator[Field]:
        self.require(type(self._value) is list, "a list")
        for place, item in enumerate(self._value):
            yield Field(item, f"{self._path}[{place}]", self.function)

    def items(self, length: int) -> list[Field]:
        self.require(len(items := list(self)) == length, f"a list of {length:,} items")
        return items

    @property
    def is_text(self) -> bool:
        return isinstance(self._value, str)

    @property
    def is_object(self) -> bool:
        return type(self._value) is dict

    @property
    def is_list(self) -> bool:
        return type(self._value) is list

    def text(self) -> str:
        self.require(self.is_text, "text")
        return self._value

    def texts(self) -> tuple[str, ...]:
        values = self._value
        is_right = type(values) is list and all(isinstance(value, str) for value in values)
        self.require(is_right, "a list of texts")
        return tuple(values)

    def choice(self, choices: Collection[str]) -> str:
        self.require(self.text() in choices, f"one of {', '.join(map(repr, choices))}")
        return self._value

    def flag(self) -> bool:
        self.require(type(self._value) is bool, "true or false")
        return self._value

    def whole(self, low: float = 0, high: float = LARGEST_COUNT) -> int:
        value = self._value
        if type(value) is dict and re.fullmatch("-?[0-9]+", digits := self["integer"].text()):
            value = int(digits)
        is_right = type(value) is int and low <= value <= high
        self.require(is_right, f"a whole number from {low:,} to {high:,}")
        return value

    def number(self) -> float:
        value = self._value
        if self.is_text and value in _SPELT:
            return _SPELT[value]
        self.require(type(value) in (float, int), "a number")
        return float(value)

    def between(self, low: float, high: float = math.inf) -> float:
        self.require(low <= (value := self.number()) <= high, f"from {low:g} to {high:g}")
        return value

    def label(self) -> Level:
        if type(self._value) in (str, bool, int, float):
            return self._value
        self.require(type(self._value) is dict, "a label")
        if self["number"]:
            return self["number"].between(-math.inf)
        if self["decimal"]:
            self.require(_DECIMAL.fullmatch(self["decimal"].text()), "a label")
            return Decimal(self["decimal"].text())
        whole = self.whole(-math.inf, math.inf)
        return whole if self["exact"] else Rounded(whole)

    def label_list(self) -> list[Level]:
        if type(self._value) is list and set(map(type, self._value)) <= {str, bool, int, float}:
            return self._value
        return [item.label() for item in self]

    def labels(self, fewest: int = 0) -> tuple[Level, ...]:
        labels = tuple(self.label_list())
        self.require(fewest <= len(set(labels)) == len(labels), f"{fewest} or more distinct labels")
        return labels

    def floats(self, *shape: int) -> Floats:
        """The first size may be -1, for any."""
        if self.is_text:
            try:
                flat = np.frombuffer(base64.b64decode(self._value, validate=True), "<f8")
            except ValueError:
                raise ValueError(f"{self._path} must be floats in base64.") from None
        elif type(self._value) is list and set(map(type, self._value)) <= {float, int}:
            flat = np.array(self._value, float)
        else:
            flat = np.array([item.number() for item in self])
        if shape[0] < 0:
            shape = len(flat) // math.prod(shape[1:]), *shape[1:]
        self.require(len(flat) == math.prod(shape), f"{' by '.join(map(str, shape))} numbers")
        return flat.astype(np.float64).reshape(shape)

    def finite(self, *shape: int) -> Floats:
        self.require(np.isfinite(values := self.floats(*shape)).all(), "finite")
        return values

    def wholes(self, low: int, high: int) -> Integers:
        values = self._value
        is_right = type(values) is list and set(map(type, values)) <= {int}
        is_right = is_right and (not values or low <= min(values) <= max(values) <= high)
        self.require(is_right, f"a list of whole numbers from {low:,} to {high:,}")
        return np.array(values, np.int64)

    def rising(self, low: int, high: int) -> Integers:
        self.require((np.diff(values := self.wholes(low, high)) > 0).all(), "in rising order")
        return values

    def mask(self, size: int) -> Mask:
        """Read the places that are marked."""
        result = np.zeros(size, bool)
        result[self.rising(0, size - 1)] = True
        return result
