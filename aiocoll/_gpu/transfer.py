"""Sends and receives in which a GPU takes part.

Most messages are staged whole, and are the very ones that a host rank would send. But in a collective, one
that is large or may go from GPU to GPU is replaced by a *ticket*, which takes its place in the order. When
that meets its receive, the receiver answers with the best route that it can take, and the message follows
in parts, two at a time. A receive into host memory answers too, so any rank may bring either kind of buffer.
"""

from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

import numpy as np

from aiocoll._gpu import direct
from aiocoll._gpu.port import Port
from aiocoll._gpu.routes import Mapped, Staged
from aiocoll._gpu.work import Work
from aiocoll.algorithms import Span
from aiocoll_transports.devices.cuda.gpu import HANDLE_BYTES
from aiocoll_transports.devices.memory import Array, DeviceArray
from aiocoll_transports.errors import TransportError

if TYPE_CHECKING:
    from aiocoll._gpu.gateway import Gateway

# Below this, agreeing on a route takes longer than staging.
SMALLEST_TICKETED = 16 * 1024

_MAGIC = 0x74656B6369746761
TICKET = np.dtype(
    [(name, "<u8") for name in ("magic", "number", "nbytes", "part_size", "route", "workspace_size")]
    + [("workspace", "V16"), ("handle", f"V{HANDLE_BYTES}")]
)
_ROUTES: list[type[Staged]] = [Staged, Mapped, direct.Direct]
_LANES = 2
# Algorithms' strands never have a number that ends in the hexadecimal digit 0, so tickets take those.
TICKET_NUMBERS = 2**28 // (2 * _LANES) - 1


async def send(work: Work, peer: int, src: Array) -> None:
    """`src` may be strided if the call is no collective."""
    gateway: Gateway = work.group._devices
    staged = Staged(work, peer)
    staged.mirrors = work.mirrors.pop(work.port.strand, [])
    ticket = _write_ticket(work, peer, src)
    with gateway.turn(work.port.order(peer)) as earlier:
        data = await staged.outgoing(src) if ticket is None else ticket
        if earlier is not None:
            await earlier
        is_staged = ticket is None and type(src) is DeviceArray
        sent = staged.post(data) if is_staged else work.port.send(peer, Span.of(data))
    await sent
    if ticket is not None:
        work.port.account(peer, sent=-ticket.nbytes)
        await _send_parts(staged, ticket, src)


async def receive(
    work: Work, peer: int, dst: Array, combine: Array | None, sent: Awaitable[None] | None, forwards: bool
) -> None:
    """`dst` is left alone until `sent` is done."""
    landed: list[Array] = []
    strand = work.port.strand

    def land(signature: bytes, nbytes: int) -> Span:
        landed.append(np.empty((), TICKET) if nbytes == TICKET.itemsize < dst.nbytes else work.host_room(dst))
        return Span.of(landed[0])

    await work.port.take(peer, land)
    route, incoming = Staged(work, peer, forwards=forwards), landed.pop()
    if incoming.nbytes < dst.nbytes and sent is None:
        route = await _receive_parts(work, peer, incoming, dst, combine, forwards)
    else:
        if incoming.nbytes < dst.nbytes:
            ticket, incoming = incoming, work.scratch(dst) if type(dst) is DeviceArray else np.empty_like(dst)
            await _receive_parts(work, peer, ticket, incoming, None, False)
        if sent is not None:
            await sent
        await route.deliver(dst, combine, incoming)
    work.mirrors[strand] = route.mirrors


async def fetch(ticket: Array, port: Port, arrived: Awaitable[None], dst: Span, combine: Span | None) -> None:
    """What a receive into host memory does when a ticket comes."""
    await arrived
    operand = None if combine is None else combine.array
    await _receive_parts(Work(port.group), 0, ticket, dst.array, operand, False)


