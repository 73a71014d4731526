"""The route by GPUDirect RDMA: the sender's adapter writes from its workspace into the receiver's."""

from typing import Any

import numpy as np

from aiocoll._gpu.routes import NO_ROOM, Staged
from aiocoll._gpu.runtime import Registration
from aiocoll._gpu.work import DeviceWork
from aiocoll_transports.devices.cuda import gpudirect
from aiocoll_transports.devices.cuda.gpu import Gpu
from aiocoll_transports.devices.cuda.topology import pci_address
from aiocoll_transports.devices.memory import Array
from aiocoll_transports.devices.span import address_of
from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.wire.channel import Channel

_LONGEST_HANDLE = 4096


def rdma_link(channel: Channel) -> Any:
    link = channel.link
    return link if link is not None and link.transport == "rdma" else None


async def registration(work: DeviceWork, peer: int, gpu: Gpu) -> Registration | None:
    """None if this route is not asked for, or not to be had."""
    channel, registrations = work.bridge.channel(peer), work.runtime.registrations
    if not work.runtime.settings.gpudirect or (link := rdma_link(channel)) is None:
        return None

    def register() -> None:
        if (channel, gpu) not in registrations:  # another call may have done it while this one waited
            work.runtime.forget_closed_channels()
            registrations[channel, gpu] = _register(link, gpu)

    if (channel, gpu) not in registrations:
        await work.call(gpu, register)
    return registrations[channel, gpu]


def _register(link: Any, gpu: Gpu) -> Registration | None:
    from aiocoll_transports.rdma.memory import Memory

    if not gpudirect.can_see_writes(gpu.index):
        return None
    extent = gpu.workspace.address, gpu.workspace.nbytes
    with gpudirect.dma_buf(gpu.index, *extent) as descriptor:
        for way in dict.fromkeys([descriptor, None]):  # with none, it goes through nvidia-peermem
            try:
                window = link.share(Memory(*extent, way))
            except OSError:
                continue
            return Registration(link, window, link.nearest_rail(pci_address(gpu.index)), gpu)
    return None


class Direct(Staged):
    """For each part the receiver names a place, and the sender says whether it has written there."""

    name = "gpudirect"
    registration: Registration | None
    theirs = b""

    async def accept(self, code: int) -> None:
        assert self.registration is not None
        await super().accept(code)
        await self.tell_number(len(self.registration.window.handle))
        await self.tell(np.frombuffer(self.registration.window.handle, np.uint8))

    async def on_accepted(self, src: Array) -> None:
        length = await self.hear_number()
        if not 0 < length <= _LONGEST_HANDLE:
            raise TransportError(f"a peer announced an RDMA handle of {length} bytes")
        await self.work.prepare(src)
        await self.hear(handle := np.empty(length, np.uint8))
        self.theirs = handle.tobytes()
        self.registration = await registration(self.work, self.peer, self.work.gpu_of(src))

    async def send(self, src: Array) -> None:
        slot = None if self.registration is None else await self.in_workspace(src)
        place = await self.hear_number()
        if self.registration is None or slot is None or place == NO_ROOM:
            await self.tell_number(NO_ROOM)
            await super().send(src)
            return
        link, window, rail, gpu = self.registration
        put = link.put(window, address_of(slot) - gpu.workspace.address, self.theirs, place, src.nbytes, rail)
        # This keeps the slot while the adapter reads it, even if the call fails first.
        put.add_done_callback(lambda put, slot=slot: put.exception())
        await self.work.group._wait_for(put)
        if put.exception() is None:
            self.count(self.name, src)
            self.bridge.account(self.peer, sent=src.nbytes)
            await self.tell_number(place)
        else:  # the link has ended, and this fails with who was lost
            await self.tell_number(NO_ROOM)
            await super().send(src)

    async def receive(self, dst: Array, combine: Array | None) -> None:
        assert self.registration is not None
        gpu, channel = self.registration.gpu, self.bridge.channel(self.peer)
        slot = gpu.workspace.take(dst)
        try:
            await self.tell_number(NO_ROOM if slot is None else address_of(slot) - gpu.workspace.address)
            written = await self.hear_number() != NO_ROOM
        except BaseException:
            if slot is not None:
                self.ops.keep_until_heard([channel], slot)
            raise
        if slot is None or not written:
            await super().receive(dst, combine)
            return
        await self.work.call(gpu, gpudirect.flush_writes, gpu.index)
        self.bridge.account(self.peer, received=dst.nbytes)
        await self.deliver(dst, combine, slot)
