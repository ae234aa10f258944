"""A response of classes."""

from __future__ import annotations

import numpy as np

from fastreg.data.factors import Factor
from fastreg.data.levels import Level, places_among
from fastreg.data.parts import Floats
from fastreg.data.storage import BOOLEAN, CATEGORY, TEXT, Column
from fastreg.data.text import check_column_text, examples

Classes = tuple[Level, ...]  # empty for a response of numbers
MOST_CLASSES = 200


def is_labels(column: Column, classify: bool | None, name: str) -> bool:
    """`classify` is True to insist on classes, None to allow them, and False for numbers."""
    if classify is None and column.kind == TEXT:
        check_column_text(column.factor(), name, name)
    if classify is False and column.kind in (TEXT, CATEGORY):
        raise TypeError(
            f"{name!r} holds {column.kind}, such as {examples(column.factor().levels)}, but "
            "tree() needs a response of numbers. Convert it, or classify it with model_tree()."
        )
    return column.kind in (TEXT, CATEGORY, BOOLEAN) if classify is None else classify


def class_numbers(factor: Factor, classes: Classes | None, name: str) -> tuple[Classes, Floats]:
    """Return the classes, learnt unless given, and each row's number among them or NaN."""
    classes = classes or factor.levels
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise ValueError(
            f"A response of labels must have from 2 to {MOST_CLASSES} classes, each of which gets "
            f"a tree, but {name!r} has {len(classes):,}. If it is a quantity, make it numeric."
        )
    places = np.array([*places_among(classes, factor.levels), -1])
    return classes, np.where(places < 0, np.nan, places).take(factor.codes)
