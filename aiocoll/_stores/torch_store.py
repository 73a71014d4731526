"""A `Store` over one of torch's, whose calls all block."""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from aiocoll._stores.serial_executor import SerialExecutor
from aiocoll._stores.store import Routed
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net.sockets import TcpAddress, local_address, resolve
from aiocoll_transports.waiting import Backoff

_T = TypeVar("_T")

# To torch an empty value means a missing key, so every value gets a prefix, and none can equal the probe.
_PREFIX, _PROBE = b"=", b"?"


class TorchStore(Routed):
    """Wraps any `torch.distributed.Store`. It never waits in there, which would hold up its other users."""

    def __init__(self, store: Any, check: Callable[[], None] | None = None) -> None:
        """`check` is called while a key is waited for, and raises if the wait has become pointless."""
        self._store, self._check = store, check
        self._executor = SerialExecutor()

    async def set(self, key: str, value: bytes) -> None:
        await self._call(self._store.set, key, _PREFIX + value)

    async def get(self, key: str) -> bytes:
        backoff = Backoff()
        while (value := await self._peek(key)) is None:
            if self._check is not None:
                self._check()
            await backoff.pause()
        return value

    async def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        if expected == value:
            return await self._peek(key)
        return await self._swap(key, b"" if expected is None else _PREFIX + expected, _PREFIX + value)

    async def delete(self, key: str) -> None:
        await self._call(self._store.delete_key, key)

    async def route(self) -> str | None:
        """The local address from which a `TCPStore` is reached. Other stores have none."""
        if (address := self._address()) is None:
            return None
        failure = OSError(f"{address.host!r:.80} has no address")
        for endpoint in await resolve(address):
            try:
                with socket.socket(endpoint.family, socket.SOCK_DGRAM) as sock:
                    sock.connect(endpoint.sockaddr)  # picks a route, and sends nothing
                    return local_address(sock).host
            except OSError as error:
                failure = error
        raise failure

    def release(self) -> None:
        """Let go of torch's store, whose server holds its port while referred to."""
        self._store = self._check = None

    def __str__(self) -> str:
        return f"torch://{self._address() or ''}"

    def _address(self) -> TcpAddress | None:
        store = self._store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return TcpAddress(store.host, store.port) if hasattr(store, "host") else None

    async def _peek(self, key: str) -> bytes | None:
        return await self._swap(key, _PROBE, _PROBE)

    async def _swap(self, key: str, expected: bytes, value: bytes) -> bytes | None:
        held: bytes = await self._call(self._store.compare_set, key, expected, value)
        # For a missing key torch answers with `expected`, which a key that held it would hold no longer.
        return None if held == expected else held.removeprefix(_PREFIX)

    async def _call(self, method: Callable[..., _T], *args: object) -> _T:
        try:
            return await self._executor.run(partial(method, *args))
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise RendezvousError(f"torch's store failed: {reason}") from error
