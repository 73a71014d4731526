"""One suite for every store. MPI's and torch's meet it in test_launchers.py, under their launchers."""

import asyncio
import collections
import contextlib

import pytest

import aiocoll
from aiocoll._bootstrap import follower
from aiocoll._stores.client import StoreClient
from support import stores
from support.net import descriptors, make_tls

SLOW = (stores.ranks_that_never_come_are_listed,)


@pytest.fixture(scope="module")
def redis():
    with stores.redis_server("--requirepass", "hunter2") as port:
        yield f"redis://:hunter2@127.0.0.1:{port}/3"


@pytest.fixture(scope="module")
def rediss(tmp_path_factory):
    tls = make_tls(tmp_path_factory.mktemp("tls"), "127.0.0.1")
    with stores.redis_server(tls=tls) as port:
        yield f"rediss://127.0.0.1:{port}?ssl_ca_certs={tls.ca}&ssl_certfile={tls.cert}&ssl_keyfile={tls.key}"


@pytest.fixture(params=["tcp", "file", "redis", pytest.param("rediss", marks=pytest.mark.slow), "user's"])
def serving(request, tmp_path):
    fixed = {"file": (tmp_path / "new dir").as_uri(), "user's": stores.MemoryStore(), "tcp": None}
    store = fixed[request.param] if request.param in fixed else request.getfixturevalue(request.param)

    @contextlib.asynccontextmanager
    async def serve():
        if store:
            yield store
        else:
            async with aiocoll.serve_store(token=stores.TOKEN) as server:
                yield server.url

    return serve


@pytest.mark.parametrize(
    "check", [pytest.param(check, marks=[pytest.mark.slow] * (check in SLOW)) for check in stores.CHECKS]
)
async def test_store(serving, check):
    async with serving() as store:
        await stores.run_check(check, store)


@pytest.mark.parametrize("run", [asyncio.run, aiocoll.run], ids=["asyncio", "uvloop"])
def test_a_meeting_leaves_no_task_or_descriptor(serving, run):
    async def meet():
        async with serving() as store:
            await stores.add_up(*(stores.start(store, "tidy", rank, 2) for rank in range(2)))
        assert asyncio.all_tasks() == {asyncio.current_task()}

    async def main():
        await meet()  # With its first transport, uvloop opens a descriptor that it keeps.
        before = descriptors()
        await meet()
        assert descriptors() <= before

    run(main())


@pytest.mark.slow
@pytest.mark.parametrize("serving", ["tcp", "file", "redis"], indirect=True)
async def test_round_trips_per_rank_do_not_grow_with_the_job(serving, monkeypatch):
    monkeypatch.setattr(follower, "_REREAD_INTERVAL", 60)  # That repeats with time, not with size.
    trips = collections.Counter()

    async def counted(self, request, call=StoreClient._call):
        trips[self] += not request.key.endswith("out-of-reach")  # The leader's one wait, which may poll.
        return await call(self, request)

    monkeypatch.setattr(StoreClient, "_call", counted)

    async with serving() as url, stores.opened(url) as watcher:
        for size in 2, 24:
            trips.clear()
            leader = stores.start(url, "big", 0, size)
            await watcher.get("aiocoll/big")
            await stores.add_up(leader, *(stores.start(url, "big", rank, size) for rank in range(1, size)))
            del trips[watcher]
            assert sorted(trips.values()) == [1] * (size - 1) + [3]
