"""The TCP store's client."""

import math

from aiocoll.rendezvous import _wire
from aiocoll.rendezvous._store import StoreLostError
from aiocoll.rendezvous._wire import Request, Status, Verb
from aiocoll_transports.errors import ClosedError, RendezvousError
from aiocoll_transports.net import handshake
from aiocoll_transports.net.channel import Channel
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.sockets import TcpAddress, describe, local_address
from aiocoll_transports.net.waiting import Backoff

_MAX_IDLE = 4
_REFUSALS = {
    Status.FULL: f"is full: it holds at most {_wire.MAX_TOTAL >> 20} MiB; delete keys that are not needed",
    Status.CROWDED: f"already has {_wire.MAX_WAITERS} calls waiting for keys; spread them over more stores",
}


class TcpStore:
    """An `OwnedStore` that connects on demand, with one connection for each call in flight.

    A store that is not up yet is dialled again and again for `patience` seconds.
    """

    def __init__(
        self,
        address: TcpAddress,
        credentials: Credentials,
        *,
        liveness_timeout: float = 30.0,
        patience: float = math.inf,
    ) -> None:
        self._address = address
        self._credentials = credentials
        self._liveness_timeout = liveness_timeout
        self._idle: list[Channel] = []
        self._busy: set[Channel] = set()
        self._closed = False
        self.patience = patience
        self.trouble: str | None = None

    def __str__(self) -> str:
        return f"tcp://{self._address}"

    async def set(self, key: str, value: bytes) -> None:
        await self._call(Request(Verb.SET, key, value))

    async def get(self, key: str) -> bytes:
        return await self._call(Request(Verb.GET, key)) or b""

    async def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        return await self._call(Request(Verb.COMPARE_SET, key, value, expected))

    async def delete(self, key: str) -> None:
        await self._call(Request(Verb.DELETE, key))

    async def route(self) -> str:
        channel = await self._take()
        self._idle.append(channel)
        return local_address(channel.sock).host

    def hang_up(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def close(self) -> None:
        self._closed = True
        self.hang_up()
        for channel in self._busy:
            channel.close()

    async def _call(self, request: Request) -> bytes | None:
        message = _wire.encode_request(request)
        channel = await self._take()
        self._busy.add(channel)
        reply = None
        try:
            await channel.write(message)
            reply = _wire.parse_reply(await channel.read(_wire.MAX_REPLY))
        except OSError as error:
            self._check_open()
            raise StoreLostError(f"lost the store at {self}: {describe(error)}") from None
        finally:
            self._busy.remove(channel)
            if reply is None or len(self._idle) >= _MAX_IDLE:
                channel.close()
            else:
                self._idle.append(channel)
        if reply.status in _REFUSALS:
            raise RendezvousError(f"the store at {self} {_REFUSALS[reply.status]}")
        return reply.value if reply.status == Status.VALUE else None

    async def _take(self) -> Channel:
        while self._idle:
            channel = self._idle.pop()
            if not channel.has_news():
                return channel
            channel.close()
        self.trouble = self.trouble or "it accepts connections but does not answer"
        backoff = Backoff()
        while True:
            self._check_open()
            try:
                channel = await self._dial()
            except handshake.CredentialsError as error:
                raise RendezvousError(f"cannot use the store at {self}: {describe(error)}") from None
            except handshake.StrangerError:
                raise self._port_taken() from None
            except OSError as error:
                self.trouble = describe(error)
            else:
                self.trouble = None
                if not self._closed:
                    return channel
                channel.close()
                continue
            if backoff.elapsed >= self.patience:
                raise RendezvousError(f"cannot reach the store at {self}: {self.trouble}")
            await backoff.pause()

    async def _dial(self) -> Channel:
        hello = handshake.Hello(handshake.Purpose.STORE)
        return await handshake.dial(
            self._address, _wire.STORE_ID, hello, self._credentials, self._liveness_timeout
        )

    def _port_taken(self) -> RendezvousError:
        return RendezvousError(
            f"store={str(self)!r}: port {self._address.port} is in use by something that is not an aiocoll "
            "store; stop that program, or give every rank another port"
        )

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"the connection to the store at {self} has been closed")
