"""Forming a group: across processes with `connect`, or on one loop with `local_group`."""

import asyncio
import contextlib
import dataclasses
import os
import secrets
from collections.abc import AsyncIterator, Callable, Generator, Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from types import TracebackType
from typing import Any, Unpack

from aiocoll._collectives.regroup import grown_context
from aiocoll._context import Context
from aiocoll._diagnostics import inspection
from aiocoll._member import LocalMember
from aiocoll._opening import Opening
from aiocoll._settings import Duration, Options, Settings, resolve
from aiocoll._settings.hosts import Hosts, name_hosts
from aiocoll._stores.store import Store
from aiocoll_transports.errors import RendezvousError, TransportError
from aiocoll_transports.inproc.connector import Hub
from aiocoll_transports.waiting import DeadlineError, deadline

ROOT_CONTEXT = 0


def connect(
    store: str | os.PathLike[str] | Store | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    name: str | None = None,
    transport: str | None = None,
    token: str | bytes | None = None,
    timeout: Duration | None = None,
    connect_timeout: Duration | None = None,
    **options: Unpack[Options],
) -> Opening[Context]:
    """Meet the other ranks and return this rank's `Context`. Use it with `async with`, or await it.

    Under a launcher it needs no arguments. A setting that is left out comes from its environment variable,
    such as `AIOCOLL_RANK`, which `aiocoll run` sets; then from the variables of torchrun, mpirun, srun or
    Kubernetes. With no store and size from anywhere, the group has one rank. Cancelling leaves nothing open.

    Args:
        store: Where the ranks meet: a URL such as `tcp://host:port`, a path, or a `Store`.
        rank: This process's number in the group, from 0.
        size: How many ranks the group has.
        name: The group's name, which keeps groups at one store apart. The default is "default".
        transport: "auto" (the default), "shm", "tcp" or "rdma".
        token: A secret that all ranks must share.
        timeout: The default limit in seconds of each collective, by default 600.
        connect_timeout: The limit in seconds for the group to form, by default 120.
        **options: The other settings, which the manual's page of settings lists.

    Raises:
        RendezvousError: The group could not be formed.
    """
    settings = resolve(store, rank, size, name, transport, token, timeout, connect_timeout, options)
    if settings.transport == "inproc" and settings.size > 1:
        raise ValueError("transport='inproc' links ranks of one event loop; make those with local_group")
    return Opening(_connect(settings))


def local_group(size: int, *, hosts: Hosts | None = None, **connect_options: Any) -> "_LocalGroup":
    """Return a list of the `size` contexts of a new group, by rank, all on the running event loop.

    It is for tests, notebooks, and one process that drives several GPUs. `async with` closes the contexts at
    the end of the block. If you await it instead, close them yourself, or they close when the loop ends.

    Args:
        hosts: The host that each rank counts as being on: a list, a dict by rank, or a function of the rank.
        **connect_options: The settings of `connect`.
    """
    return _LocalGroup(partial(_local_group, size, hosts, connect_options))


class _LocalGroup(contextlib.AsyncContextDecorator):
    def __init__(self, manager: Callable[..., AbstractAsyncContextManager[list[Context]]]) -> None:
        self._manager = manager

    def _recreate_cm(self) -> "_LocalGroup":
        """As a decorator it makes a group for each call, and calls may overlap."""
        return _LocalGroup(self._manager)

    def __await__(self) -> Generator[Any, None, list[Context]]:
        return self._keep().__await__()

    async def _keep(self) -> list[Context]:
        async with self._manager(closes=False) as contexts:
            for ctx in contexts:
                await ctx._member.close_with_loop()
            return contexts

    async def __aenter__(self) -> list[Context]:
        self._entered = self._manager(closes=True)
        return await self._entered.__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._entered.__aexit__(kind, error, traceback)


