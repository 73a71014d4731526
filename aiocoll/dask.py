"""Groups of Dask's workers.

For example::

    workers = aiocoll.dask.connect(client)          # by rank
    results = aiocoll.dask.run(client, step)        # `await step(ctx)` on each

Like the client's own methods, these block, unless the client is asynchronous: then await them.
"""

import asyncio
import inspect
import weakref
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

try:
    import distributed
    from distributed.comm import CommClosedError
except ImportError as error:
    raise ImportError("aiocoll.dask needs Dask: pip install 'aiocoll[dask]'") from error

from aiocoll._context import Context
from aiocoll._integrations.workers import Remote, Step, WorkerState, form_group, on_all
from aiocoll_transports.errors import AbortedError, ClosedError, PeerLostError

__all__ = ["connect", "context", "disconnect", "run"]

_HOW = "aiocoll.dask.connect(client)"
_FIX = "disconnect, and connect anew"
_PLUGIN = "aiocoll"

# In a client's process: the workers of each group that it has formed, by rank.
_groups: weakref.WeakKeyDictionary[Any, dict[str, list[str]]] = weakref.WeakKeyDictionary()


def connect(
    client: Any, workers: Sequence[str] | None = None, *, name: str = "default", **connect_options: Any
) -> Any:
    """Form a group of `workers` (addresses or names; by default all), and return their addresses by rank.

    The contexts live on the workers' own loops. If one fails, none is left with a context.
    """
    return client.sync(_connect, client, workers, name, connect_options)


def run(client: Any, fn: Callable[..., Awaitable[Any]], *args: Any, name: str = "default") -> Any:
    """Run `await fn(ctx, *args)` on every worker of the group `name`, and return the results by rank.

    If it raises on one, that worker's context is aborted, so that the others do not wait for it.
    """
    return client.sync(_run, client, partial(_call, fn=fn, args=args, name=name), name)


def context(name: str = "default") -> Context:
    """Return this worker's `aiocoll.Context` in the group `name`, in an `async def` task or actor method."""
    return _state(distributed.get_worker()).context(name, _HOW)


def disconnect(client: Any, *, name: str = "default") -> Any:
    """Close the contexts of the group `name`. Workers that have gone are passed over."""
    return client.sync(_disconnect, client, name)


async def _connect(
    client: Any, workers: Sequence[str] | None, name: str, options: dict[str, Any]
) -> list[str]:
    if isinstance(workers, str):
        raise TypeError(f"workers={workers!r:.80} must be a list of addresses or names")
    known = await _workers(client)
    addresses = {info["name"]: address for address, info in known.items()} | {each: each for each in known}
    wanted = sorted(known) if workers is None else list(workers)
    if unknown := [worker for worker in wanted if worker not in addresses]:
        raise ValueError(f"workers holds {unknown!r:.200}, but the cluster has {sorted(known)!r:.500}")
    ranked = [addresses[worker] for worker in wanted]
    if not ranked:
        raise ValueError("there are no workers to connect; wait for them with client.wait_for_workers(n)")
    if len(set(ranked)) < len(ranked):
        raise ValueError("workers holds one worker twice; each can have only one rank in a group")
    await form_group(_members(client, ranked), name, options)
    _groups.setdefault(client, {})[name] = ranked
    return list(ranked)


async def _run(client: Any, step: Step, name: str) -> list[Any]:
    if (workers := _groups.get(client, {}).get(name)) is None:
        raise ValueError(f"this client has no group with name={name!r:.80}; form it with {_HOW}")
    known = await _workers(client)
    if gone := [rank for rank, worker in enumerate(workers) if worker not in known]:
        raise _lost(gone)
    members = _members(client, workers)
    outcomes = await asyncio.gather(*(member(step) for member in members), return_exceptions=True)
    if gone := [rank for rank, outcome in enumerate(outcomes) if isinstance(outcome, CommClosedError)]:
        raise _lost(gone) from outcomes[gone[0]]
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        raise min(errors, key=lambda error: isinstance(error, AbortedError | PeerLostError))  # the cause
    return outcomes


def _lost(ranks: list[int]) -> PeerLostError:
    return PeerLostError(f"the workers of ranks {ranks} have left the cluster; {_FIX}", ranks)


async def _disconnect(client: Any, name: str) -> None:
    known = await _workers(client)
    # Another client may use the name on other workers. With no group of our own, clear what one has left.
    workers = [worker for worker in _groups.get(client, {}).pop(name, known) if worker in known]
    await on_all(_members(client, workers), partial(WorkerState.leave, name=name))


async def _workers(client: Any) -> dict[str, Any]:
    workers: dict[str, Any] = (await client.scheduler.identity(n_workers=-1))["workers"]
    return workers


def _members(client: Any, workers: Sequence[str]) -> list[Remote]:
    async def run_on(worker: str, step: Step) -> Any:
        return (await client.run(_perform, step, workers=[worker]))[worker]

    return [partial(run_on, worker) for worker in workers]


async def _perform(step: Step, dask_worker: Any) -> Any:
    return await step(_state(dask_worker))


async def _call(state: WorkerState, fn: Callable[..., Awaitable[Any]], args: Sequence[Any], name: str) -> Any:
    ctx = state.context(name, _HOW)
    if ctx._comm.closed:
        raise ClosedError(f"the context of rank {ctx.rank} is closed, as after a function has raised; {_FIX}")
    try:
        if not inspect.isawaitable(running := fn(ctx, *args)):
            raise TypeError(f"the {type(running).__name__} that fn gave cannot be awaited; use `async def`")
        return await running
    except BaseException:
        ctx.abort()
        raise


class _Plugin:
    """Holds a worker's state, and closes its contexts when the worker closes."""

    def __init__(self, worker: Any) -> None:
        # Workers that share the client's process have no address of a network.
        self.state = WorkerState(lambda: "127.0.0.1" if worker.address.startswith("inproc:") else worker.ip)

    async def teardown(self, worker: Any) -> None:
        for name in list(self.state.contexts):
            await self.state.leave(name)


def _state(worker: Any) -> WorkerState:
    if _PLUGIN not in worker.plugins:
        worker.plugins[_PLUGIN] = _Plugin(worker)
    state: WorkerState = worker.plugins[_PLUGIN].state
    return state
