from asyncio import AbstractEventLoop
from collections.abc import Generator
from typing import Any

def reactor_for(loop: AbstractEventLoop) -> Reactor: ...

class Reactor:
    slice_ns: int
    spin_ns: int
    crowded: bool
    @property
    def loop(self) -> AbstractEventLoop: ...
    def pace(self, *, shares_loop: bool, crowded: bool) -> None: ...
    def renew_slice(self) -> None: ...

class Waitable:
    def __await__(self) -> Generator[Any]: ...
