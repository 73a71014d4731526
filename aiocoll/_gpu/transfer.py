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
from aiocoll_transports.protocol.matching.call import LARGEST_EAGER

# Below this, agreeing on a route takes longer than staging.
_SMALLEST_TICKETED = 16 * 1024


async def send(work: Work, peer: int, src: Array) -> None:
    """`src` may be strided if the call is no collective."""
    staged, ticket = Staged(work, peer, from_gpu=type(src) is DeviceArray), None
    staged.mirrors = work.mirrors.pop(work.port.strand, [])
    with staged.gateway.turn(work.port.order(peer)) as earlier:
        if _is_ticketed(work, peer, src):
            ticket = await tickets.write(work, peer, src)
            post = partial(work.port.send, peer, Span.of(ticket))
        elif type(src) is DeviceArray and not work.port.is_collective and src.nbytes > LARGEST_EAGER:
            # It would wait for its `recv` in any case, which a smaller one need not.
            post = partial(fetching.offer, work, peer, src)
        else:
            post = partial(staged.post, await staged.outgoing(src))
        if earlier is not None:
            await earlier
        sent = post()
    await sent
    if ticket is not None:
        await tickets.send_parts(staged, ticket, src)


def _is_ticketed(work: Work, peer: int, src: Array) -> bool:
    if type(src) is not DeviceArray or not work.port.is_collective or src.nbytes < _SMALLEST_TICKETED:
        return False
    return src.nbytes > work.part_size or tickets.best_route(work, peer) is not Staged


async def receive(
    work: Work, peer: int, dst: Array, combine: Array | None, sent: Awaitable[None] | None, forwards: bool
) -> None:
    """In a collective. `dst` is left alone until `sent` is done."""
    landed: list[Array] = []
    strand = work.port.strand

    def land(signature: bytes, nbytes: int, may_claim: bool) -> Span | None:
        if may_claim and nbytes == dst.nbytes > work.part_size:
            return None
        landed.append(np.empty((), TICKET) if nbytes == TICKET.itemsize < dst.nbytes else work.host_room(dst))
        return Span.of(landed[0])

    async def receive_parts(target: Array, operand: Array | None, forwards: bool) -> Staged:
        if received.claimed:
            await fetching.fetch(work, peer, received, target, operand)
            return route
        return await tickets.receive_parts(work, peer, landed.pop(), target, operand, forwards)

    await (received := work.group._take(peer, None, None, land))
    route = Staged(work, peer, forwards=forwards)
    is_whole = not received.claimed and landed[0].nbytes == dst.nbytes
    if not is_whole and sent is None:
        route = await receive_parts(dst, combine, forwards)
    else:
        if is_whole:
            incoming = landed.pop()
        else:
            await work.prepare(dst)
            incoming = work.scratch(dst) if type(dst) is DeviceArray else np.empty_like(dst)
            await receive_parts(incoming, None, False)
        if sent is not None:
            await sent
        await route.deliver(dst, combine, incoming)
    work.mirrors[strand] = route.mirrors
