"""Runs one async function as every rank of a group on the running loop."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiocoll._connect import local_group
from aiocoll._context import Context


async def run_ranks(
    fn: Callable[[Context], Awaitable[Any]],
    size: int,
    *,
    return_exceptions: bool = False,
    **connect_options: Any,
) -> list[Any]:
    """Run `await fn(ctx)` for each rank of a new `local_group`, side by side, and give the results by rank.

    As in a process of its own, a rank's context closes when its `fn` ends. The first error cancels the
    other ranks and is raised; with `return_exceptions` they go on, and each error stands in for a result.
    """
    async with local_group(size, **connect_options) as contexts:
        return await run_each(fn, contexts, return_exceptions=return_exceptions)


async def run_each(
    fn: Callable[[Context], Awaitable[Any]], contexts: Sequence[Context], *, return_exceptions: bool
) -> list[Any]:
    errors: list[BaseException] = []

    async def be_rank(ctx: Context) -> Any:
        async with ctx:
            try:
                return await fn(ctx)
            except BaseException as error:
                if not return_exceptions and not errors:
                    errors.append(error)
                    error.add_note(f"Raised on rank {ctx.rank}.")
                    for task in tasks:
                        if task is not asyncio.current_task():
                            task.cancel()
                raise

    tasks = [asyncio.create_task(be_rank(ctx), name=f"rank {ctx.rank}") for ctx in contexts]
    results = await asyncio.gather(*tasks, return_exceptions=True)
    if errors:
        raise errors[0]
    return results
