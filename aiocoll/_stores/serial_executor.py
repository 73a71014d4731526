"""Blocking calls to a store, made off the loop."""

import asyncio
import collections
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from aiocoll_transports.waiting import DeadlineError, deadline

T = TypeVar("T")

_DRAIN_TIMEOUT = 1.0


class SerialExecutor:
    """Runs blocking calls in order, so that a cancelled write cannot land after a later one.

    Its thread lives only while there is work. Unlike an executor's, it does not keep the interpreter
    from exiting when a file server or a library never answers.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: collections.deque[tuple[Callable[[], Any], concurrent.futures.Future[Any]]]
        self._queue = collections.deque()
        self._working = False

    async def run(self, call: Callable[[], T]) -> T:
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        with self._lock:
            if not self._working:
                threading.Thread(target=self._work, name="aiocoll-store", daemon=True).start()
                self._working = True
            self._queue.append((call, outcome))
        return await asyncio.wrap_future(outcome)

    async def drain(self) -> None:
        """Give what has been started a moment to end."""
        with contextlib.suppress(DeadlineError):
            async with deadline(_DRAIN_TIMEOUT):
                await self.run(lambda: None)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._working = False
                    return
                call, outcome = self._queue.popleft()
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(call())
                except Exception as error:
                    outcome.set_exception(error)
