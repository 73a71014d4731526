"""What a rank holds for its peers is bounded."""

import asyncio

import numpy as np
import pytest

from aiocoll import TransportError, local_group
from support.links import MAX_EAGER, channel_of, check_books, check_delivery, pattern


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
