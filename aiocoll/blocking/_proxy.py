"""Objects that stand in for those on a portal's loop."""

from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from aiocoll import _reshard
from aiocoll._context import Context
from aiocoll._settings import Duration
from aiocoll.blocking._pending import Part, Pending, start
from aiocoll.blocking._portal import Portal, may_hold_up_a_loop


class StandIn:
    _portal: Portal
    _inner: Any

    def __init__(self) -> None:
        raise TypeError(
            f"a blocking {type(self).__name__} comes from aiocoll.blocking.connect() and its calls"
        )

    @classmethod
    def _of(cls, portal: Portal, inner: object) -> Self:
        self = cls.__new__(cls)
        self._portal, self._inner = portal, inner
        return self

    def __repr__(self) -> str:
        return repr(self._inner).replace("<", "<blocking ", 1)


class Proxy(StandIn):
    """Stands in for an asynchronous context manager."""

    def __enter__(self) -> Self:
        self._run(self._inner.__aenter__)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave(partial(self._inner.__aexit__, kind, error, traceback))

    def _leave(self, leave: Callable[[], Part]) -> None:
        if may_hold_up_a_loop():
            self._portal.hand_over(leave)
        elif not self._portal.closed:
            self._run(leave)

    def _run(self, method: Callable[..., Part], *args: object) -> Any:
        def begin(pending: Pending) -> None:
            pending.begin([method(*args)], self._adopt_first, False)

        return start(self._portal, begin).wait()

    def _see_through(self, operation: Part) -> Pending:
        """For a call that `Shortcut` has started."""
        return start(self._portal, lambda pending: pending.begin([operation], self._adopt_first, True))

    def _adopt(self, result: object) -> Any:
        """With the baton: a call's result as its caller gets it."""
        if isinstance(result, Context):
            return self._of(self._portal, result)
        if hasattr(type(result), "__anext__"):
            return Stream._of(self._portal, result)
        if isinstance(result, _reshard.ReshardPlan):
            return ReshardPlan._of(self._portal, result)
        return result

    def _adopt_first(self, results: list[Any]) -> Any:
        return self._adopt(results[0])


class Stream(Proxy):
    """One rank's part in a `broadcast_stream`. Enter it with `with`, and iterate with `for`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any]:
        item: tuple[str, Any] | None = self._run(_next_or_none, self._inner)
        if item is None:
            raise StopIteration
        return item


class _RunOptions(TypedDict, total=False):
    delta: bool
    out: Mapping[str, object] | None
    keep_copy: bool
    receiver_timeout: Duration | None
    stream: object
    timeout: Duration | None


class ReshardPlan(StandIn):
    """An `aiocoll.ReshardPlan` whose runs wait for their report."""

    @property
    def version(self) -> int | None:
        """The newest version that this rank has received whole, and not begun to overwrite since."""
        version: int | None = self._inner.version
        return version

    @overload
    def run(self, *, wait: Literal[True] = ..., **options: Unpack[_RunOptions]) -> _reshard.ReshardReport: ...

    @overload
    def run(
        self, *, wait: Literal[False], **options: Unpack[_RunOptions]
    ) -> Future[_reshard.ReshardReport]: ...

    def run(self, *, wait: bool = True, **options: Unpack[_RunOptions]) -> Any:
        """As `aiocoll.ReshardPlan.run`. With `wait=False` it returns a future."""

        def begin(pending: Pending) -> None:
            executor.check_usable()  # which counts the runs that were refused
            running, pending.attempted = self._inner.run(**options), True
            pending.begin([running], lambda reports: reports[0], False)

        executor = self._inner._ctx._executor
        pending = start(
            self._portal, begin, refuse=lambda _: executor.before_next_call(self._inner._count_run)
        )
        return pending.wait() if wait else pending


async def _next_or_none(items: AsyncIterator[Any]) -> Any:
    return await anext(items, None)
