import asyncio
from typing import NamedTuple, final

from aiocoll_transports.rdma.memory import Memory, Window
from aiocoll_transports.rdma.targets import Targets
from aiocoll_transports.rdma.wire import Wire

REVOKE_PATIENCE: float

class Counters(NamedTuple):
    work_requests: int
    bytes_copied: int
    bytes_written: int
    bytes_landed: int
    bytes_staged: int

@final
class RdmaLink(Wire):
    @property
    def targets(self) -> Targets | None: ...
    def counters(self) -> Counters: ...
    def nearest_rail(self, pci_address: str) -> int: ...
    def share(self, memory: Memory) -> Window: ...
    def put(
        self, window: Window, offset: int, theirs: bytes, their_offset: int, nbytes: int, rail: int = 0
    ) -> asyncio.Future[None]: ...
