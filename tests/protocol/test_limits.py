"""What a rank holds for its peers is bounded."""

import asyncio
import weakref

import numpy as np
import pytest

from aiocoll import TransportError, local_group
from support.frames import MuteLink, victim
from support.links import MAX_EAGER, channel_of, check_books, check_delivery, pattern, turns


async def test_an_offer_past_max_unmatched_is_refused():
    data = pattern(MAX_EAGER + 1)
    async with local_group(2, max_unmatched=3) as (a, b):
        sends = [a.send(data, 1, tag=tag) for tag in range(3)]
        with pytest.raises(TransportError, match=r"rank 1 already holds 3 messages.*max_unmatched"):
            await a.send(data, 1, tag="too many")
        assert channel_of(b).unmatched == 3
        await check_delivery_to_a_waiting_receive(a, b, data)
        for tag in range(3):
            assert np.array_equal((await b.recv(src=0, tag=tag)).data, data)
        await asyncio.gather(*sends)
        await check_delivery(a, b, MAX_EAGER + 1, recv_first=False)
        await check_books(a, b)


async def check_delivery_to_a_waiting_receive(a, b, data):
    receiving = b.recv(src=0, tag="awaited")
    await a.send(data, 1, tag="awaited")
    assert np.array_equal((await receiving).data, data)


async def test_a_cancelled_send_lets_go_of_its_buffer_while_the_link_is_stuck():
    class StuckLink(MuteLink):
        def writable(self):
            return False

    async with victim(StuckLink()) as ctx:
        data = pattern(100)
        alive, sending = weakref.ref(data), ctx.send(data, 0)
        assert sending.cancel()
        await turns(2)
        del data, sending
        assert alive() is None
