"""The tasks of a run, and how they share the loop."""

import asyncio
import math
from collections.abc import Coroutine
from typing import Any, Self

from aiocoll._reshard.native import stand_by
from aiocoll_transports.engine.reactor import Reactor

# The tasks of a run together touch about this much memory in one turn of the loop.
_BYTES_A_TURN = 1024 * 1024
# What a step's Python counts for.
_STEP_OVERHEAD = 32 * 1024


class Pacer:
    """It counts bytes rather than time, so that a simulated run stays the same from one try to the next."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor, self._spent = reactor, 0

    async def step(self, nbytes: int = 0) -> None:
        """Await this before working on `nbytes`."""
        while self._spent >= _BYTES_A_TURN:
            stand_by(self._reactor)
            await asyncio.sleep(0)
        if not self._spent:
            asyncio.get_running_loop().call_soon(self._refill)
        self._spent += nbytes + _STEP_OVERHEAD

    def _refill(self) -> None:
        self._spent = 0


class Crew:
    """A `TaskGroup` that raises the first error itself, and cancels what is left when its block ends."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._dismissed: set[asyncio.Task[None]] = set()
        self._error: BaseException | None = None
        self._settled = asyncio.Event()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, name="aiocoll reshard")
        self._tasks[task] = None
        task.add_done_callback(self._ended)
        return task

    def dismiss(self, task: asyncio.Task[None]) -> None:
        """Cancel a task. Any other cancel counts as an error, lest work that was cut short pass for done."""
        self._dismissed.add(task)
        task.cancel()

    async def join(self, timeout: float = math.inf) -> bool:
        """Wait for all tasks, or the first error. Returns false if the time ran out."""
        if self._tasks and self._error is None:
            self._settled.clear()
            await wait_for(self._settled, timeout)
        if self._error is not None:
            raise self._error
        return not self._tasks

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """The tasks own buffers, so even a cancel waits for their end."""
        cancelled = None
        for task in self._tasks:
            self.dismiss(task)
        while self._tasks:
            try:
                await asyncio.wait(self._tasks)
            except asyncio.CancelledError as error:
                cancelled = error
        self._error = None
        if cancelled is not None:
            raise cancelled

    def _ended(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled():
            error = task.exception()
            self._error = self._error or error
        elif task not in self._dismissed:
            self._error = self._error or asyncio.CancelledError()
        if self._error is not None or not self._tasks:
            self._settled.set()


async def wait_for(event: asyncio.Event, timeout: float) -> None:
    """Until the event is set, or the time has passed."""
    timer = asyncio.get_running_loop().call_later(timeout, event.set) if timeout < math.inf else None
    try:
        await event.wait()
    finally:
        if timer is not None:
            timer.cancel()
