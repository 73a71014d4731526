from collections.abc import Callable
from typing import Any, final

from aiocoll._collectives.planner import Planner
from aiocoll._engine.operation import Operation
from aiocoll._engine.plans import Invocation

@final
class Guard:
    def __init__(
        self,
        method: Callable[..., Any],
        refused: Callable[[Any, tuple[Any, ...], dict[str, Any], BaseException], None],
    ) -> None: ...

@final
class Dispatcher:
    def __init__(self, planner: Planner, space: bytes) -> None: ...
    def start(
        self,
        plan_call: Callable[..., Invocation],
        tag: object,
        timeout: object,
        *args: object,
        stream: object = None,
    ) -> Operation[Any]: ...
