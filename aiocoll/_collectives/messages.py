"""`send`, `recv` and `sendrecv`. A message's signature is its type and shape."""

import math
from collections.abc import Awaitable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from aiocoll._buffers import Kind, check_like, describe, made, parse, view
from aiocoll._collectives.arguments import Array, check_rank
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.staging import contiguous, copy, on_gpu, spare
from aiocoll._engine.operation import Plan
from aiocoll._gpu import fetching
from aiocoll._gpu.port import Port
from aiocoll._gpu.work import Work
from aiocoll.algorithms import Group, Span
from aiocoll_transports.devices.memory import STEP_BYTES
from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.matching.call import Receive
from aiocoll_transports.protocol.wire.channel import SIGNATURE_LIMIT


class Message(NamedTuple):
    data: Any
    """The buffer that was passed, or the array that was allocated."""
    src: int


def send(planner: Planner, buf: object, dst: object) -> Plan:
    array = view(buf, "buf", writable=False)
    return Plan(_signature(array, "buf"), _send, array, check_rank(dst, "dst", planner.size))


def recv(planner: Planner, buf: object, src: object, like: object) -> Plan:
    return Plan("", _Reception(planner, buf, "buf", src, check_like(like)).run)


def sendrecv(
    planner: Planner, sendbuf: object, dst: object, recvbuf: object, src: object, like: object
) -> Plan:
    array = view(sendbuf, "sendbuf", writable=False)
    dst = check_rank(dst, "dst", planner.size)
    reception = _Reception(planner, recvbuf, "recvbuf", src, check_like(like, sendbuf))
    reception.in_use = reception.target is not None and np.may_share_memory(array, reception.target)
    return Plan(_signature(array, "sendbuf"), reception.run, array, dst)


def _signature(array: Array, argument: str) -> str:
    text = describe(array.dtype, array.shape)
    if len(text.encode(errors="backslashreplace")) > SIGNATURE_LIMIT:
        raise ValueError(
            f"{argument} has a type that takes more than {SIGNATURE_LIMIT} bytes to describe; "
            f"send {argument}.view(np.uint8)"
        )
    return text


def _post(group: Group, data: Array, dst: int) -> Awaitable[None]:
    if type(data) is np.ndarray and (data.flags.c_contiguous or data.nbytes <= STEP_BYTES):
        return group.send(dst, Span.of(np.ascontiguousarray(data)))
    if on_gpu(data):
        sent: Awaitable[None] = group._devices.send_array(group, dst, data)
        return sent
    port = Port(group)
    return port.spawn(_send_a_copy(port, data, dst))


async def _send_a_copy(port: Port, array: Array, dst: int) -> None:
    """The loop turns while the copy is made, and later sends of the tag wait behind this one."""
    with port.group._devices.turn(port.order(dst)) as earlier:
        data = await contiguous(port.group, array)
        if earlier is not None:
            await earlier
        sent = port.send(dst, data)
    await sent


async def _send(group: Group, data: Array, dst: int) -> None:
    await _post(group, data, dst)


class _Reception:
    def __init__(self, planner: Planner, buf: object, argument: str, src: object, kind: Kind) -> None:
        self.buf, self.kind = buf, kind
        self.src = None if src is None else check_rank(src, "src", planner.size)
        self.target: Array | None = None
        self.work: Array | None = None
        self.in_use = False
        self.signature: bytes | None = None
        if buf is not None:
            self.target = view(buf, argument, writable=True)
            self.signature = _signature(self.target, argument).encode(errors="backslashreplace")

    async def run(self, group: Group, outgoing: Array | None = None, dst: int = 0) -> Message:
        sent = None if outgoing is None else _post(group, outgoing, dst)
        if type(self.target) is np.ndarray:
            received = group._take(self.src, self._host_landing(self.target), self.signature, None)
        else:
            received = group._take(self.src, None, self.signature, partial(self._landing, group))
        await received
        src = group._source_of(received) if self.src is None else self.src
        assert self.target is not None
        if received.claimed:
            await self._fetch(Work(group), src, received, self.target)
        if sent is not None:
            await sent
        if self.work is not None:
            await copy(group, self.target, self.work)
        return Message(made(self.buf), src)

    def _host_landing(self, target: Array) -> Span:
        """Memory that holds the message until the call ends, so that cancelling can put it back."""
        is_free = target.flags.c_contiguous and not self.in_use
        self.work = target if is_free else np.empty(target.shape, target.dtype)
        return Span.of(self.work)

    def _landing(self, group: Group, signature: bytes, nbytes: int, may_claim: bool) -> Span | None:
        if self.target is None:
            self.target, self.buf = self._allocate(signature, nbytes)
        if type(self.target) is np.ndarray:
            return self._host_landing(self.target)
        if may_claim:
            return None
        self.work = Work(group).host_room(self.target)
        return Span.of(self.work)

    async def _fetch(self, work: Work, src: int, claimed: Receive, target: Array) -> None:
        if self.work is None and self.in_use:
            await work.prepare(target)
            self.work = spare(work.group, target, target.shape, target.dtype)
        await fetching.fetch(work, src, claimed, target if self.work is None else self.work)

    def _allocate(self, signature: bytes, nbytes: int) -> tuple[Array, Any]:
        try:
            dtype, shape = parse(signature.decode())
        except ValueError as error:
            raise TransportError(
                f"a message came with a type and shape that make no sense: {error}"
            ) from None
        if math.prod(shape) * dtype.itemsize != nbytes:
            raise TransportError(f"a message of {nbytes} bytes claims to be {describe(dtype, shape):.200}")
        return self.kind.new(shape, dtype)
