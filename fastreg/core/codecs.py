"""Tables of fields, each of which both writes a record to a file and reads it back.

A `Record` lists an object's members in the order in which they are read, each with a codec. Sizes
and bounds may refer to members that came earlier, also in an enclosing record. Reading checks every
size and index, because kernels do not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from typing import Any, NoReturn

from fastreg.core import fields
from fastreg.core.fields import LARGEST_COUNT, Field

Known = Mapping[str, Any]  # the members read so far, by name
# A number; the name of an earlier member, which if it is a sequence gives its length; or a rule.
Size = float | str | Callable[[Known], float]


class _LeftOut:
    """Stands for a `square` member that a file lacks. Any use of it raises."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(
            "This fit was saved with predict_only=True, so it has coefficients and predictions, "
            "but not what this needs. Save the whole fit."
        )

    __getattr__ = __array__ = __getitem__ = __iter__ = __len__ = __bool__ = _refuse
    __mul__ = __truediv__ = __matmul__ = __pow__ = __abs__ = __neg__ = _refuse

    def __reduce__(self) -> str:
        return "LEFT_OUT"


LEFT_OUT: Any = _LeftOut()
_LEFT_OUT_TEXT = "left out"
SQUARES_LEFT_OUT = ContextVar("squares_left_out", default=False)  # in the file being written


@dataclass(frozen=True)
class Codec:
    """How one member is written and read. Its key in the file is its name, unless `at` says."""

    write: Callable[[Any], Any]
    read: Callable[[Field, Known], Any]
    key: str | None = None  # dots lead into an earlier member's object
    is_written: bool = True
    is_member: bool = True

    def at(self, key: str) -> Codec:
        return replace(self, key=key)

    @property
    def inline(self) -> Codec:
        """Write this record's keys into the enclosing object."""
        return self.at("")

    def optional(self, default: Any = None) -> Codec:
        """Let null, or an absent key, stand for the default."""
        return replace(
            self,
            write=lambda value: None if value is default else self.write(value),
            read=lambda field, known: self.read(field, known) if field else default,
        )

    @property
    def square(self) -> Codec:
        """Mark a member whose size is the columns' squared, and that no prediction needs."""

        def write(value: Any) -> Any:
            if value is not None and (value is LEFT_OUT or SQUARES_LEFT_OUT.get()):
                SQUARES_LEFT_OUT.set(True)
                return _LEFT_OUT_TEXT
            return self.write(value)

        def read(field: Field, known: Known) -> Any:
            is_left_out = field.is_text and field.text() == _LEFT_OUT_TEXT
            return LEFT_OUT if is_left_out else self.read(field, known)

        return replace(self, write=write, read=read)

    def where(self, is_valid: Callable[[Any, Known], Any], wanted: str) -> Codec:
        """Refuse a value that fails this test, saying what it must be."""

        def read(field: Field, known: Known) -> Any:
            field.require(is_valid(value := self.read(field, known), known), wanted)
            return value

        return replace(self, read=read)

    def via(self, to_file: Callable[[Any], Any], from_file: Callable[[Any, Known], Any]) -> Codec:
        """Convert between the member and what the file has."""
        return replace(
            self,
            write=lambda value: self.write(to_file(value)),
            read=lambda field, known: from_file(self.read(field, known), known),
        )


def _path(name: str, codec: Codec) -> list[str]:
    return [] if codec.key == "" else (codec.key or name).split(".")


def record(make: Callable[..., Any], /, **members: Codec) -> Codec:
    """An object whose members are its attributes, and are the keywords of `make`."""

    def write(value: Any) -> fields.Json:
        written: fields.Json = {}
        for name, codec in members.items():
            if codec.is_written:
                own, (*outer, key) = codec.write(getattr(value, name)), _path(name, codec) or [""]
                reduce(getitem, outer, written).update({key: own} if key else own)
        return written

    def read(field: Field, outer: Known) -> Any:
        known = dict(outer)
        for name, codec in members.items():
            known[name] = codec.read(reduce(Field.__getitem__, _path(name, codec), field), known)
        return make(**{name: known[name] for name, codec in members.items() if codec.is_member})

    return Codec(write, read)


def derived(rule: Callable[[Known], Any]) -> Codec:
    """A member that follows from earlier ones, and so is not written."""
    return Codec(lambda _: None, lambda _, known: rule(known), is_written=False)


def size(rule: Callable[[Known], int]) -> Codec:
    """A name for later fields to use. It is neither written nor a member."""
    return replace(derived(rule), is_member=False)


def _value(bound: Size, known: Known) -> Any:
    value = known[bound] if isinstance(bound, str) else bound(known) if callable(bound) else bound
    return len(value) if hasattr(value, "__len__") else value


def _same(value: Any) -> Any:
    return value


STRING = Codec(str, lambda field, _: field.text())
STRINGS = Codec(list, lambda field, _: field.texts())
CLASS_LABELS = Codec(lambda own: list(map(fields.label, own)), lambda field, _: field.labels(2))
FLAG = Codec(bool, lambda field, _: field.flag())
FLOAT = Codec(fields.number, lambda field, _: field.number())
POSITIVE = math.ulp(0.0)


def between(low: Size, high: Size = math.inf) -> Codec:
    return Codec(fields.number, lambda field, k: field.between(_value(low, k), _value(high, k)))


def whole(low: Size = 0, high: Size = LARGEST_COUNT) -> Codec:
    return Codec(int, lambda field, k: field.whole(_value(low, k), _value(high, k)))


def choice(choices: Collection[str]) -> Codec:
    return Codec(_same, lambda field, _: field.choice(choices))


def text_or(other: Codec, text: Codec = STRING) -> Codec:
    return Codec(
        lambda value: (text if isinstance(value, str) else other).write(value),
        lambda field, known: (text if field.is_text else other).read(field, known),
    )


def array(*shape: Size) -> Codec:
    """Floats, of which the first size may be -1 for any."""
    return Codec(fields.floats, lambda field, k: field.floats(*(_value(n, k) for n in shape)))


def finite(*shape: Size) -> Codec:
    return Codec(fields.floats, lambda field, k: field.finite(*(_value(n, k) for n in shape)))


def marks(length: Size) -> Codec:
    """A mask, written as the places that it marks."""
    return Codec(fields.marked, lambda field, k: field.mask(_value(length, k)))


def rising(low: Size, high: Size) -> Codec:
    return Codec(
        lambda places: list(map(int, places)),
        lambda field, k: field.rising(_value(low, k), _value(high, k)),
    )


def each(item: Codec, count: Size | None = None) -> Codec:
    """A list, which is read as a tuple."""

    def read(field: Field, known: Known) -> tuple[Any, ...]:
        items: Sequence[Field] = list(field) if count is None else field.items(_value(count, known))
        return tuple(item.read(own, known) for own in items)

    return Codec(lambda values: list(map(item.write, values)), read)
