"""Where a leader gathers applications and answers them. It decides nothing itself.

Each follower holds a connection open until it is answered, so whoever is in the lobby is alive.
"""

import asyncio
import contextlib
import enum
from collections.abc import Iterable
from dataclasses import dataclass

from aiocoll._bootstrap.messages import MAX_APPLICATION, Answer, Application, Invitation, TooLate
from aiocoll_transports.net.bind_address import BindAddresses
from aiocoll_transports.net.card import this_machine
from aiocoll_transports.net.connection import Connection
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.handshake import DiallerHello, Purpose, random_id
from aiocoll_transports.net.listener import Listener
from aiocoll_transports.waiting import Tasks


class Event(enum.Enum):
    ARRIVED = enum.auto()
    GIVING_UP = enum.auto()
    LEFT = enum.auto()


@dataclass(eq=False)
class Applicant:
    """A follower that waits in the lobby."""

    application: Application
    connection: Connection


class Lobby:
    def __init__(self, bind: BindAddresses, credentials: Credentials, liveness_timeout: float) -> None:
        sockets, addresses = bind.listen()
        self.invitation = Invitation(random_id(), addresses, this_machine(), bind.reason)
        self.events: asyncio.Queue[tuple[Event, Applicant]] = asyncio.Queue()
        self._unanswered: set[Connection] = set()
        self._answers = Tasks()
        self._over = False
        self._listener = Listener(sockets, self.invitation.id, credentials, liveness_timeout, self._receive)

    def answer(self, applicants: Iterable[Applicant], answer: Answer) -> None:
        """Begin to send `answer`. A follower hears only the first that it is given."""
        message = answer.encode()
        for applicant in applicants:
            if applicant.connection in self._unanswered:
                self._unanswered.remove(applicant.connection)
                self._answers.spawn(_deliver(applicant.connection, message))

    async def flush(self) -> None:
        """Wait until the answers are in the kernel."""
        await self._answers.wait()

    def turn_away(self) -> None:
        """Send whoever has no answer yet back to the store, and likewise whoever comes from now on."""
        self._over = True
        message = TooLate().encode()
        while self._unanswered:
            self._answers.spawn(_deliver(self._unanswered.pop(), message))

    async def close(self) -> None:
        """Followers with no answer take this as the leader's death."""
        self._listener.close()
        self._answers.cancel()
        await self._listener.wait_closed()
        await self._answers.wait()

    async def _receive(self, connection: Connection, hello: DiallerHello) -> None:
        if hello.purpose != Purpose.RENDEZVOUS:
            return
        if self._over:
            await connection.write(TooLate().encode())
            return
        self._unanswered.add(connection)
        try:
            try:
                applicant = Applicant(Application.parse(await connection.read(MAX_APPLICATION)), connection)
            except ValueError:
                return
            self.events.put_nowait((Event.ARRIVED, applicant))
            with contextlib.suppress(OSError):
                await connection.read(MAX_APPLICATION)
                self.events.put_nowait((Event.GIVING_UP, applicant))
                await connection.wait_for_news()
            self.events.put_nowait((Event.LEFT, applicant))
        finally:
            self._unanswered.discard(connection)


async def _deliver(connection: Connection, message: bytes) -> None:
    with contextlib.suppress(OSError):  # The group will find out by itself that this member has gone.
        await connection.write(message)
