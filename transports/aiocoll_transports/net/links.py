"""The links that sockets are turned into, named in one place."""

from aiocoll_transports.protocol.wire.stripes import StripedLink
from aiocoll_transports.shm.link import ShmLink
from aiocoll_transports.tcp.link import TcpLink

__all__ = ["ShmLink", "StripedLink", "TcpLink"]
