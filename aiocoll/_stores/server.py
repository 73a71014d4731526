"""The TCP store's server."""

import contextlib
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any, Self

from aiocoll import _settings
from aiocoll._opening import Opening
from aiocoll._settings import readers
from aiocoll._stores import wire
from aiocoll._stores.table import Table
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.fork import close_in_children
from aiocoll_transports.net.bind_address import listen_as
from aiocoll_transports.net.connection import Connection
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.handshake import DiallerHello, Purpose
from aiocoll_transports.net.listener import Listener
from aiocoll_transports.net.sockets import (
    TcpAddress,
    UnixAddress,
    is_loopback,
    local_address,
    reason_of,
    resolve,
)
from aiocoll_transports.waiting import race


class StoreServer:
    """A running store, from `serve_store`. Pass its `url` to `connect` on every rank."""

    _address: TcpAddress
    _table: Table
    _listener: Listener
    _mark: contextlib.ExitStack

    def __init__(self) -> None:
        raise TypeError("a StoreServer comes from aiocoll.serve_store()")

    @classmethod
    def _on(cls, sockets: Sequence[socket.socket], credentials: Credentials, liveness_timeout: float) -> Self:
        self = cls.__new__(cls)
        # Where the name that was given misleads, the addresses that others can reach come later.
        self._address = min(map(local_address, sockets), key=lambda address: is_loopback(address.host))
        self._table = Table()
        self._listener = Listener(sockets, wire.STORE_ID, credentials, liveness_timeout, self._serve)
        self._mark = contextlib.ExitStack()
        with contextlib.suppress(OSError):
            self._mark.enter_context(_mark_socket()).bind(_mark_of(self.port))
        return self

    @property
    def url(self) -> str:
        """The store's URL, with its host and port."""
        return f"tcp://{self._address}"

    @property
    def port(self) -> int:
        """The port on which the store listens."""
        return self._address.port

    async def close(self) -> None:
        """Stop serving and forget every key. Groups that have already formed are not affected."""
        self._listener.close()
        self._mark.close()
        await self._listener.wait_closed()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<StoreServer {self.url}>"

    async def _serve(self, connection: Connection, hello: DiallerHello) -> None:
        while hello.purpose == Purpose.STORE:
            request = wire.parse_request(await connection.read(wire.MAX_REQUEST))
            reply = self._table.apply(request)
            if reply is None:
                reply = await race(self._table.wait_for(request.key), connection.wait_for_news())
            if reply is None:
                return
            await connection.write(wire.encode(reply))


def serve_store(
    host: str = "127.0.0.1",
    port: int = 0,
    token: str | bytes | None = None,
    *,
    tls: Mapping[str, str | os.PathLike[str]] | str | None = None,
) -> Opening[StoreServer]:
    """Start a store at which ranks can meet, and return its `StoreServer`. Await it, or use `async with`.

    It listens on `host` and `port`, where 0 means any free port, and raises `RendezvousError` if it cannot.
    `token` and `tls` are as for `connect`, and default to `AIOCOLL_TOKEN` and `AIOCOLL_TLS`.

    The store takes keys of up to 4 KiB and values of up to 1 MiB, 256 MiB in all. Up to 65,536 calls of
    `Store.get` may wait at once.
    """
    if not isinstance(host, str):
        raise TypeError(f"host={host!r:.80} must be a str, such as '127.0.0.1'")
    name = host.strip().removeprefix("[").removesuffix("]")
    if not name or not name.isprintable():
        raise ValueError(f"host={host!r:.80} is no address; give one of this host's, or '0.0.0.0' for all")
    port = readers.integer(0, 65535)(port, "port")
    environ = {variable: os.environ.get(variable, "") for variable in ("AIOCOLL_TOKEN", "AIOCOLL_TLS")}
    settings = _settings.resolve(token=token, options={"tls": tls}, environ=environ)
    return serve_with(settings, name, port)


def serve_with(settings: _settings.Settings, host: str = "127.0.0.1", port: int = 0) -> Opening[StoreServer]:
    """A store for ranks that have these settings, whatever the environment says."""
    credentials = Credentials(settings.token, settings.tls)
    return Opening(_start(TcpAddress(host, port), credentials, settings.liveness_timeout))


async def _start(address: TcpAddress, credentials: Credentials, liveness_timeout: float) -> StoreServer:
    fix = "give an address of this host"
    try:
        if sockets := listen_as(address.host, await resolve(address)):
            return StoreServer._on(sockets, credentials, liveness_timeout)
        reason = "that address is not on this host"
    except OSError as error:
        reason = reason_of(error)
        if not isinstance(error, socket.gaierror):
            fix = "choose another port, or port=0 for any free one"
    raise RendezvousError(f"cannot serve a store on {address}: {reason}; {fix}")


def store_holds(port: int) -> bool:
    """Whether a store on this host has `port`, even one whose loop is too busy to say so.

    Each store binds a Unix name made from its port, and the kernel answers for that.
    """
    try:
        with _mark_socket() as sock:
            sock.connect(_mark_of(port))
    except OSError:
        return False
    return True


def _mark_socket() -> socket.socket:
    return close_in_children(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))


def _mark_of(port: int) -> Any:
    return UnixAddress(f"aiocoll-store-{port}").info.sockaddr
