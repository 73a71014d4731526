"""An event loop on a thread of its own, which other threads may borrow.

Waking a thread costs many times what a small collective does, so calls are not sent to the loop's thread.
Instead, whoever holds the baton may touch the loop. Its thread lays the baton down whenever it waits for
events, and a caller picks it up to start a call. Then the caller lays it down too, and drives the engine
without the GIL. The loop's thread is woken only for timers, and for work that needs Python.

A finalizer may interrupt a thread that has the baton, or a lock that the baton's holder needs. So such a
thread waits only so long, and what must happen all the same is deferred to the next holder.
"""

import asyncio
import contextlib
import math
import os
import select
import selectors
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from aiocoll._engine.finalizers import in_collector
from aiocoll.blocking._baton import Baton
from aiocoll.blocking._exit import call_at_exit, call_off
from aiocoll.blocking._signals import undisturbed
from aiocoll_transports.engine.reactor import reactor_for
from aiocoll_transports.errors import ClosedError
from aiocoll_transports.fork import call_in_children

_T = TypeVar("_T")

# A busy loop lets go of the GIL too briefly for a waiting thread to take it, and too often for that
# thread ever to demand it. So it pauses.
_PAUSE_EVERY = 0.001
_PAUSE = 0.00001
# A signal that comes just before a wait, or to another thread, is not handled until that wait has ended.
LONGEST_WAIT = 0.1
# How long a thread that may itself be holding up the loop waits for it.
PATIENCE = 2.0

_BUSY = object()


class _Whereabouts(threading.local):
    portals: tuple["Portal", ...] = ()
    """Those that this thread serves, has borrowed, or is about to borrow."""


_here = _Whereabouts()


def inside_a_portal() -> bool:
    return bool(_here.portals)


def may_hold_up_a_loop() -> bool:
    """Whether a loop may be unable to go on before this thread does. At the very end, none goes on."""
    return bool(_here.portals) or in_collector() or sys.is_finalizing()


