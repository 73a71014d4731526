import asyncio
import errno
import fcntl
import os
import subprocess
import sys
import threading

import pytest

import aiocoll
from aiocoll._stores.file import FileStore
from support.clock import count_time_in_turns
from support.stores import TOKEN, add_up, all_fail, opened, start

# Leads a group, takes the writers' lock and leaves half a value, as if caught in the middle of a write.
DOOMED = """
import asyncio, fcntl, pathlib, sys, aiocoll
async def main(directory):
    leading = asyncio.create_task(aiocoll.connect(directory, name="job", rank=0, size=2, token=sys.argv[2]))
    while not list(directory.glob("aiocoll-*")):
        await asyncio.sleep(0.01)
    lock = open(directory / "aiocoll.lock")
    fcntl.flock(lock, fcntl.LOCK_EX)
    (directory / "aiocoll.draft").write_text('{"id":')
    print(flush=True)
    await leading
asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


@pytest.mark.slow
@pytest.mark.parametrize("last", [0, 1])
async def test_a_run_killed_while_writing_blocks_nobody(tmp_path, last):
    with subprocess.Popen([sys.executable, "-c", DOOMED, tmp_path, TOKEN], stdout=subprocess.PIPE) as doomed:
        assert doomed.stdout.readline()
        doomed.kill()
    first = start(tmp_path, "job", 1 - last, 2)
    await asyncio.sleep(0.03)
    await add_up(first, start(tmp_path, "job", last, 2))
    assert os.listdir(tmp_path) == ["aiocoll.lock"]


async def test_a_held_lock_stops_writers_only(tmp_path):
    async with opened(str(tmp_path)) as store:
        await store.set("key", b"old")
        with open(tmp_path / "aiocoll.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            writing = asyncio.create_task(store.set("key", b"new"))
            await asyncio.sleep(0.02)
            assert await store.get("key") == await store.compare_set("key", b"", b"") == b"old"
        await writing
        assert await store.get("key") == b"new"


async def test_a_file_server_that_hangs_does_not_block_the_loop(tmp_path, monkeypatch):
    count_time_in_turns()
    back = threading.Event()
    monkeypatch.setattr(FileStore, "_refresh", lambda _: back.wait())
    monkeypatch.setattr("aiocoll._stores.serial_executor._DRAIN_TIMEOUT", 0.01)
    await all_fail("does not answer.*mounted", start(tmp_path, "job", 0, 2, connect_timeout=0.05))
    back.set()


async def test_a_stale_handle_is_retried_and_a_lack_of_locks_reported(tmp_path, monkeypatch):
    errors = [errno.ENOLCK, errno.ESTALE]

    def flock(*_):
        raise OSError(code := errors.pop(), os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    async with opened(str(tmp_path)) as store:
        with pytest.raises(aiocoll.RendezvousError, match="must support flock"):
            await store.set("key", b"")


async def test_a_file_in_place_of_a_directory():
    await all_fail("Not a directory; give a directory", start(__file__, "job", 0, 2))


async def test_limits_and_closing(tmp_path):
    async with opened(str(tmp_path)) as store:
        with pytest.raises(ValueError, match="value has 1048577 bytes"):
            await store.set("key", bytes(2**20 + 1))
        waiting = asyncio.create_task(store.get("key"))
        await asyncio.sleep(0)
    with pytest.raises(aiocoll.ClosedError):
        await waiting
