"""Groups of Ray's async actors, whose class derives from `Member`.

For example::

    await aiocoll.ray.connect(actors)               # in the driver
    await aiocoll.ray.context().allreduce(array)    # in an actor's async method
"""

import contextlib
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

try:
    import ray
except ImportError as error:
    raise ImportError("aiocoll.ray needs Ray: pip install 'aiocoll[ray]'") from error

from aiocoll._context import Context
from aiocoll._integrations.workers import Remote, Step, WorkerState, form_group, on_all

__all__ = ["Member", "connect", "context", "disconnect"]


class Member:
    """The base class of actors that can be in groups. It makes them async actors, and needs no `__init__`."""

    async def _aiocoll_step(self, step: Step) -> Any:
        return await step(_state())


async def connect(actors: Sequence[Any], *, name: str = "default", **connect_options: Any) -> None:
    """Form a group in which `actors[i]` has rank i. Each then finds its part with `context(name)`.

    The contexts live on the actors' own loops. If one actor fails, or the call is cancelled, none is left
    with a context.
    """
    await form_group(_members(actors), name, connect_options)


def context(name: str = "default") -> Context:
    """Return the calling actor's `aiocoll.Context` in the group `name`."""
    return _state().context(name, "aiocoll.ray.connect(actors)")


async def disconnect(actors: Sequence[Any], *, name: str = "default") -> None:
    """Close the actors' contexts in the group `name`. Actors that have died or have none are passed over."""
    with contextlib.suppress(ray.exceptions.RayActorError):
        await on_all(_members(actors), partial(WorkerState.leave, name=name))


@cache
def _state() -> WorkerState:
    """An actor has a process to itself."""
    return WorkerState(ray.util.get_node_ip_address)


def _members(actors: Sequence[Any]) -> list[Remote]:
    if isinstance(actors, ray.actor.ActorHandle) or not (actors := list(actors)):
        raise ValueError("actors must be a list of at least one actor, as from Worker.remote()")
    for rank, actor in enumerate(actors):
        if not isinstance(actor, ray.actor.ActorHandle):
            raise TypeError(f"actors[{rank}] is a {type(actor).__name__}; give handles from Worker.remote()")
        if not hasattr(actor, "_aiocoll_step"):
            raise TypeError(f"actors[{rank}] cannot join a group; derive its class from aiocoll.ray.Member")
    if len(set(actors)) < len(actors):
        raise ValueError("actors holds one actor twice; each can have only one rank in a group")
    return [partial(_run_on, actor) for actor in actors]


async def _run_on(actor: Any, step: Step) -> Any:
    return await actor._aiocoll_step.remote(step)
