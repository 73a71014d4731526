from socket import socket
from typing import final

from aiocoll_transports.protocol.wire.link import Link
from aiocoll_transports.shm.segment import Segment

SEGMENT_SIZE: int

@final
class ShmLink(Link):
    def __init__(self, socket: socket, segment: Segment) -> None: ...
