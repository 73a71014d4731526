"""Keeps this process's calls to a GPU out of the way of loading kernels.

A load holds the lock of the GPU's context until all work that is queued there has ended, which can take
seconds. Any call that we made meanwhile would block: the loop, if it came from there or kept the GIL.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future


class Closed(Exception):
    """Kernels are being loaded, until `reopened` is done."""

    def __init__(self, reopened: Future[None]) -> None:
        self.reopened = reopened


class Gate:
    """Any number of threads may be inside, or else one that loads."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0
        self._loader = 0
        self._reopened: Future[None] = Future()
        self._deferred: list[Callable[[], None]] = []

    def enter(self, *, wait: bool) -> None:
        """Without `wait`, it raises `Closed` during a load."""
        with self._changed:
            while self._loader and self._loader != threading.get_ident():
                if not wait:
                    raise Closed(self._reopened)
                self._changed.wait()
            self._inside += 1

    def leave(self) -> None:
        with self._changed:
            self._inside -= 1
            if not self._inside:
                self._changed.notify_all()

    def run_soon(self, action: Callable[[], None]) -> None:
        """Run `action` inside: now, or on the loader's thread before anyone else gets in."""
        with self._changed:
            if self._loader and self._loader != threading.get_ident():
                self._deferred.append(action)
                return
            self._inside += 1
        try:
            action()
        finally:
            self.leave()

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """For the thread that loads, which must not be inside."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._loader or self._inside))
            self._loader, self._reopened = threading.get_ident(), Future()
            reopened = self._reopened
        try:
            yield
        finally:
            with self._changed:
                deferred, self._deferred = self._deferred, []
                try:
                    for action in deferred:
                        action()
                finally:
                    self._loader = 0
                    self._changed.notify_all()
            reopened.set_result(None)


_gates: dict[int, Gate] = {}


def gate_of(device: int) -> Gate:
    return _gates.get(device) or _gates.setdefault(device, Gate())
