"""Messages that wait, as offers, until the receiver fetches them. `aside.pyx` says how they keep their place.

Inside the side call a message goes as in a collective: a ticket, an answer, and the parts.
"""

from collections.abc import Awaitable
from functools import partial

import numpy as np

from aiocoll._gpu import aside, tickets
from aiocoll._gpu.routes import Staged
from aiocoll._gpu.station import Station
from aiocoll._gpu.work import Work
from aiocoll.algorithms import Span
from aiocoll_transports.devices.memory import Array, DeviceArray
from aiocoll_transports.errors import DeviceError
from aiocoll_transports.protocol.matching.call import Receive


def offer(work: Work, peer: int, src: Array) -> Awaitable[None]:
    """Done when `src` has been fetched."""
    return aside.offer(work.group, peer, src.nbytes, partial(serve, work, peer, src))


def serve(work: Work, peer: int, src: Array, offer: object, request: object) -> None:
    server = aside.Server(work.group, offer, request)
    server.run(_send(Work(server.group), peer, src))


async def _send(work: Work, peer: int, src: Array) -> None:
    ticket = await tickets.write(work, peer, src)
    await work.port.send(peer, Span.of(ticket))
    await tickets.send_parts(Staged(work, peer, from_gpu=type(src) is DeviceArray), ticket, src)


async def fetch(work: Work, peer: int, claimed: Receive, dst: Array, combine: Array | None = None) -> None:
    fetcher = aside.Fetcher(work.group, claimed)
    await fetcher.run(_receive(fetcher, peer, dst, combine))


async def _receive(fetcher: aside.Fetcher, peer: int, dst: Array, combine: Array | None) -> None:
    work, ticket = Work(fetcher.group), np.empty((), tickets.TICKET)
    await work.group.recv(peer, Span.of(ticket))
    await tickets.receive_parts(work, peer, ticket, dst, combine, False)
    await fetcher.thank(partial(_read_back, work.station, dst))


def _read_back(station: Station, array: Array) -> Span | None:
    """This blocks, for the buffer is the caller's again when `cancel` returns. A failed GPU gives nothing."""
    try:
        return Span.of(station.gpu(array.origin.device).read(array) if type(array) is DeviceArray else array)
    except DeviceError:
        return None
