"""What ranks need of a store in order to meet."""

import abc
from typing import Protocol, runtime_checkable

from aiocoll_transports.errors import RendezvousError


@runtime_checkable
class Store(Protocol):
    """The methods that a key-value store of your own needs, to be passed to `connect`.

    Every rank must reach the same keys. Calls may overlap, and any of them may be cancelled.
    """

    async def set(self, key: str, value: bytes) -> None:
        """Set `key`, a str, to `value`, which is bytes."""

    async def get(self, key: str) -> bytes:
        """Return the value of `key`, waiting until it has one."""

    async def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        """Atomically set `key` to `value` if its value is `expected`, and return its value afterwards.

        None stands for a key that is not set.
        """

    async def delete(self, key: str) -> None:
        """Remove `key`. It is no error if it is not set."""


class Routed(abc.ABC):
    """The base of a store that knows the way to its server. `str` returns a URL with its host."""

    @abc.abstractmethod
    async def route(self) -> str | None:
        """The local address from which the store is reached, or None if it is not reached over IP."""


class StoreLostError(RendezvousError):
    """The connection broke during a call. The next call connects anew, perhaps to an empty store."""
