from typing import final

from aiocoll_transports.shm.mapping import Mapping

def process_heap() -> Heap: ...

@final
class Heap:
    @property
    def mapping(self) -> Mapping | None: ...
    def fileno(self) -> int: ...
    def allocate(self, nbytes: int) -> Block | None: ...

@final
class Block:
    @property
    def address(self) -> int: ...
