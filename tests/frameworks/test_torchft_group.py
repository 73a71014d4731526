"""The group for torchft keeps the rules of its `ProcessGroup`."""

import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from aiocoll.torchft import ProcessGroupAiocoll
from support.commands import ROOT


@pytest.fixture
def pair():
    """Two groups in this process, and a function that configures both anew."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    groups = [ProcessGroupAiocoll(timedelta(seconds=30)) for _ in range(2)]

    def configure(prefix):
        with ThreadPoolExecutor() as pool:
            address = f"127.0.0.1:{store.port}/{prefix}"
            list(pool.map(lambda rank: groups[rank].configure(address, str(rank), rank, 2), range(2)))

    configure("first")
    yield groups, configure
    for group in groups:
        group.shutdown()
    assert "aiocoll" not in [thread.name for thread in threading.enumerate()]


def all_reduce(group):
    return group.allreduce([torch.ones(2)], dist.AllreduceOptions())


def assert_usable(groups):
    for work in [all_reduce(group) for group in groups]:
        assert work.get_future().wait()[0].tolist() == [2, 2]
    assert [group.errored() for group in groups] == [None, None]


def test_an_abort_from_another_thread_ends_a_wait_and_is_an_error_until_configured(pair):
    groups, configure = pair
    assert_usable(groups)
    future = all_reduce(groups[0]).get_future()
    (aborter := threading.Thread(target=groups[0].abort)).start()
    with pytest.raises(RuntimeError, match="ClosedError"):
        future.wait()
    aborter.join()
    assert "aborted" in str(groups[0].errored())
    with pytest.raises(dist.DistBackendError, match="rank 0"):
        all_reduce(groups[1]).wait()
    assert "rank 0" in str(groups[1].errored())
    configure("second")
    assert_usable(groups)


def test_a_changed_timeout_holds_at_once(pair):
    (group, _), _ = pair
    group.set_timeout(timedelta(seconds=0.1))
    with pytest.raises(dist.DistBackendError, match=r"after 0\.1 s"):
        all_reduce(group).wait()


def test_bad_settings_are_refused_before_any_quorum():
    with pytest.raises(TypeError, match="give a dict"):
        ProcessGroupAiocoll(pg_options="tcp")


def test_public_names_and_signatures():
    api = runpy.run_path(ROOT / "tests/test_public_api.py")
    assert list(api["describe_module"]("aiocoll.torchft")) == api["pinned"]()["aiocoll.torchft"]
