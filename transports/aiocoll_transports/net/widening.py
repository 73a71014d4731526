"""The talk by which a working link gets more streams.

The dialler opens them all, and on the last says which link they are for and how many streams that has. The
acceptor answers with how many it will have, and both add the first so many. A request is refused if the link
has changed since it was made, so the two ends never add their streams in different orders.
"""

import asyncio
import contextlib
import struct
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeAlias

from aiocoll_transports.net import handshake
from aiocoll_transports.net.addresses import Path
from aiocoll_transports.net.connection import Connection
from aiocoll_transports.net.flows import Flows
from aiocoll_transports.net.handshake import Purpose

Open: TypeAlias = Callable[[Purpose, int, contextlib.ExitStack, Path], Coroutine[Any, Any, Connection]]

_REQUEST = struct.Struct("!QBB")


class Request(NamedTuple):
    link: int
    """The ticket with which it was dialled."""
    streams: int
    wanted: int

    def fits(self, flows: Flows) -> bool:
        is_current = (self.link, self.streams) == (flows.ticket, flows.streams) and not flows.link.closed
        return is_current and self.streams < self.wanted <= flows.most_streams


async def dial(flows: Flows, wanted: int, open_connection: Open) -> None:
    """Raises OSError, and then leaves the link as it was."""
    request, ticket = Request(flows.ticket, flows.streams, wanted), handshake.random_id()
    if not request.fits(flows):  # the peer was quicker
        return
    paths = [*flows.paths] * (wanted - flows.streams)
    purposes = [Purpose.TCP_SIDE] * (len(paths) - 1) + [Purpose.TCP_STREAMS]
    with contextlib.ExitStack() as undo:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(open_connection(purpose, ticket + number, undo, path))
                    for number, (purpose, path) in enumerate(zip(purposes, paths, strict=True))
                ]
        except* OSError as errors:
            raise errors.exceptions[0] from None
        connections = [task.result() for task in tasks]
        await connections[-1].write_raw(_REQUEST.pack(*request))
        (granted,) = await connections[-1].read_raw(1)
        if request.fits(flows) and granted > request.streams:
            flows.add(connections[: (granted - request.streams) * len(flows.paths)])


async def hear(connection: Connection) -> Request:
    return Request(*_REQUEST.unpack(await connection.read_raw(_REQUEST.size)))


def grant(flows: Flows, streams: int, connections: list[Connection]) -> None:
    connections[-1].write_now(bytes([streams]))
    flows.add(connections[: (streams - flows.streams) * len(flows.paths)])
