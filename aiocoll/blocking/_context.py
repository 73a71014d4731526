"""The blocking context, and how its loop's thread begins and ends with it."""

import contextlib
from collections.abc import Callable
from typing import Any, ParamSpec

from aiocoll._opening import Opening
from aiocoll.blocking._calls import Calls
from aiocoll.blocking._pending import Part, Pending, start
from aiocoll.blocking._portal import Portal
from aiocoll_transports.errors import ClosedError

_P = ParamSpec("_P")


class Context(Calls):
    """An `aiocoll.Context` whose calls wait for their result, and which any thread may use.

    The calls and their keywords are the same, without `await`, and `with` takes the place of `async with`.
    With `wait=False` a call returns a `concurrent.futures.Future` instead of waiting. Either way, before it
    returns it has checked its arguments and taken its place in the order of calls. Ctrl-C cancels a call that
    waits.
    """

    __module__ = "aiocoll.blocking"

    def close(self) -> None:
        """Deliver what was sent, and leave the group. Other unfinished calls fail with `ClosedError`."""
        self.__exit__(None, None, None)

    def abort(self) -> None:
        """Leave the group at once. Unfinished calls fail with `ClosedError`, and sent data may be lost."""

        async def abort() -> None:
            self._inner.abort()

        self._leave(abort)

    def _leave(self, leave: Callable[[], Part]) -> None:
        async def leave_and_retire() -> None:
            try:
                await leave()
            finally:
                self._retire_if_last()

        try:
            with contextlib.suppress(ClosedError):  # by another thread, just now
                super()._leave(leave_and_retire)
        finally:
            self._portal.join()

    def _retire_if_last(self) -> None:
        if self._inner._member.endpoint.closing:
            self._portal.retire()


def without_await(connect: Callable[_P, Opening[Any]]) -> Callable[_P, Context]:
    def begin(pending: Pending, portal: Portal, args: Any, kwargs: Any) -> None:
        pending.begin([connect(*args, **kwargs)], lambda made: Context._of(portal, made[0]), False)

    def blocking_connect(*args: _P.args, **kwargs: _P.kwargs) -> Context:
        """`aiocoll.connect`, for a program with no event loop, or one that must not await.

        Close the context, or enter it with `with`. One that is left open is closed at exit.
        """
        portal = Portal()
        try:
            context: Context = start(portal, begin, portal, args, kwargs).wait()
        except BaseException:
            portal.shut_down()
            raise
        return context

    blocking_connect.__name__ = blocking_connect.__qualname__ = connect.__name__
    blocking_connect.__module__ = Context.__module__
    vars(blocking_connect)["__wrapped__"] = connect
    return blocking_connect
