"""How two ranks agree on a route for a message, and send it in parts.

The sender's *proposal* names the best route that it has. The receiver answers with that route or with
staging, and the parts follow, two at a time, on strands that the proposal names.
"""

from collections.abc import Awaitable, Callable

import numpy as np

from aiocoll._gpu import direct
from aiocoll._gpu.bridge import Bridge
from aiocoll._gpu.routes import Mapped, Staged
from aiocoll._gpu.work import DeviceWork
from aiocoll_transports.devices.cuda.sharing import CARD
from aiocoll_transports.devices.memory import Array, DeviceArray, blocks
from aiocoll_transports.errors import TransportError

_MAGIC = 0x74656B6369746761
PROPOSAL = np.dtype(
    [(name, "<u8") for name in ("magic", "number", "nbytes", "part_size", "route")] + [("workspace", CARD)]
)
_ROUTES: list[type[Staged]] = [Staged, Mapped, direct.Direct]
_LANES = 2
# The strands of algorithms are hashes of 64 bits, so proposals take small numbers.
NUMBERS = 2**28 // (2 * _LANES) - 1


def best_route(work: DeviceWork, peer: int) -> type[Staged]:
    """For a message from a GPU."""
    group = work.group
    if work.bridge.channel(peer) in work.bridge.shared:  # it has asked for staging earlier in this call
        return Staged
    if group.hosts[peer] == group.hosts[group.rank] and work.runtime.settings.cuda_ipc:
        return Mapped
    return direct.Direct if work.runtime.settings.gpudirect else Staged


async def write(work: DeviceWork, peer: int, src: Array) -> Array:
    channel, ops = work.bridge.channel(peer), work.group._devices
    route = best_route(work, peer) if type(src) is DeviceArray else Staged
    card = np.zeros((), CARD)
    if route is Mapped:
        card = (await work.result(work.gpu_of(src).start())).card(export=not ops.is_in_process(channel))
    part_size = max(1, work.part_size // (16 * src.itemsize)) * 16 * src.itemsize
    fields = _MAGIC, ops.next_proposal(channel), src.nbytes, part_size, _ROUTES.index(route)
    return np.array((*fields, card), PROPOSAL)


async def send_parts(staged: Staged, proposal: Array, src: Array) -> None:
    """What follows the sending of `proposal`."""
    work, peer, bridge = staged.work, staged.peer, staged.bridge
    bridge.account(peer, sent=-proposal.nbytes)
    route = staged

    async def hear_answer() -> None:
        nonlocal route
        answer = await staged.hear_number()
        if answer not in (0, proposal["route"]):
            raise TransportError(f"a peer asked for route {answer}, which it was not offered")
        if answer:
            route = _ROUTES[answer](work, peer)
            route.mirrors = staged.mirrors
            await route.on_accepted(src)
        else:
            bridge.shared[bridge.channel(peer)] = Staged

    async def send_part(part: slice) -> None:
        if src.flags.c_contiguous:
            await route.send(src.reshape(-1)[part])
            return
        await work.prepare(src)
        room = work.scratch(src, count=part.stop - part.start)
        for block, slot in blocks(src, part.start, room):
            await work.move(slot, block)
        await route.send(room)

    await bridge.spawn(hear_answer(), _strand(proposal, 0))
    await _in_lanes(bridge, proposal, src, send_part)


async def receive_parts(
    work: DeviceWork, peer: int, proposal: Array, dst: Array, combine: Array | None, forwards: bool
) -> Staged:
    """Once `proposal` has come. `dst` may be strided if it is on a GPU and nothing is combined."""
    bridge = work.bridge
    magic, number, nbytes, part_size, *_ = proposal.item()
    if (magic, nbytes) != (_MAGIC, dst.nbytes):
        sent = nbytes if magic == _MAGIC else proposal.nbytes
        raise TransportError(f"a peer sent {sent} bytes to a receive of {dst.nbytes}")
    if not (part_size and not part_size % dst.itemsize and number < 2 * NUMBERS):
        raise TransportError(f"a peer's proposal makes no sense: number {number}, parts of {part_size} bytes")
    route = await _choose(work, peer, proposal, dst)
    route.forwards = forwards and nbytes <= _LANES * part_size

    async def receive_part(part: slice) -> None:
        if dst.flags.c_contiguous:
            await route.receive(dst.reshape(-1)[part], None if combine is None else combine[part])
            return
        await route.receive(room := work.scratch(dst, count=part.stop - part.start), None)
        for block, slot in blocks(dst, part.start, room):
            await work.move(block, slot)

    await bridge.spawn(route.accept(_ROUTES.index(type(route))), _strand(proposal, 0))
    await _in_lanes(bridge, proposal, dst, receive_part)
    return route


async def _choose(work: DeviceWork, peer: int, proposal: Array, dst: Array) -> Staged:
    if type(dst) is not DeviceArray:
        return Staged(work, peer)
    await work.prepare(dst)
    offered = proposal["route"]
    runtime, channel, gpu = work.runtime, work.bridge.channel(peer), work.gpu_of(dst)
    if offered == _ROUTES.index(Mapped) and runtime.settings.cuda_ipc:
        if region := await work.result(runtime.region(channel, gpu, proposal["workspace"])):
            mapped = Mapped(work, peer)
            mapped.region = region
            return mapped
    elif offered == _ROUTES.index(direct.Direct) and (
        registration := await direct.registration(work, peer, gpu)
    ):
        written = direct.Direct(work, peer)
        written.registration = registration
        return written
    return Staged(work, peer)


async def _in_lanes(
    bridge: Bridge, proposal: Array, array: Array, carry: Callable[[slice], Awaitable[None]]
) -> None:
    step = int(proposal["part_size"]) // array.itemsize
    starts = range(0, array.size, step)

    async def run(lane: int) -> None:
        for start in starts[lane::_LANES]:
            await carry(slice(start, min(start + step, array.size)))

    for started in [
        bridge.spawn(run(lane), _strand(proposal, lane)) for lane in range(min(_LANES, len(starts)))
    ]:
        await started


def _strand(proposal: Array, lane: int) -> int:
    return (int(proposal["number"]) + 1) * _LANES + lane
