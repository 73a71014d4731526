from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, final

from aiocoll._engine.group import Group
from aiocoll_transports.devices.span import Span
from aiocoll_transports.protocol.matching.call import Receive

def offer(
    group: Group, peer: int, nbytes: int, serve: Callable[[object, object], None]
) -> Awaitable[None]: ...

class End:
    @property
    def group(self) -> Group: ...
    def run(self, coroutine: Coroutine[Any, Any, None]) -> Awaitable[None]: ...

@final
class Server(End):
    def __init__(self, group: Group, offer: object, request: object) -> None: ...

@final
class Fetcher(End):
    def __init__(self, group: Group, claimed: Receive) -> None: ...
    def thank(self, read_back: Callable[[], Span | None]) -> Awaitable[None]: ...
