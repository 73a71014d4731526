from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar, final

from aiocoll._engine.group import Devices
from aiocoll_transports.devices.span import Pool, Reducer
from aiocoll_transports.protocol.scope import Scope

_T_co = TypeVar("_T_co", covariant=True)

@final
class Operation(Coroutine[Any, Any, _T_co]):
    def done(self) -> bool: ...
    def cancel(self) -> bool: ...
    def __await__(self) -> Generator[Any, None, _T_co]: ...
    def send(self, value: Any, /) -> Any: ...
    def throw(self, kind: Any, value: Any = None, traceback: Any = None, /) -> Any: ...
    def close(self) -> None: ...

@final
class Plan:
    def __init__(
        self,
        signature: str,
        body: Callable[..., Coroutine[Any, Any, Any]],
        *args: object,
        reducer: Reducer | None = None,
        result: object = None,
        discard: Callable[[], None] | None = None,
        routine: Callable[..., Coroutine[Any, Any, None]] | None = None,
    ) -> None: ...

@final
class Starter:
    def __init__(
        self, scope: Scope, pool: Pool, devices: Devices, rank: int, hosts: tuple[int, ...], chunk_size: int
    ) -> None: ...
    def check_usable(self) -> None: ...
    def before_next_call(self, duty: Callable[[], None]) -> None: ...
    def start(self, tag: bytes, timeout: float | None, plan: Plan) -> Operation[Any]: ...
