"""Sends and receives in which a GPU takes part, and the form that each takes.

Most messages are staged whole, and are the very ones that a host rank would send. Others go in parts, by
the best route: a GPU's in a collective after a proposal, and a large one of `send`'s or a host's by being
fetched. A receive into host memory takes all three, so any rank may bring either kind of buffer.
"""

from collections.abc import Awaitable
from functools import partial

import numpy as np

from aiocoll._gpu import negotiation, pull
from aiocoll._gpu.negotiation import PROPOSAL
from aiocoll._gpu.routes import Staged
from aiocoll._gpu.work import DeviceWork
from aiocoll.algorithms import Span
from aiocoll_transports.devices.memory import Array, DeviceArray
from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.matching.call import Claim
from aiocoll_transports.protocol.wire.channel import LARGEST_EAGER

# Below this, agreeing on a route takes longer than staging.
_SMALLEST_NEGOTIATED = 16 * 1024


async def send(work: DeviceWork, peer: int, src: Array) -> None:
    """`src` may be strided if the call is no collective."""
    staged, proposal = Staged(work, peer, from_gpu=type(src) is DeviceArray), None
    staged.mirrors = work.mirrors.pop(work.bridge.strand, [])
    servers, call = staged.ops.servers, work.bridge.call
    try:
        with staged.ops.turn(work.bridge.order(peer)) as earlier:
            if _is_negotiated(work, peer, src):
                proposal = await negotiation.write(work, peer, src)
                post = partial(work.bridge.send_indirect, peer, Span.of(proposal))
            elif (
                type(src) is DeviceArray
                and not work.bridge.is_collective
                and may_pull(work, peer, src.nbytes)
            ):
                # It would wait for its `recv` in any case, which a smaller one need not.
                servers[call] = partial(pull.serve, work, peer, src)
                post = partial(work.bridge.send_indirect, peer, nbytes=src.nbytes)
            else:
                post = partial(staged.post, await staged.outgoing(src))
            if earlier is not None:
                await earlier
            sent = post()
        await sent
    finally:
        servers.pop(call, None)
    if proposal is not None:
        await negotiation.send_parts(staged, proposal, src)


def may_pull(work: DeviceWork, peer: int, nbytes: int) -> bool:
    return (
        nbytes > LARGEST_EAGER
        and work.bridge.channel(peer).member != work.group._devices.comm.endpoint.member
    )


def _is_negotiated(work: DeviceWork, peer: int, src: Array) -> bool:
    if type(src) is not DeviceArray or not work.bridge.is_collective or src.nbytes < _SMALLEST_NEGOTIATED:
        return False
    return src.nbytes > work.part_size or negotiation.best_route(work, peer) is not Staged


async def receive(
    work: DeviceWork,
    peer: int,
    dst: Array,
    combine: Array | None,
    sent: Awaitable[None] | None,
    forwards: bool,
) -> None:
    """In a collective. `dst` is left alone until `sent` is done."""
    strand = work.bridge.strand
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
    work: DeviceWork, peer: int, claim: Claim, dst: Array, combine: Array | None, forwards: bool
) -> Staged:
    """Fill `dst` in parts, by the proposal that `claim` has met or by a pull. Returns the route."""
    if claim.descriptor is None:
        await pull.fetch(work, peer, claim, dst, combine)
        return Staged(work, peer, forwards=forwards)
    if len(claim.descriptor) != PROPOSAL.itemsize:
        raise TransportError(f"a peer sent a proposal of {len(claim.descriptor)} bytes")
    proposal = np.frombuffer(claim.descriptor, PROPOSAL).reshape(())
    route = await negotiation.receive_parts(work, peer, proposal, dst, combine, forwards)
    claim.settle_fetched()
    return route
