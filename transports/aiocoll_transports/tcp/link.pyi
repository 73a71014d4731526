from socket import socket
from typing import final

from aiocoll_transports.protocol.wire.link import Link

@final
class TcpLink(Link):
    def __init__(self, data: socket, side: socket | None) -> None: ...
