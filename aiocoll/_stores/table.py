"""The contents of a TCP store, and who waits for which key. No I/O."""

import asyncio

from aiocoll._stores import wire
from aiocoll._stores.wire import Status, StoreReply, StoreRequest, Verb

_ENTRY_OVERHEAD = 128  # Bytes, so that a flood of empty values also fills the store.


class Table:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._waiters: dict[str, set[asyncio.Future[bytes]]] = {}
        self.waiting = 0
        self.used = 0

    def apply(self, request: StoreRequest) -> StoreReply | None:
        """The reply, or None for a `get` that has to wait."""
        verb, key, value, expected = request
        held = self._values.get(key)
        if verb == Verb.GET:
            if held is None:
                return None
        elif verb == Verb.DELETE:
            self.used -= _cost(key, self._values.pop(key, None))
            held = None
        elif verb == Verb.SET or held == expected:
            if not self._put(key, value):
                return StoreReply(Status.FULL)
            held = None if verb == Verb.SET else value
        return StoreReply(Status.NOTHING) if held is None else StoreReply(Status.VALUE, held)

    async def wait_for(self, key: str) -> StoreReply:
        if (held := self._values.get(key)) is not None:
            return StoreReply(Status.VALUE, held)
        if self.waiting >= wire.MAX_WAITERS:
            return StoreReply(Status.CROWDED)
        waiter: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(key, set())
        waiters.add(waiter)
        self.waiting += 1
        try:
            return StoreReply(Status.VALUE, await waiter)
        finally:
            self.waiting -= 1
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[key]

    def _put(self, key: str, value: bytes) -> bool:
        used = self.used + _cost(key, value) - _cost(key, self._values.get(key))
        if used > wire.MAX_TOTAL:
            return False
        self.used = used
        self._values[key] = value
        for waiter in self._waiters.get(key, ()):
            if not waiter.done():
                waiter.set_result(value)
        return True


def _cost(key: str, value: bytes | None) -> int:
    return 0 if value is None else _ENTRY_OVERHEAD + len(key.encode()) + len(value)
