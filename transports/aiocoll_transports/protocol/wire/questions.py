"""Bounds the answers that we queue for a peer which asks and never reads.

Notes need no credit, so nothing else slows such a peer down. After every so many of its questions it gets
a ping with a nonce, which it can return only once it has read the answers that were queued before.
"""

import secrets

from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.channel import Channel
from aiocoll_transports.protocol.wire.notes import Ballot, Ping, Probe, Survey

QUESTIONS = Ping | Probe | Ballot | Survey
QUESTIONS_PER_PROOF = 50_000
# A sound peer's pong may wait behind the probes of all its calls, and each call sends a few.
QUESTIONS_PER_CALL = 4


class Questions:
    """One peer's, since it last proved that it reads."""

    def __init__(self, channel: Channel, max_unmatched: int) -> None:
        self._channel = channel
        self._limit = 2 * QUESTIONS_PER_PROOF + QUESTIONS_PER_CALL * max_unmatched
        self._count = 0
        self._nonce: int | None = None

    def count(self) -> None:
        self._count += 1
        if self._count == QUESTIONS_PER_PROOF:
            self._nonce = 1 + secrets.randbits(62)
            self._channel.send_note(notes.encode(Ping(self._nonce)))
        elif self._count > self._limit:
            raise TransportError(f"{self._count} questions without reading the answers")

    def on_proof(self, nonce: int) -> None:
        if nonce == self._nonce:
            self._count, self._nonce = 0, None
