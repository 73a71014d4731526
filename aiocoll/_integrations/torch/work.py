"""torch's handle on a call under way."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from aiocoll._integrations.torch.epilogue import Epilogue, side_stream
from aiocoll._integrations.torch.holders import Holdable
from aiocoll._integrations.torch.observers import Span
from aiocoll._integrations.torch.uncompiled import uncompiled, uncompiled_function
from aiocoll.blocking._pending import Pending
from aiocoll_transports.errors import AiocollError

Ending: TypeAlias = Pending | Epilogue


def for_torch(error: BaseException) -> BaseException:
    """Programs written for other backends catch `RuntimeError`, so failures come as torch's kind of it."""
    if not isinstance(error, AiocollError | CancelledError):
        return error
    converted: BaseException = dist.DistBackendError(
        f"aiocoll: {type(error).__name__}: {str(error) or 'the call was given up'}"
    )
    converted.__cause__ = error
    return converted


@contextlib.contextmanager
def torchs_errors() -> Iterator[None]:
    try:
        yield
    except AiocollError as error:
        raise for_torch(error) from error


def _seconds(timeout: timedelta | float | None) -> float | None:
    """None for no limit, which torch writes as zero or less."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return seconds if seconds and seconds > 0 else None


@uncompiled_function
def _future_of(outcome: Callable[[], list[Any]], devices: tuple[Any, ...]) -> tuple[Any, Callable[..., None]]:
    """A future of torch's, and the function that ends it.

    Only with `devices` does torch order what a callback queues on a GPU before whoever waits for it.
    """
    for device in devices:  # has torch make its pool of streams, which it could not once a GPU had failed
        side_stream(device)
    # C++ callers such as DDP take `set_exception` for success. Only a callback can really fail.
    ended: Any = torch.futures.Future(devices=list(devices))

    def end(_: object = None) -> None:
        with contextlib.ExitStack() as stack:
            if devices:  # callbacks get this thread's device, which would be the first GPU on every rank
                with contextlib.suppress(RuntimeError):
                    stack.enter_context(torch.cuda.device(devices[0]))
            ended.set_result(None)

    return ended.then(lambda _: outcome()), end


@uncompiled
class _Work(Holdable):
    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize


@uncompiled
class Work(_Work):
    devices: tuple[Any, ...] = ()

    def __init__(self, pending: Ending, outputs: list[Any], hurried: bool, span: Span | None = None) -> None:
        super().__init__()
        self._pending, self._outputs, self._hurried, self._span = pending, outputs, hurried, span
        if span is not None:
            pending.add_done_callback(lambda _: span.end())

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Ctrl-C cancels the call. A `timeout`, unless zero, ends only the waiting."""
        if self._pending.succeeded and self._span is None:
            return True
        if not self._ends_within(seconds := _seconds(timeout)):
            raise dist.DistBackendError(f"aiocoll: the wait timed out after {seconds:g} s; the call goes on")
        self._outcome()
        return True

    def _make_future(self) -> Any:
        future, end = _future_of(self._outcome, self.devices)
        self._pending.add_done_callback(end)
        return future

    def is_completed(self) -> bool:
        return self._pending.done()

    def exception(self) -> BaseException | None:
        if not self._pending.done():
            return None
        error = CancelledError() if self._pending.cancelled() else self._pending.exception()
        return None if error is None else for_torch(error)

    def result(self) -> list[Any]:
        self.wait()
        return self._outputs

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
        if self._span is not None:  # the callback's thread may come after the profile has ended
            self._span.end()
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


@uncompiled
class JointWork(_Work):
    """Ends when all of `works` have, so that even after a failure no tensor is still in use."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        seconds, began, errors = _seconds(timeout), time.monotonic(), []
        for work in self._works:
            try:
                work.wait(seconds and max(began + seconds - time.monotonic(), 1e-3))
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return True

    def _make_future(self) -> Any:
        devices = dict.fromkeys(device for work in self._works for device in work.devices)
        future, end = _future_of(self.result, tuple(devices))
        unfinished = iter(self._works)

        def await_next(_: object = None) -> None:
            if (work := next((each for each in unfinished if not each.is_completed()), None)) is None:
                end()
            else:
                work._pending.add_done_callback(await_next)

        await_next()
        return future

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def result(self) -> list[Any]:
        self.wait()
        return [output for work in self._works for output in work.result()]
