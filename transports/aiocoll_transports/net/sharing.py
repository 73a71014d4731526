"""The talk over a Unix socket in which two members come to share memory.

    dialler                               acceptor
                                       <- its segment
    its segment, and the link's rings ->

Each has mapped all that it needs before the verdict, so a shortage leaves no half-made link.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING

from aiocoll_transports.net import links
from aiocoll_transports.net.connection import Connection
from aiocoll_transports.net.sockets import EXHAUSTED
from aiocoll_transports.shm.segment import PeerSegment, Rings, Segment

if TYPE_CHECKING:
    from aiocoll_transports.protocol.wire.link import Link

_CREDENTIALS = struct.Struct("iII")
_SHARED, _NO_SEGMENT, _EXHAUSTED = b"M", b"S", b"X"


class Sharing:
    """Both sides return what makes the link, and leave the rest to `undo`. They raise OSError."""

    def __init__(self, member: int, single_copy: bool) -> None:
        self._new_segment = partial(Segment, member, single_copy)
        self._segment: Segment | None = None

    def close(self) -> None:
        if self._segment is not None:
            self._segment.close()

    async def dial(
        self, connection: Connection, member: int, undo: contextlib.ExitStack
    ) -> Callable[[], "Link"]:
        own = self._own_segment()
        async with _receive(connection, 2) as descriptors:
            peer = PeerSegment.open(member, _pid_of(connection), descriptors)
        undo.callback(peer.close)
        fd = Rings.create_file()
        try:
            rings = Rings.open(fd, created_here=True)
            undo.callback(rings.close)
            await connection.write_descriptors(_SHARED, [*own.descriptors, fd])
        finally:
            os.close(fd)
        async with _receive(connection, 0):
            return lambda: links.ShmLink(connection.sock, rings, own.cells, peer)

    async def answer(
        self, connection: Connection, member: int, undo: contextlib.ExitStack
    ) -> Callable[[], "Link"]:
        try:
            own = self._own_segment()
            await connection.write_descriptors(_SHARED, own.descriptors)
            async with _receive(connection, 3) as descriptors:
                peer = PeerSegment.open(member, _pid_of(connection), descriptors[:2])
                undo.callback(peer.close)
                rings = Rings.open(descriptors[2], created_here=False)
                undo.callback(rings.close)
        except OSError as error:
            with contextlib.suppress(OSError):
                connection.write_now(_EXHAUSTED if error.errno in EXHAUSTED else _NO_SEGMENT)
            raise
        connection.write_now(_SHARED)
        return lambda: links.ShmLink(connection.sock, rings, own.cells, peer)

    def _own_segment(self) -> Segment:
        self._segment = self._segment or self._new_segment()
        return self._segment


@contextlib.asynccontextmanager
async def _receive(connection: Connection, count: int) -> AsyncIterator[list[int]]:
    word, descriptors = await connection.read_descriptors(count)
    try:
        if word == _EXHAUSTED:
            raise OSError(errno.ENOMEM, "it is out of descriptors or memory")
        if word != _SHARED:
            raise OSError("it cannot share memory")
        if len(descriptors) < count:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        yield descriptors
    finally:
        for fd in descriptors:
            os.close(fd)


def _pid_of(connection: Connection) -> int:
    credentials = connection.sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[0])
