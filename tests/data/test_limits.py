"""A container's limits count, and their absence does not."""

import pytest

from fastreg.data import limits


@pytest.fixture
def control_group(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_CONTROL_GROUP", tmp_path)
    for name in "memory_size", "_core_quota":
        monkeypatch.setattr(limits, name, getattr(limits, name).__wrapped__)
    return tmp_path


def test_a_quota_limits_the_cores(control_group):
    unlimited = limits.usable_cores()
    (control_group / "cpu.max").write_text("max 100000\n")
    assert limits.usable_cores() == unlimited
    (control_group / "cpu.max").write_text("50000 100000\n")
    assert limits.usable_cores() == 1


def test_a_memory_limit_refuses_a_wide_summary(control_group):
    limits.check_summary_size(["x", "town"], [1, 1999])
    (control_group / "memory.max").write_text("100000000\n")
    with pytest.raises(ValueError, match=r"2,000 columns \(town has 1,999\).*needs 0.3 GB"):
        limits.check_summary_size(["x", "town"], [1, 1999])
