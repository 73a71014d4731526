"""The future of a call that was started through a portal."""

import asyncio
import contextlib
import logging
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias

from aiocoll._engine.operation import Operation
from aiocoll.blocking._portal import LONGEST_WAIT, PATIENCE, Portal, inside_a_portal, may_hold_up_a_loop
from aiocoll_transports.errors import ClosedError
from aiocoll_transports.fork import call_in_children

Part: TypeAlias = Coroutine[Any, Any, Any]
Finish: TypeAlias = Callable[[list[Any]], Any]

# How often a caller that has left its call to the loop's thread looks whether it could drive after all.
_RECONSIDER_EVERY = 0.002

_OUR_MODULES = "aiocoll.", "aiocoll_transports."
_FRONT_ENDS = "aiocoll.blocking.", "aiocoll._integrations."

# Where any other future reports a failed callback. Our own logger is silent by default.
_log = logging.getLogger("concurrent.futures")


class _CallbackThreads:
    """A callback may wait for further calls and their callbacks, so each finds a free thread."""

    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None

    def run(self, callback: Callable[[Any], object], future: Future[Any]) -> None:
        def guarded() -> None:
            try:
                callback(future)
            except Exception:
                _log.exception("a future's callback failed")

        if self._pool is None:
            self._pool = ThreadPoolExecutor(1024, "aiocoll callback")
            call_in_children(self._forget_threads)
        try:
            self._pool.submit(guarded)
        except RuntimeError:  # the interpreter is exiting
            guarded()

    def _forget_threads(self) -> None:
        self._pool = None


_callback_threads = _CallbackThreads()


