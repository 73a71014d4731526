"""Calls that carry Python objects, encoded by the caller's codec."""

import io
import json
from typing import Any, Protocol

import numpy as np

cimport cython

from aiocoll._collectives.stages cimport Heads, HeadStage, StagedCall, check_length, staged_call
from aiocoll._engine.group cimport Group
from aiocoll._engine.plans cimport Invocation, encoded
from aiocoll_transports.devices.span cimport span_of

from aiocoll._collectives.arguments import check_rank
from aiocoll._collectives.gather import allgather_array, allgather_body
from aiocoll_transports.devices.memory import STEP_BYTES

MAX_OBJECT_BYTES = 256 * 1024 * 1024

# An encoded object ends in one byte that says whether the codec returned text.
cdef bytes TEXT = b"t", BYTES = b"b"

cdef enum:
    # A first message holds a length and this much of the payload, which for most payloads is all.
    LENGTH_BYTES = 8
    INLINE_BYTES = 248
    # Among many ranks there is less room for each, lest the first stage cost more than a second would.
    INLINE_BYTES_OF_ALL = 48 * 1024


def plain_scalar(obj):
    if isinstance(obj, (np.bool_, np.integer, np.floating)):
        return float(obj) if isinstance(obj, np.floating) else obj.item()
    raise TypeError(f"Object of type {type(obj).__name__} is not JSON serializable")


cdef object dump_json = json.JSONEncoder(default=plain_scalar).encode


class Codec(Protocol):
    def dumps(self, obj: Any, /) -> str | bytes: ...
    def loads(self, data: Any, /) -> Any: ...


def broadcast_object(planner, obj, root, codec, algorithm):
    root = check_rank(root, "root", planner.size)
    codec_name, name = name_of(codec), planner.asked_for("broadcast", algorithm)
    signature = planner.signature("broadcast_object", root=root, codec=codec_name, algorithm=name)
    dumped = encode(obj, codec) if planner.rank == root else None
    return Invocation(signature, share_object, planner, dumped, root, codec, algorithm)


def allgather_object(planner, obj, codec, algorithm):
    call = staged_call(planner, (AllgatherObject, algorithm, name_of(codec)))
    data, marker = encode(obj, codec)
    return call.invoke((data, marker, codec))


async def share_bytes(group, planner, payload, root, limit, algorithm="auto"):
    """The root's `payload`, whose length the others need not know."""
    return (await share(group, planner, np.frombuffer(payload, np.uint8), root, limit, algorithm)).tobytes()


async def share(group, planner, payload, root, limit, algorithm):
    start = len(payload).to_bytes(LENGTH_BYTES, "little") + payload[:INLINE_BYTES].tobytes()
    head = np.frombuffer(bytearray(start.ljust(LENGTH_BYTES + INLINE_BYTES)), np.uint8)
    await planner.choose("broadcast", algorithm, len(head)).run(group, span_of(head), root)
    length = check_length(np.frombuffer(head, "<i8", 1).item(), limit, "bytes")
    if length <= INLINE_BYTES:
        return head[LENGTH_BYTES : LENGTH_BYTES + length]
    whole = payload if group.rank == root else np.empty(length, np.uint8)
    await planner.choose("broadcast", algorithm, length).run(group, span_of(whole), root)
    return whole


async def share_object(group, planner, dumped, root, codec, algorithm):
    payload = np.empty(0, np.uint8) if dumped is None else await join(group, *dumped)
    shared = await share(group, planner, payload, root, MAX_OBJECT_BYTES + 1, algorithm)
    return await decode_in_steps(group, shared.data, codec)


@cython.final
cdef class AllgatherObject(StagedCall):
    """For one codec."""

    cdef object choose
    cdef HeadStage heads

    def __init__(self, planner, algorithm, codec_name):
        name = planner.asked_for("allgather", algorithm)
        self.signature = encoded(planner.signature("allgather_object", codec=codec_name, algorithm=name))
        self.choose = planner.chooser("allgather", algorithm)
        room = min(<int>INLINE_BYTES, INLINE_BYTES_OF_ALL // planner.size)
        self.heads = HeadStage(planner, self.choose, allgather_body, sent=1, room=room)

    async def run(self, Group group, bytes data, bytes marker, codec):
        cdef Heads heads = self.heads.new(
            (len(data) + 1,), data + marker if len(data) < self.heads.room else b""
        )
        cdef list objects = []
        await heads.exchange(group)
        payloads = heads.payloads()
        if payloads is None:
            lengths = list(heads.lengths(MAX_OBJECT_BYTES + 1, "bytes"))
            whole = np.empty(sum(lengths), np.uint8)
            await allgather_array(
                group, self.choose(whole.nbytes), await join(group, data, marker), whole, lengths
            )
            payloads = [piece.array.data for piece in span_of(whole).cut(lengths)]
        heads.recycle()
        for payload in payloads:
            if objects:
                await group._breathe()
            objects.append(
                decode(payload, codec)
                if type(payload) is bytes
                else await decode_in_steps(group, payload, codec)
            )
        return objects


cpdef str name_of(codec):
    if not (callable(getattr(codec, "dumps", None)) and callable(getattr(codec, "loads", None))):
        raise TypeError(f"codec={codec!r:.80} has no dumps and loads; pass a module such as json or pickle")
    name = getattr(codec, "__name__", None)
    return f"{type(codec).__name__ if name is None else name}"


cpdef tuple encode(obj, codec):
    """The bytes, and the marker that is to follow them."""
    try:
        dumped = dump_json(obj) if codec is json else codec.dumps(obj)
    except TypeError as error:
        if codec is not json:
            raise
        raise TypeError(f"obj cannot be sent as JSON ({error}); convert it, or pass codec=pickle") from None
    if isinstance(dumped, str):
        data, marker = str.encode(dumped, "utf-8", "surrogatepass"), TEXT
    elif isinstance(dumped, (bytes, bytearray, memoryview)):
        data, marker = as_bytes(dumped), BYTES
    else:
        raise TypeError(f"codec.dumps returned a {type(dumped).__name__}; it must return str or bytes")
    if len(data) > MAX_OBJECT_BYTES:
        raise ValueError(
            f"obj takes {len(data)} bytes and the limit is {MAX_OBJECT_BYTES}; send large data as arrays"
        )
    return data, marker


async def join(group, bytes data, bytes marker):
    if len(data) <= STEP_BYTES:
        return np.frombuffer(data + marker, np.uint8)
    whole = np.empty(len(data) + 1, np.uint8)
    await group.local(span_of(whole[:-1]), span_of(np.frombuffer(data, np.uint8)))
    whole[-1] = marker[0]
    return whole


cdef object decode(bytes payload, codec):
    cdef const char* data = payload
    cdef Py_ssize_t length = max(len(payload) - 1, 0)
    is_text = data[length] == TEXT[0]
    return codec.loads(data[:length].decode("utf-8", "surrogatepass") if is_text else data[:length])


async def decode_in_steps(group, payload, codec):
    if len(payload) <= STEP_BYTES:
        return decode(bytes(payload), codec)
    if payload[-1:] == TEXT:
        return codec.loads(str(payload[:-1], "utf-8", "surrogatepass"))
    # The one way to fill a bytes object in steps: `getvalue` does not copy.
    data, whole = payload[:-1], io.BytesIO()
    for start in range(0, len(data), STEP_BYTES):
        whole.write(data[start : start + STEP_BYTES])
        await group._breathe()
    return codec.loads(whole.getvalue())


cdef bytes as_bytes(data):
    return data if type(data) is bytes else memoryview(data).tobytes()
