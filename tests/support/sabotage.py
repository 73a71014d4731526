"""Network faults that a process can bring on its own TCP sockets, with no namespace and no privilege."""

import contextlib
import ctypes
import socket
import struct
import weakref
from unittest import mock

from aiocoll_transports.net import connection, links, sockets

_SO_ATTACH_FILTER = 26
_DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))  # return 0
_libc = ctypes.CDLL(None)


def reset(sock):
    """Connecting to no address aborts a connection: both ends see it reset, and unread bytes are lost."""
    nowhere = struct.pack("H14x", socket.AF_UNSPEC)
    with contextlib.suppress(OSError), socket.fromfd(sock.fileno(), sock.family, sock.type) as copy:
        _libc.connect(copy.fileno(), nowhere, len(nowhere))


def _deafen(sock):
    if sock.family != socket.AF_UNIX:
        with contextlib.suppress(OSError):
            program = struct.pack("HP", 1, ctypes.addressof(_DROP_ALL))
            sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


class Saboteur:
    """While it is entered, it learns of the sockets that aiocoll makes in this process."""

    def __init__(self):
        self.sockets, self.of_links = weakref.WeakSet(), []
        self._is_deaf = False
        self._patches = contextlib.ExitStack()

    def __enter__(self):
        new_socket, new_link = sockets.new_socket, links.TcpLink

        def learn(sock):
            self.sockets.add(sock)
            if self._is_deaf:
                _deafen(sock)
            return sock

        def link(data, side):
            self.of_links += [learn(sock) for sock in (data, side) if sock]
            return new_link(data, side)

        for module in sockets, connection:
            self._patches.enter_context(
                mock.patch.object(module, "new_socket", lambda family: learn(new_socket(family)))
            )
        self._patches.enter_context(mock.patch.object(links, "TcpLink", link))
        return self

    def __exit__(self, *_):
        self._patches.close()

    def reset(self, count, rng):
        """Reset up to `count` of the connections of links, data and side alike."""
        self.of_links = [sock for sock in self.of_links if sock.fileno() >= 0]
        for sock in rng.sample(self.of_links, min(count, len(self.of_links))):
            reset(sock)

    def stop_hearing(self):
        """From now on the kernel drops every packet that comes for this process."""
        self._is_deaf = True
        for sock in list(self.sockets):
            _deafen(sock)
