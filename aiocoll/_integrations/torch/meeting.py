"""How the ranks of a new group find each other, and nobody else.

torch names a group by a counter, which says nothing of its members: ranks that pass `new_group` different
lists all get the same corner of the store.
"""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from aiocoll import blocking
from aiocoll._context import Context
from aiocoll._integrations.torch.request import named_barrier
from aiocoll._stores.torch_store import TorchStore
from aiocoll_transports.errors import MismatchError, RendezvousError

_SET_BY_TORCH = {"store", "rank", "size", "name", "timeout", "join"}
_MOST_RANKS_SHOWN = 12
_WORLD = "torch"


def meet(given: Any, options: object, timeout: float, world: Context | None) -> blocking.Context:
    """Connect the group that torch's `given` describes. `world` is the default group's, if it is ours."""
    ranks = list(given.global_ranks_in_group)  # empty for the default group
    store = TorchStore(given.store, None if world is None else partial(_check_present, world, ranks))
    ctx = connect(store, (given.group_rank, given.group_size), options, timeout, _name(ranks, world))
    if len(ranks) > 1:
        _compare_orders(ctx, ranks)
    return ctx


def connect(
    store: TorchStore, place: tuple[int, int] | None, options: object, timeout: float, name: str = _WORLD
) -> blocking.Context:
    """`place` is the rank and the size. Without one, the process joins a running job."""
    settings = {"connect_timeout": timeout, **check_options(options)}
    if place is not None:
        settings["rank"], settings["size"] = place
    try:
        return blocking.connect(store, name=name, timeout=timeout, join=place is None, **settings)
    finally:
        store.release()


def check_options(options: object) -> Mapping[str, Any]:
    options = {} if options is None else options
    if not isinstance(options, Mapping):
        raise TypeError(
            f"pg_options is a {type(options).__name__}; "
            "give a dict of aiocoll.connect's settings, such as {'transport': 'tcp'}"
        )
    for name in sorted(_SET_BY_TORCH & options.keys()):
        raise TypeError(f"pg_options has {name!r}, which torch decides; leave it out")
    return options


def _name(ranks: list[int], world: Context | None) -> str:
    """The same for the same members of the same world. Those who disagree on the order meet, and find out."""
    name = f"{_WORLD} {_describe(sorted(ranks))}" if ranks else _WORLD
    meeting = None if world is None else world._member.meeting
    return name if meeting is None else f"{name} of {meeting.connector.run:x}"


def _describe(ranks: list[int]) -> str:
    if len(ranks) <= _MOST_RANKS_SHOWN:
        return str(ranks)
    digest = hashlib.sha256(str(ranks).encode()).hexdigest()[:16]
    return f"[{ranks[0]}, ..., {ranks[-1]}] #{digest}"


def _check_present(world: Context, ranks: list[int]) -> None:
    comm = world._comm
    for rank in ranks:
        if departure := comm.departed.get(comm.channels[rank]):
            raise RendezvousError(f"the group cannot form: rank {rank} of the world {departure.story}")


def _compare_orders(ctx: blocking.Context, ranks: list[int]) -> None:
    try:
        ctx._run(named_barrier, ctx._inner, "new_group", _describe(ranks), None)
    except BaseException as error:
        ctx.__exit__(type(error), error, None)
        if isinstance(error, MismatchError):
            raise RendezvousError(f"{error}; pass every rank the same list, in the same order") from error
        raise
