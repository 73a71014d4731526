"""An allreduce as one kernel on each GPU of a host. `allreduce.cu` is the kernel; this is the host's part.

The kernel spins until its twins run, so none is launched before all of them are sure to be:

1. The ranks trade offers. So all have made the same call, and their streams have come to it.
2. A table goes from rank to rank, in an order of the GPUs that all calls share. Each takes its GPU's turn,
   and enters where its outbox is. The last rank hands the table to all.
3. The first rank at each GPU launches, for all the ranks of its process that use that GPU.
4. Each tells all that its kernel has ended. Only then may an outbox be used for something else.
"""

import logging
import os
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from aiocoll._gpu.routes import NO_ROOM, Staged
from aiocoll._gpu.work import DeviceWork
from aiocoll_transports.devices.cuda import kernels, modules
from aiocoll_transports.devices.cuda.arena import WIDE_LOAD, Region
from aiocoll_transports.devices.cuda.gpu import Gpu
from aiocoll_transports.devices.cuda.launch import (
    EXPIRED,
    MOST_BLOCKS,
    MOST_RANKS,
    THREADS,
    Launch,
    Seat,
    Terms,
)
from aiocoll_transports.devices.cuda.sharing import CARD
from aiocoll_transports.devices.memory import Array, DeviceArray
from aiocoll_transports.devices.span import address_of
from aiocoll_transports.errors import CollectiveTimeoutError, TransportError
from aiocoll_transports.protocol.observe.wording import name_call

log = logging.getLogger("aiocoll")

ROUTE = "single_kernel"
_OFFER = np.dtype(
    [
        *((name, "<u8") for name in ("process", "device", "nonce", "itemsize", "multiprocessors")),
        ("workspace", CARD),
    ]
)
_BYTE = np.empty(0, np.uint8)
_OUT_OF_REACH = NO_ROOM - 1
_PIECES_PER_WORKSPACE = 8

# By the nonce of the rank that launches, for the others at its GPU.
_launches: WeakValueDictionary[int, Launch] = WeakValueDictionary()
_process = int.from_bytes(os.urandom(4))  # CUDA does not work in a forked child, so none shares it


class _Unable(Exception):
    """All ranks raise it in the same step, before any kernel is launched."""


class Form(NamedTuple):
    total_type: np.dtype[Any]
    averages: bool
    contributions: int
    shots: Literal["one shot", "two shot"]


async def allreduce(work: DeviceWork, source: Array, target: Array, form: Form) -> bool:
    """Of contiguous arrays. Where it cannot be done, it returns false on all ranks, and writes nothing."""
    if work.group.size < 2 or not source.size:
        return False
    try:
        await _Allreduce(work, source, target, form).run()
    except _Unable as unable:
        if (reason := str(unable)) not in work.runtime.warnings:
            work.runtime.warnings.add(reason)
            log.warning("an allreduce cannot be one kernel, and goes by a ring instead: %s", reason)
        return False
    return True


