"""Recognise text columns that should not become factors: numbers, identifiers, mixed case."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from fastreg.data.factors import Factor
from fastreg.data.levels import Level, spelt_number

_UNIT = r"(?:[$€£¥₹%]|[AC-Z]\$|USD|EUR|GBP|CHF)"
_NUMBER = re.compile(
    rf"[-+−(<>]?\s?{_UNIT}?\s?[-+−]?[.,]?\d+(?:[.,'\u2019\s]\d+)*\.?(?:[eE][-+]?\d+)?\s?{_UNIT}?\)?"
)
_INTEGER = re.compile(r"[-+]?\d+")
_ZERO_PADDED = re.compile(r"0\d+")
_FINAL_STOP = re.compile(r"(?<=\w)[.,;]$")
_UNTIDY = re.compile(r"[^ -~\n]| [ \n]|[.,;]$", re.MULTILINE)
_BAND = re.compile(r"[<>≤≥]=?\s?\d+|\d+\s?\+|\d+(\s?[-\u2013]\s?| to )\d+|\d+ or (more|less|fewer)")
_GENOTYPE = re.compile(r"(?:([a-z])/?\1)+")  # in which case is what tells alleles apart
_MARKS = frozenset({"na", "n/a", "n.a.", "#n/a", "nan", "null", "-", "--", "?", "."})
_GAPS = _MARKS | {"none", "missing", "unknown"}  # which may also be answers

CONVERT = "Convert it to numbers (see decimal=, thousands= and na_values= of read_csv)"

_MOST_CODES = 20  # more distinct integers than this are measurements
_MOST_FORMATTED_CODES = 5  # fewer are believed if they have decimals, units or gaps
_SAMPLE = 2_000


def check_column_text(factor: Factor, name: str, written: str) -> None:
    check_text(factor.levels, int(np.count_nonzero(factor.codes >= 0)), name, written)


def check_text(levels: Sequence[Level], n_rows: int, name: str, written: str) -> None:
    """Refuse a text column that the user is unlikely to have meant as a factor.

    `n_rows` have a label. `written` is its name as a formula spells it.
    """
    override = f"write factor({written}) if its values really are levels"
    n_levels = len(levels)
    if holds_numbers(levels, n_rows):
        raise ValueError(
            f"Column {name!r} holds numbers stored as text, such as {examples(levels)}. "
            f"{CONVERT}, or {override}."
        )
    if (n_levels > 5 and n_levels > 0.9 * n_rows) or (n_levels > 100 and n_levels > 0.7 * n_rows):
        raise ValueError(
            f"Column {name!r} looks like an identifier: it has {n_levels:,} distinct values in "
            f"{n_rows:,} rows. Leave it out of the formula (y ~ . - {written}), absorb it "
            f"(y ~ x | {written}), or {override}."
        )
    joined = "\n".join(map(str, levels)).lower()
    if not _UNTIDY.search(joined) and len(set(joined.split("\n"))) == n_levels:
        return  # as for ids, which may be millions
    spellings: dict[str, str] = {}
    for label in map(str, levels):
        words = unicodedata.normalize("NFKC", label).casefold().split()
        seen = "".join(filter(str.isprintable, " ".join(words)))
        first = spellings.setdefault(_FINAL_STOP.sub("", seen), label)
        if first != label and not (
            first.lower() == label.lower() and _GENOTYPE.fullmatch(label.lower())
        ):
            raise ValueError(
                f"Column {name!r} has labels that differ only in case, spacing or invisible "
                f"characters, or in a final stop: {first!r} and {label!r}. "
                f"Spell them alike, or {override}."
            )


def examples(levels: Sequence[Level]) -> str:
    """Quote a few labels, starting with those least like plain numbers."""
    labels = sorted(
        map(str, levels),
        key=lambda label: (bool(_NUMBER.fullmatch(label)), label.replace(".", "", 1).isdigit()),
    )
    return ", ".join(map(repr, labels[:3]))


def holds_numbers(levels: Sequence[Level], n_rows: int) -> bool:
    stride = len(levels) // _SAMPLE + 1
    labels = [str(level) for level in levels[::stride]]
    values = [label for label in labels if label.casefold() not in _GAPS]
    bands = [label for label in values if _BAND.fullmatch(label)]
    numbers = [label for label in values if _NUMBER.fullmatch(label) and label not in bands]
    integers = all(map(_INTEGER.fullmatch, numbers))
    if integers and any(map(_ZERO_PADDED.fullmatch, numbers)):
        return False  # only codes keep their leading zeros
    are_all_numbers = len(numbers) + len(bands) == len(values)
    if are_all_numbers and len(numbers) > 1 and not _MARKS.isdisjoint(map(str.casefold, labels)):
        return True
    if len(numbers) < max(3, 0.7 * (len(values) - len(bands))):
        return False
    like_codes = integers and are_all_numbers and len(values) == len(labels)
    most = _MOST_CODES if like_codes else _MOST_FORMATTED_CODES
    seldom_repeated = len(numbers) > n_rows / 2 and not (like_codes and len(numbers) <= 4)
    return len(numbers) > most or seldom_repeated


def has_plain_numbers(levels: Sequence[Level]) -> bool:
    """Say whether a reader would take some rows of this text for numbers, and lose nothing."""
    labels = [str(level) for level in levels[:_SAMPLE]]
    has_numbers = any(spelt_number(label) is not None for label in labels)
    return has_numbers and not any(map(_ZERO_PADDED.fullmatch, labels))
