"""The types of public arguments. Optional libraries' classes are known by their members."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, Literal, Protocol, TypeAlias


class Shaped(Protocol):
    """An array, a frame or a sparse matrix, in any library."""

    @property
    def shape(self) -> Any: ...


class HasSchema(Protocol):
    """An Arrow dataset or reader, or a polars query."""

    @property
    def schema(self) -> Any: ...


class Summarised(Protocol):
    """`fastreg.Moments`."""

    def _as_stream(self) -> Any: ...


class Splitter(Protocol):
    """One of scikit-learn's, such as `KFold`."""

    def split(self, *arguments: Any, **options: Any) -> Any: ...


VectorLike: TypeAlias = Shaped | Sized  # a value for each row, or a column's name
TableLike: TypeAlias = (
    VectorLike | HasSchema | Iterable[Any] | Callable[[], Iterable[Any]] | Summarised
)
FoldsLike: TypeAlias = int | VectorLike | Splitter | Iterable[Any]
Functions: TypeAlias = Mapping[str, Callable[..., Any]]  # that a formula may call, by name
Metrics: TypeAlias = Mapping[str, Callable[..., Any]] | Iterable[Callable[..., Any] | str]

Missing = Literal["drop", "raise"]
Unseen = Literal["raise", "nan", "zero"]
Solver = Literal["auto", "normal", "qr"]
Scale = Literal["response", "link"]
