"""The limit of locked memory, the count that is held against it, memory windows, and forks."""

import errno
import gc
import math
import resource
from unittest import mock

import pytest

from aiocoll_transports.net.fabric import RdmaFabric, RdmaOptions
from aiocoll_transports.rdma import memory, native, ports, verbs, windows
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
    monkeypatch.setattr(memory, "_locked", {})
    owner = set()
    MemoryRegion(0, Memory(4096, 1 << 30, dmabuf=3), [0], owner)
    MemoryRegion(0, Memory(4096, 1 << 30), [0], owner).close()
    MemoryRegion(0, Memory(4096, 400), [0], owner)
    assert [memory.shortfall(nbytes, 1000) for nbytes in (100, 101)] == [0, 1]
    del owner
    gc.collect()
    assert memory.registrations() == 0


@pytest.mark.parametrize(
    ("library", "expected"),
    [
        ("libibverbs.so.1.14.39.0", False),
        ("libibverbs-1de1263b.so.1.14.40.0", False),
        ("libibverbs.so.1.14.41.0", True),
        ("libibverbs.so.1", True),
    ],
)
def test_no_windows_with_a_library_whose_binds_overrun_the_queue(tmp_path, monkeypatch, library, expected):
    (tmp_path / "maps").write_text(f"7f00-7f10 r-xp 00000000 08:01 1234    /usr/lib/{library}\n")
    monkeypatch.setattr(memory, "PROC", tmp_path)
    monkeypatch.setattr(windows, "MemoryWindow", mock.Mock())
    assert windows.can_use_windows(None) == expected


class Libibverbs:
    """Its rules for forks: it must be asked to protect them before the first device is opened."""

    def __init__(self, kernel_protects=False, is_in_use=False):
        self.kernel_protects, self.is_in_use, self.is_initialised = kernel_protects, is_in_use, False

    def ibv_is_fork_initialized(self):
        if self.kernel_protects is None:
            raise OSError(errno.ENOSYS, "too old")
        return 2 if self.kernel_protects else int(self.is_initialised)

    def ibv_fork_init(self):
        self.is_initialised = not self.is_in_use
        return errno.EINVAL if self.is_in_use else 0

    def open(self, _name):
        self.is_in_use = True


@pytest.mark.parametrize(
    ("state", "is_initialised", "warns"),
    [
        ({}, True, False),
        ({"kernel_protects": None}, True, False),
        ({"kernel_protects": True}, False, False),
        ({"is_in_use": True}, False, True),
    ],
    ids=["old kernel", "old library", "new kernel", "too late"],
)
def test_forks_are_made_safe_before_a_device_is_opened(monkeypatch, caplog, state, is_initialised, warns):
    library = Libibverbs(**state)
    monkeypatch.setattr(native, "library", lambda: library)
    monkeypatch.setattr(native, "kernel_protects_forks", native.kernel_protects_forks.__wrapped__)
    monkeypatch.setattr(verbs, "open_device", library.open)
    monkeypatch.setattr(ports, "choose_with_equals", lambda *_: ([mock.Mock()], []))
    RdmaFabric(RdmaOptions(), "rdma", False, 30)
    assert library.is_initialised == is_initialised
    assert ("RDMAV_FORK_SAFE=1" in caplog.text) == warns
