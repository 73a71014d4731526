from socket import socket

from aiocoll_transports.protocol.wire.link import Link

class TcpLink(Link):
    def __init__(self, data: socket, side: socket) -> None: ...