class _Allreduce:
    def __init__(self, work: DeviceWork, source: Array, target: Array, form: Form) -> None:
        self.work, self.source, self.target, self.form = work, source, target, form
        self.rank, self.size = work.group.rank, work.group.size
        self.peers = {rank: Staged(work, rank) for rank in range(self.size) if rank != self.rank}
        self.channels = [work.bridge.channel(peer) for peer in self.peers]
        self.offers = np.zeros(self.size, _OFFER)

    async def run(self) -> None:
        work, kernel = self.work, self._choose_kernel()
        functions = await self._offer()
        await self._trade_offers()
        gpu = work.gpu_of(self.target)
        places = self.offers[["process", "device"]].tolist()
        order = sorted(range(self.size), key=places.__getitem__)
        launcher, position = places.index(places[self.rank]), order.index(self.rank)
        terms = self._terms(most_seats=max(map(places.count, places)))
        regions = await self._open_workspaces(gpu) if self.rank == launcher else []

        table = np.zeros(self.size, "<i8")
        if position:
            await self.peers[order[position - 1]].hear(table)
        launch = _launches.setdefault(int(self.offers[launcher]["nonce"]), Launch(gpu.index))
        work.bridge.call.notify_of_failure(launch)
        work.hold_until(launch.over)
        outbox = None
        try:
            if self.rank == launcher:
                await work.result(launch.take_turn())
            outbox = gpu.workspace.take(_BYTE, count=terms.outbox_bytes(self.source.nbytes))
            abort = gpu.pinned.take(_BYTE, np.dtype(np.uint32), 1)
            if outbox is None or abort is None or None in regions:
                table[self.rank] = _OUT_OF_REACH if None in regions else NO_ROOM
            else:
                table[self.rank] = address_of(outbox) - gpu.workspace.address
                launch.seat(Seat(self.source, self.target, outbox, self.rank))
            await self._complete(table, later=order[position + 1 :])

            if self.rank == launcher:
                arguments = functions[kernel], terms, self._outboxes(regions, table, terms), abort
                if event := await work.call(gpu, launch.start, gpu.next_stream(), *arguments):
                    await work.reach(event)
                launch.end()
                if abort is not None and abort[0] == EXPIRED:
                    story = f"timed out after {terms.timeout:g} s: a peer's kernel did not come to run"
                    raise CollectiveTimeoutError(f"{name_call(work.bridge.call)} {story}", [])
            await self._say_ended(launcher)
        except BaseException as error:
            launch.give_up()
            if outbox is not None and not isinstance(error, _Unable):
                work.group._devices.keep_until_heard(self.channels, outbox)
            raise
        self._count(terms)

    def _choose_kernel(self) -> str:
        form, kernel = self.form, self.work.bridge.kernel
        if len(set(self.work.group.hosts)) > 1:
            raise _Unable("its ranks are on several hosts")
        if self.size > MOST_RANKS:
            raise _Unable(f"it has more than {MOST_RANKS} ranks")
        if kernel is None or (op := kernels.operations(form.total_type).get(kernel)) is None:
            raise _Unable("its op runs on the host")
        widens = form.total_type.itemsize > self.source.itemsize
        return f"allreduce_{'avg' if form.averages else op}{'_in_float32' * widens}"

    async def _offer(self) -> modules.Functions:
        """Fill in this rank's offer, unless it cannot take part, and get all ready that may take long."""
        work, arrays = self.work, (self.source, self.target)
        if not (work.runtime.settings.cuda_ipc and all(type(array) is DeviceArray for array in arrays)):
            return {}
        gpu, ops = work.gpu_of(self.target), work.group._devices
        if not all(gpu.reaches(array) and kernels.is_aligned(array) for array in arrays):
            return {}
        workspace = await work.result(gpu.start())
        functions = await work.functions(gpu, kernels.Module("allreduces", self.source.dtype))
        await work.prepare_to_write(self.target, self.source)
        card = workspace.card(export=not all(map(ops.is_in_process, self.channels)))
        process, nonce = _process << 32 | os.getpid(), int.from_bytes(os.urandom(8))
        self.offers[self.rank] = process, gpu.index, nonce, self.source.itemsize, gpu.multiprocessors, card
        return functions

    async def _trade_offers(self) -> None:
        offers, own = self.offers, self.offers[self.rank, ...]
        hearing = [peer.hear(offers[rank, ...]) for rank, peer in self.peers.items()]
        await self.work.all([*hearing, *(peer.tell(own) for peer in self.peers.values())])
        if not offers["itemsize"].all():
            raise _Unable(
                f"rank {offers['itemsize'].argmin()} has cuda_ipc off, or a buffer that is not on one GPU, "
                "or that needs a working copy for which cuda_workspace_size is too small"
            )
        if len(set(offers["itemsize"])) > 1:
            raise _Unable("only some ranks need a working copy in float32")

    def _terms(self, most_seats: int) -> Terms:
        piece_wides = int(self.offers["workspace"]["nbytes"].min()) // _PIECES_PER_WORKSPACE // WIDE_LOAD
        wides = min(piece_wides, -(-self.source.nbytes // WIDE_LOAD))
        # All blocks must be resident at once, which one for each multiprocessor is sure to be.
        if not (resident := int(self.offers["multiprocessors"].min()) // most_seats):
            raise _Unable("more ranks share a GPU than it has multiprocessors")
        blocks = min(MOST_BLOCKS, resident, -(-wides // THREADS))
        nonce, in_slices = int(self.offers[0]["nonce"]), self.form.shots == "two shot"
        timeout = self.work.group._devices.comm.timeout_of(self.work.bridge.call)
        return Terms(timeout, nonce, piece_wides * WIDE_LOAD, blocks, self.form.contributions, in_slices)

    async def _open_workspaces(self, gpu: Gpu) -> list[Region | None]:
        """By rank. None for one that kernels here cannot address."""
        regions: list[Region | None] = []
        for rank in range(self.size):
            region: Region | None = gpu.workspace
            if rank != self.rank:
                channel, card = self.work.bridge.channel(rank), self.offers["workspace"][rank, ...]
                region = await self.work.result(self.work.runtime.region(channel, gpu, card))
            regions.append(region if region and region.origin and region.origin.beyond is None else None)
        return regions

    async def _complete(self, table: Array, later: list[int]) -> None:
        """Hand the table on to the first of the `later` ranks, and have it back complete."""
        if later:
            await self.peers[later[0]].tell(table)
            await self.peers[later[-1]].hear(table)
        else:
            await self.work.all(peer.tell(table) for peer in self.peers.values())
        if (worst := table.min()) < 0:
            what = "has no room in its workspace" if worst == NO_ROOM else "cannot map the others' workspaces"
            raise _Unable(f"rank {table.argmin()} {what}")

    def _outboxes(self, regions: list[Region | None], table: Array, terms: Terms) -> list[Array]:
        nbytes, outboxes = terms.outbox_bytes(self.source.nbytes), []
        for region, offset in zip(filter(None, regions), table.tolist(), strict=True):
            if offset % WIDE_LOAD or offset > region.nbytes - nbytes:
                raise TransportError(f"a peer named {nbytes} bytes at {offset}, outside its GPU's workspace")
            outboxes.append(region.array(offset, _BYTE.dtype, (nbytes,)))
        return outboxes

    async def _say_ended(self, launcher: int) -> None:
        """A rank that gives up cuts the launch short for all that share it, but then it never says this."""
        if self.rank != launcher:
            await self.peers[launcher].hear_number()
        hearing = [peer.hear_number() for rank, peer in self.peers.items() if rank != launcher]
        await self.work.all([*hearing, *(peer.tell_number(0) for peer in self.peers.values())])

    def _count(self, terms: Terms) -> None:
        nbytes = 2 * self.source.nbytes // self.size if terms.in_slices else self.source.nbytes
        for peer, channel in zip(self.peers, self.channels, strict=True):
            self.work.group._devices.count(channel, ROUTE, nbytes)
            self.work.bridge.account(peer, sent=nbytes, received=nbytes)
