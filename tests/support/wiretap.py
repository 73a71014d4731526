"""A relay on loopback, through which this process makes its TCP connections while it is in place."""

import asyncio
import contextlib
import socket
from typing import NamedTuple
from unittest import mock

from aiocoll_transports.net import connection
from aiocoll_transports.net.sockets import TcpAddress, is_loopback, resolve
from aiocoll_transports.waiting import Tasks


class Recording(NamedTuple):
    """The address that was dialled, and what went one way on that connection."""

    address: TcpAddress
    data: bytearray


@contextlib.asynccontextmanager
async def wiretap():
    """Yields the list of recordings, which grows."""
    loop, tasks, recordings = asyncio.get_running_loop(), Tasks(), []

    async def forward(address, source, target):
        recordings.append(recording := Recording(address, bytearray()))
        with contextlib.suppress(OSError):
            while data := await loop.sock_recv(source, 1 << 16):
                recording.data.extend(data)
                await loop.sock_sendall(target, data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    async def relay(address, server, far):
        near = sockets.enter_context((await loop.sock_accept(server))[0])
        tasks.spawn(forward(address, near, far))
        tasks.spawn(forward(address, far, near))

    async def divert(address):
        if isinstance(address, TcpAddress):
            assert is_loopback(address.host)
            far = sockets.enter_context(socket.create_connection(address))
            server = sockets.enter_context(socket.create_server((address.host, 0)))
            for sock in far, server:
                sock.setblocking(False)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            tasks.spawn(relay(address, server, far))
            address = TcpAddress(*server.getsockname())
        return await resolve(address)

    with contextlib.ExitStack() as sockets, mock.patch.object(connection, "resolve", divert):
        try:
            yield recordings
        finally:
            tasks.cancel()
            await tasks.wait()
