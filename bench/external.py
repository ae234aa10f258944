"""Contestants that run outside the measuring process: R, and a newly started Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

ABSENT_STATUS = 3

R_PROGRAM = """
for (package in c({packages})) {{
  if (!suppressMessages(require(package, character.only = TRUE))) quit(status = {absent})
}}
load_array <- function(name, shape) {{
  values <- readBin(name, "double", prod(shape))
  if (length(shape) > 1) dim(values) <- shape
  values
}}
{loads}
{setup}
invisible(gc())
requests <- file("stdin", "r")
cat("ready\\n")
while (length(readLines(requests, 1))) {{
  cat(sprintf("%.17g", {{ {expression} }}), "\\n")
}}
"""


class Session:
    """A process that prints a line when it is ready, and a line of numbers for each it is sent."""

    def __init__(self, command: list, folder: str):
        self.process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.pid = self.process.pid
        self._reply()

    def _reply(self) -> str:
        if line := self.process.stdout.readline():
            return line
        if self.process.wait() == ABSENT_STATUS:
            raise ModuleNotFoundError("A package is not installed")
        raise RuntimeError(f"{self.process.args[0]} stopped; see its messages")

    def __call__(self) -> np.ndarray:
        print(file=self.process.stdin, flush=True)
        return np.array(self._reply().split(), float)

    def __enter__(self):
        return self

    def __exit__(self, *exception) -> None:
        self.process.communicate()


class RSession(Session):
    """An R process that holds the arrays, and evaluates a numeric `expression` when called.

    Starting R, loading the arrays and running `setup` stay outside the timing.
    """

    def __init__(
        self,
        expression: str,
        *,
        setup: str = "",
        packages=(),
        rscript="Rscript",
        **arrays: np.ndarray,
    ):
        if not shutil.which(rscript):
            raise ModuleNotFoundError("R is not installed")
        with TemporaryDirectory() as folder:
            loads = []
            for name, array in arrays.items():
                np.asfortranarray(array, float).T.tofile(Path(folder, name))
                shape = ", ".join(map(str, array.shape))
                loads.append(f'{name} <- load_array("{name}", c({shape}))')
            program = R_PROGRAM.format(
                packages=", ".join(map(repr, packages)),
                absent=ABSENT_STATUS,
                loads="\n".join(loads),
                setup=setup,
                expression=expression,
            )
            Path(folder, "program.R").write_text(program)
            super().__init__([rscript, "program.R"], folder)


def in_new_python(program: str, *, empty_cache: bool = False) -> np.ndarray:
    """Run a program in a new interpreter, and return the numbers that it prints."""
    with TemporaryDirectory() as folder:
        env = os.environ | ({"NUMBA_CACHE_DIR": folder} if empty_cache else {})
        output = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    return np.array(output.split(), float)
