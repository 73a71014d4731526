"""Both ends of a pull, by which a GPU takes a large message in parts. `protocol/pulls.py` has the rules.

Inside the side call a message goes as in a collective: a proposal, an answer, and the parts.
"""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import numpy as np

from aiocoll._gpu import negotiation
from aiocoll._gpu.routes import Staged
from aiocoll._gpu.runtime import GpuRuntime
from aiocoll._gpu.work import DeviceWork
from aiocoll.algorithms import Span
from aiocoll_transports.devices.memory import Array, DeviceArray
from aiocoll_transports.errors import DataLostError, DeviceError
from aiocoll_transports.protocol.matching.call import Call, Claim


def serve(work: DeviceWork, peer: int, src: Array, side: Call) -> None:
    """Send the bytes of an offer. If the peer gives up, the offer waits for its next receive."""
    principal, comm = work.bridge.call, work.group._devices.comm

    def on_end() -> None:
        if error := _own_error(work, side):
            comm.failed_here(principal, error)

    _run(work, side, lambda side_work: _send(side_work, peer, src), on_end)


async def _send(work: DeviceWork, peer: int, src: Array) -> None:
    proposal = await negotiation.write(work, peer, src)
    await work.bridge.send(peer, Span.of(proposal))
    await negotiation.send_parts(Staged(work, peer, from_gpu=type(src) is DeviceArray), proposal, src)


async def fetch(work: DeviceWork, peer: int, claim: Claim, dst: Array, combine: Array | None = None) -> None:
    principal, comm = work.bridge.call, work.group._devices.comm
    side, ended = comm.endpoint.pulls.begin(claim), work.bridge.latch(holds=False)

    def on_end() -> None:
        error = side.error if isinstance(side.error, DataLostError) else _own_error(work, side)
        if (
            isinstance(error, DeviceError | DataLostError) and not principal.over
        ):  # its sender must not wait for ever
            work.group._refuse(claim, error)
        elif error:
            comm.failed_here(principal, error)
        elif side.failed:
            comm.withdrawn(principal, claim.channel)
        elif not principal.over:
            comm.endpoint.pulls.finish(claim)
            claim.settle_fetched(partial(_read_back, work.runtime, dst))
        ended.open()

    _run(work, side, lambda side_work: _receive(side_work, peer, dst, combine), on_end)
    await ended


async def _receive(work: DeviceWork, peer: int, dst: Array, combine: Array | None) -> None:
    proposal = np.empty((), negotiation.PROPOSAL)
    await work.group.recv(peer, Span.of(proposal))
    work.bridge.account(peer, received=-proposal.nbytes)
    await negotiation.receive_parts(work, peer, proposal, dst, combine, False)


def _run(
    work: DeviceWork,
    side: Call,
    body: Callable[[DeviceWork], Coroutine[Any, Any, None]],
    on_end: Callable[[], None],
) -> None:
    side.serve(work.bridge.call, on_end)
    side_work = DeviceWork(work.bridge.beside(side))
    side_work.bridge.start(body(side_work))
    side.finish()


def _own_error(work: DeviceWork, side: Call) -> BaseException | None:
    """What the side call's own code raised, as opposed to what it was told."""
    failure, pair = side.failure, work.group._devices.comm.endpoint.comms.get(side.context)
    is_own = failure and pair and failure.kind == "aborted" and failure.origin == pair.rank
    return side.error if is_own else None


def _read_back(runtime: GpuRuntime, array: Array) -> Span | None:
    """This blocks, for the buffer is the caller's again when `cancel` returns. None if the GPU failed."""
    try:
        return Span.of(runtime.gpu(array.origin.device).read(array) if type(array) is DeviceArray else array)
    except DeviceError:
        return None
