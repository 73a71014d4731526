"""`tls=` from `connect` to the last byte, with each way of serving a store."""

import asyncio
import dataclasses
import os
import ssl
import subprocess

import pytest

import aiocoll
from support.commands import AIOCOLL
from support.groups import LARGE, PATIENCE, assert_same, assert_usable, total, values
from support.net import free_port, make_tls


def tls_setting(directory):
    return ",".join(f"{role}={path}" for role, path in dataclasses.asdict(make_tls(directory)).items())


@pytest.fixture(params=["embedded", "aiocoll store"])
def store(request, tmp_path):
    """A store's URL, and the `tls` that it takes."""
    tls = tls_setting(tmp_path)
    if request.param == "embedded":
        yield f"tcp://127.0.0.1:{free_port()}", tls
        return
    environment = {**os.environ, "AIOCOLL_TLS": tls}
    with subprocess.Popen([*AIOCOLL, "store"], stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield server.stdout.readline().strip(), tls
        finally:
            server.terminate()


@pytest.mark.slow
async def test_ranks_with_a_certificate_work_and_others_are_turned_away(store, tmp_path, monkeypatch):
    url, tls = store
    decrypted = 0

    def read(self, *args, read=ssl.SSLSocket.read):
        nonlocal decrypted
        result = read(self, *args)
        decrypted += result if isinstance(result, int) else len(result)
        return result

    async def rank(number, tls=tls):
        options = {"tls": tls, "transport": "tcp", "connect_timeout": PATIENCE, "timeout": PATIENCE}
        async with aiocoll.connect(url, rank=number, size=3, **options) as ctx:
            assert_same(await ctx.allreduce(values(number, LARGE)), total(3, LARGE))
            async with await ctx.shrink() as again:
                await assert_usable(again)
            return ctx.stats().bytes_received

    monkeypatch.setattr(ssl.SSLSocket, "read", read)
    first = asyncio.create_task(rank(0))
    for stranger in None, tls_setting(tmp_path / "other"):
        with pytest.raises(aiocoll.RendezvousError, match=r"(?i)tls|certificate"):
            await rank(1, stranger)
    received = await asyncio.gather(first, rank(1), rank(2))
    assert decrypted > sum(received) > 8 * LARGE


async def test_a_local_group_ignores_the_certificates_of_the_job_around_it(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOCOLL_TLS", tls_setting(tmp_path))
    async with aiocoll.local_group(2, transport="tcp") as group:
        await asyncio.gather(*map(assert_usable, group))
