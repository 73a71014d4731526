"""How often memory is registered, by which thread, and what a peer can do with memory that stays so."""

import asyncio
import contextlib
import ctypes
import errno
import mmap
import os
import sys
import threading
from unittest import mock

import numpy as np
import pytest

from aiocoll import local_group
from aiocoll.algorithms._registry import ALGORITHMS
from aiocoll_transports.devices.span import Span
from aiocoll_transports.rdma import link as rdma_link
from aiocoll_transports.rdma import memory, native, verbs
from aiocoll_transports.rdma.domain import Domain
from aiocoll_transports.rdma.memory import PLACE, Memory, registrations
from aiocoll_transports.rdma.ports import choose_ports
from aiocoll_transports.rdma.rail import Rail
from support.links import POISON, MiB, check_delivery, pattern, settle
from support.net import until
from support.rdma import grant_all, link_to, pinned_bytes


def domain_of(ctx):
    return link_to(ctx, 1 - ctx.rank).rails[0].domain


@contextlib.contextmanager
def counting(*contexts):
    """Afterwards the list has how many registrations each has made."""
    counts, before = [], [domain_of(ctx).registered for ctx in contexts]
    yield counts
    counts += [domain_of(ctx).registered - count for ctx, count in zip(contexts, before, strict=True)]


def filled(array, seed):
    array.reshape(-1, MiB)[:] = pattern(MiB, seed)
    return array


async def deliver(a, b, data, landing):
    await asyncio.gather(a.send(data, 1), b.recv(landing, 0))
    assert np.array_equal(landing, data)


async def gather_by_hand(group, src, counts, dst):
    """Nothing that is not built in is recorded, so this runs as a coroutine."""
    parts = dst.cut(counts)
    await group.local(parts[group.rank], src)
    for ours, theirs in zip(parts[group.rank].split(8), parts[1 - group.rank].split(8), strict=True):
        await group.exchange(1 - group.rank, ours, 1 - group.rank, theirs)


@pytest.mark.parametrize("algorithm", ["ring", "by_hand"])
async def test_a_call_registers_its_buffer_once_for_each_16_mib(pair, algorithm, monkeypatch):
    monkeypatch.setitem(ALGORITHMS["allgather"], "by_hand", gather_by_hand)
    whole = filled(np.empty(32 * MiB, np.uint8), 0)
    outs = [whole.copy().reshape(2, -1) for _ in pair]
    outs[0][1] = outs[1][0] = 0
    with counting(*pair) as counts:
        await asyncio.gather(
            *(
                ctx.allgather(out[ctx.rank], out=out, algorithm=algorithm)
                for ctx, out in zip(pair, outs, strict=True)
            )
        )
    assert all(np.array_equal(out.ravel(), whole) for out in outs)
    assert max(counts) <= 2
    assert link_to(pair[0], 1).counters().bytes_landed == 16 * MiB
    assert registrations() == 2


async def test_ctx_empty_stays_registered_until_it_is_freed(pair):
    a, b = pair
    idle, addresses = pinned_bytes(), set()
    for seed in 0, 1:
        data, landing = a.empty(2 * MiB, np.uint8), b.empty(2 * MiB, np.uint8)
        addresses.add(landing.ctypes.data)
        for expected in [1, 1], [0, 0]:
            with counting(a, b) as counts:
                await deliver(a, b, filled(data, seed + 2 * expected[0])[1:], landing[1:])
            assert counts == expected
        assert pinned_bytes() == idle + 4 * MiB
        del data, landing
        await until(lambda: pinned_bytes() == idle)
    assert len(addresses) == 1, "the second buffer should have had the first one's address"


async def test_scratch_and_stages_stay_registered(pair):
    bufs = [ctx.empty(4 * MiB, np.uint8) for ctx in pair]
    for is_first in True, False:
        with counting(*pair) as counts:
            for algorithm in "ring", "ring_chunked":  # the one sends from scratch, the other reduces
                bufs[0][:], bufs[1][:] = 1, 2
                await asyncio.gather(*(ctx.allreduce(bufs[ctx.rank], algorithm=algorithm) for ctx in pair))
                assert bufs[0].min() == bufs[1].max() == 3
        assert all(counts) if is_first else not any(counts)
    counters = link_to(pair[0], 1).counters()
    assert (counters.bytes_copied, counters.bytes_landed, counters.bytes_staged) == (0, 12 * MiB, 4 * MiB)


