"""The disk cache of compiled kernels.

numba's own cache misses edits to a callee in another file, and its shared index can be corrupted
by processes that start together. Here each kernel has one file, named after everything that its
code depends on and written in one atomic step, so no process can read another's half-done work.
"""

import contextlib
import hashlib
import sys
import uuid
from pathlib import Path

import llvmlite
import numba
import numpy as np

from fastreg.kernels import internals
from fastreg.progress import say_compiling

_HERE = Path(__file__).parent
_DIGEST_SIZE = 16


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_DIGEST_SIZE]


# Read at import, so that it describes the code in memory even if the files change later.
_SOURCES = b"".join(path.read_bytes() for path in sorted(_HERE.rglob("*.py")))
VERSION = _digest(_SOURCES).hex()


def _folder() -> Path:
    """It is never inside the package, where files would outlast an uninstall and shadow it."""
    base = internals.cache_directory()
    return Path(base, "fastreg-" + _digest(bytes(_HERE)).hex())


def _file_name(name: str, target: object) -> str:
    tools = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    return f"{name}-{VERSION}-{_digest(repr((tools, target)).encode()).hex()}.kernel"


def load_code(name: str, target: object) -> bytes | None:
    """Return a function's stored code. The repr of `target` tells what it was compiled for."""
    if not _SOURCES:  # a frozen or zipped package cannot tell its versions apart
        return None
    with contextlib.suppress(OSError):
        stored = (_folder() / _file_name(name, target)).read_bytes()
        digest, content = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        if digest == _digest(content):
            return content
    return None


def store_code(name: str, target: object, content: bytes) -> bool:
    """Store a function's code in place of earlier versions', and say whether that worked."""
    folder = _folder()
    draft = folder / f"{uuid.uuid4().hex}.draft"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(content) + content)
        draft.replace(folder / _file_name(name, target))
        for file in folder.glob(f"{name}-*.kernel"):
            if VERSION not in file.name:
                file.unlink(missing_ok=True)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True


class KernelCache:
    """Stores one function. A cache that cannot be read or written costs only a compilation."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.is_stored = False

    def load(self, target: object) -> bytes | None:
        content = load_code(self._name, target)
        self.is_stored = content is not None
        if content is None:
            say_compiling()
        return content

    def save(self, target: object, content: bytes) -> None:
        self.is_stored = store_code(self._name, target, content)
