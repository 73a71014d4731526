"""Calls that carry Python objects, encoded by the caller's codec."""

import io
import json
from typing import Any, NamedTuple, Protocol

import numpy as np

from aiocoll._collectives.arguments import Array, check_rank
from aiocoll._collectives.gather import allgather_array
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.ragged import allgather_numbers, check_claims
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Group, Span
from aiocoll_transports.devices.memory import STEP_BYTES, steps

MAX_OBJECT_BYTES = 256 * 1024 * 1024

# An encoded object ends in one byte that says whether the codec gave text.
_TEXT, _BYTES = b"t", b"b"
# A first message holds a length and this much of the payload, which for most payloads is all.
_LENGTH_BYTES, _INLINE_BYTES = 8, 248


class Codec(Protocol):
    def dumps(self, obj: Any, /) -> str | bytes: ...
    def loads(self, data: Any, /) -> Any: ...


class _Encoded(NamedTuple):
    data: bytes
    marker: bytes

    async def joined(self, group: Group) -> Array:
        if len(self.data) <= STEP_BYTES:
            return np.frombuffer(self.data + self.marker, np.uint8)
        whole = np.empty(len(self.data) + 1, np.uint8)
        await group.local(Span.of(whole[:-1]), _span(self.data))
        whole[-1] = ord(self.marker)
        return whole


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
    signature = planner.signature(
        "allgather_object", codec=_name(codec), algorithm=planner.asked_for("allgather", algorithm)
    )
    return Invocation(signature, _allgather_object, planner, _encode(obj, codec), codec, algorithm)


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
    (length,) = check_claims(np.frombuffer(head, "<i8", 1), limit, "bytes")
    if length <= _INLINE_BYTES:
        return head[_LENGTH_BYTES : _LENGTH_BYTES + length]
    whole = payload if group.rank == root else np.empty(length, np.uint8)
    await planner.choose("broadcast", algorithm, length).run(group, Span.of(whole), root)
    return whole


async def _broadcast_object(
    group: Group, planner: Planner, encoded: _Encoded | None, root: int, codec: Codec, algorithm: object
) -> Any:
    payload = np.empty(0, np.uint8) if encoded is None else await encoded.joined(group)
    shared = await _share(group, planner, payload, root, MAX_OBJECT_BYTES + 1, algorithm)
    return await _decode(group, shared, codec)


async def _allgather_object(
    group: Group, planner: Planner, encoded: _Encoded, codec: Codec, algorithm: object
) -> list[Any]:
    payload = await encoded.joined(group)
    claims = await allgather_numbers(group, planner, len(payload))
    lengths = list(check_claims(claims[:, 0], MAX_OBJECT_BYTES + 1, "bytes"))
    whole = np.empty(sum(lengths), np.uint8)
    chosen = planner.choose("allgather", algorithm, whole.nbytes)
    await allgather_array(group, chosen, payload, whole, lengths)
    objects = []
    for piece in Span.of(whole).cut(lengths):
        objects.append(await _decode(group, piece.array, codec))
        await group._breathe()
    return objects


def _span(data: bytes) -> Span:
    return Span.of(np.frombuffer(data, np.uint8))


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
    if not isinstance(encoded, str | bytes | bytearray | memoryview):
        raise TypeError(f"codec.dumps gave a {type(encoded).__name__}; it must give str or bytes")
    data = encoded.encode(errors="surrogatepass") if isinstance(encoded, str) else bytes(encoded)
    if len(data) > MAX_OBJECT_BYTES:
        raise ValueError(
            f"obj takes {len(data)} bytes and the limit is {MAX_OBJECT_BYTES}; send large data as arrays"
        )
    return _Encoded(data, _TEXT if isinstance(encoded, str) else _BYTES)


async def _decode(group: Group, payload: Array, codec: Codec) -> Any:
    if payload[-1:].tobytes() == _TEXT:
        return codec.loads(str(payload[:-1].data, "utf-8", "surrogatepass"))
    if len(payload) <= STEP_BYTES:
        return codec.loads(payload[:-1].tobytes())
    data = io.BytesIO()  # the one way to fill a bytes object in steps: `getvalue` does not copy
    for (part,) in steps(payload[:-1]):
        data.write(part.data)
        await group._breathe()
    return codec.loads(data.getvalue())
