"""Sends and receives in which a GPU takes part, and the form that each takes.

Most messages are staged whole, and are the very ones that a host rank would send. Others go in parts, by
the best route: a GPU's in a collective after a ticket, and a large one of `send`'s or a host's by being
fetched. A receive into host memory takes all three, so any rank may bring either kind of buffer.
"""

from collections.abc import Awaitable
from functools import partial

import numpy as np

from aiocoll._gpu import fetching, tickets
from aiocoll._gpu.routes import Staged
from aiocoll._gpu.tickets import TICKET
from aiocoll._gpu.work import Work
from aiocoll.algorithms import Span
from aiocoll_transports.devices.memory import Array, DeviceArray
from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.matching.call import Claim
from aiocoll_transports.protocol.wire.channel import LARGEST_EAGER

# Below this, agreeing on a route takes longer than staging.
_SMALLEST_TICKETED = 16 * 1024


async def send(work: Work, peer: int, src: Array) -> None:
    """`src` may be strided if the call is no collective."""
    staged, ticket = Staged(work, peer, from_gpu=type(src) is DeviceArray), None
    staged.mirrors = work.mirrors.pop(work.port.strand, [])
    servers, call = staged.gateway.servers, work.port.call
    try:
        with staged.gateway.turn(work.port.order(peer)) as earlier:
            if _is_ticketed(work, peer, src):
                ticket = await tickets.write(work, peer, src)
                post = partial(work.port.send_indirect, peer, Span.of(ticket))
            elif (
                type(src) is DeviceArray and not work.port.is_collective and may_pull(work, peer, src.nbytes)
            ):
                # It would wait for its `recv` in any case, which a smaller one need not.
                servers[call] = partial(fetching.serve, work, peer, src)
                post = partial(work.port.send_indirect, peer, nbytes=src.nbytes)
            else:
                post = partial(staged.post, await staged.outgoing(src))
            if earlier is not None:
                await earlier
            sent = post()
        await sent
    finally:
        servers.pop(call, None)
    if ticket is not None:
        await tickets.send_parts(staged, ticket, src)


def may_pull(work: Work, peer: int, nbytes: int) -> bool:
    return (
        nbytes > LARGEST_EAGER and work.port.channel(peer).member != work.group._devices.scope.endpoint.member
    )


def _is_ticketed(work: Work, peer: int, src: Array) -> bool:
    if type(src) is not DeviceArray or not work.port.is_collective or src.nbytes < _SMALLEST_TICKETED:
        return False
    return src.nbytes > work.part_size or tickets.best_route(work, peer) is not Staged


async def receive(
    work: Work, peer: int, dst: Array, combine: Array | None, sent: Awaitable[None] | None, forwards: bool
) -> None:
    """In a collective. `dst` is left alone until `sent` is done."""
    strand = work.port.strand
    await (claim := work.group._claim(peer))
    route = Staged(work, peer, forwards=forwards)
    is_large = claim.is_offer and claim.nbytes == dst.nbytes > work.part_size
    if not (claim.is_indirect or (is_large and may_pull(work, peer, claim.nbytes))):
        await claim.accept(Span.of(incoming := work.host_room(dst)))
    elif sent is None:
        work.mirrors[strand] = (await take_indirect(work, peer, claim, dst, combine, forwards)).mirrors
        return
    else:
        await work.prepare(dst)
        incoming = work.scratch(dst) if type(dst) is DeviceArray else np.empty_like(dst)
        await take_indirect(work, peer, claim, incoming, None, False)
    if sent is not None:
        await sent
    await route.deliver(dst, combine, incoming)
    work.mirrors[strand] = route.mirrors


async def take_indirect(
    work: Work, peer: int, claim: Claim, dst: Array, combine: Array | None, forwards: bool
) -> Staged:
    """Fill `dst` in parts, by the ticket that `claim` has met, or by pulling its offer. Returns the route."""
    if claim.descriptor is None:
        await fetching.fetch(work, peer, claim, dst, combine)
        return Staged(work, peer, forwards=forwards)
    if len(claim.descriptor) != TICKET.itemsize:
        raise TransportError(f"a peer sent a ticket of {len(claim.descriptor)} bytes")
    ticket = np.frombuffer(claim.descriptor, TICKET).reshape(())
    route = await tickets.receive_parts(work, peer, ticket, dst, combine, forwards)
    claim.settle_fetched()
    return route
