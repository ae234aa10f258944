"""A container's limits count, and their absence does not."""

import os

import pytest

from fastreg.data import limits

# A process's lines in /proc, and the files that limit its cores and memory.
LAYOUTS = {
    "version 2": ("0::/", {"cpu.max": "50000 100000", "memory.max": "100000000"}),
    "a parent group": (
        "0::/jobs/mine",
        {
            "jobs/cpu.max": "50000 100000",
            "jobs/memory.max": "100000000",
            "jobs/mine/cpu.max": "max 100000",
            "jobs/mine/memory.max": "max",
        },
    ),
    "version 1 in a container": (
        "4:cpu,cpuacct:/docker/1f\n3:memory:/docker/1f\n0::/",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "100000000",
        },
    ),
}


@pytest.fixture(autouse=True)
def eight_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_CONTROL_GROUP", tmp_path)
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name in "_installed_memory", "_core_quota":
        monkeypatch.setattr(limits, name, getattr(limits, name).__wrapped__)
    for name in "OMP_NUM_THREADS", "NUMBA_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_control_group_limits_cores_and_memory(tmp_path, layout):
    own, files = LAYOUTS[layout]
    (tmp_path / "own").write_text(own + "\n")
    assert limits.usable_cores() == 8
    limits.check_summary_size(["x", "town"], [1, 1999])
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert limits.usable_cores() == 1
    with pytest.raises(ValueError, match=r"2,000 columns \(town has 1,999\).*needs 0.3 GB"):
        limits.check_summary_size(["x", "town"], [1, 1999])


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
@pytest.mark.parametrize(("value", "cores"), [("3", 3), ("2,1", 2), ("64", 8), ("0", 8), ("", 8)])
def test_a_thread_variable_limits_the_cores(monkeypatch, name, value, cores):
    monkeypatch.setenv(name, value)
    assert limits.usable_cores() == cores
