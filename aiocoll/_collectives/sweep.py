"""Agrees in the background on which calls are over everywhere, so that unused tags can be forgotten.

Every rank starts a sweep after each 1,024 calls with a tag other than the default, so the sweeps pair
up like any collective. `aiocoll_transports.protocol.numbering` says what is done with the result.
"""

import asyncio
import contextlib

import numpy as np

from aiocoll._engine.executor import Executor
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._barrier import dissemination
from aiocoll.algorithms._doubling import allreduce
from aiocoll.algorithms._trees import broadcast_binomial
from aiocoll_transports.devices import kernels
from aiocoll_transports.devices.span import Reducer
from aiocoll_transports.errors import AiocollError, TransportError
from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.matching.ledger import UPKEEP, encode_tag

_TAG = encode_tag(UPKEEP, 0)
_SEPARATOR = b"\xff"  # in no UTF-8 text
_MOST_TAGS = 1 << 16
_MOST_BYTES = _MOST_TAGS * 260


class Sweeper:
    def __init__(self, comm: Communicator, executor: Executor) -> None:
        self._comm = comm
        self._executor = executor
        self._owed = 0
        self._task: asyncio.Task[None] | None = None
        comm.on_sweep_due = self._on_due

    async def wait_closed(self) -> None:
        """After the context has closed, which fails a sweep under way."""
        if self._task is not None and not self._comm.endpoint.forked:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _on_due(self) -> None:
        self._owed += 1
        if self._owed == 1:
            self._task = self._comm.reactor.loop.create_task(self._sweep_all(), name="aiocoll sweep")

    async def _sweep_all(self) -> None:
        comm = self._comm
        minimum = Reducer(kernels.find(np.uint64, "min"))
        # A sweep fails only when a member is gone. Then `_owed` stays up, and there are no more.
        with contextlib.suppress(AiocollError):
            while self._owed:
                await comm.endpoint.ping(comm.linked_channels())
                self._executor.check_usable()
                await self._executor.start(_TAG, None, Invocation("sweep", self._sweep, reducer=minimum))
                self._owed -= 1

    async def _sweep(self, group: Group) -> None:
        numbering = self._comm.numbering
        proposal = _SEPARATOR.join(numbering.tags()[:_MOST_TAGS]) if group.rank == 0 else b""
        length = np.array([len(proposal)], np.uint64)
        await broadcast_binomial(group, Span.of(length), 0)
        if length[0] > _MOST_BYTES:
            raise TransportError(f"rank 0 proposed {length[0]} bytes of tags")
        text = np.frombuffer(proposal, np.uint8) if group.rank == 0 else np.empty(length[0], np.uint8)
        await broadcast_binomial(group, Span.of(text), 0)

        tags = text.tobytes().split(_SEPARATOR)
        floors = np.array(numbering.floors(tags), np.uint64)
        await allreduce(group, Span.of(floors))
        numbering.prepare(dict(zip(tags, floors.tolist(), strict=True)))
        await dissemination(group)
        numbering.apply()
