"""What is particular to the RDMA link, with both its ends on one loop."""

import asyncio
import contextlib
import errno
import importlib
import logging
import os
from unittest import mock

import msgspec
import numpy as np
import pytest

import aiocoll
from aiocoll import PeerLostError, TransportError, local_group
from aiocoll._connect import closing_all
from aiocoll_transports.net import fabric
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.rdma import native, nearness, ports, verbs
from aiocoll_transports.rdma.domain import Domain
from aiocoll_transports.rdma.memory import Memory, registrations
from aiocoll_transports.rdma.ports import list_ports
from aiocoll_transports.rdma.rail import Rail
from support.links import POISON, KiB, MiB, channel_of, check_books, check_delivery, pattern, settle, turns
from support.net import descriptors
from support.rdma import grant_all, link_to, two_adapters


@contextlib.asynccontextmanager
async def on_two_hosts(*options):
    async with aiocoll.serve_store(token="secret") as server:
        joining = [
            aiocoll.connect(server.url, rank=rank, size=2, token="secret", host=f"h{rank}", **options[rank])
            for rank in (0, 1)
        ]
        async with closing_all(await asyncio.gather(*joining)) as contexts:
            yield contexts


async def test_memory_that_is_freed_and_reused_is_registered_anew(pair):
    a, b = pair
    for seed in range(3):
        # So large that each array is mapped afresh, as a rule at the last one's address.
        data, landing = np.empty(40 * MiB, np.uint8)[: 2 * MiB], np.empty(40 * MiB, np.uint8)[: 2 * MiB]
        data[:] = pattern(2 * MiB, seed)
        await asyncio.gather(a.send(data, 1), b.recv(landing, 0))
        assert np.array_equal(landing, data)
        assert registrations() == 2
        del data, landing
        await turns(2)
    assert link_to(b, 0).counters().bytes_landed == 6 * MiB


async def test_a_cancel_during_a_write_keeps_the_message_and_the_link(pair):
    a, b = pair
    a._comm.reactor.slice_ns = 0
    data, landing = np.tile(pattern(3 * MiB + 1), 4), np.zeros(12 * MiB + 4, np.uint8)
    receiving, sending = asyncio.ensure_future(b.recv(landing, 0)), a.send(data, 1)
    while not link_to(a, 1).counters().bytes_written:
        await turns(1)
    receiving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await receiving
    assert landing[0]
    assert not landing[-1]
    landing[:] = POISON
    assert np.array_equal((await b.recv(src=0)).data, data)
    await sending
    await check_books(a, b)
    assert landing.min() == POISON
    assert registrations() == 2


async def test_a_revocation_holds_when_the_next_overtakes_its_grant(pair):
    a, b = pair
    data, landing = pattern(2 * MiB), np.zeros(2 * MiB, np.uint8)
    sends = [a.send(data, 1, tag=tag) for tag in (0, 1)]
    await settle(a, b)
    a._comm.endpoint.gate(True, -1)
    first = b.recv(landing, 0, tag=0)
    grant_all(b)
    first.cancel()
    await asyncio.gather(first, return_exceptions=True)

    # The loop does not turn here, so the sender hears of this revocation before the grant.
    second = b.recv(landing, 0, tag=1)
    assert len(grant_all(b)) == 1
    second.cancel()
    a._comm.endpoint.gate(False, -1)
    channel_of(a).flush()

    await asyncio.gather(second, return_exceptions=True)
    for tag in 0, 1:
        assert np.array_equal((await b.recv(src=0, tag=tag)).data, data)
    await asyncio.gather(*sends)
    assert not landing.any()


async def test_the_short_end_of_a_large_message_is_not_copied(pair):
    a, b = pair
    await check_delivery(a, b, 4 * MiB + 1)
    assert link_to(b, 0).counters().bytes_landed == 4 * MiB + 1


async def test_a_read_only_mapping_is_sent(pair, tmp_path):
    a, b = pair
    pattern(2 * MiB + 5).tofile(tmp_path / "weights")
    sent = np.memmap(tmp_path / "weights", np.uint8, "r")
    _, message = await asyncio.gather(a.send(sent, 1), b.recv(src=0))
    assert np.array_equal(message.data, pattern(2 * MiB + 5))


