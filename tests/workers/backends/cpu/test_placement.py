"""NUMA nodes, on a machine that has only one."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from camshaft.protocol.sharding import Shard
from camshaft.system.syscalls import interleave_memory
from camshaft.workers.backends.cpu import placement


@pytest.mark.parametrize(
    ("nodes", "shard", "own"),
    [
        (2, Shard(0, 1), [0, 1]),
        (2, Shard(1, 2), [1]),
        (2, Shard(1, 4), [0]),
        (4, Shard(1, 2), [2, 3]),
        (2, Shard(2, 3), [0, 1]),
    ],
)
def test_a_rank_keeps_to_its_nodes_and_spreads_its_pages_over_them(nodes, shard, own, monkeypatch):
    monkeypatch.setattr(placement, "numa_nodes", lambda: {n: {10 + n} for n in range(nodes)})
    monkeypatch.setattr(placement.os, "sched_setaffinity", pin := mock.Mock())
    monkeypatch.setattr(placement, "interleave_memory", interleave := mock.Mock())
    placement.place_worker(shard)
    pin.assert_called_once_with(0, {10 + node for node in own})
    assert interleave.call_args_list == ([mock.call(own)] if len(own) > 1 else [])


def test_the_kernel_takes_the_policy():
    def policies():
        interleave_memory([0])
        return Path("/proc/thread-self/numa_maps").read_text()

    with ThreadPoolExecutor(1) as thread:  # the policy ends with it
        try:
            assert " interleave:0" in thread.submit(policies).result()
        except (FileNotFoundError, PermissionError) as error:
            pytest.skip(f"this kernel or container has no NUMA policies: {error}")
        except OSError as error:
            if error.errno != 38:  # ENOSYS
                raise
            pytest.skip("this kernel has no NUMA")
