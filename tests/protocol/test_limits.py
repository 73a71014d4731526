"""What a rank holds for its peers is bounded."""

import asyncio
import weakref

import numpy as np
import pytest

from aiocoll import PeerLostError, TransportError, local_group
from aiocoll_transports.protocol.wire import notes, questions
from support.frames import MuteLink, message, note, victim
from support.links import MAX_EAGER, channel_of, check_books, check_delivery, pattern, turns


class StuckLink(MuteLink):
    def writable(self):
        return False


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
    async with victim(StuckLink()) as ctx:
        data = pattern(100)
        alive, sending = weakref.ref(data), ctx.send(data, 0)
        assert sending.cancel()
        await turns(2)
        del data, sending
        assert alive() is None


@pytest.mark.parametrize("question", [notes.Ping(), notes.Probe(0, b"c#0", 0, 0, b"barrier()")])
async def test_a_peer_that_asks_and_never_reads_is_dropped(question, monkeypatch):
    monkeypatch.setattr(questions, "QUESTIONS_PER_PROOF", 10)
    monkeypatch.setattr(questions, "QUESTIONS_PER_CALL", 0)
    async with victim(link := StuckLink()) as ctx:
        for _ in range(21):
            assert not link.closed
            link.deliver(note(notes.Pong(1)))
            link.deliver(note(question))
        with pytest.raises(PeerLostError, match="21 questions without reading"):
            await ctx.recv(src=0)


async def test_a_peer_that_offers_past_the_limit_and_never_reads_is_dropped(monkeypatch):
    monkeypatch.setattr(questions, "QUESTIONS_PER_PROOF", 10)
    monkeypatch.setattr(questions, "QUESTIONS_PER_CALL", 0)
    async with victim(link := StuckLink(), max_unmatched=1):
        for number in range(1, 23):
            assert not link.closed
            link.deliver(message(b"x", number, 16, offered=True)[0])
        assert link.closed


async def test_a_peer_that_reads_may_ask_for_ever(monkeypatch):
    monkeypatch.setattr(questions, "QUESTIONS_PER_PROOF", 10)
    async with local_group(2, max_unmatched=1) as (a, b):
        for _ in range(100):
            await a._member.endpoint.ping([channel_of(a)])
        await check_delivery(a, b, 100, recv_first=False)
