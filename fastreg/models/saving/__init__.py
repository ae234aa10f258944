"""Saved results. docs/saving.md gives the format, which every later release must read.

Each module here names the file's keys one by one, so that private classes can change freely. A
reader checks every size and index that it takes, because kernels do not.
"""

from fastreg.models.saving.files import load, save

__all__ = ["load", "save"]
