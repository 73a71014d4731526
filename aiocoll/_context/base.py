"""What each family of a context's calls needs of it."""

from collections.abc import Callable
from typing import Any

from aiocoll._engine.executor import Executor
from aiocoll._engine.operation import Operation
from aiocoll_transports.protocol.communicator import Communicator


class Base:
    _comm: Communicator
    _executor: Executor
    _collective: Callable[..., Operation[Any]]
    _message: Callable[..., Operation[Any]]

    @property
    def rank(self) -> int:
        """This process's number in the group, from 0 to `size - 1`."""
        return self._comm.rank

    @property
    def size(self) -> int:
        """How many ranks the group has."""
        return self._comm.size
