"""The TCP store's client."""

from aiocoll._stores import wire
from aiocoll._stores.client import StoreClient
from aiocoll._stores.store import StoreLostError
from aiocoll._stores.wire import StoreRequest
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net import handshake
from aiocoll_transports.net.connection import Connection
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.sockets import TcpAddress, local_address, reason_of

_MAX_IDLE = 4


class TcpStore(StoreClient):
    """Connects on demand, with one connection for each call in flight."""

    advice = "check that it is being served there"

    def __init__(self, address: TcpAddress, credentials: Credentials, liveness_timeout: float = 30.0) -> None:
        super().__init__()
        self._address = address
        self._credentials = credentials
        self._liveness_timeout = liveness_timeout
        self._idle: list[Connection] = []

    def __str__(self) -> str:
        return f"tcp://{self._address}"

    async def route(self) -> str:
        connection = await self._take()
        route = local_address(connection.sock).host
        self._put_back(connection)
        return route

    def hang_up(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def close(self) -> None:
        await super().close()
        self.hang_up()

    async def _perform(self, request: StoreRequest) -> bytes | None:
        connection = await self._take()
        try:
            await connection.write(wire.encode(request))
            reply = wire.parse_reply(await connection.read(wire.MAX_REPLY))
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                raise StoreLostError(f"lost the store at {self}: {reason_of(error)}") from None
            raise
        self._put_back(connection)
        return reply.outcome(self)

    async def _take(self) -> Connection:
        while self._idle:
            connection = self._idle.pop()
            if not connection.has_news():
                return connection
            connection.close()
        self.trouble = self.trouble or "it accepts connections but does not answer"
        return await self._reach(self._dial)

    def _put_back(self, connection: Connection) -> None:
        if len(self._idle) < _MAX_IDLE and not self._closed.is_set():
            self._idle.append(connection)
        else:
            connection.close()

    async def _dial(self) -> Connection:
        hello = handshake.DiallerHello(handshake.Purpose.STORE)
        try:
            return await handshake.dial(
                self._address, wire.STORE_ID, hello, self._credentials, self._liveness_timeout
            )
        except handshake.CredentialsError as error:
            raise RendezvousError(f"cannot use the store at {self}: {reason_of(error)}") from None
        except handshake.StrangerError:
            raise self._port_taken() from None

    def _port_taken(self) -> RendezvousError:
        return RendezvousError(
            f"store={str(self)!r}: port {self._address.port} is in use by something that is not an aiocoll "
            "store; stop that program, or give every rank another port"
        )
