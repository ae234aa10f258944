"""The file around a saved result: its version, its checksum, and writing it in one step."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
import stat
import uuid
from collections.abc import Callable
from contextvars import copy_context
from pathlib import Path
from typing import Any

from fastreg.annotations import Functions
from fastreg.arguments import check_flag
from fastreg.core.codecs import SQUARES_LEFT_OUT, Codec
from fastreg.core.fields import Field, parse, portable
from fastreg.data.limits import memory_size
from fastreg.formula.source import checked_functions

FORMAT, VERSION = "fastreg", 1
_GROWTH = 8  # of a file, once it is parsed


# Every kind of result that can be saved. A file can choose nothing but an entry of this table.
KINDS: dict[str, tuple[type, Codec]] = {}
# These end a kind that an earlier release would otherwise misread as the plain one.
_ENDINGS = re.compile("(_absorbed|_firth|_panel)?(_predict_only)?$")


class _NoFunctionError(ValueError):
    pass


def checksum(kind: Any, fit: Any) -> str:
    """Hash the content in a form that does not depend on a file's layout or its order of keys."""
    text = json.dumps([kind, fit], allow_nan=False, separators=(",", ":"), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


class Saveable:
    """A result whose class has an entry in KINDS."""

    @property
    def _absorbs(self) -> bool:
        return False

    @property
    def _kind_ending(self) -> str:
        return "_absorbed" * self._absorbs

    def _for_prediction(self) -> Saveable:
        """Return the result without anything that predictions do not need, beside its squares."""
        return self

    def save(self, path: str | os.PathLike[str], *, predict_only: bool = False) -> None:
        """Write this result as JSON, without its rows, for `fastreg.load` in this or any later
        release. If that fails, a file that was already there is left as it was.

        With `predict_only`, the file has no covariance, and so its size is linear in the columns.
        """
        result = self._for_prediction() if check_flag("predict_only", predict_only) else self
        copy_context().run(_save, result, path, predict_only)


def _save(result: Saveable, path: str | os.PathLike[str], predict_only: bool) -> None:
    SQUARES_LEFT_OUT.set(predict_only)
    target = _checked_path(path)
    names = [name for name, kind in KINDS.items() if type(result) is kind[0]]
    if not names:
        raise TypeError(f"A {type(result).__name__} cannot be saved; only fastreg's own fits can.")
    codec = KINDS[names[0]][1]
    fit = portable(codec.write(result))
    codec.read(Field(fit, "fit", lambda name: None), {})  # never leave a file that would not open
    kind = names[0] + result._kind_ending + "_predict_only" * SQUARES_LEFT_OUT.get()
    heading = {"format": FORMAT, "version": VERSION, "kind": kind}
    document = heading | {"sha256": checksum(kind, fit), "fit": fit}
    try:
        _replace(Path(os.path.realpath(target)), f"{json.dumps(document)}\n".encode())
    except OSError as error:  # which would name the draft
        raise OSError(error.errno, error.strerror, str(target)) from None


def _checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a file's name, as text or a Path, not {type(path).__name__}."
        )
    return Path(path)


def _replace(target: Path, content: bytes) -> None:
    """Write a draft beside the target, and rename it once it is whole."""
    mode = None
    if target.exists():
        if not target.is_file():
            raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file")
        if not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        mode = stat.S_IMODE(target.stat().st_mode)
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as file:
            if mode is not None:
                draft.chmod(mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], *, functions: Functions | None = None) -> Any:
    """Read a result that `save` wrote, in this release or an earlier one. No code in it can run.

    The result predicts and summarises; its `with_data` restores what needs the rows.

    Args:
        path: The file.
        functions: Those that the formula was given in `functions=`, which a file does not hold.
    """
    source, find = _checked_path(path), _finder(functions)
    document, subject = _parse(source), repr(str(source))
    version, kind = document.get("version"), document.get("kind")
    is_whole = type(version) is int and version > 0
    if is_whole and version > VERSION:
        raise ValueError(
            f"{subject} has format version {version}, which is newer than the {VERSION} that this "
            "release reads. Upgrade fastreg."
        )
    try:
        if not is_whole:
            raise ValueError("it has no valid version.")
        if document.get("sha256") != checksum(kind, document.get("fit")):
            raise ValueError("its checksum does not match.")
        if (name := _ENDINGS.sub("", Field(kind, "kind", find).text(), 1)) in KINDS:
            return KINDS[name][1].read(Field(document.get("fit"), "fit", find), {})
    except _NoFunctionError as error:
        raise ValueError(str(error)) from None
    except (RecursionError, ValueError) as error:
        raise ValueError(
            f"{subject} is damaged or has been edited: {error} Restore it, or save the fit again."
        ) from None
    raise ValueError(
        f"{subject} holds a result of the kind {kind[:50]!r}, which is newer than this release. "
        "Upgrade fastreg."
    )


def _finder(functions: Functions | None) -> Callable[[str], Any]:
    if functions is not None:
        functions = checked_functions(functions)

    def find(name: str) -> Any:
        if functions is None or name not in functions:
            raise _NoFunctionError(
                f"This fit's formula calls {name}(), and a saved file holds no code. Pass the same "
                f"function again, as in load(path, functions={{{name!r}: ...}})."
            )
        return functions[name]

    return find


def _parse(source: Path) -> Any:
    subject = repr(str(source))
    if (size := source.stat().st_size) > memory_size() / _GROWTH:
        raise ValueError(
            f"{subject} has {size / 1e9:,.1f} GB, too much to load in this machine's memory."
        )
    try:
        document = parse(source.read_bytes())
    except (RecursionError, ValueError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(
            f"{subject} is not valid JSON ({cause}), so it is damaged, cut short, or was not "
            "written by a fit's save()."
        ) from None
    if type(document) is not dict or document.get("format") != FORMAT:
        raise ValueError(f"{subject} is JSON, but not a fit that fastreg saved.")
    return document
