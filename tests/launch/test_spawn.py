import asyncio
import linecache
import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import uvloop

import aiocoll
from support.processes import survivors


class Diverged(Exception):
    def __init__(self, step, loss):
        super().__init__(f"loss {loss} at step {step}")
        self.step = step


def test_run_uses_uvloop_and_returns_the_result():
    async def main():
        return type(asyncio.get_running_loop())

    assert aiocoll.run(main()) is uvloop.Loop
    with pytest.raises(TypeError, match=r"aiocoll.run\(main\(\)\)"):
        aiocoll.run(main)


async def test_run_inside_a_loop_says_to_await():
    with pytest.raises(RuntimeError, match="await main"):
        aiocoll.run(asyncio.sleep(0))


async def test_closure_runs_in_fresh_processes_under_a_running_loop():
    offset = 100

    async def describe(ctx, scale):
        await ctx.barrier()
        token = os.environ["AIOCOLL_TOKEN"]
        assert token not in " ".join(psutil.Process().cmdline())
        return offset + scale * ctx.rank, os.getpid(), ctx.size

    values, pids, sizes = zip(*aiocoll.spawn(describe, 3, 2), strict=True)
    assert values == (100, 102, 104)
    assert sizes == (3, 3, 3)
    assert len({os.getpid(), *pids}) == 4


def test_root_cause_is_raised_with_its_type_rank_and_traceback(monkeypatch):
    monkeypatch.setattr("aiocoll._launch.spawned.GRACE", 20)

    async def diverge(ctx):
        if ctx.rank == 0:
            await ctx.send(os.getpid(), 1)
        else:
            peer = int((await ctx.recv()).data)
            ctx.abort()
            assert not survivors([peer])  # so that rank 0 fails first
            raise Diverged(7, "nan")
        await ctx.barrier()

    with pytest.raises(Diverged) as caught:
        aiocoll.spawn(diverge, 2)
    assert str(caught.value) == "loss nan at step 7"
    assert caught.value.step == 7
    assert caught.value.__notes__ == ["Raised on rank 1."]
    assert re.search(
        rf'File "{re.escape(__file__)}", line \d+, in diverge\n +raise Diverged', str(caught.value.__cause__)
    )


def test_traceback_shows_the_source_of_a_notebooks_cell(monkeypatch):
    cell, name = "async def fail(ctx):\n    return [1 / n for n in range(1)]\n", "<cell 3>"
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
    exec(compile(cell, name, "exec"), namespace := {"__name__": "__main__"})
    with pytest.raises(ZeroDivisionError) as caught:
        aiocoll.spawn(namespace["fail"], 1)
    assert '"<cell 3>", line 2, in fail\n    return [1 / n' in str(caught.value.__cause__)


@pytest.mark.slow
def test_killed_rank_is_named_and_a_stuck_one_is_stopped():
    async def die(ctx):
        if ctx.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(aiocoll.PeerLostError, match="rank 1 was killed by SIGKILL") as caught:
        aiocoll.spawn(die, 2)
    assert caught.value.ranks == [1]


@pytest.mark.slow
def test_return_exceptions_returns_every_outcome():
    async def differ(ctx):
        if ctx.rank == 1:
            sys.exit(3)
        return threading.Lock() if ctx.rank == 2 else "fine"

    fine, exited, unpicklable = aiocoll.spawn(differ, 3, return_exceptions=True)
    assert fine == "fine"
    assert "rank 1 exited with code 3" in str(exited)
    assert isinstance(unpicklable, TypeError)
    assert "lock that fn returned" in str(unpicklable)


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()

    async def capture(ctx):
        return lock.locked()

    with pytest.raises(TypeError, match=r"fn \(.*capture.*cannot be sent.*lock"):
        aiocoll.spawn(capture, 2)
    with pytest.raises(TypeError, match=r"args\[1\] cannot be sent"):
        aiocoll.spawn(asyncio.sleep, 2, "fine", lock)


@pytest.mark.parametrize(
    ("size", "error"), [(0, ValueError), (10**6, ValueError), ("2", TypeError), (2.0, TypeError)]
)
def test_bad_size_is_refused(size, error):
    with pytest.raises(error, match=f"size must be .* not {size!r}"):
        aiocoll.spawn(asyncio.sleep, size)


PARENT = """
import os, time, aiocoll
async def stay(ctx):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)
aiocoll.spawn(stay, 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT], ids=lambda signum: signum.name)
def test_ranks_end_with_their_parent(signum):
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        parent.send_signal(signum)
    assert parent.returncode == -signum
    assert survivors(pids) == []
