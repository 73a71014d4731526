from collections.abc import Awaitable, Callable, Sequence
from typing import final

from aiocoll._collectives.planner import Planner
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._selection import Algorithm

@final
class HeadRound:
    def __init__(
        self,
        planner: Planner,
        collective: str,
        algorithm: object,
        body: Callable[[Algorithm, Group, Span, Span], Awaitable[None]],
        sent: int,
        room: int = 0,
    ) -> None: ...
    @property
    def room(self) -> int: ...
    def new(self, lengths: Sequence[int], payload: bytes = b"") -> Heads: ...

@final
class Heads:
    def exchange(self, group: Group) -> Awaitable[None]: ...
    def lengths(self, limit: int, unit: str) -> tuple[int, ...]: ...
    def payloads(self) -> list[bytes] | None: ...

def check_length(length: int, limit: int, unit: str) -> int: ...
