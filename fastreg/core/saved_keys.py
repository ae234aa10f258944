"""The keys of groups in a file, which come back with their own type."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np

from fastreg.core.codecs import Codec, Known
from fastreg.core.fields import Field, Json, label
from fastreg.data.keys import own_keys
from fastreg.data.levels import plain_level
from fastreg.data.parts import Array

_KEY_TYPES = frozenset(
    {"object", "bool", "float16", "float32", "float64"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)
_NUMPY_TIME = re.compile(r"(datetime|timedelta)64\[\d{0,9}[a-zA-Z]{1,2}\]")
# A zone is only ever a name or an offset: pandas would open a path after "dateutil/".
_SPELT = re.compile(
    r"date|(datetime|timedelta)64\[[mun]?s(, [A-Z][\w/+:-]*)?\]|period\[[\w-]+\]", re.ASCII
)


def _spellings(keys: Array) -> list[Any]:
    """Return keys as numbers, or as text from which pandas makes them again."""

    def spelling(key: Any) -> Any:
        if isinstance(key, timedelta):
            import pandas as pd

            return str(pd.Timedelta(key))
        is_zoned = isinstance(key, datetime) and key.tzinfo is not None
        level = plain_level(key.astimezone(UTC) if is_zoned else key)
        return str(level) if isinstance(level, str) else level

    return list(map(spelling, own_keys(keys)))


def _write_keys(keys: Array) -> Json:
    if keys.dtype.type is np.longdouble:
        keys = keys.astype(float)
    if keys.dtype == object:
        labels = _spellings(keys)
        return {"type": _type_of(keys, labels), "labels": list(map(label, labels))}
    values = keys.astype(np.int64) if keys.dtype.kind in "Mm" else keys
    return {"type": keys.dtype.name, "labels": list(map(label, values.tolist()))}


def _type_of(keys: Array, labels: list[Any]) -> str | None:
    """Name any type by which objects other than text come back from their labels."""
    if not isinstance(labels[0], str) or isinstance(keys[0], str):
        return None
    import pandas as pd

    name = "date" if type(keys[0]) is date else str(pd.Index(keys.tolist()).dtype)
    with suppress(ValueError, TypeError):
        if _SPELT.fullmatch(name):
            return name if _spellings(_objects(labels, name)) == labels else None
    return None


def _objects(labels: list[Any], name: str) -> Array:
    if name == "date":
        return np.array(list(map(date.fromisoformat, labels)), object)
    import pandas as pd

    return np.asarray(pd.Index(labels, dtype=name), object)


def _read_keys(field: Field, known: Known) -> Array:
    labels = field["labels"].label_list()
    field["labels"].require(labels, "one or more labels")
    name = field["type"].text() if field["type"] else "object"
    is_time = _NUMPY_TIME.fullmatch(name)
    field["type"].require(name in _KEY_TYPES or is_time or _SPELT.fullmatch(name), "a type of key")
    with suppress(ArithmeticError, ValueError, TypeError, KeyError), np.errstate(over="raise"):
        if name in _KEY_TYPES:
            found = (keys := np.array(labels, name)).tolist()
        elif is_time and isinstance(labels[0], int):
            keys = np.array(labels, np.int64).view(name)
            found = keys[~np.isnat(keys)].astype(np.int64).tolist()
        else:
            found = _spellings(keys := _objects(labels, name))
        if found == labels:
            return keys
    raise field["labels"].error(f"of the type {name}")


KEYS = Codec(_write_keys, _read_keys)
