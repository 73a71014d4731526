"""What a striped link does beyond what every link must."""

import asyncio
import socket

import numpy as np
import pytest

from aiocoll_transports.protocol.wire.stripes import StripedLink
from support.links import LateLink, MiB, channel_of, check_delivery, linked_by, pattern, tcp_pair, turns


class CountingLink(LateLink):
    carried = 0

    def transmit(self, head, payload, loan):
        self.carried += len(payload)
        return super().transmit(head, payload, loan)


def striped(kind, speeds):
    def pair(*_members):
        return [StripedLink(ends, speeds) for ends in zip(*(kind.pair() for _ in speeds), strict=True)]

    return linked_by(pair)


@pytest.mark.parametrize("speeds", [[1, 1], [25_000, 10_000, 100_000], [7]])
async def test_lanes_carry_shares_in_proportion_to_their_speeds(speeds):
    async with striped(CountingLink, speeds) as (a, b):
        await check_delivery(a, b, 4 * MiB)
        shares = [link.carried / (4 * MiB) for link in channel_of(a).link.links]
        assert shares == pytest.approx([speed / sum(speeds) for speed in speeds], abs=0.02)


async def test_frames_that_overtake_on_another_lane_wait_for_their_turn():
    async with striped(LateLink, [1, 1]) as (a, b):
        slow, delayed = channel_of(b).link.links[0], []
        slow.deliver = delayed.append
        await asyncio.gather(*(a.send(pattern(20_000, seed), 1) for seed in range(20)))
        receives = [b.recv(src=0) for _ in range(20)]
        await turns(20)
        assert not any(receive.done() for receive in receives)
        del slow.deliver
        for frame in delayed:
            slow.deliver(frame)
        for seed, receive in enumerate(receives):
            assert np.array_equal((await receive).data, pattern(20_000, seed))


@pytest.mark.parametrize("lane", [0, 1])
async def test_the_end_of_any_lane_ends_them_all(lane):
    async with striped(LateLink, [1, 1]) as (a, b):
        waiting, links = a.recv(src=1), channel_of(a).link.links
        links[lane].end("its cable was pulled")
        with pytest.raises(ConnectionError, match="its cable was pulled"):
            await waiting
        assert all(link.closed for link in links)
        with pytest.raises(ConnectionError):
            await b.recv(src=0)


async def test_a_lane_that_breaks_while_both_ends_hold_it_is_noticed():
    sockets = []

    def pair(*_members):
        return [StripedLink(ends) for ends in zip(LateLink.pair(), tcp_pair(sockets), strict=True)]

    async with asyncio.timeout(20), linked_by(pair) as (a, b):
        # So that the turn never comes to the broken lane there.
        channel_of(b).link.links[0].deliver = lambda _frame: None
        sockets[0].shutdown(socket.SHUT_RDWR)
        with pytest.raises(ConnectionError):
            await a.send(pattern(MiB), 1)
        channel_of(b).link.end("the test is over")
