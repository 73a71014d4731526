"""Plans of calls that allocate their result."""

from collections.abc import Awaitable, Callable
from typing import Any

from aiocoll._buffers import Unmade
from aiocoll._engine.operation import Plan
from aiocoll.algorithms import Group
from aiocoll_transports.devices.span import Reducer


def plan_filling(
    result: object,
    signature: str,
    body: Callable[..., Any],
    *args: object,
    reducer: Reducer | None = None,
    routine: Callable[..., Any] | None = None,
) -> Plan:
    """A `Plan` whose `body` fills the memory of `result`, which may be `Unmade`."""
    if type(result) is Unmade:
        return Plan(signature, _fill_and_make, result, body, args, reducer=reducer)
    return Plan(signature, body, *args, reducer=reducer, result=result, routine=routine)


async def _fill_and_make(
    group: Group, result: Unmade, body: Callable[..., Awaitable[None]], args: tuple[object, ...]
) -> object:
    await body(group, *args)
    return result.make()
