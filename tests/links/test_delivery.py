"""What every link must do while nothing goes wrong."""

import asyncio
import selectors

import numpy as np
import pytest

from support.groups import PATIENCE
from support.links import (
    LINKS,
    MAX_EAGER,
    RING_CAPACITY,
    WINDOW,
    KiB,
    channel_of,
    check_delivery,
    go_turn_by_turn,
    lengthy,
    on_every_link,
    pattern,
    settle,
    turns,
)
from support.wiretap import wiretap


@on_every_link
async def test_sizes_at_each_side_of_every_threshold(a, b):
    frame = channel_of(a).link.frame_size
    # Elements, aligned payloads in the ring, TLS records and blind reads (both with the head), frames.
    edges = [1, 16, 512, 16 * KiB - 64, 36 * KiB - 64, frame]
    for nbytes in [edge + step for edge in edges for step in (-1, 0, 1)] + [MAX_EAGER, MAX_EAGER + 1]:
        await check_delivery(a, b, nbytes, recv_first=True)
        await check_delivery(b, a, nbytes, recv_first=False)
    await check_delivery(a, b, WINDOW + 1)


@on_every_link
async def test_messages_keep_their_order_round_and_round_the_ring(a, b):
    sizes = [*np.random.default_rng(1).integers(0, 30 * KiB, 80), MAX_EAGER + 1, 0, 1, 70 * KiB, 2]
    assert sum(sizes) > 2 * RING_CAPACITY
    sends = [a.send(pattern(nbytes, seed), 1) for seed, nbytes in enumerate(sizes)]
    for seed, nbytes in enumerate(sizes):
        assert np.array_equal((await b.recv(src=0)).data, pattern(nbytes, seed))
    await asyncio.gather(*sends)


@on_every_link
async def test_reduction_on_receive(a, b):
    for algorithm in "recursive_doubling", "ring_chunked":
        for dtype, count in ("int8", 3), ("complex128", 20_001), ("int32", 300_001):
            mine, theirs = (pattern(count, seed).astype(dtype) for seed in (1, 2))
            expected = mine + theirs
            first = a.allreduce(mine, algorithm=algorithm)
            await turns(count % 7)  # so that some of it is held, some under way and some to come
            await asyncio.gather(first, b.allreduce(theirs, algorithm=algorithm))
            assert np.array_equal(mine, expected)
            assert np.array_equal(theirs, expected)


@on_every_link
async def test_a_small_message_overtakes_a_large_one(a, b):
    go_turn_by_turn(a, b)
    data = lengthy(a)
    landing = np.zeros_like(data)
    large = [b.recv(landing, 0), a.send(data, 1)]
    while not landing[0]:
        await turns(1)
    small = [a.send(pattern(8), 1, tag="small"), b.recv(src=0, tag="small")]
    while not small[1].done():
        await turns(1)
    assert not landing[-1]
    await asyncio.gather(*small, *large)
    assert np.array_equal(landing, data)


@on_every_link
async def test_an_idle_receiver_holds_no_more_than_the_window(a, b):
    nbytes, count = 128 * KiB, 36
    sends = [a.send(pattern(nbytes, seed), 1) for seed in range(count)]
    empty = [a.send(pattern(0), 1, tag="empty") for _ in range(500)]  # these use up the rest of the credit
    await settle(a, b)
    held = sum(send.done() for send in sends)
    assert WINDOW - 2 * nbytes < held * nbytes <= WINDOW
    assert not empty[-1].done()
    assert channel_of(b).unmatched == sum(not send.done() for send in sends + empty)
    for seed in range(count):
        assert np.array_equal((await b.recv(src=0)).data, pattern(nbytes, seed))
    await asyncio.gather(*sends, *empty, *(b.recv(src=0, tag="empty") for _ in empty))
    await settle(a, b)
    assert channel_of(a).credit == WINDOW


@pytest.mark.parametrize("link", LINKS)
async def test_each_link_is_of_the_kind_that_its_name_says(link):
    expected = {
        "lending": "shm",
        "tls": "tcp",
        "tiny": "tcp",
        "striped": "tcp",
        "streams": "tcp",
        "mixed_stripes": "late",
        "rdma_striped": "rdma",
    }
    async with wiretap() as recordings, LINKS[link]() as (a, b):
        assert a.transport_to(1) == expected.get(link, link)
        await check_delivery(a, b, 64)
    on_the_wire = any(pattern(64, 64).tobytes() in data for _, data in recordings)
    assert on_the_wire == (link in ("tcp", "tiny", "striped", "streams"))


class WatchedSelector(selectors.DefaultSelector):
    """Resolves `asleep` when its loop has nothing to run, no timer for seconds, and no descriptor ready."""

    asleep = None

    def select(self, timeout=None):
        if self.asleep is None or self.asleep.done() or (timeout is not None and timeout < 5):
            return super().select(timeout)
        if not (ready := super().select(0)):
            self.asleep.set_result(None)
        return ready


@pytest.mark.parametrize("link", LINKS)
def test_an_idle_link_makes_no_loop_turns(link):
    selector = WatchedSelector()

    async def main():
        async with LINKS[link]() as (a, b):
            await check_delivery(a, b, MAX_EAGER)
            waiting = [a.recv(src=1), a.send(pattern(MAX_EAGER + 1), 1)]
            await settle(a, b)
            selector.asleep = asyncio.get_running_loop().create_future()
            await asyncio.wait_for(selector.asleep, PATIENCE)
            await asyncio.gather(*waiting, b.send(pattern(1), 0), b.recv(src=0))

    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
        runner.run(main())
