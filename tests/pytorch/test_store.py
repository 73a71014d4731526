import asyncio
from datetime import timedelta

import numpy as np
import pytest

import aiocoll
from aiocoll._stores.torch_store import TorchStore


@pytest.fixture
def dist():
    return pytest.importorskip("torch.distributed")


@pytest.fixture(params=["tcp", "file", "hash"])
def store(request, dist, tmp_path):
    make = {
        "tcp": lambda: dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=10)),
        "file": lambda: dist.FileStore(str(tmp_path / "store")),
        "hash": dist.HashStore,
    }[request.param]
    store = TorchStore(dist.PrefixStore("job", make()))
    yield store
    store.release()


async def test_compare_set_tells_a_missing_key_from_any_value(store):
    assert await store.compare_set("k", b"", b"no") is None
    assert await store.compare_set("k", b"same", b"same") is None
    assert await store.compare_set("k", None, b"") == b""
    assert await store.compare_set("k", None, b"no") == b""
    assert await store.compare_set("k", b"", b"\0\xff?") == b"\0\xff?"
    assert await store.compare_set("k", b"\0\xff?", b"\0\xff?") == b"\0\xff?"
    await store.delete("k")
    await store.delete("k")
    assert await store.compare_set("k", b"\0\xff?", b"no") is None


async def test_get_waits_without_holding_up_other_calls(store):
    waiting = asyncio.create_task(store.get("late"))
    await store.set("early", b"?")
    assert await store.get("early") == b"?"
    assert not waiting.done()
    await store.set("late", b"")
    assert await waiting == b""


async def test_ranks_listen_where_they_reach_a_tcp_store(store, request):
    on_tcp = request.node.callspec.id == "tcp"
    assert await store.route() == ("127.0.0.1" if on_tcp else None)


async def test_a_group_meets_there(store):
    async def take_part(rank):
        async with aiocoll.connect(store, rank=rank, size=2) as ctx:
            return await ctx.allreduce(np.array(rank + 1))

    assert await asyncio.gather(take_part(0), take_part(1)) == [3, 3]
