"""Tells a deadlock from a wait, and says what each rank waits for."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aiocoll._context import Context
from aiocoll.testing._faults import gate_of
from aiocoll.testing._ranks import Ranks
from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.matching.call import Call
from aiocoll_transports.protocol.observe.wording import name_call, name_ranks

# The probes by which waiting calls find mismatches and deaths all come sooner than this.
PROBES_WITHIN = 1.0
_LINES_SHOWN = 40


class DeadlockError(AssertionError):
    """No rank of a simulated run can go on. The text says what each waits for."""


def is_deadlocked(ranks: Ranks, timers: Iterable[Callable[..., object]], timeout_was_given: bool) -> bool:
    """Whether all `timers` merely watch over calls for which the test has set no deadline."""
    idle_watches = {
        call.watch
        for ctx in ranks.contexts
        for comm, call in _live_calls(ctx)
        if call.watch
        and (comm.timeout_of(call) == math.inf or not (timeout_was_given or call.timeout is not None))
    }
    owners = (getattr(callback, "__self__", None) for callback in timers)
    watch_ids = set(map(id, idle_watches))  # the owners of users' timers need not be hashable
    return all(id(owner) in watch_ids for owner in owners)


def describe(ranks: Ranks) -> str:
    alike: dict[str, list[int]] = {}
    for ctx, task in zip(ranks.contexts, ranks.tasks, strict=True):
        alike.setdefault(_state(ctx, task if ctx in ranks.running else None), []).append(ctx.rank)
    lines = [f"  {name_ranks(members)}: {state}" for state, members in alike.items()]
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"  and {len(lines) - _LINES_SHOWN} more"]
    return "\n".join(["no rank can go on, and nothing is on its way", *lines])


def _live_calls(ctx: Context) -> Iterator[tuple[Communicator, Call]]:
    return ((comm, call) for comm in ctx._member.endpoint.open_comms() for call in comm.live_calls())


def _state(ctx: Context, task: asyncio.Task[Any] | None) -> str:
    gate = gate_of(ctx)
    if gate and gate.killed:
        return "killed"
    states = ["stalled"] if gate and not gate.open.is_set() else []
    states += [_wait(call) for _, call in _live_calls(ctx)]
    states.append("returned" if task is None else f"at {_place(task)}")
    return "; ".join(states)


def _wait(call: Call) -> str:
    awaited = call.awaited()
    members = [channel.member for channel in awaited if channel]
    whom = "any rank" if None in awaited else name_ranks(members) if members else "its own work"
    return f"{name_call(call)} waits for {whom}"


def _place(task: asyncio.Task[Any]) -> str:
    """The innermost line of the user's code at which `task` waits."""
    place = "an unknown place"
    coroutine: object = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("asyncio", "aiocoll"):
            place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        coroutine = getattr(coroutine, "cr_await", None)
    return place