async def assert_void(a, landing, address, key):
    landing[:], source = POISON, np.zeros(16, np.uint8)
    window = link_to(a, 1).share(Memory(source.ctypes.data, 16))
    with pytest.raises(ConnectionError):
        await link_to(a, 1).put(window, 0, PLACE.pack(address, 16, key), 0, 16)
    assert landing.min() == POISON


@pytest.mark.parametrize("key", ["ordinary", "lasting", "the registration's", "an earlier call's"])
async def test_a_key_is_void_once_its_call_has_ended(pair, key):
    a, b = pair
    landing = np.empty(2 * MiB, np.uint8) if key == "ordinary" else b.empty(2 * MiB, np.uint8)
    with mock.patch.object(Rail, "write", autospec=True, side_effect=Rail.write) as write:
        await deliver(a, b, pattern(landing.size), landing)
    *_, address, used, _ = write.call_args.args
    if key == "the registration's":
        ((region,),) = [blocks.values() for blocks in domain_of(b)._blocks.values()]
        used = region.remote_key
    if key != "an earlier call's":
        await assert_void(a, landing, address, used)
        return
    calls = [a.send(pattern(landing.size), 1)]
    await settle(a, b)
    a._comm.endpoint.gate(True, -1)
    calls.append(b.recv(landing, 0))
    grant_all(b)
    await assert_void(a, landing, address, used)
    await asyncio.gather(*calls, return_exceptions=True)


@pytest.mark.parametrize("sender_answers", [True, False])
async def test_a_key_is_void_once_its_call_is_cancelled(pair, sender_answers, monkeypatch):
    a, b = pair
    landing, sending = b.empty(2 * MiB, np.uint8), a.send(pattern(2 * MiB), 1)
    await settle(a, b)
    a._comm.endpoint.gate(True, -1)
    receiving = b.recv(landing, 0)
    (target,) = grant_all(b)
    address, _, key = PLACE.unpack_from(target.describe())
    if not sender_answers:
        monkeypatch.setattr(rdma_link, "REVOKE_PATIENCE", 0.01)
    with contextlib.nullcontext() if sender_answers else mock.patch("socket.socket.send"):
        receiving.cancel()
    await asyncio.gather(receiving, return_exceptions=True)
    assert target.lost or sender_answers
    await assert_void(a, landing, address, key)
    await asyncio.gather(sending, return_exceptions=True)


async def test_calls_go_on_and_can_be_cancelled_while_pages_are_pinned(pair):
    a, b = pair
    register, threads, go_on = native.register, set(), threading.Event()

    def slow(*arguments):
        threads.add(threading.current_thread())
        assert threading.main_thread() not in threads
        go_on.wait()
        return register(*arguments)

    data, landing = pattern(2 * MiB), np.zeros(2 * MiB, np.uint8)
    with mock.patch.object(native, "register", slow):
        try:
            sending, receiving = a.send(data, 1, tag="large"), b.recv(landing, 0, tag="large")
            await until(lambda: len(threads) == 2)
            await check_delivery(a, b, 100)
            await check_delivery(b, a, 100)
            receiving.cancel()
            with pytest.raises(asyncio.CancelledError):
                await receiving
        finally:
            go_on.set()
        assert np.array_equal((await b.recv(src=0, tag="large")).data, data)
    await sending
    assert not landing.any()


def test_other_threads_run_while_pages_are_pinned():
    domain, pages = Domain(choose_ports()[0].device), np.empty(8 * MiB, np.uint8)
    begin, seen, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: seen.append(begin.wait()))
    sys.setswitchinterval(1000)  # so that the GIL changes hands only where it is released
    try:
        other.start()
        begin.set()
        made = []
        while not seen and len(made) < 100:
            made.append(domain.register_now(Memory(pages.ctypes.data, pages.nbytes), verbs.LOCAL_WRITE))
        assert seen
    finally:
        sys.setswitchinterval(interval)
        other.join()
        domain.rails = 1
        domain.leave()


