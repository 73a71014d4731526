"""What the stores that aiocoll does not serve itself have in common."""

import abc
import asyncio
import collections
import concurrent.futures
import contextlib
import math
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiocoll.rendezvous._wire import Request, Verb, check_request
from aiocoll_transports.errors import ClosedError, RendezvousError
from aiocoll_transports.net.sockets import TcpAddress, describe, local_address, new_socket, resolve
from aiocoll_transports.net.waiting import Backoff, DeadlineError, deadline, race

T = TypeVar("T")

_DIAL_TIMEOUT = 5.0
_DRAIN_TIMEOUT = 1.0


class Adapter(abc.ABC):
    """An `OwnedStore` over somebody else's service, with the limits of aiocoll's own store."""

    advice: str

    def __init__(self) -> None:
        self.patience = math.inf
        self.trouble: str | None = None
        self._closed = asyncio.Event()

    @abc.abstractmethod
    async def _perform(self, request: Request) -> bytes | None:
        """What the key holds afterwards. For a `get` this may wait, or give None to be asked again."""

    @abc.abstractmethod
    async def route(self) -> str | None: ...

    async def set(self, key: str, value: bytes) -> None:
        await self._call(Request(Verb.SET, key, value))

    async def get(self, key: str) -> bytes:
        backoff = Backoff()
        while (value := await self._call(Request(Verb.GET, key))) is None:
            await backoff.pause()
        return value

    async def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        return await self._call(Request(Verb.COMPARE_SET, key, value, expected))

    async def delete(self, key: str) -> None:
        await self._call(Request(Verb.DELETE, key))

    def hang_up(self) -> None:  # noqa: B027  (most hold no connection between calls)
        pass

    async def close(self) -> None:
        self._closed.set()

    async def _call(self, request: Request) -> bytes | None:
        check_request(request)
        if not self._closed.is_set():
            held = await race(self._perform(request), self._until_closed())
            if not self._closed.is_set():
                return held
        raise ClosedError(f"the connection to the store at {self} has been closed")

    async def _until_closed(self) -> None:
        await self._closed.wait()

    async def _reach(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` for as long as it raises OSError, as it does while the store is not up yet."""
        self.trouble = self.trouble or "it does not answer"
        backoff = Backoff()
        while True:
            try:
                result = await attempt()
            except OSError as error:
                self.trouble = describe(error)
            else:
                self.trouble = None
                return result
            if backoff.elapsed >= self.patience:
                raise RendezvousError(f"cannot reach the store at {self} ({self.trouble}); {self.advice}")
            await backoff.pause()


async def route_to(address: TcpAddress) -> str:
    """The local address of a connection to `address`. Raises OSError if there can be none."""
    failure = OSError(f"{address.host} has no address")
    for endpoint in await resolve(address):
        try:
            with new_socket(endpoint.family) as sock:
                async with deadline(_DIAL_TIMEOUT):
                    await asyncio.get_running_loop().sock_connect(sock, endpoint.sockaddr)
                return local_address(sock).host
        except OSError as error:
            failure = OSError(os.strerror(error.errno)) if error.errno else error
    raise failure


class Errands:
    """Runs blocking calls in order, so that a cancelled write cannot land after a later one.

    Its thread lives only while there is work. Unlike an executor's, it does not keep the interpreter
    from exiting when a file server or a library never answers.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: collections.deque[tuple[Callable[[], Any], concurrent.futures.Future[Any]]]
        self._queue = collections.deque()
        self._working = False

    async def run(self, errand: Callable[[], T]) -> T:
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        with self._lock:
            if not self._working:
                threading.Thread(target=self._work, name="aiocoll-store", daemon=True).start()
                self._working = True
            self._queue.append((errand, outcome))
        return await asyncio.wrap_future(outcome)

    async def drain(self) -> None:
        """Give what has been started a moment to end."""
        with contextlib.suppress(DeadlineError):
            async with deadline(_DRAIN_TIMEOUT):
                await self.run(lambda: None)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._working = False
                    return
                errand, outcome = self._queue.popleft()
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(errand())
                except Exception as error:
                    outcome.set_exception(error)
