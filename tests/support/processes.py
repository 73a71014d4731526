"""Watching the processes that a test started."""

import os
import signal
import time

import psutil


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def block_until(condition, timeout=20):
    """Waits without letting this thread's event loop turn."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def survivors(pids, timeout=10):
    """Those of `pids` that still run after all have had time to die."""
    deadline = time.monotonic() + timeout
    while (alive := [pid for pid in pids if is_running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return alive


async def stop(ctx, ranks):
    """Rank 0 returns once these ranks have stopped, and they once it has called what it got."""
    pids = await ctx.allgather_object(os.getpid())
    await ctx.barrier()
    if ctx.rank in ranks:
        os.kill(os.getpid(), signal.SIGSTOP)
    stopped = [psutil.Process(pids[rank]) for rank in ranks if not ctx.rank]
    block_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in stopped))
    return lambda: [each.resume() for each in stopped]
