"""The TCP store's requests and replies as bytes, and its limits. No I/O.

A connection carries one request at a time, so a client cancels a request by hanging up.
"""

import enum
from typing import NamedTuple

import msgspec

from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net.connection import ProtocolError

MAX_KEY = 4096
MAX_VALUE = 1 << 20
MAX_TOTAL = 256 << 20
MAX_WAITERS = 65536

STORE_ID = 0
"""The id under which every store listens."""

_FRAMING = 32
MAX_REQUEST = _FRAMING + MAX_KEY + 2 * MAX_VALUE
MAX_REPLY = _FRAMING + MAX_VALUE


class Verb(enum.IntEnum):
    SET = 1
    GET = 2
    COMPARE_SET = 3
    DELETE = 4


class Status(enum.IntEnum):
    NOTHING = 0
    VALUE = 1
    FULL = 2
    CROWDED = 3


_REFUSALS = {
    Status.FULL: f"is full: it holds at most {MAX_TOTAL >> 20} MiB; delete keys that are not needed",
    Status.CROWDED: f"already has {MAX_WAITERS} calls waiting for keys; spread them over more stores",
}


class StoreRequest(NamedTuple):
    verb: Verb
    key: str
    value: bytes = b""
    expected: bytes | None = None


class StoreReply(NamedTuple):
    status: Status
    value: bytes = b""

    def outcome(self, store: object) -> bytes | None:
        """The value, if there is one. Raises RendezvousError for a refusal."""
        if self.status in _REFUSALS:
            raise RendezvousError(f"the store at {store} {_REFUSALS[self.status]}")
        return self.value if self.status == Status.VALUE else None


def check_request(request: StoreRequest) -> None:
    """Raises TypeError or ValueError for what a store does not take."""
    _, key, value, expected = request
    if not isinstance(key, str):
        raise TypeError(f"key must be a str, not {type(key).__name__}")
    _check_bytes("key", key.encode(), MAX_KEY)
    _check_bytes("value", value, MAX_VALUE)
    if expected is not None:
        _check_bytes("expected", expected, MAX_VALUE)


encode = msgspec.msgpack.encode


def parse_request(message: bytes) -> StoreRequest:
    """Raises ProtocolError for anything but a request that `check_request` passes."""
    try:
        request = msgspec.msgpack.decode(message, type=StoreRequest)
        check_request(request)
    except ValueError as error:
        raise ProtocolError(f"malformed request: {error}") from None
    return request


def parse_reply(message: bytes) -> StoreReply:
    try:
        return msgspec.msgpack.decode(message, type=StoreReply)
    except ValueError as error:
        raise ProtocolError(f"malformed reply: {error}") from None


def _check_bytes(argument: str, data: object, limit: int) -> None:
    if not isinstance(data, bytes | bytearray):
        raise TypeError(f"{argument} must be bytes, not {type(data).__name__}")
    if len(data) > limit:
        raise ValueError(f"{argument} has {len(data)} bytes, and a store takes at most {limit}; shorten it")
