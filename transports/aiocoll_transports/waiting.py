"""Deadlines, back-off and tasks that are never left behind."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# An answer takes a turn of the loop to be polled, and one or two for each task that hands it on.
_LAST_TURNS = 16


class DeadlineError(TimeoutError):
    """A `deadline` ran out, as opposed to a connection that the kernel timed out."""


@contextlib.asynccontextmanager
async def deadline(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but the loop is polled before it fires.

    After the loop was blocked, timers are due although the answer has long arrived. So expiry is
    followed by a grace, which grows with how late the timer was. The loop may be blocked throughout
    that too, so the grace ends with a few turns, however long they take.
    """
    if math.isinf(seconds):
        yield
        return
    loop = asyncio.get_running_loop()
    due = loop.time() + seconds
    timer: asyncio.Handle

    def expire() -> None:
        nonlocal timer
        timer = loop.call_later(min(max(loop.time() - due, 0.01), 1.0), count_down, _LAST_TURNS)

    def count_down(turns: int) -> None:
        nonlocal timer
        if turns:
            timer = loop.call_soon(count_down, turns - 1)
        else:
            timeout.reschedule(loop.time())

    try:
        async with asyncio.timeout(None) as timeout:
            timer = loop.call_at(due, expire)
            try:
                yield
            finally:
                timer.cancel()
    except TimeoutError:
        if timeout.expired():
            raise DeadlineError(f"no answer within {seconds:g} s") from None
        raise


class Backoff:
    """Pauses between attempts, each a small part of the time waited so far."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    async def pause(self) -> None:
        await asyncio.sleep(min(max(self.elapsed / 50, 0.002), 0.2))


class Tasks:
    """Background tasks that end together. An exception in one goes to the loop's handler."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Not create_task: under an eager task factory the work would start inside our caller.
        task = asyncio.Task(work, name="aiocoll")
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def wait(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            task.get_loop().call_exception_handler(
                {"message": "a task of aiocoll failed", "exception": error, "task": task}
            )


async def race(*contestants: Coroutine[Any, Any, T]) -> T:
    """The outcome of whichever ends first; of several, the first listed. The rest are cancelled."""
    tasks = [asyncio.Task(contestant) for contestant in contestants]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()
