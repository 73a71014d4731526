"""`agree`, `shrink` and `grow` for torch's groups.

A new context becomes a group through torch's own functions, so all that torch knows of ranks follows.
"""

import inspect
import math
import sys
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, TypeAlias

import torch.distributed as dist
from torch.distributed import distributed_c10d

from aiocoll import blocking
from aiocoll._integrations.torch.calls import NAME, Calls, check_group, in_seconds
from aiocoll._integrations.torch.creation import adopting
from aiocoll._integrations.torch.meeting import connect
from aiocoll._integrations.torch.reconfigure import ReconfigurableBackend
from aiocoll._integrations.torch.work import torchs_errors
from aiocoll._stores.torch_store import TorchStore

Group: TypeAlias = Any
Timeout: TypeAlias = timedelta | float | None


def agree(flag: object = True, group: Group = None, *, timeout: Timeout = None) -> bool:
    """Return every survivor the same answer: true only if every member passed a true `flag`.

    It fails the group's unfinished collectives and lines up their order again. A collective may fail on
    some ranks only, so agree before you use its result or try again.
    """
    with torchs_errors():
        return check_group(group)._agree(flag, timeout)


def shrink(
    group: Group = None, *, exclude: Iterable[int] = (), quorum: bool = True, timeout: Timeout = None
) -> Group:
    """Destroy `group`, and return a new one of its survivors, in their order.

    `exclude` and `quorum` are as for `aiocoll.Context.shrink`. Shrinking the default group makes a new
    default group, with new ranks, and destroys all other groups.
    """
    calls, is_world = _regroupable(group), group is None or group is dist.group.WORLD
    if not is_world and dist.group.WORLD.bound_device_id and "," in dist.get_backend(group):
        raise ValueError(
            "with device_id=, torch needs all ranks to make a mixed subgroup; shrink the default group"
        )
    with torchs_errors():
        ctx = calls._blocking.shrink(exclude, quorum, timeout=_timeout(calls, timeout))
    if is_world:
        return _replace_world(calls, ctx, distributed_c10d._get_default_store())
    return _replace_subgroup(calls, ctx, group)


def grow(store: Any, min: int = 1, max: int | None = None, *, timeout: Timeout = None) -> Group:
    """Replace the default group by its survivors, followed by processes that call `join` on this `store`.

    Waits until `min` of those are there, and admits up to `max`. If nobody has come or gone, the default
    group stays. Otherwise all groups are destroyed. Returns the default group.
    """
    calls, found = _regroupable(None), TorchStore(_check_store(store))
    try:
        with torchs_errors():
            ctx = calls._blocking.grow(min, max, found, timeout=_timeout(calls, timeout))
    finally:
        found.release()
    if ctx.parent_ranks == tuple(range(calls._size)):
        ctx.close()
        return dist.group.WORLD
    return _replace_world(calls, ctx, store)


def join(
    store: Any,
    backend: str = NAME,
    *,
    timeout: timedelta = distributed_c10d.default_pg_timeout,
    pg_options: Mapping[str, Any] | None = None,
    device_id: Any = None,
) -> Group:
    """In place of `init_process_group`: wait until a running job calls `grow` on this `store`.

    Returns the default group, which has given this process its rank. Pass the `backend` of the job.
    """
    if dist.is_initialized():
        raise ValueError("this process has a default group already; call dist.destroy_process_group() first")
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout={timeout!r:.80} is not a timedelta; give one, as to init_process_group")
    if NAME not in (part.rpartition(":")[2] for part in backend.lower().split(",")):
        raise ValueError(
            f"backend={backend!r:.80} lacks aiocoll; give the job's, such as 'cpu:aiocoll,cuda:nccl'"
        )
    with torchs_errors():
        ctx = connect(TorchStore(_check_store(store)), None, pg_options, in_seconds(timeout))
    with adopting(ctx):
        return _init_world(ctx, store, backend, timeout, device_id)


def parent_ranks(group: Group = None) -> tuple[int | None, ...] | None:
    """Return each rank's rank before the `shrink` or `grow` that made `group`, or None for a newcomer.

    For any other group it returns None.
    """
    return check_group(group)._blocking.parent_ranks


def _regroupable(group: Group) -> Calls:
    if isinstance(calls := check_group(group), ReconfigurableBackend):
        raise ValueError("the group was made with enable_reconfigure=True; use dist._reconfigure")
    dist.get_backend(group)  # raises for a group that torch does not know, before any rank is told
    return calls


def _check_store(store: Any) -> Any:
    if not isinstance(store, dist.Store):
        raise TypeError(f"store={store!r:.80} is not a store of torch's; give a dist.TCPStore or FileStore")
    return store


def _timeout(calls: Calls, timeout: Timeout) -> Timeout:
    return calls._changed_timeout if timeout is None else timeout


def _torchs_timeout(calls: Calls) -> timedelta:
    return timedelta(seconds=calls._timeout if math.isfinite(calls._timeout) else 0)


def _replace_world(calls: Calls, ctx: blocking.Context, store: Any) -> Group:
    backend, device_id = dist.get_backend(), dist.group.WORLD.bound_device_id
    with adopting(ctx):
        calls._blocking.close()
        for group in list(distributed_c10d._world.pg_map):
            group.abort()  # or else its backends might wait for the dead
        dist.destroy_process_group()
        return _init_world(ctx, store, backend, _torchs_timeout(calls), device_id)


def _init_world(ctx: blocking.Context, store: Any, backend: str, timeout: timedelta, device_id: Any) -> Group:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    # torch numbers its groups from 0 again, and the keys of the earlier ones are still there.
    fresh = dist.PrefixStore(_unique_name(ctx), store)
    if getattr(sys.excepthook, "__name__", "") == "_distributed_excepthook":  # which would name the old rank
        sys.excepthook = inspect.getclosurevars(sys.excepthook).nonlocals.get("old_hook", sys.excepthook)
    dist.init_process_group(backend, None, timeout, ctx.size, ctx.rank, fresh, device_id=device_id)
    return dist.group.WORLD


def _replace_subgroup(calls: Calls, ctx: blocking.Context, group: Group) -> Group:
    """Not by `new_group`, whose names come from a count that the ranks outside would not share."""
    backend, description = dist.get_backend(group), group.group_desc
    ranks = [dist.get_global_rank(group, rank) for rank in ctx.parent_ranks or ()]
    with adopting(ctx):
        calls._blocking.close()
        group.abort()
        dist.destroy_process_group(group)
        store, timeout = distributed_c10d._get_default_store(), _torchs_timeout(calls)
        smaller, _ = distributed_c10d._new_process_group_helper(
            ctx.size,
            ctx.rank,
            ranks,
            backend,
            store,
            _unique_name(ctx),
            timeout=timeout,
            group_desc=description,
        )
    distributed_c10d._world.pg_group_ranks[smaller] = {rank: index for index, rank in enumerate(ranks)}
    return smaller


def _unique_name(ctx: blocking.Context) -> str:
    return f"{NAME}-{ctx._inner._member.meeting.connector.run:x}-{ctx._inner._comm.context:x}"
