from collections.abc import Callable
from typing import Any, final

from aiocoll._engine.group import Devices
from aiocoll._engine.operation import Operation
from aiocoll._engine.plans import Invocation, Plan, Sized
from aiocoll_transports.devices.span import Span
from aiocoll_transports.protocol.communicator import Communicator

@final
class Executor:
    def __init__(
        self, comm: Communicator, devices: Devices, rank: int, hosts: tuple[int, ...], chunk_size: int
    ) -> None: ...
    def check_usable(self) -> None: ...
    def before_next_call(self, duty: Callable[[], None]) -> None: ...
    def prepare_stage(self, plan: Plan, src: Span, dst: Span, args: tuple[object, ...]) -> Sized: ...
    def start(self, tag: bytes, timeout: float | None, invocation: Invocation) -> Operation[Any]: ...
