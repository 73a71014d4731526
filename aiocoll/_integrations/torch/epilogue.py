"""What torch's own kernels have left to do once the calls of a request have ended, such as copying back.

Launching one may block, and some steps read their results. So all that is kept off the group's thread.
"""

import concurrent.futures
import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from aiocoll._gpu.events import record_event
from aiocoll.blocking._pending import Finish, Pending
from aiocoll.blocking._portal import may_hold_up_a_loop
from aiocoll_transports.devices.cuda.driver import current, threads


@functools.cache
def side_stream(device: Any) -> Any:
    """Not the caller's, which may by now hold a whole backward pass, or be capturing a graph."""
    return torch.cuda.Stream(device, priority=-1)


class Turn:
    """The point on the caller's stream after which a step may write to the tensors of one GPU."""

    def __init__(self, device: Any) -> None:
        self._device, self._stream = device, torch.cuda.current_stream(device)
        self._event = record_event(self._stream)

    def write(self, tensor: Any, step: Callable[[], object]) -> None:
        """Its kernels have run when this returns. So any stream may read, and temporaries may be freed."""
        self._event.block()
        self._event.check()
        address = None if tensor.is_sparse else tensor.data_ptr()
        # Outside `current`, allocating or reading would spoil a graph that another thread captures.
        with current(self._device.index), torch.cuda.device(self._device):
            side = side_stream(self._device)
            try:
                with torch.cuda.stream(side):
                    step()
            finally:
                (end := record_event(side)).block()
        end.check()
        # Memory that the step gave it is the side stream's, which would reuse it without waiting for others.
        if tensor.is_sparse:
            tensor._indices().record_stream(self._stream)
            tensor._values().record_stream(self._stream)
        elif tensor.data_ptr() != address:
            tensor.record_stream(self._stream)


class Epilogue(Future[Any]):
    """Stands in for `calls`, and ends once a thread has given their results to `finish`."""

    succeeded = False

    def __init__(self, calls: Pending, finish: Finish) -> None:
        super().__init__()
        self._calls: Pending | None = calls
        self._finish: Finish | None = finish
        calls.add_done_callback(self._begin)

    def hurry(self) -> None:
        if (calls := self._calls) is not None:
            calls.hurry()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        began = time.monotonic()
        if (calls := self._calls) is not None:
            with contextlib.suppress(concurrent.futures.CancelledError):
                calls.exception(timeout)
        left = math.inf if timeout is None else began + timeout - time.monotonic()
        return super().exception(min(left, threading.TIMEOUT_MAX))

    def cancel(self) -> bool:
        """Once the calls have succeeded it is too late: a message that has come would be lost."""
        if (calls := self._calls) is not None:
            calls.cancel()
        if (calls is None or calls.done()) and not may_hold_up_a_loop():
            concurrent.futures.wait([self])
        return self.cancelled()

    def _begin(self, calls: Future[Any]) -> None:
        try:
            threads().submit(self._run, calls)
        except RuntimeError:  # the interpreter is exiting
            self._run(calls)

    def _run(self, calls: Future[Any]) -> None:
        finish, self._finish, self._calls = self._finish, None, None  # they hold the temporaries
        assert finish is not None
        if calls.cancelled():
            super().cancel()
            self.set_running_or_notify_cancel()
            return
        try:
            results = finish(calls.result())
        except BaseException as error:
            self.set_exception(error)
        else:
            self.succeeded = True
            self.set_result(results)
