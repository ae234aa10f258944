"""The compile cache, on a copy of the package with two small kernels added."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastreg
from fastreg.kernels.cache import KernelCache
from fastreg.progress import say_compiling

CALLEE = """
from fastreg.kernels.jit import inner

@inner
def factor() -> float:
    return {}
"""
CALLER = """
from fastreg.kernels.callee import factor
from fastreg.kernels.jit import kernel

@kernel
def scaled(x: float) -> float:
    return x * factor()
"""
RUN = """
from fastreg.kernels.caller import scaled
print(scaled(1.5), len(scaled.compile().stats.cache_hits))
"""
WARM_UP = """
from fastreg.kernels.warmup import warmup
try:
    warmup()
except RuntimeWarning as warning:
    print(warning)
"""


class Installation:
    def __init__(self, root):
        self.root, self.kernels = root, root / "fastreg" / "kernels"
        source = Path(fastreg.__file__).parent / "kernels"
        self.kernels.mkdir(parents=True)
        for name in "__init__.py", "jit.py", "cache.py", "forking.py", "internals.py", "warmup.py":
            shutil.copy(source / name, self.kernels)
        shutil.copy(source.parent / "progress.py", self.kernels.parent)
        (root / "fastreg" / "__init__.py").touch()
        (self.kernels / "caller.py").write_text(CALLER)
        self.set_factor(2.0)
        self.environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
        self.environment |= {"XDG_CACHE_HOME": str(root / "home"), "HOME": str(root / "home")}

    def set_factor(self, value):
        (self.kernels / "callee.py").write_text(CALLEE.format(value))

    def start(self, program=RUN, **variables):
        command = [sys.executable, "-B", "-W", "error", "-c", program]
        environment = self.environment | variables
        return subprocess.Popen(command, cwd=self.root, env=environment, stdout=subprocess.PIPE)

    def run(self, process=None, **variables):
        """Return the kernel's answer, and whether it came from the cache."""
        value, hits = (process or self.start(**variables)).communicate()[0].split()
        return float(value), bool(int(hits))

    def files(self):
        return list(self.root.rglob("*.kernel"))


@pytest.fixture
def installed(tmp_path):
    return Installation(tmp_path)


def test_an_edit_to_a_callee_in_another_file_recompiles(installed):
    assert [installed.run(), installed.run()] == [(3.0, False), (3.0, True)]
    installed.set_factor(4.0)
    assert installed.run() == (6.0, False)
    assert len(installed.files()) == 1


def test_processes_that_start_together_leave_one_good_file(installed):
    processes = [installed.start() for _ in range(4)]
    assert [installed.run(process)[0] for process in processes] == [3.0] * 4
    assert installed.run() == (3.0, True)
    (file,) = installed.files()
    assert list(file.parent.iterdir()) == [file]


def test_a_damaged_file_is_replaced(installed):
    installed.run()
    (file,) = installed.files()
    file.write_bytes(file.read_bytes()[:-100])
    assert [installed.run(), installed.run()] == [(3.0, False), (3.0, True)]


def test_the_package_is_never_written_to_even_with_no_other_place(installed):
    before = sorted(installed.kernels.parent.rglob("*"))
    (installed.root / "home").touch()  # a file in its place stops even root
    assert installed.run() == (3.0, False)
    assert not installed.files()
    (installed.root / "home").unlink()
    assert [installed.run(), installed.run()] == [(3.0, False), (3.0, True)]
    assert sorted(installed.kernels.parent.rglob("*")) == before


def test_other_compiler_settings_have_their_own_file(installed):
    folder = installed.root / "chosen"
    installed.run(NUMBA_CACHE_DIR=str(folder))
    assert installed.run(NUMBA_CACHE_DIR=str(folder), NUMBA_BOUNDSCHECK="1") == (3.0, False)
    assert [folder in file.parents for file in installed.files()] == [True, True]


def test_warmup_finds_new_kernels_and_says_if_it_cannot_keep_them(installed):
    (blocked := installed.root / "blocked").touch()
    said = installed.start(WARM_UP, NUMBA_CACHE_DIR=str(blocked)).communicate()[0]
    assert b"could not be cached" in said
    assert installed.start(WARM_UP).communicate()[0] == b""
    assert installed.run() == (3.0, True)


def test_after_warmup_a_new_process_compiles_nothing(run_python):
    fastreg.warmup()  # most of this is work that the other tests would do
    program = f"""
        import sys
        sys.path.append({str(Path(__file__).parents[1])!r})
        from numba.core.event import install_recorder

        with install_recorder("numba:compile") as compilations:
            import fastreg
            from reference import saved

            for name in saved.RECIPES:
                saved.predictions(name, saved.fit_of(name, saved.rows()), saved.rows())
            fastreg.warmup()
        print([event.data["dispatcher"] for _, event in compilations.buffer])
    """
    assert run_python(program) == "[]"


@pytest.mark.parametrize("is_watched", [True, False])
def test_compiling_is_announced_once_to_a_watcher(is_watched, monkeypatch, capsys):
    monkeypatch.setattr("fastreg.progress._is_watched", lambda: is_watched)
    say_compiling.cache_clear()
    for name in "one", "another":
        assert KernelCache(name).load("no such target") is None
    assert capsys.readouterr().err.count("compiling") == is_watched