@pytest.mark.parametrize("refused", [verbs.READ_ONLY, verbs.LOCAL_WRITE | verbs.WINDOW_BIND])
async def test_what_cannot_be_registered_goes_through_the_slots(pair, refused):
    a, b = pair
    register, data = native.register, np.tile(pattern(3 * MiB + 1), 7)
    landing = np.zeros_like(data)

    def fussy(domain, address, nbytes, access, dmabuf):
        if access == refused and address not in (data.ctypes.data, landing.ctypes.data):
            raise OSError(errno.EFAULT, "Bad address")
        return register(domain, address, nbytes, access, dmabuf)

    with mock.patch.object(native, "register", fussy):
        await asyncio.gather(a.send(data, 1), b.recv(landing, 0))
    assert np.array_equal(landing, data)
    counters = link_to(b, 0).counters()
    assert min(counters.bytes_copied, counters.bytes_landed) > MiB // 2
    assert registrations() == 2


async def test_credit_is_returned_by_a_frame_that_is_written(pair):
    a, b = pair
    data = pattern(2 * MiB)
    sending = a.send(data, 1)
    await b.send(pattern(100), 0)
    await settle(a, b)
    a._comm.endpoint.gate(True, -1)
    await a.recv(src=1)
    assert channel_of(a).owed
    receiving = b.recv(src=0)
    a._comm.endpoint.gate(False, -1)
    await asyncio.gather(sending, receiving)
    await check_books(a, b)


async def test_a_note_longer_than_a_slot(pair):
    a, b = pair
    reason = "long " * 12_000
    with mock.patch.object(notes, "decode", side_effect=lambda data: notes.Hello()) as decode:
        channel_of(a).send_note(reason.encode())
        while mock.call(reason.encode()) not in decode.call_args_list:
            await turns(1)
    await settle(a, b)


async def test_a_put_lands_before_the_message_that_follows_it():
    async with local_group(2, transport="rdma", rdma_device=two_adapters()) as (a, b):
        source, sink = pattern(MiB), np.zeros(MiB + 2, np.uint8)
        near = link_to(a, 1).share(Memory(source.ctypes.data, source.nbytes))
        far = link_to(b, 0).share(Memory(sink.ctypes.data, sink.nbytes))
        with pytest.raises(ValueError, match="do not fit"):
            link_to(a, 1).put(near, 0, far.handle, 3, MiB)
        putting = link_to(a, 1).put(near, 0, far.handle, 1, MiB, rail=1)
        await check_delivery(a, b, 1)
        assert np.array_equal(sink, np.pad(source, 1))
        await putting
        near.close()
    far.close()


async def test_a_put_is_cut_to_the_longest_message_of_its_port(pair):
    a, b = pair
    source, sink = pattern(100 * KiB), np.zeros(100 * KiB, np.uint8)
    near = link_to(a, 1).share(Memory(source.ctypes.data, source.nbytes))
    far = link_to(b, 0).share(Memory(sink.ctypes.data, sink.nbytes))
    rail = link_to(a, 1).rails[0]
    assert rail.longest_write >= MiB
    rail.longest_write = 3 * KiB  # Soft-RoCE would not enforce its own
    with mock.patch.object(Rail, "write", autospec=True, side_effect=Rail.write) as write:
        await link_to(a, 1).put(near, 0, far.handle, 0, source.nbytes)
    assert np.array_equal(sink, source)
    assert [call.args[3] for call in write.call_args_list] == [3 * KiB] * 33 + [KiB]


async def test_a_descriptor_that_is_no_dma_buf_is_refused(pair, monkeypatch):
    # Before version 44, pyverbs takes a descriptor for an object of its own.
    old = mock.Mock(side_effect=AttributeError("'int' object has no attribute 'fd'"))
    monkeypatch.setattr(verbs.library(), "DmaBufMR", old, raising=False)
    with open(os.devnull) as file, pytest.raises(OSError, match="cannot register 4096 bytes"):
        link_to(pair[0], 1).share(Memory(1 << 40, 4096, dmabuf=file.fileno()))


@pytest.mark.parametrize("ways", ["abort abort", "abort close", "close abort", "close close"])
async def test_closing_in_mid_transfer(ways):
    before = descriptors()
    async with local_group(2, transport="rdma", close_timeout=0.01) as (a, b):
        a._comm.reactor.slice_ns = 0
        calls = [ctx.allreduce(np.ones(8 * MiB, np.uint8)) for ctx in (a, b)]
        while not link_to(a, 1).counters().bytes_written:
            await turns(1)
        for ctx, way in zip((a, b), ways.split(), strict=True):
            await ctx.close() if way == "close" else ctx.abort()
        for call in calls:
            with pytest.raises((aiocoll.ClosedError, PeerLostError)):
                await call
    assert registrations() == 0
    assert descriptors() <= before


