"""torch's handle on a call under way."""

from concurrent.futures import CancelledError
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiocoll._integrations.torch.holders import owner_of
from aiocoll._integrations.torch.uncompiled import uncompiled
from aiocoll.blocking._pending import Pending
from aiocoll_transports.errors import AiocollError


def for_torch(error: BaseException) -> BaseException:
    """Programs written for other backends catch `RuntimeError`, so failures come as torch's kind of it."""
    if not isinstance(error, AiocollError | CancelledError):
        return error
    converted: BaseException = dist.DistBackendError(
        f"aiocoll: {type(error).__name__}: {str(error) or 'the call was given up'}"
    )
    converted.__cause__ = error
    return converted


def _seconds(timeout: timedelta | float | None) -> float | None:
    """None for no limit, which torch writes as zero or less."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return seconds if seconds and seconds > 0 else None


@uncompiled
class Work(dist.Work):
    _future: Any = None

    def __init__(self, pending: Pending, outputs: list[Any], hurried: bool) -> None:
        super().__init__()
        self._pending, self._outputs, self._hurried = pending, outputs, hurried

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Ctrl-C cancels the call. A `timeout`, unless zero, ends only the waiting."""
        if self._pending.succeeded:
            return True
        if not self._ends_within(seconds := _seconds(timeout)):
            raise dist.DistBackendError(f"aiocoll: the wait timed out after {seconds:g} s; the call goes on")
        self._outcome()
        return True

    def get_future(self) -> Any:
        if self._future is None:
            # C++ callers such as DDP take `set_exception` for success. Only a callback can really fail.
            ended: Any = torch.futures.Future()
            self._future = ended.then(lambda _: self._outcome())
            self._pending.add_done_callback(lambda _: ended.set_result(None))
        return self._future

    def is_completed(self) -> bool:
        return self._pending.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        if not self._pending.done():
            return None
        error = CancelledError() if self._pending.cancelled() else self._pending.exception()
        return None if error is None else for_torch(error)

    def result(self) -> list[Any]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def boxed(self) -> Any:
        return owner_of(self).boxed()

    def _ends_within(self, seconds: float | None) -> bool:
        try:
            if not self._hurried:
                self._hurried = True
                self._pending.hurry()
            self._pending.exception(seconds)
        except TimeoutError:
            return False
        except CancelledError:
            pass
        except BaseException as error:
            self._pending.cancel()
            raise for_torch(error)  # noqa: B904  (it has its cause)
        return True

    def _outcome(self) -> list[Any]:
        if (error := self.exception()) is not None:
            raise error
        return self._outputs


@uncompiled
class MessageWork(Work):
    """As on Gloo, a message may be posted for any length of time, and it is the wait that has a deadline."""

    what: str
    patience: float

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        seconds = _seconds(timeout) or self.patience
        if not self._ends_within(seconds) and self._pending.cancel():
            raise dist.DistBackendError(f"aiocoll: {self.what} timed out after {seconds:g} s")
        self._outcome()
        return True

    def _source_rank(self) -> int:
        self.wait()
        message = self._pending.result()[0]
        if message is None:
            raise ValueError("only a receive has a source rank")
        return int(message.src)

    source_rank = _source_rank
