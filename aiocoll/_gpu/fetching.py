"""Both ends of a pull, by which a GPU takes a large message in parts. `protocol/pulls.py` has the rules.

Inside the side call a message goes as in a collective: a ticket, an answer, and the parts.
"""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import numpy as np

from aiocoll._gpu import tickets
from aiocoll._gpu.routes import Staged
from aiocoll._gpu.station import Station
from aiocoll._gpu.work import Work
from aiocoll.algorithms import Span
from aiocoll_transports.devices.memory import Array, DeviceArray
from aiocoll_transports.errors import DeviceError
from aiocoll_transports.protocol.matching.call import Call, Claim


def serve(work: Work, peer: int, src: Array, side: Call) -> None:
    """Send the bytes of an offer. If the peer gives up, the offer waits for its next receive."""
    principal, scope = work.port.call, work.group._devices.scope

    def on_end() -> None:
        if error := _own_error(work, side):
            scope.failed_here(principal, error)

    _run(work, side, lambda aside: _send(aside, peer, src), on_end)


async def _send(work: Work, peer: int, src: Array) -> None:
    ticket = await tickets.write(work, peer, src)
    await work.port.send(peer, Span.of(ticket))
    await tickets.send_parts(Staged(work, peer, from_gpu=type(src) is DeviceArray), ticket, src)


async def fetch(work: Work, peer: int, claim: Claim, dst: Array, combine: Array | None = None) -> None:
    principal, scope = work.port.call, work.group._devices.scope
    side, ended = scope.endpoint.pulls.begin(claim), work.port.latch(holds=False)

    def on_end() -> None:
        error = _own_error(work, side)
        if isinstance(error, DeviceError) and not principal.over:  # its sender must not wait for ever
            work.group._refuse(claim, error)
        elif error:
            scope.failed_here(principal, error)
        elif side.failed:
            scope.withdrawn(principal, claim.channel)
        elif not principal.over:
            scope.endpoint.pulls.finish(claim)
            claim.settle_fetched(partial(_read_back, work.station, dst))
        ended.open()

    _run(work, side, lambda aside: _receive(aside, peer, dst, combine), on_end)
    await ended


async def _receive(work: Work, peer: int, dst: Array, combine: Array | None) -> None:
    ticket = np.empty((), tickets.TICKET)
    await work.group.recv(peer, Span.of(ticket))
    work.port.account(peer, received=-ticket.nbytes)
    await tickets.receive_parts(work, peer, ticket, dst, combine, False)


def _run(
    work: Work, side: Call, body: Callable[[Work], Coroutine[Any, Any, None]], on_end: Callable[[], None]
) -> None:
    side.serve(work.port.call, on_end)
    aside = Work(work.port.beside(side))
    aside.port.start(body(aside))
    side.finish()


def _own_error(work: Work, side: Call) -> BaseException | None:
    """What the side call's own code raised, as opposed to what it was told."""
    failure, pair = side.failure, work.group._devices.scope.endpoint.scopes.get(side.context)
    is_own = failure and pair and failure.kind == "aborted" and failure.origin == pair.rank
    return side.error if is_own else None


def _read_back(station: Station, array: Array) -> Span | None:
    """This blocks, for the buffer is the caller's again when `cancel` returns. None if the GPU failed."""
    try:
        return Span.of(station.gpu(array.origin.device).read(array) if type(array) is DeviceArray else array)
    except DeviceError:
        return None
