"""What the clients of all kinds of store have in common: limits, retries and closing."""

import abc
import asyncio
import math
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiocoll._stores.store import Routed
from aiocoll._stores.wire import StoreRequest, Verb, check_request
from aiocoll_transports.errors import ClosedError, RendezvousError
from aiocoll_transports.net.sockets import TcpAddress, local_address, new_socket, reason_of, resolve
from aiocoll_transports.waiting import Backoff, deadline, race

T = TypeVar("T")

_DIAL_TIMEOUT = 5.0


class StoreClient(Routed):
    """A store that was opened from a URL. `str` returns that URL, with no password in it."""

    advice: str
    """What to check if it is never reached."""

    def __init__(self) -> None:
        self.patience = math.inf
        """Seconds for which a call keeps trying to reach the store."""
        self.trouble: str | None = None
        """Why the store has not been reached, while it has not."""
        self._closed = asyncio.Event()

    @abc.abstractmethod
    async def _perform(self, request: StoreRequest) -> bytes | None:
        """What the key holds afterwards. For a `get` this may wait, or give None to be asked again."""

    async def set(self, key: str, value: bytes) -> None:
        await self._call(StoreRequest(Verb.SET, key, value))

    async def get(self, key: str) -> bytes:
        backoff = Backoff()
        while (value := await self._call(StoreRequest(Verb.GET, key))) is None:
            await backoff.pause()
        return value

    async def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        return await self._call(StoreRequest(Verb.COMPARE_SET, key, value, expected))

    async def delete(self, key: str) -> None:
        await self._call(StoreRequest(Verb.DELETE, key))

    def hang_up(self) -> None:
        """Close the connections that are not in use, if it keeps any. The next call makes a new one."""

    async def close(self) -> None:
        self._closed.set()

    async def _call(self, request: StoreRequest) -> bytes | None:
        check_request(request)
        self._check_open()
        held = await race(self._perform(request), self._until_closed())
        self._check_open()
        return held

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ClosedError(f"the connection to the store at {self} has been closed")

    async def _until_closed(self) -> None:
        await self._closed.wait()

    async def _reach(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` for as long as it raises OSError, as it does while the store is not up yet."""
        self.trouble = self.trouble or "it does not answer"
        backoff = Backoff()
        while True:
            self._check_open()
            try:
                result = await attempt()
            except OSError as error:
                self.trouble = reason_of(error)
            else:
                self.trouble = None
                return result
            if backoff.elapsed >= self.patience:
                raise RendezvousError(f"cannot reach the store at {self} ({self.trouble}); {self.advice}")
            await backoff.pause()


async def route_to(address: TcpAddress) -> str:
    """The local address of a connection to `address`. Raises OSError if there can be none."""
    failure = OSError(f"{address.host} has no address")
    for info in await resolve(address):
        try:
            with new_socket(info.family) as sock:
                async with deadline(_DIAL_TIMEOUT):
                    await asyncio.get_running_loop().sock_connect(sock, info.sockaddr)
                return local_address(sock).host
        except OSError as error:
            failure = OSError(os.strerror(error.errno)) if error.errno else error
    raise failure