class Pending(Future[Any]):
    """Done, in whatever way, only once all parts of the call have ended and its buffers are free."""

    succeeded = False
    """Cheaper to ask than `done()` and `exception()`."""
    attempted = False
    """Whether the call has reached its context, and so has its place in the order."""

    def __init__(self, portal: Portal) -> None:
        super().__init__()
        self._portal = portal
        self._unfinished: dict[int, Part] = {}
        self._tasks: list[asyncio.Task[Any]] = []
        self._results: list[Any] = []
        self._failure: BaseException | None = None
        self._finish: Finish | None = None
        # Waiters keep off the future's own lock, which a signal's handler could catch them holding.
        self._gate = threading.Lock()
        self._gate.acquire()

    def begin(self, parts: Sequence[Part], finish: Finish, hurry: bool) -> None:
        """With the baton: see to `parts`, whose results `finish` turns into the future's.

        With `hurry`, this thread works on them at once, for it is about to wait. If one fails, all do.
        """
        if self._portal.closed:
            for part in parts:
                part.close()
            raise ClosedError("the context has been closed; connect anew")
        self._unfinished, self._results, self._finish = dict(enumerate(parts)), [None] * len(parts), finish
        if not parts:
            self._settle()
        for index, part in enumerate(parts):
            if type(part) is Operation:
                part._when_done(partial(self._part_ended, index))
            else:
                self._tasks.append(task := self._portal.loop.create_task(part))
                task.add_done_callback(partial(self._task_ended, index))
        if self._failure is not None:
            self.interrupt()
        elif hurry:
            self._drive()
        if self._unfinished:
            self._portal.busy_with.add(self)
            if not hurry:
                self._portal.reactor.nudge_thread()

    def hurry(self) -> None:
        """Work on the call for a while, which may save waking the loop's thread and being woken by it."""
        if self._unfinished and not may_hold_up_a_loop():
            self._portal.borrow(self._drive)

    def wait(self) -> Any:
        """`result()`, but Ctrl-C cancels the call."""
        try:
            return self.result()
        except BaseException:
            self.cancel()
            raise

    def result(self, timeout: float | None = None) -> Any:
        return super().result(self._sit_out(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._sit_out(timeout))

    def cancel(self) -> bool:
        """Cancel the call, and wait until its buffers are free. False if it has ended otherwise.

        A finalizer that cannot wait gets false, and the call is cancelled soon after.
        """
        if self._unfinished and not self._portal.closed:
            if may_hold_up_a_loop():
                self._portal.defer(self.interrupt)
                self._wait_for_end(0 if inside_a_portal() else PATIENCE)
            else:
                self._portal.borrow(self.interrupt)
                self._wait_for_end(math.inf)
        return self.cancelled()

    def interrupt(self) -> None:
        for task in tuple(self._tasks):
            task.cancel()
        for operation in self._operations():
            operation.cancel()

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        portal = self._portal  # A future keeps its callbacks, so one that held `self` would keep its buffers.

        def off_the_loop(future: Future[Any]) -> None:
            if portal.held_here:
                _callback_threads.run(fn, future)
            else:
                fn(future)

        super().add_done_callback(off_the_loop)

    def _sit_out(self, timeout: float | None) -> float | None:
        """Wait for the end of the call, and give what is left of `timeout`."""
        if not self._unfinished:
            return timeout
        left = math.inf if timeout is None else timeout
        if self._portal.forked or may_hold_up_a_loop():
            deadline = time.monotonic() + left
            while not self.done() and (left := deadline - time.monotonic()) > 0:
                if sys.is_finalizing():
                    raise ClosedError("the interpreter is exiting, and the call cannot go on")
                self._portal.borrow(bool)  # which raises if the loop cannot go on, and says why
                self._wait_for_end(min(left, LONGEST_WAIT))
        else:
            self._wait_for_end(left)
        return 0

    def _wait_for_end(self, seconds: float) -> None:
        deadline, reactor = time.monotonic() + seconds, self._portal.reactor
        may_drive = not (self._tasks or may_hold_up_a_loop())
        while True:
            retired = reactor.calls_retired  # first, or the call might end unnoticed in between
            if not self._unfinished or (left := min(deadline - time.monotonic(), LONGEST_WAIT)) <= 0:
                return
            if may_drive and not self._portal.is_held_elsewhere and reactor.wait(retired, left):
                if reactor.has_events:
                    self._portal.borrow(reactor.catch_up)
            elif self._gate.acquire(True, min(left, _RECONSIDER_EVERY) if may_drive else left):
                self._gate.release()

    def _operations(self) -> list[Operation[Any]]:
        return [part for part in self._unfinished.values() if type(part) is Operation]

    def _drive(self) -> None:
        for operation in self._operations():
            operation._drive()

    def _task_ended(self, index: int, task: asyncio.Task[Any]) -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        self._part_ended(index, task.result() if error is None else None, error)

    def _part_ended(self, index: int, result: object, error: BaseException | None) -> None:
        if index not in self._unfinished:
            return
        self._results[index] = result
        if error is not None and self._failure is None:
            self._failure = error
            self._pass_on(error)
            self.interrupt()
        if len(self._unfinished) == 1:
            self._settle()
        del self._unfinished[index]  # last, so that `cancel` waits while the future is being settled
        if not self._unfinished:
            self._gate.release()

    def _pass_on(self, error: BaseException) -> None:
        """Fail the other parts with it, so that peers hear the cause, and not that they were cancelled."""
        for operation in self._operations():
            if isinstance(error, Exception) and not operation.done():
                with contextlib.suppress(type(error)):
                    operation.throw(error)

    def _settle(self) -> None:
        finish, results, failure = self._finish, self._results, self._failure
        self._finish, self._results, self._tasks = None, [], []
        if finish is not None and failure is None:
            try:
                self.set_result(finish(results))
                self.succeeded = True
            except Exception as error:
                failure = error
        if isinstance(failure, asyncio.CancelledError):
            super().cancel()
            self.set_running_or_notify_cancel()
        elif failure is not None:
            self.set_exception(failure)
        self._portal.forget(self)


def start(
    portal: Portal, begin: Callable[..., None], *args: object, refuse: Callable[..., None] | None = None
) -> Pending:
    """Borrow the loop for `begin(pending, *args)`, which starts a call and passes it to `pending.begin`.

    If that fails before `pending.attempted` is set, `refuse(error, *args)` takes the call's place instead.
    """
    pending = Pending(portal)
    try:
        portal.borrow(begin, pending, *args)
    except BaseException as error:
        if refuse is not None and not pending.attempted:
            portal.defer(_take_place, refuse, error, args)
        pending.cancel()
        raise
    return pending


def _take_place(refuse: Callable[..., None], error: BaseException, args: tuple[object, ...]) -> None:
    # An error that came out of an op has failed the op's own call, on all ranks. Only some of them may
    # have run the op, so a second place would put those out of step.
    if not _came_back_to_us(error):
        refuse(error, *args)


def _came_back_to_us(error: BaseException) -> bool:
    """Whether `error` has passed through a function of the program's, and into the call that ran it."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.startswith(_OUR_MODULES) and not name.startswith(_FRONT_ENDS) for name in modules)