def _write_ticket(work: Work, peer: int, src: Array) -> Array | None:
    if type(src) is not DeviceArray or not work.port.is_collective or src.nbytes < SMALLEST_TICKETED:
        return None
    route = _best_route(work, peer)
    if route is Staged and src.nbytes <= work.part_size:
        return None
    gpu = work.gpu_of(src)
    part_size = max(1, work.part_size // (16 * src.itemsize)) * 16 * src.itemsize
    number = work.group._devices.next_ticket(work.port.channel(peer))
    fields = _MAGIC, number, src.nbytes, part_size, _ROUTES.index(route), gpu.workspace.nbytes
    return np.array((*fields, gpu.name, gpu.handle), TICKET)


def _best_route(work: Work, peer: int) -> type[Staged]:
    group = work.group
    if work.port.channel(peer) in work.port.shared:  # it has asked for staging earlier in this call
        return Staged
    if group.hosts[peer] == group.hosts[group.rank] and work.station.settings.cuda_ipc:
        return Mapped
    return direct.Direct if work.station.settings.gpudirect else Staged


async def _send_parts(staged: Staged, ticket: Array, src: Array) -> None:
    work, peer, port = staged.work, staged.peer, staged.port
    route = staged

    async def hear_answer() -> None:
        nonlocal route
        answer = await staged.hear_number()
        if answer not in (0, ticket["route"]):
            raise TransportError(f"a peer asked for route {answer}, which it was not offered")
        route = _ROUTES[answer](work, peer)
        route.mirrors = staged.mirrors
        await route.on_accepted(src)

    await port.spawn(hear_answer(), _strand(ticket, 0))
    if type(route) is Staged:
        port.shared[port.channel(peer)] = Staged

    async def send_lane(parts: list[slice]) -> None:
        for part in parts:
            await route.send(src[part])

    await _in_lanes(port, ticket, src, send_lane)


async def _receive_parts(
    work: Work, peer: int, ticket: Array, dst: Array, combine: Array | None, forwards: bool
) -> Staged:
    port = work.port
    port.account(peer, received=-ticket.nbytes)
    magic, number, nbytes, part_size, offered, workspace_size, workspace, handle = ticket.item()
    if (magic, nbytes) != (_MAGIC, dst.nbytes):
        sent = nbytes if magic == _MAGIC else ticket.nbytes
        raise TransportError(f"a peer sent {sent} bytes to a receive of {dst.nbytes}")
    if not (part_size and not part_size % dst.itemsize and number < 2 * TICKET_NUMBERS):
        raise TransportError(f"a peer's ticket makes no sense: number {number}, parts of {part_size} bytes")
    forwards = forwards and nbytes <= _LANES * part_size
    route = Staged(work, peer, forwards=forwards)
    if type(dst) is DeviceArray:
        await work.prepare(dst)
        if offered == _ROUTES.index(Mapped) and work.station.settings.cuda_ipc:
            region = await work.result(work.gpu_of(dst).open(workspace, handle, workspace_size))
            if region is not None:
                route = Mapped(work, peer, forwards=forwards)
                route.region = region
        elif offered == _ROUTES.index(direct.Direct) and (
            opening := direct.opening(work, peer, work.gpu_of(dst))
        ):
            route = direct.Direct(work, peer, forwards=forwards)
            route.opening = opening
    await port.spawn(route.accept(_ROUTES.index(type(route))), _strand(ticket, 0))

    async def receive_lane(parts: list[slice]) -> None:
        for part in parts:
            await route.receive(dst[part], None if combine is None else combine[part])

    await _in_lanes(port, ticket, dst, receive_lane)
    return route


async def _in_lanes(
    port: Port, ticket: Array, array: Array, run: Callable[[list[slice]], Coroutine[Any, Any, None]]
) -> None:
    step = int(ticket["part_size"]) // array.itemsize
    parts = [slice(start, start + step) for start in range(0, len(array), step)]
    lanes = range(min(_LANES, len(parts)))
    for started in [port.spawn(run(parts[lane::_LANES]), _strand(ticket, lane)) for lane in lanes]:
        await started


def _strand(ticket: Array, lane: int) -> int:
    return ((int(ticket["number"]) + 1) * _LANES + lane) * 16
