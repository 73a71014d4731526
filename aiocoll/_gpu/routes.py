"""The ways in which one part of a message gets from a GPU to a peer.

`send` and `receive` run on a strand that the two ranks keep for this message alone. Room is only ever
taken if it is free; where it is not, the part is staged instead. So no rank waits for memory.
"""

from collections.abc import Awaitable
from typing import TYPE_CHECKING

import numpy as np

from aiocoll._gpu.work import DeviceWork, Mirror
from aiocoll.algorithms import Span
from aiocoll_transports.devices.cuda.arena import Region
from aiocoll_transports.devices.memory import Array, DeviceArray
from aiocoll_transports.devices.span import address_of
from aiocoll_transports.errors import TransportError

if TYPE_CHECKING:
    from aiocoll._gpu.ops import DeviceOps

NO_ROOM = -1


class Staged:
    """Copied to the host, sent as any bytes are, and read from there by the peer's copy or kernel."""

    name = "staged"

    def __init__(self, work: DeviceWork, peer: int, *, forwards: bool = False, from_gpu: bool = True) -> None:
        """With `forwards`, what is received will probably be sent on. Only GPUs' bytes are counted."""
        self.work, self.bridge, self.peer, self.forwards = work, work.bridge, peer, forwards
        self.from_gpu = from_gpu
        self.ops: DeviceOps = work.group._devices
        self.mirrors: list[Mirror] = []
        """For sending, those that may save a copy. For receiving, those that have been made."""

    async def accept(self, code: int) -> None:
        """The receiver's answer to a proposal."""
        await self.tell_number(code)

    async def on_accepted(self, src: Array) -> None:
        """The sender hears the rest of that answer."""

    async def send(self, src: Array) -> None:
        await self.post(await self.outgoing(src))

    async def outgoing(self, src: Array) -> Array:
        mirror = self._mirror_of(src, on_device=False)
        return await self.work.on_host(src) if mirror is None else mirror

    def post(self, data: Array) -> Awaitable[None]:
        self.count(Staged.name, data)
        return self.bridge.send(self.peer, Span.of(data))

    async def receive(self, dst: Array, combine: Array | None) -> None:
        if type(dst) is not DeviceArray and type(combine) is not DeviceArray:
            await self.work.group.recv(self.peer, Span.of(dst), None if combine is None else Span.of(combine))
            return
        landing = self.work.host_room(dst)
        await self.work.group.recv(self.peer, Span.of(landing))
        await self.deliver(dst, combine, landing)

    async def deliver(self, dst: Array, combine: Array | None, incoming: Array) -> None:
        """Copy or reduce what has come into `dst`."""
        work, mirror = self.work, None
        forwards = self.forwards and type(dst) is DeviceArray
        if combine is None:
            await work.move(dst, incoming)
            mirror = incoming if forwards and type(incoming) is not DeviceArray else None
        else:
            if forwards:
                gpu = work.gpu_of(dst)
                mirror = (gpu.workspace if type(incoming) is DeviceArray else gpu.pinned).take(dst)
            operands = (incoming, combine) if self.peer < work.group.rank else (combine, incoming)
            if not await work.reduce(dst, *operands, mirror):
                mirror = None
        if mirror is not None:
            self.mirrors.append(Mirror(address_of(dst), mirror))

    def _mirror_of(self, src: Array, *, on_device: bool) -> Array | None:
        for address, copy in self.mirrors:
            start, uneven = divmod(address_of(src) - address, copy.itemsize)
            fits = not uneven and 0 <= start <= len(copy) - len(src) and copy.dtype == src.dtype
            if fits and (type(copy) is DeviceArray) == on_device:
                return copy[start : start + len(src)]
        return None

    async def in_workspace(self, src: Array) -> Array | None:
        """`src` or a copy, where peers can reach it, if there is room."""
        if type(src) is not DeviceArray:
            return None
        await self.work.prepare(src)
        workspace = self.work.gpu_of(src).workspace
        slot = src if workspace.holds(src) else self._mirror_of(src, on_device=True)
        if slot is None and (slot := workspace.take(src)) is not None:
            await self.work.move(slot, src)
        return slot

    def count(self, route: str, data: Array) -> None:
        if self.from_gpu:
            self.ops.count(self.bridge.channel(self.peer), route, data.nbytes)

    # What the two ends tell each other, which is not payload.

    async def tell(self, data: Array) -> None:
        await self.bridge.send(self.peer, Span.of(data))
        self.bridge.account(self.peer, sent=-data.nbytes)

    async def hear(self, data: Array) -> None:
        await self.work.group.recv(self.peer, Span.of(data))
        self.bridge.account(self.peer, received=-data.nbytes)

    async def tell_number(self, number: int) -> None:
        await self.tell(np.array(number, "<i8"))

    async def hear_number(self) -> int:
        await self.hear(number := np.empty((), "<i8"))
        return int(number)


class Mapped(Staged):
    """Left in the sender's workspace, which the peer's GPU reads: by CUDA IPC, or within a process."""

    name = "mapped"
    region: Region
    """The sender's workspace, as the receiver sees it."""

    async def send(self, src: Array) -> None:
        slot = await self.in_workspace(src)
        if slot is None:
            await self.tell_number(NO_ROOM)
            await super().send(src)
            return
        channel = self.bridge.channel(self.peer)
        try:
            await self.tell_number(address_of(slot) - self.work.gpu_of(src).workspace.address)
            await self.hear_number()
        except BaseException:
            self.ops.keep_until_heard([channel], slot)
            raise
        self.count(self.name, src)
        self.bridge.account(self.peer, sent=src.nbytes)

    async def receive(self, dst: Array, combine: Array | None) -> None:
        offset = await self.hear_number()
        if offset == NO_ROOM:
            await super().receive(dst, combine)
            return
        if not 0 <= offset <= self.region.nbytes - dst.nbytes:
            raise TransportError(f"a peer named {dst.nbytes} bytes at {offset}, outside its GPU's workspace")
        await self.deliver(dst, combine, self.region.array(offset, dst.dtype, dst.shape))
        self.bridge.account(self.peer, received=dst.nbytes)
        await self.tell_number(offset)
