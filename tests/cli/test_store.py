import asyncio
import os
import socket
import subprocess

import pytest

import aiocoll
from support.commands import AIOCOLL, aiocoll_command


async def test_ranks_with_the_token_meet_at_the_printed_url():
    environment = {**os.environ, "AIOCOLL_TOKEN": "secret"}
    with subprocess.Popen([*AIOCOLL, "store"], stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = server.stdout.readline().strip()

            async def meet(rank, token="secret"):
                async with aiocoll.connect(url, rank=rank, size=2, token=token) as ctx:
                    await ctx.barrier()
                    return ctx.rank

            assert await asyncio.gather(meet(0), meet(1)) == [0, 1]
            with pytest.raises(aiocoll.RendezvousError, match="token"):
                await meet(1, token="wrong")
        finally:
            server.terminate()
    assert server.returncode == 0


def test_busy_port_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = aiocoll_command("store", "--port", port)
    assert done.returncode == 1
    assert str(port) in done.stderr
    assert "Traceback" not in done.stderr
