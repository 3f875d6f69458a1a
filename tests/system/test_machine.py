"""Limits of cgroups, whose files are laid out as the kernel and container runtimes do."""

import pytest

from camshaft.system import machine

V1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n0::/\n"
NO_V1_LIMIT = "9223372036854771712"


def v1_files(folder):
    return {
        f"memory/{folder}memory.limit_in_bytes": "5000",
        f"memory/{folder}memory.stat": "cache 9\nrss 7\ntotal_cache 3000\ntotal_rss 1000\n",
        f"cpu/{folder}cpu.cfs_quota_us": "50000",
        f"cpu/{folder}cpu.cfs_period_us": "100000",
    }


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in {"self": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(machine, "_CGROUP_MEMBERSHIP", tmp_path / "self")
        monkeypatch.setattr(machine, "_CGROUP_MOUNTS", tmp_path)

    return write


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (V1, v1_files("docker/abc/")),
        (V1, v1_files("")),
        (V1, v1_files("docker/") | {"memory/docker/abc/memory.limit_in_bytes": NO_V1_LIMIT}),
        (
            "0::/a/b\n",
            {
                "a/b/memory.max": "max",
                "a/memory.max": "5000",
                "a/memory.stat": "anon 1000\nfile 3000\n",
                "a/b/cpu.max": "50000 100000",
            },
        ),
    ],
    ids=["v1 on the host", "v1 in a container", "v1 set by a parent", "v2"],
)
def test_limits_count(lay_out, membership, files):
    lay_out(membership, files)
    assert (machine.available_memory(), list(machine._cpu_quotas())) == (4000, [0.5])
    assert machine.usable_cores() == 1


def test_no_limit_is_no_limit(lay_out):
    lay_out(V1, {"memory/memory.limit_in_bytes": NO_V1_LIMIT, "cpu/cpu.cfs_quota_us": "-1"})
    assert not list(machine._cpu_quotas()) and 1e8 < machine.available_memory() < 1e14


def test_a_fraction_of_a_core_gets_no_thread(lay_out, monkeypatch):
    monkeypatch.setattr(machine, "_allowed_cpus", lambda: set(range(1000, 1008)))
    lay_out("0::/\n", {"cpu.max": "250000 100000"})
    assert machine.usable_cores() == 2


def test_threads_of_one_core_and_very_slow_cores_do_not_count(lay_out, tmp_path, monkeypatch):
    cpus = [("0-1", 1024), ("0-1", 1024), ("2", 620), ("3", 300)]
    files = {f"cpu{n}/topology/thread_siblings_list": cpu[0] for n, cpu in enumerate(cpus)}
    lay_out("", files | {f"cpu{n}/cpu_capacity": str(cpu[1]) for n, cpu in enumerate(cpus)})
    for cpu, node in enumerate([0, 0, 1, 1]):
        (tmp_path / f"cpu{cpu}" / f"node{node}").mkdir()
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    monkeypatch.setattr(machine, "_allowed_cpus", lambda: {0, 1, 2, 3})
    assert machine.usable_cores() == 2
    assert machine.numa_nodes() == {0: {0, 1}, 1: {2, 3}}
