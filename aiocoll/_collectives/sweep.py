"""Agrees in the background on which calls are over everywhere, so that unused tags can be forgotten.

A rank starts a sweep after each 1,024 calls with a tag other than the default, or sooner if a peer waits for
it in one. They pair up like any collective. `aiocoll_transports.protocol.numbering` says what comes of them.
"""

import asyncio
import contextlib
from collections.abc import Callable
from itertools import compress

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
        self._owed = self._made = 0
        self._task: asyncio.Task[None] | None = None
        comm.on_sweep_due, comm.on_sweep_awaited = self._on_due, self._join_if_awaited

    async def wait_closed(self) -> None:
        """After the context has closed, which fails a sweep under way."""
        if self._task is not None and not self._comm.endpoint.forked:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _on_due(self) -> None:
        self._owed += 1
        if self._owed == 1:
            self._task = self._comm.reactor.loop.create_task(self._sweep_all(), name="aiocoll sweep")

    def _join_if_awaited(self) -> None:
        comm = self._comm
        if not self._owed and (_TAG, comm.next_sequence(_TAG)) in comm.early_notes:
            comm.put_off_sweep()
            self._on_due()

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
            self._join_if_awaited()

    async def _sweep(self, group: Group) -> None:
        comm, numbering = self._comm, self._comm.numbering
        # In turn, since a rank knows only the tags that have come its way.
        root, self._made = self._made % group.size, self._made + 1
        orphans = await _hear_tags(group, root, numbering.old_orphans)
        are_unused = np.array([comm.next_sequence(tag) <= 1 for tag in orphans], np.uint64)
        if orphans:
            await allreduce(group, Span.of(are_unused))
        for tag in compress(orphans, are_unused):
            if not comm.next_sequence(tag):
                comm.pass_by(tag)
                await group._breathe()

        tags = await _hear_tags(group, root, numbering.tags)
        floors = np.array(numbering.floors(tags), np.uint64)
        await allreduce(group, Span.of(floors))
        numbering.prepare(dict(zip(tags, floors.tolist(), strict=True)))
        await dissemination(group)
        numbering.apply()


async def _hear_tags(group: Group, root: int, propose: Callable[[], list[bytes]]) -> list[bytes]:
    proposal = _SEPARATOR.join(propose()[:_MOST_TAGS]) if group.rank == root else b""
    length = np.array([len(proposal)], np.uint64)
    await broadcast_binomial(group, Span.of(length), root)
    if length[0] > _MOST_BYTES:
        raise TransportError(f"rank {root} proposed {length[0]} bytes of tags")
    if not length[0]:
        return []
    text = np.frombuffer(proposal, np.uint8) if group.rank == root else np.empty(length[0], np.uint8)
    await broadcast_binomial(group, Span.of(text), root)
    return text.tobytes().split(_SEPARATOR)
