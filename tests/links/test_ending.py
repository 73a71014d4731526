"""Closing and cutting links."""

import asyncio
import contextlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from aiocoll import AbortedError, Context, MismatchError, PeerLostError, TransportError, connect, serve_store
from aiocoll._connect import closing_all
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Span
from aiocoll_transports.protocol import endpoint
from aiocoll_transports.shm.segment import Rings, Segment
from support.links import (
    MAX_EAGER,
    KiB,
    LateLink,
    channel_of,
    check_books,
    check_delivery,
    go_turn_by_turn,
    lengthy,
    linked_by,
    mappings,
    on_every_link,
    pattern,
    settle,
    turns,
)
from support.net import on_both_loops


@pytest.mark.parametrize("against_traffic", [False, True], ids=["quiet", "against_traffic"])
@on_every_link
async def test_send_then_close_is_delivered(a, b, against_traffic):
    sizes = [300 * KiB, 0, 7]
    for nbytes in sizes:
        await a.send(pattern(nbytes), 1)
    unread = [b.send(pattern(MAX_EAGER), 0) for _ in range(3 * against_traffic)]
    await a.close()
    for outcome in await asyncio.gather(*unread, return_exceptions=True):
        assert outcome is None or isinstance(outcome, PeerLostError)
    for nbytes in sizes:
        assert np.array_equal((await b.recv(src=0)).data, pattern(nbytes))
    with pytest.raises(PeerLostError, match="rank 0 has closed"):
        await b.recv(src=0)


@on_every_link
async def test_close_waits_for_an_offered_send(a, b):
    sending, closing = a.send(pattern(MAX_EAGER + 1), 1), asyncio.create_task(a.close())
    await turns(5)
    assert np.array_equal((await b.recv(src=0)).data, pattern(MAX_EAGER + 1))
    await asyncio.gather(sending, closing)


@pytest.mark.parametrize("in_transfer", [False, True], ids=["idle", "in_transfer"])
@on_every_link
async def test_a_cut_link_fails_both_sides(a, b, in_transfer):
    go_turn_by_turn(a, b)
    calls = {a.recv(src=1, tag="never"): 1, b.recv(src=0, tag="never"): 0}
    if in_transfer:
        data = lengthy(a)
        landing = np.zeros_like(data)
        calls[b.recv(landing, 0)] = 0
        calls[a.send(data, 1)] = 1
        while not landing[0]:
            await turns(1)
    channel_of(b).link.end("it was cut")
    for call, lost in calls.items():
        with pytest.raises(PeerLostError) as raised:
            await call
        assert list(raised.value.ranks) == [lost]


@on_both_loops
async def test_an_error_inside_a_write_ends_the_link_and_frees_the_buffer():
    async with asyncio.timeout(10), linked_by(LateLink.pair) as (a, b):
        with mock.patch.object(LateLink, "transmit", side_effect=MemoryError):
            sending = a.send(pattern(10), 1)
        with pytest.raises(TransportError, match="this rank's own MemoryError"):
            await sending
        with pytest.raises(PeerLostError):
            await b.recv(src=0)


@on_both_loops
async def test_a_link_may_give_back_all_its_loans_at_one_recall():
    class Copying(LateLink):
        def recall(self, _loan):
            for index, (head, payload, loan) in enumerate(list(self.queue)):
                self.queue[index] = head, bytes(payload), None
                if loan is not None:
                    self.give_back(loan)

    async def two_sends(group):
        await group.together(*[send(group) for _ in range(2)])

    async def send(group):
        await group.send(1, Span.of(pattern(10)))

    async with linked_by(Copying.pair) as (a, b):
        operation = a._executor.start(b"c#0", None, Invocation("two sends", two_sends))
        assert operation.cancel()
        assert operation.done()
        await settle(a, b)
        with pytest.raises((AbortedError, MismatchError)):
            await b.barrier()
        await check_books(a, b)


SEGMENT_FAULTS = pytest.mark.parametrize(
    ("step", "fault"),
    [
        ((Segment, "__init__"), OSError(38, "Function not implemented")),
        ((Rings, "open"), OSError(12, "Cannot allocate memory")),
    ],
    ids=["make", "map"],
)


@contextlib.asynccontextmanager
async def connected(transport):
    """Two ranks that meet as processes do; `local_group` would take `auto` to mean `inproc`."""
    async with serve_store(token="secret") as server:
        joining = [connect(server.url, rank=r, size=2, token="secret", transport=transport) for r in (0, 1)]
        outcomes = await asyncio.gather(*joining, return_exceptions=True)
        async with closing_all([ctx for ctx in outcomes if isinstance(ctx, Context)]):
            yield outcomes


@SEGMENT_FAULTS
@on_both_loops
async def test_auto_falls_back_to_tcp(step, fault):
    with mock.patch.object(*step, side_effect=fault):
        async with connected("auto") as (a, b):
            await check_delivery(a, b, 100 * KiB)
            assert a.transport_to(1) == b.transport_to(0) == "tcp"
    assert not mappings()


@SEGMENT_FAULTS
@on_both_loops
async def test_shm_does_not_fall_back(step, fault):
    with (
        mock.patch.object(*step, side_effect=fault),
        mock.patch.object(endpoint, "SHORTAGE_PATIENCE", 0),
    ):
        async with connected("shm") as outcomes:
            errors = [outcome for outcome in outcomes if not isinstance(outcome, Context)]
            assert errors
            assert all(isinstance(error, TransportError) for error in errors)
            assert "use transport='auto' or 'tcp'" in str(errors[0])
    assert not mappings()


@on_both_loops
async def test_auto_shares_memory_that_has_no_name():
    def named():
        return [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm" in line]

    before = named()
    async with connected("auto") as (a, b):
        await check_delivery(a, b, 100 * KiB)
        assert a.transport_to(1) == "shm"
        assert mappings() == 8  # at each end: the rings, its cells, and the peer's cells and heap
        assert named() == before
    assert not mappings()