@contextlib.asynccontextmanager
async def _local_group(
    size: int, hosts: Hosts | None, connect_options: dict[str, Any], *, closes: bool
) -> AsyncIterator[list[Context]]:
    """Its store, which only `grow` needs later, ends with the block in any case."""
    settings = local_settings(size, connect_options)
    names = [settings.host] * settings.size if hosts is None else name_hosts(hosts, settings.size)
    async with contextlib.AsyncExitStack() as stack:
        if settings.transport in ("auto", "inproc"):
            contexts = await link_locally(Hub(), names, settings)
        else:
            settings = dataclasses.replace(settings, token=settings.token or secrets.token_hex())
            from aiocoll._stores.server import serve_with

            server = await stack.enter_async_context(serve_with(settings))
            contexts = await _connect_all(dataclasses.replace(settings, store=server.url), names)
        yield await stack.enter_async_context(closing_all(contexts)) if closes else contexts


def local_settings(size: int, connect_options: dict[str, Any]) -> Settings:
    """The settings of a group inside one process, which a launcher's variables do not concern."""
    options = dict(connect_options)
    for given in {"store", "rank"} & options.keys():
        raise TypeError(f"a local group makes its own {given}; leave out {given}=")
    named = {
        key: options.pop(key, None) for key in ("name", "transport", "token", "timeout", "connect_timeout")
    }
    return resolve("local", 0, size, **named, options=options, environ={})


@contextlib.asynccontextmanager
async def closing_all(contexts: list[Context]) -> AsyncIterator[list[Context]]:
    """Closes the contexts side by side, as separate processes would."""
    everyone, error = list(contexts), None
    try:
        yield contexts
    except BaseException as raised:
        error = raised
        raise
    finally:
        await asyncio.gather(
            *(ctx.__aexit__(type(error) if error else None, error, None) for ctx in everyone)
        )


async def link_locally(hub: Hub, hosts: Sequence[Hashable], settings: Settings) -> list[Context]:
    ranks = range(len(hosts))
    host_of = dict(enumerate(hosts))
    members = [LocalMember(rank, hub.connector(rank), host_of, settings) for rank in ranks]
    contexts = [Context._create(member, ROOT_CONTEXT, ranks) for member in members]
    try:
        await asyncio.gather(*(_link_ring(ctx, settings) for ctx in contexts))
    except BaseException:
        for ctx in contexts:
            ctx.abort()
        raise
    return contexts


async def _connect_all(settings: Settings, hosts: Sequence[str | None]) -> list[Context]:
    tasks = [
        asyncio.create_task(_connect(dataclasses.replace(settings, rank=rank, host=host)))
        for rank, host in enumerate(hosts)
    ]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(ctx.close() for ctx in outcomes if isinstance(ctx, Context)))
        raise


async def _connect(settings: Settings) -> Context:
    if settings.store is None or settings.transport == "inproc":
        (ctx,) = await link_locally(Hub(), [settings.host], settings)
        await ctx._member.close_with_loop()
        return ctx
    from aiocoll._bootstrap.meet import meet  # sockets and stores are a third of the time to import

    inspection.start(asyncio.get_running_loop())
    meeting = await meet(settings)
    own = meeting.connector.card
    member = LocalMember(own.id, meeting.connector, {c.id: c.host for c in meeting.cards}, settings, meeting)
    members = [card.id for card in meeting.cards]
    ctx = Context._create(member, grown_context(members) if settings.join else ROOT_CONTEXT, members)
    try:
        await member.close_with_loop()
        await _link_ring(ctx, settings)
    except BaseException as error:
        await ctx.__aexit__(type(error), error, None)
        raise
    return ctx


async def _link_ring(ctx: Context, settings: Settings) -> None:
    """Link to both neighbours. Other links are lazy; these make sure that every death has a witness."""
    comm = ctx._comm
    neighbours = sorted({(ctx.rank + 1) % ctx.size, (ctx.rank - 1) % ctx.size} - {ctx.rank})
    channels = [comm.channels[rank] for rank in neighbours]
    for channel in channels:
        comm.endpoint.require(channel)
    try:
        async with deadline(settings.connect_timeout):
            await comm.endpoint.ping(channels)
    except DeadlineError:
        raise RendezvousError(
            f"rank {ctx.rank} met its group, but could not link to its neighbours {neighbours} within "
            f"connect_timeout={settings.connect_timeout:g} s"
        ) from None
    for channel, departure in comm.departed.items():
        if departure.kind == "unusable":
            raise TransportError(f"rank {comm.ranks[channel]} {departure.story}")
