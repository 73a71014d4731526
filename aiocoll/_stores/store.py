"""What ranks need of a store in order to meet."""

import abc
from typing import Protocol, runtime_checkable

from aiocoll_transports.errors import RendezvousError


@runtime_checkable
class Store(Protocol):
    """Keys and values that every rank can reach. Calls may overlap, and any of them may be cancelled."""

    async def set(self, key: str, value: bytes) -> None:
        """Make `key` hold `value`."""

    async def get(self, key: str) -> bytes:
        """What `key` holds. Waits until it holds something."""

    async def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        """In one step, set `key` only if it holds `expected`, and return what it holds afterwards.

        None stands for a key that holds nothing.
        """

    async def delete(self, key: str) -> None:
        """Make `key` hold nothing. It is no error if it already does."""


class Routed(abc.ABC):
    """The base of a store that knows the way to its server. `str` returns a URL with its host."""

    @abc.abstractmethod
    async def route(self) -> str | None:
        """The local address from which the store is reached, or None if it is not reached over IP."""


class StoreLostError(RendezvousError):
    """The connection broke during a call. The next call connects anew, perhaps to an empty store."""
