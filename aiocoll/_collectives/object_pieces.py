"""The calls in which each Python object goes to one rank: messages, gather, scatter and all-to-all."""

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from aiocoll._collectives import gather
from aiocoll._collectives.arguments import Array, check_rank
from aiocoll._collectives.messages import (
    Message,
    check_destination,
    check_source,
    for_nobody,
    from_nobody,
    send_a_copy,
)
from aiocoll._collectives.objects import MAX_OBJECT_BYTES, Codec, decode_in_steps, encode, join, name_of
from aiocoll._collectives.planner import Planner, abridged
from aiocoll._collectives.wildcards import NOBODY
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._selection import Algorithm
from aiocoll_transports.devices.memory import STEP_BYTES
from aiocoll_transports.errors import TransportError

_Encoded = tuple[bytes, bytes]


def send_object(planner: Planner, obj: object, dst: object, codec: Codec) -> Invocation:
    signature, peer = _signature(codec), check_destination(dst, planner.size)
    return for_nobody(signature) if peer is NOBODY else Invocation(signature, _send, encode(obj, codec), peer)


def recv_object(planner: Planner, src: object, codec: Codec) -> Invocation:
    signature, peer = _signature(codec), check_source(src, planner.size)
    if peer is NOBODY:
        return from_nobody(None)
    return Invocation("", _receive, peer, codec, receives=True, expects=signature)


def gather_object(planner: Planner, obj: object, root: object, codec: Codec, algorithm: object) -> Invocation:
    root, chosen = check_rank(root, "root", planner.size), planner.choose("gather", algorithm, 0)
    signature = planner.signature("gather_object", root=root, codec=name_of(codec), algorithm=chosen.name)
    return Invocation(signature, _gather, chosen, encode(obj, codec), root, codec)


def scatter_object(
    planner: Planner, objs: object, root: object, codec: Codec, algorithm: object
) -> Invocation:
    root, chosen = check_rank(root, "root", planner.size), planner.choose("scatter", algorithm, 0)
    signature = planner.signature("scatter_object", root=root, codec=name_of(codec), algorithm=chosen.name)
    outgoing = _encode_each(objs, planner.size, codec) if planner.rank == root else None
    return Invocation(signature, _scatter, chosen, outgoing, root, codec)


def alltoall_object(planner: Planner, objs: object, codec: Codec, algorithm: object) -> Invocation:
    chosen = planner.choose("alltoall", algorithm, 0)
    signature = planner.signature("alltoall_object", codec=name_of(codec), algorithm=chosen.name)
    return Invocation(signature, _alltoall, chosen, _encode_each(objs, planner.size, codec), codec)


def _signature(codec: Codec) -> str:
    return f"an object (codec={abridged(name_of(codec))})"


def _encode_each(objs: Any, size: int, codec: Codec) -> list[_Encoded]:
    if isinstance(objs, Mapping | str | bytes | set | frozenset) or not isinstance(objs, Iterable):
        raise TypeError(f"objs is a {type(objs).__name__}; pass a list of {size} objects, one for each rank")
    if len(objs := list(objs)) != size:
        raise ValueError(f"objs has {len(objs)} objects; pass {size}, one for each rank")
    return [encode(obj, codec) for obj in objs]


def _room_for(lengths: Iterable[int]) -> Array:
    total = 0
    for length in lengths:
        if not 0 < length <= MAX_OBJECT_BYTES + 1:
            raise TransportError(f"a peer announced an object of {length} bytes")
        total += length
    return np.empty(total, np.uint8)


async def _decode_each(group: Group, whole: Array, lengths: list[int], codec: Codec) -> list[Any]:
    objects = []
    for start, stop in pairwise(accumulate(lengths, initial=0)):
        objects.append(await decode_in_steps(group, whole[start:stop].data, codec))
        await group._breathe()
    return objects


async def _joined(group: Group, outgoing: list[_Encoded]) -> tuple[list[Span], list[Span]]:
    """Each rank's length, and its bytes."""
    payloads = [Span.of(await join(group, *each)) for each in outgoing]
    return Span.of(np.array([len(each) for each in payloads], np.int64)).split(group.size), payloads


async def _send(group: Group, encoded: _Encoded, dst: int) -> None:
    async def joined(group: Group) -> Span:
        return Span.of(await join(group, *encoded))

    if len(encoded[0]) <= STEP_BYTES:
        await group.send(dst, await joined(group))
    else:
        await send_a_copy(group, joined, dst)


async def _receive(group: Group, src: int | None, codec: Codec) -> Message:
    await (claim := group._claim(src))
    try:
        payload = _room_for([claim.nbytes])
    except Exception as error:
        group._refuse(claim, error)
        raise
    await claim.accept(Span.of(payload))
    try:
        return Message(await decode_in_steps(group, payload.data, codec), group._sender(claim))
    except Exception:
        group._keep_message()  # put back, it would fail every later receive too
        raise


async def _gather(group: Group, algorithm: Algorithm, encoded: _Encoded, root: int, codec: Codec) -> Any:
    payload = await join(group, *encoded)
    length = np.array(len(payload), np.int64)
    if group.rank != root:
        await gather.contribute(group, algorithm, length, root)
        await gather.contribute(group, algorithm, payload, root)
        return None
    announced = np.empty(group.size, np.int64)
    await gather.gather_array(group, algorithm, length, announced, [1] * group.size)
    whole = _room_for(lengths := announced.tolist())
    await gather.gather_array(group, algorithm, payload, whole, lengths)
    return await _decode_each(group, whole, lengths, codec)


async def _scatter(
    group: Group, algorithm: Algorithm, outgoing: list[_Encoded] | None, root: int, codec: Codec
) -> Any:
    lengths, payloads = (None, None) if outgoing is None else await _joined(group, outgoing)
    length = np.empty(1, np.int64)
    await algorithm.run(group, lengths, Span.of(length), root)
    payload = _room_for(length.tolist())
    await algorithm.run(group, payloads, Span.of(payload), root)
    return await decode_in_steps(group, payload.data, codec)


async def _alltoall(group: Group, algorithm: Algorithm, outgoing: list[_Encoded], codec: Codec) -> list[Any]:
    sent, payloads = await _joined(group, outgoing)
    announced = np.empty(group.size, np.int64)
    await algorithm.run(group, sent, Span.of(announced).split(group.size))
    whole = _room_for(lengths := announced.tolist())
    await algorithm.run(group, payloads, Span.of(whole).cut(lengths))
    return await _decode_each(group, whole, lengths, codec)
