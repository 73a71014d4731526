"""Awaitable messages over a raw non-blocking socket.

asyncio's streams read ahead and keep their socket. A connection never reads a byte that was not asked
for, so its socket can be handed to a link in the middle of a conversation.
"""

import array
import asyncio
import contextlib
import errno
import os
import select
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Self, TypeVar

from aiocoll_transports.fork import close_in_children
from aiocoll_transports.net.sockets import Address, AddressInfo, address_info, new_socket, resolve, tune
from aiocoll_transports.waiting import Backoff, DeadlineError, deadline

T = TypeVar("T")

_LENGTH = struct.Struct("!I")


class ProtocolError(OSError):
    """The other end sent something that aiocoll does not."""


class Connection:
    """One task may read while another writes. ConnectionError means that the other end has gone."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._fd = sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._inbox = bytearray()
        self._waiters: dict[int, asyncio.Future[None]] = {}
        self._open = True

    @classmethod
    async def connect(cls, address: Address, liveness_timeout: float, source: str | None = None) -> Self:
        """Connect to the first of the addresses behind `address` that answers within the timeout."""
        failures = []
        for info in await resolve(address):
            try:
                return await cls._connect(info, liveness_timeout, source)
            except OSError as error:
                failures.append(error)
        raise failures[0]

    @classmethod
    async def _connect(cls, info: AddressInfo, liveness_timeout: float, source: str | None) -> Self:
        connection = cls(sock := new_socket(info.family))
        try:
            if source:
                sock.bind(address_info(source).sockaddr)
            backoff = Backoff()
            while (code := sock.connect_ex(info.sockaddr)) == errno.EAGAIN:
                await backoff.pause()  # A Unix listener whose backlog is full: alive, but busy.
            if code == errno.EINPROGRESS:
                await connection._wait_connected(liveness_timeout)
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if not code and sock.getsockname() == info.sockaddr:
                # TCP lets a socket that dials a free local port meet itself. Reset, to free the port.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                code = errno.ECONNREFUSED
            if code:
                raise OSError(code, os.strerror(code))
            tune(sock, liveness_timeout)
        except BaseException:
            connection.close()
            raise
        return connection

    async def _wait_connected(self, timeout: float) -> None:
        if self._is_ready(select.POLLOUT):
            return
        try:
            async with deadline(timeout):
                await self._wait(select.POLLOUT)
        except DeadlineError as error:
            if not self._is_ready(select.POLLOUT):
                raise TimeoutError(errno.ETIMEDOUT, str(error)) from None

    async def read(self, limit: int) -> bytes:
        """The next message, of at most `limit` bytes. Cancelling loses nothing."""
        await self._fill(_LENGTH.size)
        (length,) = _LENGTH.unpack_from(self._inbox)
        if length > limit:
            raise ProtocolError(f"a message of {length} bytes is past the limit of {limit}")
        return (await self.read_raw(_LENGTH.size + length))[_LENGTH.size :]

    async def read_raw(self, count: int) -> bytes:
        await self._fill(count)
        data = bytes(self._inbox)
        self._inbox.clear()
        return data

    async def write(self, message: bytes) -> None:
        """Hand a message to the kernel. After a cancellation the connection is only good for closing."""
        await self.write_raw(_LENGTH.pack(len(message)) + message)

    async def write_raw(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[await self._attempt(select.POLLOUT, self.sock.send, rest) :]

    def write_now(self, data: bytes) -> None:
        """Send a few raw bytes without yielding, at a point where the send buffer must be empty."""
        if self.sock.send(data) != len(data):
            raise BlockingIOError(errno.EAGAIN, "the send buffer is full")

    async def write_descriptors(self, word: bytes, descriptors: list[int]) -> None:
        """Send one byte, and descriptors with it."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        backoff = Backoff()
        while True:
            try:
                await self._attempt(select.POLLOUT, self.sock.sendmsg, [word], rights)
                return
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
            await backoff.pause()  # All of a user's processes share one allowance for descriptors in flight.

    async def read_descriptors(self, most: int) -> tuple[bytes, list[int]]:
        """One byte, and descriptors that the caller must close: those that the kernel had room for."""
        descriptors = array.array("i")
        room = socket.CMSG_LEN(most * descriptors.itemsize)
        word, rights, _, _ = await self._attempt(
            select.POLLIN, self.sock.recvmsg, 1, room, socket.MSG_CMSG_CLOEXEC
        )
        if not word:
            raise _hung_up()
        for _, kind, payload in rights:
            if kind == socket.SCM_RIGHTS:
                descriptors.frombytes(payload)
        return word, descriptors.tolist()

    async def start_tls(self, context: ssl.SSLContext, *, server_side: bool) -> None:
        try:
            self.sock.getpeername()  # wrap_socket leaks a socket that has been reset.
        except OSError:
            raise _hung_up() from None
        secure = context.wrap_socket(self.sock, server_side=server_side, do_handshake_on_connect=False)
        self.sock = close_in_children(secure)
        await self._attempt(select.POLLIN, secure.do_handshake)

    def drop_tls(self) -> None:
        """Go on with the bare socket, without telling the other end."""
        if isinstance(self.sock, ssl.SSLSocket):
            self.sock = close_in_children(socket.socket(fileno=self.sock.detach()))
            self.sock.setblocking(False)

    def has_news(self) -> bool:
        """Whether anything has arrived. Where the other end should be silent, that is its hanging up."""
        return not self._open or self._is_ready(select.POLLIN)

    async def wait_for_news(self) -> None:
        while not self.has_news():
            await self._wait(select.POLLIN)

    def detach(self) -> socket.socket:
        """Give up the socket. Tasks that wait on the connection find it closed."""
        self._open = False
        for event in list(self._waiters):
            self._wake(event)
        return self.sock

    def close(self) -> None:
        if self._open:
            self.detach().close()

    async def _fill(self, count: int) -> None:
        while (missing := count - len(self._inbox)) > 0:
            data = await self._attempt(select.POLLIN, self.sock.recv, min(missing, 1 << 16))
            if not data:
                raise _hung_up()
            self._inbox += data

    async def _attempt(self, event: int, call: Callable[..., T], *args: object) -> T:
        while self._open:
            try:
                return call(*args)
            except BlockingIOError:
                awaited = event
            except ssl.SSLWantReadError:
                awaited = select.POLLIN
            except ssl.SSLWantWriteError:
                awaited = select.POLLOUT
            except (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError):
                break
            await self._wait(awaited)
        raise _hung_up()

    def _is_ready(self, event: int) -> bool:
        poller = select.poll()
        poller.register(self._fd, event)
        return bool(poller.poll(0))

    async def _wait(self, event: int) -> None:
        watch = self._loop.add_reader if event == select.POLLIN else self._loop.add_writer
        watch(self._fd, self._wake, event)
        waiter = self._waiters[event] = self._loop.create_future()
        try:
            await waiter
        finally:
            if self._waiters.get(event) is waiter:
                self._wake(event)

    def _wake(self, event: int) -> None:
        # Unregisters at once: by the time the waiter runs, the descriptor may be closed or somebody else's.
        if waiter := self._waiters.pop(event, None):
            (self._loop.remove_reader if event == select.POLLIN else self._loop.remove_writer)(self._fd)
            with contextlib.suppress(asyncio.InvalidStateError):
                waiter.set_result(None)


def _hung_up() -> ConnectionResetError:
    return ConnectionResetError(errno.ECONNRESET, "the connection was closed")
