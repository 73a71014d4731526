"""The limit of locked memory, and the count that is held against it."""

import gc
import math
import resource
from unittest import mock

import pytest

from aiocoll_transports.rdma import memory, verbs
from aiocoll_transports.rdma.memory import Memory, MemoryRegion


@pytest.mark.parametrize(
    ("capabilities", "users", "expected"),
    [
        ("0000000000000000", "0 0 4294967295", 65536),
        ("0000000000004000", "0 0 4294967295", math.inf),
        ("000001ffffffffff", "0 1000 1", 65536),
    ],
    ids=["user", "root", "rootless container"],
)
def test_who_is_held_to_the_limit(tmp_path, monkeypatch, capabilities, users, expected):
    (tmp_path / "status").write_text(f"Name:\tpython\nCapEff:\t{capabilities}\n")
    (tmp_path / "uid_map").write_text(f"    {users}\n")
    monkeypatch.setattr(memory, "PROC", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    assert memory.lock_limit() == expected


def test_only_open_regions_of_the_host_count(monkeypatch):
    register = mock.Mock(return_value=mock.Mock(rkey=1))
    monkeypatch.setattr(verbs, "library", lambda: mock.Mock(MR=register, DmaBufMR=register))
    owner = set()
    MemoryRegion(None, Memory(4096, 1 << 30, dmabuf=3), 0, owner)
    MemoryRegion(None, Memory(4096, 1 << 30), 0, owner).close()
    MemoryRegion(None, Memory(4096, 400), 0, owner)
    memory.check_spare(100, 1000)
    with pytest.raises(OSError, match="too near the limit"):
        memory.check_spare(101, 1000)
    del owner
    gc.collect()
    assert memory.registrations() == 0
