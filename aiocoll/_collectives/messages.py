"""`send`, `recv` and `sendrecv`. A message's signature is its type and shape."""

import math
import sys
from collections.abc import Awaitable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from aiocoll._buffers import Kind, check_like, describe, made, parse, view
from aiocoll._collectives.arguments import Array, check_rank
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.plans import are_plain, plan_for
from aiocoll._collectives.staging import contiguous, copy, on_gpu, spare
from aiocoll._engine.plans import Invocation, Plan
from aiocoll._gpu import pull, transfer
from aiocoll._gpu.bridge import Bridge
from aiocoll._gpu.work import DeviceWork
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._registry import Body
from aiocoll_transports.devices.memory import STEP_BYTES
from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.matching.call import Claim
from aiocoll_transports.protocol.wire.channel import SIGNATURE_LIMIT


class Message(NamedTuple):
    data: Any
    """The buffer that was passed, or the array that was allocated."""
    src: int


def send(planner: Planner, buf: object, dst: object) -> Invocation:
    array = view(buf, "buf", writable=False)
    signature, peer = _signature(array, "buf"), check_rank(dst, "dst", planner.size)
    if are_plain(array):
        return _plan(array, signature, _send_body, peer).on(array)
    return Invocation(signature, _staged_send, array, peer)


def recv(planner: Planner, buf: object, src: object, like: object) -> Invocation:
    reception = _Reception(planner, buf, "buf", src, check_like(like))
    target, signature, peer = reception.target, reception.signature, reception.src
    if target is None or signature is None or not are_plain(target):
        return Invocation("", reception.run, receives=True, expects=signature)
    return _plan(target, signature, _recv_body, peer, message_type=Message).on(target, result=buf)


def sendrecv(
    planner: Planner, sendbuf: object, dst: object, recvbuf: object, src: object, like: object
) -> Invocation:
    array = view(sendbuf, "sendbuf", writable=False)
    dst = check_rank(dst, "dst", planner.size)
    reception = _Reception(planner, recvbuf, "recvbuf", src, check_like(like, sendbuf))
    reception.in_use = reception.target is not None and np.may_share_memory(array, reception.target)
    signature = _signature(array, "sendbuf")
    return Invocation(signature, reception.run, array, dst, receives=True, expects=reception.signature)


def _plan(array: Array, signature: str, body: Body, peer: int | None, **options: Any) -> Plan:
    options.update(is_recordable=True, scales_to=sys.maxsize, variant=(body, peer))
    return plan_for(array, signature, partial(body, peer), **options)


async def _send_body(dst: int, group: Group, data: Span) -> None:
    await group.send(dst, data)


async def _recv_body(src: int | None, group: Group, room: Span) -> None:
    await group._take(src, room)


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
    bridge = Bridge(group)
    return bridge.spawn(_send_a_copy(bridge, data, dst))


async def _send_a_copy(bridge: Bridge, array: Array, dst: int) -> None:
    """The loop turns while the copy is made, and later sends of the tag wait behind this one."""
    with bridge.group._devices.turn(bridge.order(dst)) as earlier:
        data = await contiguous(bridge.group, array)
        if earlier is not None:
            await earlier
        sent = bridge.send(dst, data)
    await sent


async def _staged_send(group: Group, data: Array, dst: int) -> None:
    await _post(group, data, dst)


class _Reception:
    def __init__(self, planner: Planner, buf: object, argument: str, src: object, kind: Kind) -> None:
        self.buf, self.kind = buf, kind
        self.src = None if src is None else check_rank(src, "src", planner.size)
        self.target: Array | None = None
        self.work: Array | None = None
        self.in_use = False
        self.signature: str | None = None
        if buf is not None:
            self.target = view(buf, argument, writable=True)
            self.signature = _signature(self.target, argument)

    async def run(self, group: Group, outgoing: Array | None = None, dst: int = 0) -> Message:
        sent = None if outgoing is None else _post(group, outgoing, dst)
        claim = None
        if type(self.target) is np.ndarray:
            await _recv_body(self.src, group, self._host_landing(self.target))
        else:
            await (claim := group._claim(self.src))
            await self._accept(group, claim)
        src = group._sender(claim)
        assert self.target is not None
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

    async def _accept(self, group: Group, claim: Claim) -> None:
        """The message is known now: find it room, and have its bytes come by the way that suits both ends."""
        work, src = DeviceWork(group), group._sender(claim)
        try:
            if self.target is None:
                self.target, self.buf = self._allocate(claim.signature, claim.nbytes)
            target = self.target
            is_pulled = claim.is_indirect or (
                on_gpu(target) and claim.is_offer and transfer.may_pull(work, src, claim.nbytes)
            )
            if not on_gpu(target):
                self._host_landing(target)
            elif not is_pulled:
                self.work = work.host_room(target)
        except Exception as error:
            group._refuse(claim, error)
            raise
        if self.work is None and self.in_use:
            await work.prepare(target)
            self.work = spare(group, target, target.shape, target.dtype)
        room = target if self.work is None else self.work
        await (pull.fetch(work, src, claim, room) if is_pulled else claim.accept(Span.of(room)))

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