async def test_idle_registrations_make_room_within_the_limit(pair):
    a, b = pair
    limit = 2 * (sum(memory._locked.values()) + 9 * MiB)  # room for two pairs of buffers
    domain_of(a)._limit = domain_of(b)._limit = limit
    buffers = [[ctx.empty(2 * MiB, np.uint8) for ctx in pair] for _ in range(4)]
    for seed, (data, landing) in enumerate(buffers):
        await deliver(a, b, filled(data, seed), landing)
        assert sum(memory._locked.values()) <= limit / 2
    assert link_to(b, 0).counters().bytes_landed == 8 * MiB
    with counting(a, b) as counts:
        await deliver(a, b, *buffers[2])
    assert counts == [0, 0]
    await until(lambda: pinned_bytes() <= limit / 2)


async def test_an_adapter_without_windows_receives_by_way_of_stages():
    with mock.patch.object(verbs.library(), "MW", side_effect=verbs.library().PyverbsError("unsupported")):
        async with local_group(2, transport="rdma") as (a, b):
            landing = b.empty(2 * MiB, np.uint8)
            await deliver(a, b, pattern(2 * MiB), landing)
            assert link_to(b, 0).counters().bytes_staged == 2 * MiB
            assert not domain_of(b)._blocks


async def test_a_file_that_is_only_sent_is_not_registered_for_writing(pair, tmp_path):
    sent = filled(np.memmap(tmp_path / "weights", np.uint8, "w+", shape=2 * MiB), 0)
    with mock.patch.object(native, "register", side_effect=native.register) as register:
        await deliver(*pair, sent, np.empty(2 * MiB, np.uint8))
    assert [call.args[3] for call in register.call_args_list if call.args[1] == sent.ctypes.data] == [0]


@pytest.mark.parametrize("is_refused", [False, True])
async def test_ordering_is_relaxed_unless_that_is_refused(is_refused):
    register, accepted = native.library().ibv_reg_mr_iova2, []

    def fussy(*arguments):
        if is_refused and arguments[-1] & 1 << 20:
            ctypes.set_errno(errno.EINVAL)
            return None
        accepted.append(arguments[-1])
        return register(*arguments)

    with mock.patch.object(native.library(), "ibv_reg_mr_iova2", fussy):
        async with local_group(2, transport="rdma") as (a, b):
            await check_delivery(a, b, 2 * MiB)
            assert link_to(b, 0).counters().bytes_landed == 2 * MiB
    assert {bool(flags & 1 << 20) for flags in accepted} == {not is_refused}


@contextlib.contextmanager
def old_kernel():
    """As under `ibv_fork_init` before Linux 5.12: a child does not get the pages that are registered."""
    register, deregister, madvise = native.register, native.deregister, native.library().madvise

    def advise(made, advice):
        start = made.addr - made.addr % mmap.PAGESIZE
        assert not madvise(start, made.addr + made.length - start, advice)
        return made

    with (
        mock.patch.object(native, "kernel_protects_forks", return_value=False),
        mock.patch.object(native, "register", lambda *given: advise(register(*given), mmap.MADV_DONTFORK)),
        mock.patch.object(native, "deregister", lambda made: deregister(advise(made, mmap.MADV_DOFORK))),
    ):
        yield


async def test_a_child_has_all_memory_between_calls_on_an_old_kernel():
    with old_kernel():
        async with local_group(2, transport="rdma") as (a, b):
            bufs = [a.empty(4 * MiB, np.uint8), np.empty(4 * MiB, np.uint8)]
            bufs[0][:], bufs[1][:] = 1, 2
            for algorithm in "ring", "ring_chunked":
                await asyncio.gather(*(ctx.allreduce(bufs[ctx.rank], algorithm=algorithm) for ctx in (a, b)))
            scratch = a._member.pool.take(Span.of(bufs[0]), 4 * MiB).array
            if not (child := os.fork()):
                os._exit(int(bufs[0].min() != 6 or bufs[1].min() != 6 or scratch.max() < 0))
            assert os.waitpid(child, 0)[1] == 0
            assert not link_to(a, 1).counters().bytes_copied
