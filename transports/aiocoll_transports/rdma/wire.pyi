import socket

from aiocoll_transports.protocol.wire.link import HostedLink
from aiocoll_transports.rdma.rail import Rail

class Wire(HostedLink):
    def __init__(self, rails: list[Rail], side: socket.socket) -> None: ...
    @property
    def rails(self) -> list[Rail]: ...
