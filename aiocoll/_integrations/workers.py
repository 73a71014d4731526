"""Forms a group among the long-lived processes of an engine such as Ray or Dask, from its driver.

Rank 0 serves a store on a free port while the group meets. Each member keeps its contexts in a `WorkerState`.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from aiocoll._connect import connect, local_settings
from aiocoll._context import Context
from aiocoll._settings.sources import variable
from aiocoll._stores.server import StoreServer, serve_store
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.waiting import DeadlineError, deadline

_CLEANUP_TIMEOUT = 5.0
_ADDRESSING = ("advertise", "interface")

Step = Callable[["WorkerState"], Coroutine[Any, Any, Any]]
Remote = Callable[[Step], Awaitable[Any]]
"""Runs a step on one member's loop. A step is a `partial`, so that it can be pickled."""


@dataclass(frozen=True)
class Attempt:
    """One try at forming a group. Engines log the arguments of a failed call, so it hides its secrets."""

    id: str
    name: str
    size: int
    options: dict[str, Any] = field(repr=False)


class WorkerState:
    """What a member keeps between the driver's calls. `address` returns the one that its engine uses."""

    def __init__(self, address: Callable[[], str]) -> None:
        self.contexts: dict[str, Context] = {}
        self._address = address
        self._servers: dict[str, StoreServer] = {}
        self._joins: dict[str, asyncio.Task[Context]] = {}  # by attempt, which may yet be abandoned
        self._abandoned: set[str] = set()

    def context(self, name: str, how: str) -> Context:
        if (ctx := self.contexts.get(name)) is None:
            raise ValueError(f"this process is in no group with name={name!r:.80}; form it with {how}")
        if asyncio._get_running_loop() is not ctx._comm.reactor.loop:
            raise RuntimeError("a context belongs to its member's event loop; use it in an `async def`")
        return ctx

    async def serve(self, attempt: Attempt) -> str:
        options = attempt.options
        server = await serve_store(self._address(), token=options["token"], tls=options.get("tls"))
        self._servers[attempt.id] = server
        return server.url

    async def join(self, attempt: Attempt, rank: int) -> None:
        if attempt.id in self._abandoned:  # Engines need not keep calls in order.
            return
        if (held := self.contexts.get(attempt.name)) and not held._comm.closed:
            raise ValueError(
                f"rank {rank} is already in a group with name={attempt.name!r:.80}; "
                "disconnect that one first, or give this one another name="
            )
        options = dict(attempt.options)
        if not any(options.get(key) or variable(key) for key in _ADDRESSING):
            options["advertise"] = self._address()
        options.update(rank=rank, size=attempt.size, name=attempt.name, join=False)
        joining = self._joins[attempt.id] = asyncio.create_task(connect(**options))
        await asyncio.wait([joining])
        if attempt.id not in self._abandoned:
            self.contexts[attempt.name] = joining.result()

    async def stop_serving(self, attempt: Attempt) -> None:
        if server := self._servers.pop(attempt.id, None):
            await server.close()

    async def abandon(self, attempt: Attempt) -> None:
        self._abandoned.add(attempt.id)
        if joining := self._joins.pop(attempt.id, None):
            joining.cancel()
            (outcome,) = await asyncio.gather(joining, return_exceptions=True)
            if isinstance(outcome, Context):
                outcome.abort()
                if self.contexts.get(attempt.name) is outcome:
                    del self.contexts[attempt.name]
        await self.stop_serving(attempt)

    async def leave(self, name: str) -> None:
        if ctx := self.contexts.pop(name, None):
            self._joins = {id_: task for id_, task in self._joins.items() if not _gave(task, ctx)}
            await ctx.close()


def _gave(task: asyncio.Task[Context], ctx: Context) -> bool:
    return task.done() and not task.cancelled() and not task.exception() and task.result() is ctx


async def form_group(members: Sequence[Remote], name: str, options: dict[str, Any]) -> None:
    """Rank i is `members[i]`. If any fails, or this is cancelled, none is left with a context."""
    for given in {"rank", "size", "join"} & options.keys():
        raise TypeError(f"the members' order gives their ranks; leave out {given}=")
    if options.get("connect_timeout") is None:  # The driver keeps the time too, so its variable counts.
        options = options | {"connect_timeout": variable("connect_timeout") or None}
    patience = _check(name, options) + _CLEANUP_TIMEOUT
    if options.get("store") is None and options.get("token") is None:
        options = options | {"token": secrets.token_hex()}
    attempt = Attempt(secrets.token_hex(8), name, len(members), options)
    waiting = {0}

    async def join(rank: int) -> None:
        await members[rank](partial(WorkerState.join, attempt=attempt, rank=rank))
        waiting.remove(rank)

    joins: list[asyncio.Task[None]] = []
    try:
        async with deadline(patience):
            if options.get("store") is None:
                url = await members[0](partial(WorkerState.serve, attempt=attempt))
                attempt = replace(attempt, options=options | {"store": url})
            waiting.update(range(len(members)))
            joins += [asyncio.create_task(join(rank)) for rank in range(len(members))]
            await asyncio.gather(*joins)
            await members[0](partial(WorkerState.stop_serving, attempt=attempt))
    except BaseException as error:
        for task in joins:
            task.cancel()
        await asyncio.gather(*joins, return_exceptions=True)
        with contextlib.suppress(Exception):  # Some may be dead, which the first error tells.
            async with deadline(_CLEANUP_TIMEOUT):
                await on_all(members, partial(WorkerState.abandon, attempt=attempt))
        if isinstance(error, DeadlineError):
            raise RendezvousError(
                f"group {name!r:.80} did not form within its connect_timeout: ranks {sorted(waiting)} do not "
                "answer; they have not been scheduled, or their event loops are blocked"
            ) from None
        raise


async def on_all(members: Sequence[Remote], step: Step) -> None:
    """Run `step` on every member, also when some fail, and raise the first error."""
    for outcome in await asyncio.gather(*(member(step) for member in members), return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


def _check(name: str, options: dict[str, Any]) -> float:
    """Refuse bad settings in the driver, and return the time allowed. Paths are for the members to check."""
    settings = local_settings(
        1, {k: v for k, v in options.items() if k not in ("store", "tls", "trace")} | {"name": name}
    )
    return settings.connect_timeout
