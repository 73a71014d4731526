"""Calls that carry Python objects, encoded by the caller's codec."""

import io
import json
from typing import Any, Protocol, TypeAlias

import numpy as np

from aiocoll._collectives.arguments import Array, check_rank
from aiocoll._collectives.gather import allgather_array, allgather_body
from aiocoll._collectives.heads import HeadRound, Heads, check_length
from aiocoll._collectives.planner import Planner
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Group, Span
from aiocoll_transports.devices.memory import STEP_BYTES

MAX_OBJECT_BYTES = 256 * 1024 * 1024

# An encoded object ends in one byte that says whether the codec gave text.
_TEXT, _BYTES = b"t", b"b"
# A first message holds a length and this much of the payload, which for most payloads is all.
_LENGTH_BYTES, _INLINE_BYTES = 8, 248
# Among many ranks there is less room for each, lest the first round cost more than a second would.
_INLINE_BYTES_OF_ALL = 48 * 1024
_BINARY = bytes, bytearray, memoryview

_Encoded: TypeAlias = tuple[bytes, bytes]
"""What the codec returned, and the marker."""


class Codec(Protocol):
    def dumps(self, obj: Any, /) -> str | bytes: ...
    def loads(self, data: Any, /) -> Any: ...


class _AllgatherObject:
    """All of the call that stays the same for one codec."""

    def __init__(self, planner: Planner, algorithm: object, codec_name: str) -> None:
        name = planner.asked_for("allgather", algorithm)
        self.signature = planner.signature("allgather_object", codec=codec_name, algorithm=name)
        room = min(_INLINE_BYTES, _INLINE_BYTES_OF_ALL // planner.size)
        self.heads = HeadRound(planner, "allgather", algorithm, allgather_body, sent=1, room=room)
        self.choose = planner.chooser("allgather", algorithm)

    async def run(self, group: Group, encoded: _Encoded, codec: Codec) -> list[Any]:
        data, marker = encoded
        heads = self.heads.new([len(data) + 1], data + marker if len(data) < self.heads.room else b"")
        await heads.exchange(group)
        payloads = heads.payloads() or await self._gather_long(group, encoded, heads)
        objects: list[Any] = []
        for payload in payloads:
            if objects:
                await group._breathe()
            objects.append(await _decode(group, payload, codec))
        return objects

    async def _gather_long(self, group: Group, encoded: _Encoded, heads: Heads) -> list[memoryview]:
        lengths = list(heads.lengths(MAX_OBJECT_BYTES + 1, "bytes"))
        whole = np.empty(sum(lengths), np.uint8)
        await allgather_array(group, self.choose(whole.nbytes), await _joined(group, encoded), whole, lengths)
        return [piece.array.data for piece in Span.of(whole).cut(lengths)]


def broadcast_object(
    planner: Planner, obj: object, root: object, codec: Codec, algorithm: object
) -> Invocation:
    root = check_rank(root, "root", planner.size)
    signature = planner.signature(
        "broadcast_object", root=root, codec=_name(codec), algorithm=planner.asked_for("broadcast", algorithm)
    )
    payload = _encode(obj, codec) if planner.rank == root else None
    return Invocation(signature, _broadcast_object, planner, payload, root, codec, algorithm)


def allgather_object(planner: Planner, obj: object, codec: Codec, algorithm: object) -> Invocation:
    call = planner.cached(_AllgatherObject, algorithm, _name(codec))
    return Invocation(call.signature, call.run, _encode(obj, codec), codec)


async def share_bytes(
    group: Group, planner: Planner, payload: bytes, root: int, limit: int, algorithm: object = "auto"
) -> bytes:
    """The root's `payload`, whose length the others need not know."""
    return (await _share(group, planner, np.frombuffer(payload, np.uint8), root, limit, algorithm)).tobytes()


async def _share(
    group: Group, planner: Planner, payload: Array, root: int, limit: int, algorithm: object
) -> Array:
    start = len(payload).to_bytes(_LENGTH_BYTES, "little") + payload[:_INLINE_BYTES].tobytes()
    head = np.frombuffer(bytearray(start.ljust(_LENGTH_BYTES + _INLINE_BYTES)), np.uint8)
    await planner.choose("broadcast", algorithm, len(head)).run(group, Span.of(head), root)
    length = check_length(np.frombuffer(head, "<i8", 1).item(), limit, "bytes")
    if length <= _INLINE_BYTES:
        return head[_LENGTH_BYTES : _LENGTH_BYTES + length]
    whole = payload if group.rank == root else np.empty(length, np.uint8)
    await planner.choose("broadcast", algorithm, length).run(group, Span.of(whole), root)
    return whole


async def _broadcast_object(
    group: Group, planner: Planner, encoded: _Encoded | None, root: int, codec: Codec, algorithm: object
) -> Any:
    payload = np.empty(0, np.uint8) if encoded is None else await _joined(group, encoded)
    shared = await _share(group, planner, payload, root, MAX_OBJECT_BYTES + 1, algorithm)
    return await _decode(group, shared.data, codec)


async def _joined(group: Group, encoded: _Encoded) -> Array:
    data, marker = encoded
    if len(data) <= STEP_BYTES:
        return np.frombuffer(data + marker, np.uint8)
    whole = np.empty(len(data) + 1, np.uint8)
    await group.local(Span.of(whole[:-1]), Span.of(np.frombuffer(data, np.uint8)))
    whole[-1] = ord(marker)
    return whole


def _name(codec: object) -> str:
    if not (callable(getattr(codec, "dumps", None)) and callable(getattr(codec, "loads", None))):
        raise TypeError(f"codec={codec!r:.80} has no dumps and loads; pass a module such as json or pickle")
    return str(getattr(codec, "__name__", type(codec).__name__))


def _encode(obj: object, codec: Codec) -> _Encoded:
    try:
        encoded = codec.dumps(obj)
    except TypeError as error:
        if codec is not json:
            raise
        raise TypeError(f"obj cannot be sent as JSON ({error}); convert it, or pass codec=pickle") from None
    if isinstance(encoded, str):
        data, marker = encoded.encode(errors="surrogatepass"), _TEXT
    elif isinstance(encoded, _BINARY):
        data, marker = bytes(encoded), _BYTES
    else:
        raise TypeError(f"codec.dumps returned a {type(encoded).__name__}; it must return str or bytes")
    if len(data) > MAX_OBJECT_BYTES:
        raise ValueError(
            f"obj takes {len(data)} bytes and the limit is {MAX_OBJECT_BYTES}; send large data as arrays"
        )
    return data, marker


async def _decode(group: Group, payload: bytes | memoryview, codec: Codec) -> Any:
    data = payload[:-1]
    if payload[-1:] == _TEXT:
        return codec.loads(str(data, "utf-8", "surrogatepass"))
    if len(data) <= STEP_BYTES:
        return codec.loads(bytes(data))
    whole = io.BytesIO()  # the one way to fill a bytes object in steps: `getvalue` does not copy
    for start in range(0, len(data), STEP_BYTES):
        whole.write(data[start : start + STEP_BYTES])
        await group._breathe()
    return codec.loads(whole.getvalue())
