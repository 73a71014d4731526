"""Accepts connections and passes on those that prove the token. Strays cost little and delay nobody."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from aiocoll_transports.fork import close_in_children
from aiocoll_transports.net import handshake
from aiocoll_transports.net.connection import Connection
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.sockets import EXHAUSTED, reason_of, tune
from aiocoll_transports.waiting import Tasks, deadline

MAX_PENDING = 128
HANDSHAKE_TIMEOUT = 10.0

_ACCEPTS_PER_TURN = 16
_FAIR_CHANCE = 1.0  # Seconds that are enough for a handshake whose dialler is paying attention.
_PAUSE = 0.02

Handler = Callable[[Connection, handshake.DiallerHello], Awaitable[None]]

# When a listener on each loop last refused an aiocoll process, and why. It is only a hint for an error,
# since that dialler has proved nothing.
_last_refusals: WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[float, str]] = WeakKeyDictionary()


def refusal_since(moment: float) -> str | None:
    """Why this loop last refused a process for its version, TLS or token, if it has since `moment`."""
    when, reason = _last_refusals.get(asyncio.get_running_loop(), (moment, None))
    return reason if when >= moment else None


@dataclass
class _Unverified:
    since: float
    silent: bool = True


class Listener:
    """Runs `handler` in a task for each authenticated connection to one of the listening `sockets`.

    The connection is closed when the handler ends, unless it was detached. An OSError just ends it.
    """

    def __init__(
        self,
        sockets: Sequence[socket.socket],
        acceptor: int,
        credentials: Credentials,
        liveness_timeout: float,
        handler: Handler,
    ) -> None:
        self._sockets = sockets
        self._id = acceptor
        self._credentials = credentials
        self._liveness_timeout = liveness_timeout
        self._handler = handler
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._connections: set[Connection] = set()
        self._pending: dict[Connection, _Unverified] = {}  # Oldest first.
        self._paused: asyncio.TimerHandle | None = None
        self._resume()

    def close(self) -> None:
        if self._sockets[0].fileno() < 0:  # Also in a forked child, which must not touch its parent's poller.
            return
        if self._paused:
            self._paused.cancel()
        for sock in self._sockets:
            self._loop.remove_reader(sock.fileno())
            sock.close()
        self._tasks.cancel()
        for connection in self._connections:
            connection.close()
        self._connections.clear()
        self._pending.clear()

    async def wait_closed(self) -> None:
        await self._tasks.wait()

    def _resume(self) -> None:
        self._paused = None
        for sock in self._sockets:
            self._loop.add_reader(sock.fileno(), self._accept, sock)

    def _pause(self) -> None:
        """Leave newcomers in the kernel's backlog for a moment."""
        for sock in self._sockets:
            self._loop.remove_reader(sock.fileno())
        self._paused = self._loop.call_later(_PAUSE, self._resume)

    def _accept(self, listening: socket.socket) -> None:
        for attempt in range(_ACCEPTS_PER_TURN):
            if len(self._pending) >= MAX_PENDING:
                if attempt:  # Only on the first do we know that somebody is waiting for the room.
                    return
                if not self._evict(silent_for=0):
                    self._pause()
                    return
            try:
                sock, _ = listening.accept()
            except OSError as error:
                if error.errno in EXHAUSTED and not attempt and not self._evict(silent_for=_FAIR_CHANCE):
                    self._pause()
                return
            self._greet(close_in_children(sock))

    def _evict(self, silent_for: float) -> bool:
        """Drop the oldest silent connection, or else the oldest that has had its chance."""
        now = self._loop.time()
        waiting = self._pending.items()
        silent = (c for c, p in waiting if p.silent and now - p.since >= silent_for and not c.has_news())
        slow = (c for c, p in waiting if now - p.since >= _FAIR_CHANCE)
        victim = next(silent, None) or next(slow, None)
        if victim:
            del self._pending[victim]
            victim.close()
        return victim is not None

    def _greet(self, sock: socket.socket) -> None:
        connection = Connection(sock)
        try:
            sock.setblocking(False)
            tune(sock, self._liveness_timeout)
            said = handshake.challenge(connection, self._id, self._credentials)
        except OSError:
            connection.close()
            return
        self._connections.add(connection)
        pending = self._pending[connection] = _Unverified(self._loop.time())
        self._tasks.spawn(self._serve(connection, said, pending))

    async def _serve(self, connection: Connection, said: bytes, pending: _Unverified) -> None:
        def on_banner() -> None:
            pending.silent = False

        try:
            async with deadline(HANDSHAKE_TIMEOUT):
                hello = await handshake.accept(connection, said, self._credentials, on_banner)
            del self._pending[connection]
            await self._handler(connection, hello)
        except handshake.CredentialsError as error:
            _last_refusals[self._loop] = self._loop.time(), reason_of(error)
        except OSError:
            pass
        finally:
            self._pending.pop(connection, None)
            self._connections.discard(connection)
            connection.close()
