"""A follower's side of a lobby: find the leader through the store, apply, and hear the answer."""

import asyncio
import contextlib

from aiocoll._bootstrap.messages import (
    GIVING_UP,
    MAX_ANSWER,
    Answer,
    Application,
    Invitation,
    Rejection,
    Roster,
    parse_answer,
)
from aiocoll._bootstrap.validation import stranded
from aiocoll._stores.store import Store, StoreLostError
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net import handshake
from aiocoll_transports.net.addresses import advice
from aiocoll_transports.net.connection import Connection
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.sockets import reason_of
from aiocoll_transports.waiting import Backoff, deadline, race

_LAST_WORD_TIMEOUT = 1.0
_REREAD_INTERVAL = 0.25


class LeaderLostError(RendezvousError):
    """The leader took the application, and then died or was cancelled."""


def complaint_key(key: str, invitation: Invitation) -> str:
    """Set by a follower on another host than a leader that listens on loopback."""
    return f"{key}/{invitation.id:x}/out-of-reach"


def apology_key(key: str, invitation: Invitation) -> str:
    """Set by the leader in reply, which shows that its invitation is no leftover."""
    return f"{key}/{invitation.id:x}/out-of-reach/seen"


class Follower:
    """Applies to whoever leads under `key`. RendezvousError says why it got no place."""

    def __init__(
        self,
        store: Store,
        key: str,
        application: Application,
        credentials: Credentials,
        liveness_timeout: float,
    ) -> None:
        self._store = store
        self._key = key
        self._application = application
        self._credentials = credentials
        self._liveness_timeout = liveness_timeout
        self._connection: Connection | None = None
        self._trouble: str | None = None

    async def join(self) -> Roster:
        """Follow invitations until one leads to an answer. If cancelled, `give_up` can still get that."""
        backoff = Backoff()
        while True:
            with contextlib.suppress(StoreLostError):
                await self.knock()
            if self.has_applied and (roster := await self.hear()):
                return roster
            await backoff.pause()

    async def knock(self) -> None:
        """Wait for an invitation and follow it, which may lead nowhere."""
        entry = await self._store.get(self._key)
        await race(self.apply(entry), self._wait_until_replaced(entry))

    @property
    def has_applied(self) -> bool:
        return self._connection is not None

    async def apply(self, entry: bytes) -> bool:
        """Hand the application to the leader whose invitation is `entry`. False if that is stale."""
        try:
            invitation = Invitation.parse(entry)
        except ValueError:
            self._trouble = f"the store's key {self._key!r} holds something else than its address"
            return False
        if invitation.is_out_of_reach(self._application.card.machine):
            await self._complain(invitation)
        card = self._application.card
        address = invitation.address_for(card)
        fix = "" if card.machine == invitation.machine else f"; {advice(invitation.reason)}"
        # The next attempt must not hide why the last one failed.
        if not self._trouble or str(address) not in self._trouble:
            self._trouble = f"it does not answer at {address}, its last known address{fix}"
        hello = handshake.DiallerHello(handshake.Purpose.RENDEZVOUS, card.id)
        connection = None
        try:
            connection = await handshake.dial(
                address, invitation.id, hello, self._credentials, self._liveness_timeout
            )
            await connection.write(self._application.encode())
            self._connection, connection = connection, None
        except handshake.CredentialsError as error:
            raise RendezvousError(f"cannot meet rank 0 at {address}: {reason_of(error)}") from None
        except OSError as error:
            self._trouble = f"its last known address, {address}, gives: {reason_of(error)}{fix}"
        finally:
            if connection:
                connection.close()
        return self._connection is not None

    async def hear(self) -> Roster | None:
        """The answer to the application, or None if the meeting was already over."""
        answer = await self._read_answer()
        self.close()
        if isinstance(answer, Rejection):
            raise RendezvousError(answer.reason)
        if not isinstance(answer, Roster):
            return None
        if self._application.card not in answer.cards:
            raise RendezvousError("rank 0 sent a roster without this process")
        return answer

    async def give_up(self, preamble: str) -> Roster:
        """Time is up: ask the leader who is missing. The roster may yet come in place of that."""
        if not self._connection:
            detail = f" ({self._trouble})" if self._trouble else ""
            raise RendezvousError(f"{preamble}: rank 0 never came{detail}")
        with contextlib.suppress(OSError):
            await self._connection.write(GIVING_UP)
        try:
            async with deadline(_LAST_WORD_TIMEOUT):
                if roster := await self.hear():
                    return roster
        except TimeoutError:
            pass
        except RendezvousError as error:
            raise RendezvousError(f"{preamble}: {error}") from None
        raise RendezvousError(f"{preamble}: rank 0 came, but is stopped or too busy to say who is missing")

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    async def _read_answer(self) -> Answer:
        assert self._connection
        try:
            return parse_answer(await self._connection.read(MAX_ANSWER))
        except OSError as error:
            # Looking for another leader would mix this rank into a later run.
            raise LeaderLostError(
                f"rank 0 went away before the group had formed: {reason_of(error)}"
            ) from None
        except ValueError as error:
            raise RendezvousError(f"rank 0 sent a malformed answer: {error}") from None

    async def _wait_until_replaced(self, entry: bytes) -> bool:
        """A leftover address may stay silent for ever, so keep an eye on the store while dialling it."""
        while True:
            await asyncio.sleep(_REREAD_INTERVAL)
            if await self._store.get(self._key) != entry:
                return False

    async def _complain(self, invitation: Invitation) -> None:
        problem = stranded(0, invitation.address.host)
        self._trouble = f"unless its key is a leftover, {problem}"
        await self._store.set(complaint_key(self._key, invitation), b"")
        await self._store.get(apology_key(self._key, invitation))
        raise RendezvousError(problem)