class Portal:
    def __init__(self) -> None:
        if sys.is_finalizing():
            raise RuntimeError("the interpreter is exiting, and starts no more threads; connect earlier")
        self.busy_with: set[Any] = set()
        """The unfinished calls. Each has `interrupt()`."""
        self.forked = False
        self.baton = Baton()
        # Locks are not fair: without this a busy loop would take the baton straight back.
        self._turnstile = threading.Lock()
        self._holder: int | None = None
        self._watching = self._retiring = False
        self._next_pause = 0.0
        self._chores: set[asyncio.Task[None]] = set()

        selector = _Selector(self._rest)
        self.loop = _Loop(selector, self._ring)
        self.loop.set_debug(False)  # which would refuse calls from a borrower's thread
        self.reactor = reactor_for(self.loop)
        self.reactor.make_lendable()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.loop.add_reader(self._bell, os.eventfd_read, self._bell)
        self._all_events = select.poll()
        self._all_events.register(selector.fileno(), select.POLLIN)
        self._retired = self.loop.create_future()

        call_in_children(self._disown)
        self._thread = threading.Thread(target=self._serve, name="aiocoll", daemon=True)
        call_at_exit(self.shut_down)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self.forked or self._retired.done() or sys.is_finalizing()

    @property
    def held_here(self) -> bool:
        return self._holder == threading.get_ident()

    @property
    def is_held_elsewhere(self) -> bool:
        """Whoever has the baton may have retired a call, and have yet to say so."""
        return self.baton.is_held

    def borrow(self, action: Callable[..., _T], *args: object) -> _T:
        """Call `action` on this thread, as if the loop had. Signals are put off until it has returned."""
        if self.forked:
            raise ClosedError("the context belongs to the parent of this forked process; connect anew")
        if self in _here.portals:
            raise RuntimeError(
                "a context cannot be used from a function that runs in the middle of its own work, such as "
                "an op, a codec, the source of a stream or a finalizer; make this call before or after"
            )
        waited = 0.0
        while (result := undisturbed(self._try_to_borrow, action, args)) is _BUSY:
            if (waited := waited + LONGEST_WAIT) > PATIENCE and may_hold_up_a_loop():
                raise RuntimeError(
                    "the context is held up, perhaps by the very work that this finalizer, op, codec or "
                    "source of a stream has interrupted; make this call before or after"
                )
        return cast("_T", result)

    def _try_to_borrow(self, action: Callable[..., object], args: tuple[object, ...]) -> object:
        """Returns `_BUSY` rather than keep signals waiting while a slow function has the baton."""
        outer_portals = _here.portals
        try:
            _here.portals = (*outer_portals, self)
            if not self._turnstile.acquire(True, LONGEST_WAIT):
                return _BUSY
            if not self.baton.take(LONGEST_WAIT):
                self._turnstile.release()
                return _BUSY
            return self._act_as_loop(action, args)
        finally:
            _here.portals = outer_portals

    def _act_as_loop(self, action: Callable[..., object], args: tuple[object, ...]) -> object:
        """With the turnstile and the baton, which it releases."""
        outer_loop = asyncio._get_running_loop()
        try:
            self._holder = threading.get_ident()
            asyncio._set_running_loop(self.loop)
            self.reactor.begin_loan()
            try:
                self._catch_up()
                return action(*args)
            finally:
                self.reactor.end_loan()
        finally:
            asyncio._set_running_loop(outer_loop)
            self._holder = None
            self.baton.lay_down()
            self._turnstile.release()

    def _ring(self) -> None:
        if self._watching:
            os.eventfd_write(self._bell, 1)
            self._watching = False

    def defer(self, action: Callable[..., object], *args: object) -> None:
        """Have `action` called with the baton, before any later borrower's. This takes no lock."""
        if not self.closed:
            self.baton.deferred.append((action, args))
            with contextlib.suppress(RuntimeError):  # the loop has closed just now
                self.loop.call_soon_threadsafe(self._catch_up)

    def _catch_up(self) -> None:
        while self.baton.deferred:
            action, args = self.baton.deferred.popleft()
            if not self.closed:
                action(*args)

    def hand_over(self, chore: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Have the loop see `chore` through, even at exit. Waits for it a while, if that is of any use."""

        def begin() -> None:
            self._chores.add(task := self.loop.create_task(chore()))
            task.add_done_callback(end)

        def end(task: asyncio.Task[None]) -> None:
            self._chores.remove(task)
            self.forget(None)
            unfinished.release()

        unfinished = threading.Lock()
        unfinished.acquire()
        self.defer(begin)
        if not (inside_a_portal() or self.closed):
            unfinished.acquire(True, PATIENCE)

    def retire(self) -> None:
        """Have the thread end once it is busy with nothing. For the holder of the baton."""
        self._retiring = True
        self.forget(None)

    def forget(self, call: object) -> None:
        self.busy_with.discard(call)
        if self._retiring and not (self.busy_with or self._chores or self._retired.done()):
            self._retired.set_result(None)

    def join(self) -> None:
        """Wait for the thread, if it is ending."""
        if self._retired.done() and not self.forked:
            self._join()

    def _join(self) -> None:
        if not (inside_a_portal() or sys.is_finalizing()):
            self._thread.join(PATIENCE if in_collector() else None)

    def shut_down(self) -> None:
        """Cancel all calls, close the contexts that are still open, and end the thread."""

        def stop() -> None:
            for call in list(self.busy_with):
                call.interrupt()
            self.retire()

        if not self.forked:
            self.defer(stop)
            self._join()

    def _disown(self) -> None:
        self.forked = True

    def _serve(self) -> None:
        _here.portals = (self,)
        self._take_baton()
        try:
            while not self._retired.done():
                # A task lets these out of the loop as well as to its caller, who has them already.
                with contextlib.suppress(KeyboardInterrupt, SystemExit):
                    self.loop.run_until_complete(self._retired)
            self.loop.run_until_complete(self._wind_down())
        finally:
            self.loop.close()
            os.close(self._bell)
            call_off(self.shut_down)
            self._holder = None
            self.baton.lay_down()

    async def _wind_down(self) -> None:
        await self.loop.shutdown_asyncgens()
        leftovers = asyncio.all_tasks() - {asyncio.current_task()}
        for task in leftovers:
            task.cancel()
        await asyncio.gather(*leftovers, return_exceptions=True)

    def _rest(self, timeout: float | None) -> None:
        """Lay down the baton until there is an event, or for `timeout` seconds."""
        watching = self._watching = timeout != 0
        self._holder = None
        self.baton.lay_down()
        try:
            if watching:
                self._all_events.poll(None if timeout is None else math.ceil(timeout * 1000))
            elif time.monotonic() > self._next_pause:
                time.sleep(_PAUSE)
            else:
                return
            self._next_pause = time.monotonic() + _PAUSE_EVERY
        finally:
            self._take_baton()

    def _take_baton(self) -> None:
        with self._turnstile:
            self.baton.take()
        self._holder = threading.get_ident()
        self._watching = False


class _Loop(asyncio.SelectorEventLoop):
    """Calls `ring` for each callback and timer, which a borrower may add while the loop's thread sleeps."""

    def __init__(self, selector: selectors.BaseSelector, ring: Callable[[], None]) -> None:
        self._ring = ring
        super().__init__(selector)

    def call_soon(self, *args: Any, **kwargs: Any) -> asyncio.Handle:  # type: ignore[override]
        self._ring()
        return super().call_soon(*args, **kwargs)

    def call_at(self, *args: Any, **kwargs: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        self._ring()
        return super().call_at(*args, **kwargs)


class _Selector(selectors.EpollSelector):
    def __init__(self, rest: Callable[[float | None], None]) -> None:
        super().__init__()
        self._rest = rest

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        # Events are read only afterwards, since a borrower may have changed what is registered.
        self._rest(timeout)
        return super().select(0)
