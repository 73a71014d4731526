"""What every store must do, as checks that take its URL (or the store itself), and servers to try them on."""

import asyncio
import contextlib
import secrets
import shutil
import socket
import subprocess
import time
from unittest import mock

import numpy as np
import pytest

import aiocoll
from aiocoll._bootstrap import leader
from aiocoll._bootstrap.meet import key_of
from aiocoll._settings import Settings
from aiocoll._stores.schemes import open_store
from aiocoll_transports.net.credentials import Credentials
from support.clock import count_time_in_turns
from support.net import free_port

TOKEN = "s3cret"
CHECKS = []


class MemoryStore:
    """A store as a user might write it."""

    def __init__(self):
        self.values = {}

    async def set(self, key, value):
        self.values[key] = value

    async def get(self, key):
        while key not in self.values:
            await asyncio.sleep(0.001)
        return self.values[key]

    async def compare_set(self, key, expected, value):
        if self.values.get(key) == expected:
            self.values[key] = value
        return self.values.get(key)

    async def delete(self, key):
        self.values.pop(key, None)


@contextlib.contextmanager
def redis_server(*options, port=None, tls=None):
    """Returns the port of a real server on loopback."""
    pytest.importorskip("redis")
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    port = port or free_port()
    listen = ["--port", port]
    if tls:
        files = "--tls-ca-cert-file", tls.ca, "--tls-cert-file", tls.cert, "--tls-key-file", tls.key
        listen = ["--port", 0, "--tls-port", port, *files]
    command = ["redis-server", "--bind", "127.0.0.1", "--save", "", "--hz", 100, *listen, *options]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as server:
        try:
            while not _listens(port):
                assert server.poll() is None, "redis-server did not start"
                time.sleep(0.005)
            yield port
        finally:
            server.kill()


def _listens(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


@contextlib.asynccontextmanager
async def opened(url):
    if not isinstance(url, str):
        yield url
        return
    store = open_store(url, Credentials(TOKEN), Settings(rank=1))
    try:
        yield store
    finally:
        await store.close()


def start(store, name, rank=None, size=None, **options):
    options = {"token": TOKEN, "connect_timeout": 30} | options
    return asyncio.create_task(aiocoll.connect(store, name=name, rank=rank, size=size, **options))


async def add_up(*connecting):
    contexts = await asyncio.gather(*connecting)
    sums = await asyncio.gather(*(ctx.allreduce(np.array(ctx.rank + 1)) for ctx in contexts))
    await asyncio.gather(*(ctx.close() for ctx in contexts))
    assert sums == [sum(range(len(contexts) + 1))] * len(contexts)


async def all_fail(pattern, *tasks):
    for task in tasks:
        with pytest.raises(aiocoll.RendezvousError, match=pattern):
            await task


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def run_check(check, store):
    await check(store, secrets.token_hex(4))


def check(function):
    CHECKS.append(function)
    return function


@check
async def values_are_kept_exactly(url, name):
    async with opened(url) as writer, opened(url) as reader:
        keys = [name, f"{name}/", f"../{name}", f"{name} ключ\0*", name * 400]
        values = [b"", b"?", b"=", bytes(range(256)) * 4096, b"\0\r\n"]
        for key, value in zip(keys, values, strict=True):
            await writer.set(key, b"old")
            await writer.set(key, value)
        assert [await reader.get(key) for key in keys] == values
        for key in keys * 2:
            await writer.delete(key)
            assert await reader.compare_set(key, b"", b"") is None


@check
async def compare_set_tells_nothing_from_empty(url, name):
    async with opened(url) as store:
        for expected, value, held in [
            (b"", b"", None),
            (b"a", b"a", None),
            (b"a", b"b", None),
            (None, b"", b""),
            (None, b"no", b""),
            (b"", b"", b""),
            (b"", b"one", b"one"),
            (b"", b"", b"one"),
            (b"on", b"no", b"one"),
            (b"one", b"one", b"one"),
            (b"one", b"two", b"two"),
        ]:
            assert await store.compare_set(name, expected, value) == held


@check
async def compare_set_is_one_step(url, name):
    async def append(letters):
        async with opened(url) as store:
            for letter in map(str.encode, letters):
                held = None
                while (now := await store.compare_set(name, held, new := (held or b"") + letter)) != new:
                    held = now

    await asyncio.gather(*(append(letters) for letters in ("abcde", "fghij", "klmno", "pqrst")))
    async with opened(url) as store:
        assert bytes(sorted(await store.get(name))) == b"abcdefghijklmnopqrst"


@check
async def get_waits_and_may_be_cancelled(url, name):
    async with opened(url) as store:
        gets = [asyncio.create_task(store.get(name)) for _ in range(4)]
        assert await store.compare_set(name, b"", b"") is None
        done, _ = await asyncio.wait(gets, timeout=0.02)
        assert not done
        await cancel(gets.pop())
        await store.set(name, b"here")
        assert await asyncio.gather(*gets) == [b"here"] * 3
        assert await store.get(name) == b"here"


@check
async def a_group_forms_twice_and_leaves_no_key(url, name):
    for _ in range(2):
        await add_up(*(start(url, name, rank, 3) for rank in (2, 1, 0)))
    async with opened(url) as store:
        assert await store.compare_set(key_of(name), b"", b"") is None


@check
async def a_group_grows(url, name):
    alone = await start(url, name, 0, 1)
    async with alone, await alone.grow(min=0) as same:
        assert same.size == 1
        await add_up(same.grow(min=2), start(url, name, join=True), start(url, name, join=True))


@check
async def leftovers_of_a_dead_run_do_no_harm(url, name):
    async with opened(url) as store:
        old = start(url, name, 0, 2)
        leftover = await store.get(key_of(name))
        await cancel(old)
        for last in 0, 1:
            await store.set(key_of(name), leftover)
            first = start(url, name, 1 - last, 2)
            await asyncio.sleep(0.03)
            await add_up(first, start(url, name, last, 2))


@check
async def a_survivor_of_an_old_run_cannot_join(url, name):
    accepted = asyncio.Event()
    with mock.patch.object(leader.Leader, "_accept", side_effect=lambda _: accepted.set()):
        old, survivor = start(url, name, 0, 3), start(url, name, 1, 3)
        await accepted.wait()
    await cancel(old)
    await add_up(*(start(url, name, rank, 3) for rank in range(3)))
    await all_fail("rank 0 went away", survivor)


@check
async def two_processes_with_one_rank_are_both_told(url, name):
    count_time_in_turns()
    with mock.patch.object(leader, "LINGER", 0.01):
        for ranks in (0, 0), (0, 1, 1):
            await all_fail(f"two processes have rank={ranks[-1]}", *[start(url, name, r, 3) for r in ranks])
        await all_fail("size=2, but rank 1 has size=3", start(url, name, 0, 2), start(url, name, 1, 3))


@check
async def ranks_that_never_come_are_listed(url, name):
    count_time_in_turns()
    leading = start(url, name, 0, 3, connect_timeout=2)
    await all_fail("rank 0 never came", start(url, f"another {name}", 1, 3, connect_timeout=2))
    await all_fail("ranks 1, 2 never came", leading)
