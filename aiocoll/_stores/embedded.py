"""`tcp://` stores, which rank 0 serves unless somebody already does."""

import asyncio
import errno
from dataclasses import dataclass

from aiocoll._settings import Settings
from aiocoll._settings.launchers import is_chosen_to_serve
from aiocoll._stores.server import StoreServer, store_holds
from aiocoll._stores.tcp import TcpStore
from aiocoll._stores.wire import STORE_ID
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net import handshake
from aiocoll_transports.net.bind_address import listen_as
from aiocoll_transports.net.connection import Connection
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.sockets import TcpAddress, reason_of, resolve
from aiocoll_transports.waiting import Backoff, deadline

PROBE_TIMEOUT = 1.0
_HANDOVER = 0.1  # Seconds allowed for a store that is just closing to let go of its port.


@dataclass
class _Share:
    """The contexts on one loop that use one address, and the server if one of them has started it."""

    users: int = 0
    server: StoreServer | None = None


_shares: dict[tuple[asyncio.AbstractEventLoop, TcpAddress], _Share] = {}


class EmbeddedStore(TcpStore):
    """A client which, on rank 0 or the launcher's choice, starts the server whenever the port is free."""

    def __init__(self, address: TcpAddress, credentials: Credentials, settings: Settings) -> None:
        super().__init__(address, credentials, settings.liveness_timeout)
        self.may_serve = not settings.join and (
            settings.rank == 0 or is_chosen_to_serve(address.host, address.port)
        )
        self._selection = settings.interface
        self.advice = (
            "rank 0 serves the store only if that address is its own host's"
            if settings.rank == 0
            else "either rank 0 never came to serve it, or the address is wrong"
        )
        self._key = asyncio.get_running_loop(), address
        self._share = _shares.setdefault(self._key, _Share())
        self._share.users += 1

    async def close(self) -> None:
        if self._closed.is_set():
            return
        await super().close()
        self._share.users -= 1
        if not self._share.users:
            del _shares[self._key]
            if self._share.server:
                await self._share.server.close()

    async def _dial(self) -> Connection:
        if self.may_serve and not self._share.server:
            await self._serve()
        return await super()._dial()

    async def _serve(self) -> None:
        """Start the server, unless the address is another host's or already leads to a store."""
        infos = await resolve(self._address)
        backoff = Backoff()
        while True:
            self._check_open()
            try:
                if sockets := listen_as(self._address.host, infos, self._selection):
                    self._share.server = StoreServer._on(sockets, self._credentials, self._liveness_timeout)
                return
            except OSError as error:
                if await self._leads_to_store():
                    return
                if error.errno != errno.EADDRINUSE:
                    raise RendezvousError(
                        f"store={str(self)!r}: this rank cannot listen on that port: {reason_of(error)}"
                    ) from None
            if backoff.elapsed >= _HANDOVER:
                raise self._port_taken()
            await backoff.pause()

    async def _leads_to_store(self) -> bool:
        if store_holds(self._address.port):
            return True
        try:
            async with deadline(PROBE_TIMEOUT):  # The port may be forwarded to a store elsewhere.
                await handshake.probe(self._address, STORE_ID, self._credentials, self._liveness_timeout)
        except OSError:
            return store_holds(self._address.port)
        return True
