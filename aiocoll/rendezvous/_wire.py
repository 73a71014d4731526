"""The TCP store's requests and replies as bytes, and its limits. No I/O.

A connection carries one request at a time, so a client cancels a request by hanging up.
"""

import enum
import struct
from typing import NamedTuple

from aiocoll_transports.net.channel import ProtocolError

MAX_KEY = 4096
MAX_VALUE = 1 << 20
MAX_TOTAL = 256 << 20
MAX_WAITERS = 65536

STORE_ID = 0
"""The id under which every store listens."""

_HEADER = struct.Struct("!BHi")  # The verb, and the lengths of the key and the expected value (-1: None).

MAX_REQUEST = _HEADER.size + MAX_KEY + 2 * MAX_VALUE
MAX_REPLY = 1 + MAX_VALUE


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


class Request(NamedTuple):
    verb: Verb
    key: str
    value: bytes = b""
    expected: bytes | None = None


class Reply(NamedTuple):
    status: Status
    value: bytes = b""


def check_request(request: Request) -> None:
    """Raises TypeError or ValueError for what a store does not take."""
    _, key, value, expected = request
    if not isinstance(key, str):
        raise TypeError(f"key must be a str, not {type(key).__name__}")
    _check_bytes("key", key.encode(), MAX_KEY)
    _check_bytes("value", value, MAX_VALUE)
    if expected is not None:
        _check_bytes("expected", expected, MAX_VALUE)


def encode_request(request: Request) -> bytes:
    check_request(request)
    verb, key, value, expected = request
    name = key.encode()
    if expected is None:
        return _HEADER.pack(verb, len(name), -1) + name + value
    return _HEADER.pack(verb, len(name), len(expected)) + name + expected + value


def parse_request(message: bytes) -> Request:
    """Raises ProtocolError for anything that `encode_request` does not make."""
    try:
        verb, key_size, expected_size = _HEADER.unpack_from(message)
        key_end = _HEADER.size + key_size
        value_start = key_end + max(expected_size, 0)
        if not (
            key_size <= MAX_KEY
            and -1 <= expected_size <= MAX_VALUE
            and 0 <= len(message) - value_start <= MAX_VALUE
        ):
            raise ValueError("its lengths are out of range")
        expected = None if expected_size < 0 else message[key_end:value_start]
        return Request(Verb(verb), message[_HEADER.size : key_end].decode(), message[value_start:], expected)
    except (struct.error, ValueError) as error:
        raise ProtocolError(f"malformed request: {error}") from None


def encode_reply(reply: Reply) -> bytes:
    return bytes([reply.status]) + reply.value


def parse_reply(message: bytes) -> Reply:
    try:
        return Reply(Status(message[0]), message[1:])
    except (IndexError, ValueError):
        raise ProtocolError("malformed reply") from None


def _check_bytes(argument: str, data: object, limit: int) -> None:
    if not isinstance(data, bytes | bytearray):
        raise TypeError(f"{argument} must be bytes, not {type(data).__name__}")
    if len(data) > limit:
        raise ValueError(f"{argument} has {len(data)} bytes, and a store takes at most {limit}; shorten it")
