"""An event loop whose clock stands still while anything can run, and then jumps to the next event."""

import asyncio
import heapq
import itertools
import math
import selectors
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any

# Code that polls with `sleep(0)` would stop the clock for ever. After this many turns, each takes a tick.
FREE_TURNS = 1000
TICK = 1e-5


class VirtualLoop(asyncio.SelectorEventLoop):
    """Does no I/O and starts no thread, so the order of its callbacks depends on the program alone.

    `before_jump(seconds)` is called when only timers are left, and may raise to end the run.
    """

    def __init__(self, before_jump: Callable[[float], None]) -> None:
        self.now = 0.0
        self._before_jump = before_jump
        self._turns = 0
        self._crashed = False
        self._error: Exception | None = None
        self._order = itertools.count()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._timers: list[tuple[float, int, asyncio.TimerHandle, Any, tuple[Any, ...], Context]] = []
        super().__init__(_VirtualSelector(self._advance))

    def time(self) -> float:
        return self.now

    def post(self, when: float, event: Callable[[], None]) -> None:
        """A cheap `call_at` that cannot be cancelled. Events come before timers of the same instant."""
        heapq.heappush(self._events, (when, next(self._order), event))

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        context = copy_context() if context is None else context
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        if when < math.inf:
            heapq.heappush(self._timers, (when, next(self._order), timer, callback, args, context))
        return timer

    def crash(self, error: Exception) -> None:
        """Raise `error` out of the loop, at its next turn. Only the first counts."""
        if not self._crashed:
            self._crashed, self._error = True, error

    def timer_callbacks(self) -> list[Callable[..., object]]:
        return [callback for _, _, timer, callback, _, _ in self._timers if not timer.cancelled()]

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def _advance(self, idle: bool) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        events, timers = self._events, self._timers
        if idle:
            while timers and timers[0][2].cancelled():
                heapq.heappop(timers)
            due = timers[0][0] if timers else math.inf
            if events:
                due = min(due, events[0][0])
            else:
                self._before_jump(due - self.now)
            self.now, self._turns = max(self.now, due), 0
        else:
            self._turns += 1
            if self._turns > FREE_TURNS:
                self.now += TICK
        if events and events[0][0] <= self.now:
            self.call_soon(self._run_events)
        while timers and timers[0][0] <= self.now:
            _, _, timer, callback, args, context = heapq.heappop(timers)
            if not timer.cancelled():
                self.call_soon(_fire, timer, callback, args, context=context)

    def _run_events(self) -> None:
        events = self._events
        while events and events[0][0] <= self.now:
            try:
                heapq.heappop(events)[2]()
            except Exception as error:
                self.crash(error)


def _fire(timer: asyncio.TimerHandle, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
    if not timer.cancelled():
        callback(*args)


class _VirtualSelector(selectors.SelectSelector):
    """The base loop holds no timers, so it asks to wait for ever exactly when nothing is ready to run."""

    def __init__(self, advance: Callable[[bool], None]) -> None:
        super().__init__()
        self._advance = advance

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._advance(timeout is None)
        return []
