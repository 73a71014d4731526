from socket import socket
from typing import final

from aiocoll_transports.protocol.wire.link import Link
from aiocoll_transports.shm.heap import Heap
from aiocoll_transports.shm.mapping import Mapping
from aiocoll_transports.shm.segment import PeerSegment, Rings

RINGS_SIZE: int
CELLS_SIZE: int

@final
class Cells:
    def __init__(self, memory: Mapping, heap: Heap, member: int, single_copy: bool) -> None: ...

@final
class ShmLink(Link):
    def __init__(self, socket: socket, rings: Rings, cells: Cells, peer: PeerSegment) -> None: ...