async def test_an_adapter_that_is_taken_away_fails_its_calls():
    """As when its driver is restarted, which Soft-RoCE does not allow: all that is asked of it gives EIO."""
    gone = importlib.import_module("pyverbs.pyverbs_error").PyverbsRDMAError("gone", errno.EIO)
    make = verbs.library().QP

    def unclosable(*arguments):
        pair = make(*arguments)

        def close():
            pair.close()
            raise gone

        return mock.Mock(wraps=pair, qp_num=pair.qp_num, close=close)

    with mock.patch.object(verbs.library(), "QP", unclosable):
        async with local_group(2, transport="rdma") as (a, b):
            waiting = b.recv(src=0, tag="never")
            await settle(a, b)
            await asyncio.sleep(0.05)  # for the reactor to fall asleep
            link_to(b, 0).rails[0]._channel = mock.Mock(get_cq_event=mock.Mock(side_effect=gone))
            await a.send(pattern(1), 1)
            with pytest.raises(PeerLostError, match="Input/output error"):
                await waiting
    assert registrations() == 0


async def test_auto_takes_rdma_between_hosts(caplog):
    async with on_two_hosts({}, {"rdma_traffic_class": 104}) as (a, b):
        await check_delivery(a, b, 2 * MiB)
        assert a.transport_to(1) == b.transport_to(0) == "rdma"
    assert not caplog.records


async def test_auto_says_why_it_takes_tcp_where_one_end_has_no_device(caplog):
    async with on_two_hosts({}, {"rdma_device": "mlx9_9"}) as (a, b):
        await check_delivery(a, b, 100)
        assert a.transport_to(1) == b.transport_to(0) == "tcp"
    ours, theirs = sorted(caplog.messages)
    assert "a peer cannot use it" in ours
    assert "rdma_device='mlx9_9' names no port here" in theirs


@contextlib.contextmanager
def deaf_adapters(only_the_second=False):
    """Queue pairs are connected to one that was never made ready, and so answers no packet."""
    (port,) = ports.choose_ports()
    connect, deaf = Rail.connect, Rail(port, Domain(port.device), first=False)

    def misdirected(rail, peer, *settings):
        if only_the_second and {rail.address.gid, peer.gid} == {deaf.address.gid}:
            return connect(rail, peer, *settings)
        nobody = msgspec.structs.replace(deaf.address, first_packet=peer.first_packet)
        return connect(rail, nobody, *settings)

    with (
        contextlib.closing(deaf),
        mock.patch.object(Rail, "connect", misdirected),
        mock.patch.object(fabric, "KNOCK_TIMEOUT", 0.2),
    ):
        yield


async def test_auto_takes_tcp_where_the_adapters_do_not_reach_each_other(caplog):
    with deaf_adapters():
        async with on_two_hosts({}, {}) as (a, b):
            await check_delivery(a, b, 100)
            assert a.transport_to(1) == b.transport_to(0) == "tcp"
    assert registrations() == 0
    assert caplog.records
    for record in caplog.records:
        assert record.levelno == logging.WARNING
        assert "does not reach" in record.message


@pytest.fixture
def equal_ports(monkeypatch):
    equals = [port for port in list_ports() if str(port) in two_adapters()]
    monkeypatch.setattr(ports, "choose_with_equals", lambda *_: (equals[:1], equals))
    monkeypatch.setattr(nearness, "_visible", lambda _gpus: [])
    monkeypatch.setattr(nearness, "_near_processors", lambda equals, _mask: equals)
    return equals


async def test_a_link_takes_the_port_of_its_local_rank(equal_ports, monkeypatch):
    monkeypatch.setenv("AIOCOLL_LOCAL_RANK", "1")
    async with on_two_hosts({}, {}) as (a, b):
        await check_delivery(a, b, 2 * MiB)
        assert link_to(a, 1).rails[0].port == link_to(b, 0).rails[0].port == equal_ports[1]


async def test_ranks_whose_nearest_ports_do_not_meet_take_the_first(equal_ports, caplog):
    with deaf_adapters(only_the_second=True):
        async with local_group(2, transport="rdma") as (a, b):
            await check_delivery(a, b, 2 * MiB)
            assert link_to(a, 1).rails[0].port == link_to(b, 0).rails[0].port == equal_ports[0]
    assert any(f"{equal_ports[1]} does not work with the port nearest" in text for text in caplog.messages)
    assert registrations() == 0


async def test_rdma_does_not_fall_back():
    with (
        deaf_adapters(),
        pytest.raises(TransportError, match=r"does not reach .* choose ports of one fabric"),
    ):
        async with local_group(2, transport="rdma"):
            pass


async def test_a_port_that_is_down():
    down = [str(port) for port in list_ports() if port.state == "DOWN"]
    if not down:
        pytest.skip("no RDMA port is down")
    with pytest.raises(TransportError, match=f"{down[0]} is down; check its cable"):
        async with local_group(2, transport="rdma", rdma_device=down[0]):
            pass
