import os

import pytest

import aioflow as af
from aioflow._platform import host


def test_configure_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("AIOFLOW_STACK_DEPTH", "3")
    monkeypatch.setenv("AIOFLOW_CACHE_BYTES", "1.5 GiB")
    af.configure(stack_depth=5)
    assert (af.session().options.stack_depth, af.session().options.cache_bytes) == (5, 3 << 29)


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        ({"max_thread": 3}, TypeError, "did you mean 'max_threads'"),
        ({"max_threads": 0}, ValueError, "max_threads must be a whole number, 1 or more, not '0'"),
        ({"cores": True}, ValueError, "cores must be a whole number"),
        ({"shutdown_timeout": float("nan")}, ValueError, "number of seconds"),
        ({"device": "gpu"}, ValueError, '"cuda:N"'),
    ],
)
def test_bad_options_change_nothing(values, kind, message):
    before = af.session().options
    with pytest.raises(kind, match=message):
        af.configure(stack_depth=1, **values)
    assert af.session().options == before


def test_a_bad_variable_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AIOFLOW_BLOCKING", "maybe")
        with pytest.raises(ValueError, match="AIOFLOW_BLOCKING must be 1 or 0, not 'maybe'"):
            af.configure()


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3, None),
        ("0::/elsewhere", {"cpu.max": "50000 100000", "memory.max": "1000000"}, 1, 1_000_000),
        (
            "3:cpu,cpuacct:/a\n2:memory:/a",
            {
                "cpu,cpuacct/a/cpu.cfs_quota_us": "400000",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "2000000",
            },
            4,
            2_000_000,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6, None),
    ],
)
def test_affinity_and_cgroup_limits_are_respected(tmp_path, membership, files, cores, memory):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "_CGROUP_ROOT", tmp_path)
        patch.setattr(host, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
        patch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)))
        assert host.usable_cores() == cores
        assert host.usable_memory() == memory if memory else host.usable_memory() > 1e8
