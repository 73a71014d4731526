"""Keeps the ranks in step when a call is refused on one of them, for whatever reason."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from aiocoll._collectives.dispatch import Guard
from aiocoll_transports.protocol.matching.ledger import COLLECTIVE, encode_tag

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Refused(NamedTuple):
    """A call that raised before it had taken its place in the order."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    error: BaseException

    def argument(self, name: str, position: int | None = None, default: Any = None) -> Any:
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, default)


def valid_tag(space: bytes, tag: object) -> bytes | None:
    try:
        return encode_tag(space, tag)
    except Exception:
        return None


def refused_by(take_place: Callable[[Any, Refused], None]) -> Callable[[_Method], _Method]:
    """Decorates a call of `Context`. If it is refused, `take_place` sees to it that no peer waits in vain.

    It stands outside the method, since Python refuses an unknown keyword before the method begins.
    """

    def decorate(method: _Method) -> _Method:
        def refused(ctx: Any, args: tuple[Any, ...], kwargs: dict[str, Any], error: BaseException) -> None:
            if not vars(error).pop("_took_its_place", False):
                refusal = Refused(method.__name__, args, kwargs, error)
                ctx._executor.before_next_call(functools.partial(take_place, ctx, refusal))

        guard = Guard(method, refused)
        vars(guard)["_take_place"] = take_place  # for the blocking API, which has refusals of its own
        return cast("_Method", guard)

    return decorate


def _refuse_collective(ctx: Any, call: Refused) -> None:
    comm = ctx._comm
    if tag := valid_tag(COLLECTIVE, call.argument("tag", default=0)):
        comm.refuse(tag, call.name, call.error)
    else:
        comm.refuse_unplaced(COLLECTIVE, comm.collectives_made)


collective = refused_by(_refuse_collective)
