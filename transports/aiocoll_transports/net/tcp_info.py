"""What the kernel knows of a TCP connection: some fields of `struct tcp_info` in <linux/tcp.h>."""

import socket
import struct
from typing import NamedTuple

_LAYOUT = struct.Struct("=BxBB52xI60xQ16xII16xQ")
_CLOSE_WAIT = 8
_NEVER_MEASURED = 2**32 - 1


class TcpInfo(NamedTuple):
    peer_has_closed: bool
    unanswered: int
    """Retransmissions and probes since the last acknowledgement."""
    silence: float
    """Seconds since that acknowledgement."""
    bytes_acked: int
    bytes_unsent: int
    round_trip: float
    """The shortest of late, in seconds, so without the time spent in queues."""
    busy_time: float
    """Seconds in all with bytes to send or to be acknowledged."""


def read(sock: socket.socket) -> TcpInfo:
    """A kernel that has fewer fields gives zeros for the rest."""
    raw = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAYOUT.size).ljust(_LAYOUT.size, b"\0")
    state, retransmits, probes, last_ack_ms, acked, unsent, min_rtt_us, busy_us = _LAYOUT.unpack(raw)
    silence, round_trip = last_ack_ms / 1e3, min_rtt_us % _NEVER_MEASURED / 1e6
    return TcpInfo(
        state == _CLOSE_WAIT, retransmits + probes, silence, acked, unsent, round_trip, busy_us / 1e6
    )
