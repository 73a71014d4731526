"""The TCP connections of one link, and what the kernel's counters say of them.

Each path has an idle *side* connection, on which the kernel gives up a silent host, and one or more
*streams*. A stream has no such timeout, for it would also run while a busy peer's window is full. But that
peer's kernel answers the probes of its window. So a stream that gets no answers, while its side connection
does, has been forgotten by a firewall or a NAT.
"""

import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aiocoll_transports.net import links, tcp_info
from aiocoll_transports.net.addresses import Path
from aiocoll_transports.net.connection import Connection
from aiocoll_transports.net.sockets import stop_timeout
from aiocoll_transports.protocol.wire.link import Link
from aiocoll_transports.protocol.wire.stripes import LANE_LIMIT

STRIPE_SIZE = 64 * 1024
# A stream is not taken for forgotten before so many retransmissions or probes in a row have been lost.
LEAST_UNANSWERED = 4
# A link is saturated if between two looks it has carried this much, and the kernel holds this much more.
SATURATING_BYTES = 64 * 1024


class Load(NamedTuple):
    """Of a link, between two looks."""

    nbytes: int
    busy_time: float
    in_flight: float
    """Bytes: the rate times the round trip."""
    is_saturated: bool


@dataclass
class _Stream:
    data: socket.socket
    side: socket.socket
    unanswered_while_reachable: int | None = None
    """The count at which the side connection was first seen to have had an answer that this one had not."""
    is_suspect: bool = False
    bytes_acked: int = 0
    busy_time: float = 0.0


class Flows:
    """`connections` are a side connection and a stream for each of `paths`. `link` takes them over."""

    def __init__(self, connections: Sequence[Connection], paths: Sequence[Path], ticket: int) -> None:
        self.paths, self.ticket = paths, ticket
        self.wanted_streams = 1
        self._streams: list[_Stream] = []
        for side, data in zip(connections[::2], connections[1::2], strict=True):
            side.drop_tls()  # It has proved itself and will carry nothing.
            stop_timeout(data.sock)
            self._streams.append(_Stream(data.sock, side.sock))
        lanes = [links.TcpLink(stream.data, stream.side) for stream in self._streams]
        speeds = [path.speed for path in paths]
        self.link = links.StripedLink(lanes, speeds, STRIPE_SIZE if len(paths) > 1 else None)
        for connection in connections:
            connection.detach()

    @property
    def streams(self) -> int:
        """On each path."""
        return len(self._streams) // len(self.paths)

    @property
    def most_streams(self) -> int:
        return LANE_LIMIT // len(self.paths)

    @property
    def round_trip(self) -> float:
        return max(tcp_info.read(stream.data).round_trip for stream in self._streams[: len(self.paths)])

    def add(self, connections: Sequence[Connection]) -> None:
        """Take further streams, which go over the paths in turn."""
        lanes: list[Link] = []
        speeds = []
        for index, data in enumerate(connections):
            stop_timeout(data.sock)
            self._streams.append(_Stream(data.sock, self._streams[index % len(self.paths)].side))
            lanes.append(links.TcpLink(data.detach(), None))
            speeds.append(self.paths[index % len(self.paths)].speed)
        self.link.widen(lanes, speeds)

    def look(self, elapsed: float) -> Load | None:
        """The load since the last look, or None if there was none. Ends the link if a stream is forgotten."""
        infos = [tcp_info.read(stream.data) for stream in self._streams]
        if any(_is_forgotten(stream, info) for stream, info in zip(self._streams, infos, strict=True)):
            self.link.end("the network stopped carrying its connection")
            return None
        carried, busy_time = 0, 0.0
        for stream, info in zip(self._streams, infos, strict=True):
            carried += info.bytes_acked - stream.bytes_acked
            busy_time = max(busy_time, info.busy_time - stream.busy_time)
            stream.bytes_acked, stream.busy_time = info.bytes_acked, info.busy_time
        if carried < SATURATING_BYTES:
            return None
        in_flight = carried / elapsed * max(info.round_trip for info in infos)
        is_saturated = sum(info.bytes_unsent for info in infos) >= SATURATING_BYTES
        return Load(carried, busy_time or elapsed, in_flight, is_saturated)

    def send_over(self, streams: int) -> None:
        """Use so many streams of each path, as far as there are so many."""
        self.wanted_streams = min(streams, self.most_streams)
        self.link.send_over(self.wanted_streams * len(self.paths))

    def abort(self) -> float:
        """Reset the connections, which tells the peer that this end has not closed but will dial again.

        Returns for how long the peer's host has been silent: for ever, if its process has closed its end.
        """
        sides = [tcp_info.read(stream.side) for stream in self._streams]
        for stream in self._streams:
            for sock in stream.data, stream.side:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.link.close()
        return max(float("inf") if side.peer_has_closed else side.silence for side in sides)


def _is_forgotten(stream: _Stream, info: tcp_info.TcpInfo) -> bool:
    """After a partition the side connection may recover first, so a later attempt must have failed too."""
    side = tcp_info.read(stream.side) if info.unanswered else None
    if side is None or side.unanswered > 1 or side.silence >= info.silence:
        stream.unanswered_while_reachable, stream.is_suspect = None, False
        return False
    if stream.is_suspect:  # that attempt has had the time between two looks to be answered
        return True
    first = stream.unanswered_while_reachable = stream.unanswered_while_reachable or info.unanswered
    stream.is_suspect = info.unanswered > first and info.unanswered >= LEAST_UNANSWERED
    return False
