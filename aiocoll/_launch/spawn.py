"""Runs one async function as every rank of a new group of processes."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar, overload

T = TypeVar("T")


@overload
def spawn(
    fn: Callable[..., Awaitable[T]],
    size: int,
    *args: object,
    return_exceptions: Literal[False] = False,
    **connect_options: Any,
) -> list[T]: ...


@overload
def spawn(
    fn: Callable[..., Awaitable[T]], size: int, *args: object, return_exceptions: bool, **connect_options: Any
) -> list[T | BaseException]: ...


def spawn(
    fn: Callable[..., Awaitable[object]],
    size: int,
    *args: object,
    return_exceptions: bool = False,
    **connect_options: Any,
) -> list[Any]:
    """Run `await fn(ctx, *args)` in `size` fresh processes and return their results, by rank.

    `fn` may be a closure or come from a notebook, and the calling script needs no `__main__` guard. The
    call blocks its thread, also when that thread runs an event loop. No process outlives it or its caller.

    When a rank fails, the others are stopped and its error is raised here, with its rank as a note and
    its traceback as the cause. A rank that dies is a `PeerLostError`. With `return_exceptions`, the others
    go on, and each error stands in the list in place of a result.
    """
    if not callable(fn):
        raise TypeError(f"fn must be an async function, not {fn!r}: pass it uncalled, as in spawn(main, 4)")
    if "rank" in connect_options:
        raise TypeError(f"spawn gives each process its rank: leave out rank={connect_options['rank']!r}")

    from aiocoll._launch.spawned import run_ranks

    return run_ranks(fn, size, args, connect_options, return_exceptions=return_exceptions)
