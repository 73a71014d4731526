"""Runs one async function as every rank of a group on the running loop."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from aiocoll._connect import local_group
from aiocoll._context import Context
from aiocoll._settings.hosts import Hosts
from aiocoll.testing._faults import gate_of, is_killed, on_kill

RankFunction: TypeAlias = Callable[[Context], Awaitable[Any]]

# How long the code of killed ranks may outlast that of all the others.
AFTERLIFE = 0.1


async def run_ranks(
    fn: RankFunction,
    size: int,
    *,
    hosts: Hosts | None = None,
    return_exceptions: bool = False,
    **connect_options: Any,
) -> list[Any]:
    """Run `await fn(ctx)` for each rank of a new `local_group`, concurrently, and return results by rank.

    A rank's context closes when its `fn` ends. The first error cancels the other ranks and is raised. With
    `return_exceptions` they go on, and each error is returned in place of that rank's result. The error of a
    rank that was killed with `kill` is always returned in that way.
    """
    check_function(fn)
    async with local_group(size, hosts=hosts, **connect_options) as contexts:
        return await Ranks(fn, contexts, return_exceptions).wait()


def check_function(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"fn={fn!r:.80} cannot be called; pass the async function itself, which takes a ctx")


class Ranks:
    """A task for each context. `when_ended` is called once no living rank is in `fn` any more."""

    def __init__(
        self,
        fn: RankFunction,
        contexts: Sequence[Context],
        return_exceptions: bool,
        when_ended: Callable[[], None] = lambda: None,
    ) -> None:
        self.contexts = contexts
        self.running = dict.fromkeys(contexts)
        """The ranks whose `fn` has not ended."""
        self._fn = fn
        self._return_exceptions = return_exceptions
        self._when_ended = when_ended
        self._error: BaseException | None = None
        self._reaper: asyncio.TimerHandle | None = None
        self.tasks = [asyncio.create_task(self._be_rank(ctx), name=f"rank {ctx.rank}") for ctx in contexts]

    async def wait(self) -> list[Any]:
        try:
            results = await asyncio.gather(*self.tasks, return_exceptions=True)
        finally:
            if self._reaper is not None:
                self._reaper.cancel()
        if self._error is not None:
            raise self._error
        return results

    async def _be_rank(self, ctx: Context) -> Any:
        async with ctx:
            on_kill[ctx._member] = self._check_ended
            try:
                return await self._fn(ctx)
            except BaseException as error:
                if not self._return_exceptions and self._error is None and not is_killed(ctx):
                    self._error = error
                    error.add_note(f"Raised on rank {ctx.rank}.")
                    self._cancel_others()
                raise
            finally:
                del self.running[ctx], on_kill[ctx._member]
                self._check_ended()
                if gate := gate_of(ctx):
                    await gate.open.wait()  # closing would break a stalled rank's silence

    def _check_ended(self) -> None:
        if self._reaper is None and all(map(is_killed, self.running)):
            self._when_ended()
            self._reaper = asyncio.get_running_loop().call_later(AFTERLIFE, self._reap)
        if self._reaper is not None:
            for gate in filter(None, map(gate_of, self.contexts)):
                gate.resume()

    def _cancel_others(self) -> None:
        for task in self.tasks:
            if task is not asyncio.current_task():
                task.cancel()

    def _reap(self) -> None:
        for ctx in self.running:
            self.tasks[ctx.rank].cancel()
