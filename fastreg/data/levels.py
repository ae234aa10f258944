"""The one definition of a label: when two values are the same level, and which comes first.

Whole numbers, decimals, bytes and times are exact, and TRUE is 1. Other floats are one level if
they agree to 15 digits, and a float32 is its shortest decimal. Text loses its padding.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from fastreg.lazy import lazy

Level = str | bool | int | float | Decimal
EXACT_UP_TO = 2**53  # from here on, float64 holds only some whole numbers

_MIDNIGHT = " 00:00:00"
_ZONED = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?[-+]\d\d:\d\d(:\d\d)?")
_PYTHONS_DURATION = re.compile(r"(?:(-?\d+) days?, )?(\d+:\d\d:\d\d(?:\.\d+)?)")
_ESCAPED_BYTE = re.compile(r"\\x[89a-f][0-9a-f]")


class Spelt(str):
    """A time, duration or interval. It reads as text, but is equal and ordered by its value."""

    _identity: str  # the same in every time zone
    _place: Any

    def __new__(cls, text: str, place: Any, identity: str | None = None) -> Self:
        self = super().__new__(cls, text)
        self._place, self._identity = place, identity or text
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Spelt, (str(self), self._place, self._identity)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return self._identity == (other._identity if isinstance(other, Spelt) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: str) -> bool:
        if isinstance(other, Spelt) and type(self._place) is type(other._place):
            return bool(self._place < other._place)
        return str(self) < other


class Rounded(int):
    """A large level of a saved fit that may have been learnt through float64."""


def is_missing(value: Any) -> bool:
    """Say whether a Python object is None, NaN, NaT or pandas' NA."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    return isinstance(value, float | np.floating | Decimal) and bool(value != value)


def plain_level(value: object) -> Level | None:
    """Return a label as the same plain value whatever held it, or None if it is missing."""
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            if (text := value.decode()).isprintable():
                return plain_level(text)
        return "".join(chr(b) if 32 < b < 127 and b != 92 else f"\\x{b:02x}" for b in value)
    if isinstance(value, str):
        return (
            value if type(value) is Spelt else unicodedata.normalize("NFC", value).strip() or None
        )
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if is_missing(value):
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):  # which are Integral to Python
        return _spelt(value)
    if isinstance(value, int | Integral):
        return value if isinstance(value, Rounded) else int(value)
    return _number(value) if isinstance(value, Real | Decimal) else _spelt(value)


def _number(value: Any) -> Level:
    if isinstance(value, Decimal) and value.is_finite():
        if value == int(value):
            return int(value)
        rounded = f"{value:.15g}"
        return float(rounded) if Decimal(rounded) == value else Decimal(f"{value:f}".rstrip("0"))
    if not (number := float(value)).is_integer():
        number = float(
            str(value) if isinstance(value, np.float32 | np.float16) else f"{number:.15g}"
        )
    return int(number) if number.is_integer() and abs(number) < 2**63 else number


def _spelt(value: Any) -> str:
    if isinstance(value, timedelta | np.timedelta64 | np.datetime64):
        import pandas as pd

        value = (pd.Timestamp if isinstance(value, np.datetime64) else pd.Timedelta)(value)
    text = str(value).removesuffix(_MIDNIGHT)  # a date, and that date at midnight
    if isinstance(value, datetime) and value.tzinfo is not None:
        instant = str(value.astimezone(UTC))
        return Spelt(text, instant, instant)
    if isinstance(value, timedelta):
        return Spelt(text, value)
    if type(value).__name__ == "Interval":
        return Spelt(text, (value.left, value.right))
    if type(value).__name__ == "Period":
        return Spelt(text, value.ordinal)
    return text  # dates and times of day sort as they are spelt


def in_order(levels: Iterable[Any]) -> list[Level]:
    """Sort levels. Beside decimals, a float is the decimal that it stands for."""
    levels = list(levels)
    has_decimals = Decimal in set(map(type, levels))
    return sorted(
        levels,
        key=(lambda level: Decimal(str(level)) if type(level) is float else level)
        if has_decimals
        else None,
    )


def time_of_day(nanoseconds: int) -> str:
    """Spell a time as Python would, with any digits that its class cannot hold."""
    microseconds, rest = divmod(nanoseconds, 1000)
    moment: time = (datetime.combine(date.min, time.min) + timedelta(0, 0, microseconds)).time()
    return f"{moment.isoformat('microseconds')}{rest:03}" if rest else str(moment)


def spelt_number(text: str) -> Level | None:
    """Return the number or boolean that is spelt just so, as it is in a column of mixed labels."""
    if text in ("True", "False"):
        return text == "True"
    with suppress(ValueError):
        number = int(text) if text.lstrip("-").isdecimal() else float(text)
        return plain_level(number) if str(number) == text else None
    return None


def _other_forms(level: Level) -> Iterator[Any]:
    """Yield what else a known level stands for. Text has lost its type, as in a saved file."""
    if isinstance(level, float) and (rounded := _number(level)) != level:  # saved with all digits
        yield rounded
        with np.errstate(over="ignore"):
            if float(np.float32(level)) == level:
                yield _number(np.float32(level))
    if type(level) is not str:
        return
    if (number := spelt_number(level)) is not None:
        yield number
    elif (is_zoned := _ZONED.fullmatch(level)) or (parts := _PYTHONS_DURATION.fullmatch(level)):
        import pandas as pd

        with suppress(ValueError):
            if is_zoned:
                yield _spelt(pd.Timestamp(level))
            elif parts:
                yield _spelt(pd.Timedelta(days=int(parts[1] or 0)) + pd.Timedelta(parts[2]))


class LevelFinder:
    """Gives a label's place among the known levels, or −1."""

    def __init__(self, known: Iterable[Level]) -> None:
        self._levels = levels = tuple(known)
        self._exact: dict[Any, int] = dict(zip(levels, range(len(levels)), strict=True))

    @lazy
    def _others(self) -> dict[Any, int]:
        return {form: at for at, level in enumerate(self._levels) for form in _other_forms(level)}

    def __call__(self, label: Level) -> int:
        if (place := self._exact.get(label)) is not None:
            return place
        for form in label, *_other_forms(label):
            if (place := self._exact.get(form, self._others.get(form))) is not None:
                return place
        return self._of_rounded(label)

    def _of_rounded(self, label: Level) -> int:
        """Match an exact label to a level that has only the digits of a float64, or of UTF-8."""
        exact = self._exact
        if isinstance(label, str):
            return exact.get(_ESCAPED_BYTE.sub("\ufffd", label), -1)
        with suppress(OverflowError):
            if abs(float(label)) >= EXACT_UP_TO and (place := exact.get(float(label))) is not None:
                return place if isinstance(self._levels[place], float | Rounded) else -1
        return -1

    def places(self, labels: Sequence[Level]) -> list[int]:
        """The same for many labels, with no Python for those that match exactly."""
        found: list[Any] = [*map(self._exact.get, labels)]
        if None not in found:
            return found
        return [self(label) if at is None else at for label, at in zip(labels, found, strict=True)]


def places_among(known: Iterable[Level], labels: Sequence[Level]) -> list[int]:
    """Return each label's place among the known levels, or −1."""
    return LevelFinder(known).places(labels)
