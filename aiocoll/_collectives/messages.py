"""`send`, `recv` and `sendrecv`. A message's signature is its type and shape."""

import math
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numpy as np

from aiocoll._buffers import Kind, check_like, describe, made, parse, view
from aiocoll._collectives.arguments import Array, check_rank
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.plans import are_plain, plan_for
from aiocoll._collectives.staging import contiguous, copy, on_gpu, spare
from aiocoll._collectives.wildcards import ANY, NOBODY, Nobody
from aiocoll._engine.plans import Invocation, Plan
from aiocoll._gpu import pull, transfer
from aiocoll._gpu.bridge import Bridge
from aiocoll._gpu.work import DeviceWork
from aiocoll.algorithms import Group, Span
from aiocoll.algorithms._registry import Body
from aiocoll_transports.devices.memory import STEP_BYTES
from aiocoll_transports.errors import MismatchError, TransportError
from aiocoll_transports.protocol.matching.call import Claim
from aiocoll_transports.protocol.observe.wording import show
from aiocoll_transports.protocol.wire.channel import SIGNATURE_LIMIT


class _Received(NamedTuple):
    data: Any
    src: int


class Message(_Received):
    """What a receive returns. It unpacks into `data, src`.

    Attributes:
        data: The buffer that was passed, or the array or object that was made.
        src: The sender's rank.
        tag: The sender's tag, which is of use after a receive with `ANY`.
    """

    tag: int | str = 0

    def _replace(self, /, **fields: Any) -> Self:
        vars(changed := super()._replace(**fields)).update(vars(self))
        return changed


def check_destination(dst: object, size: int) -> int | Nobody:
    return NOBODY if dst is NOBODY else check_rank(dst, "dst", size)


def check_source(src: object, size: int) -> int | Nobody | None:
    """None for anyone."""
    return None if src is None or src is ANY else NOBODY if src is NOBODY else check_rank(src, "src", size)


def for_nobody(signature: str) -> Invocation:
    return Invocation(signature, _do_nothing)


def from_nobody(data: object) -> Invocation:
    return Invocation("", _do_nothing, receives=True, result=Message(data, cast("int", NOBODY)))


def send(planner: Planner, buf: object, dst: object) -> Invocation:
    array = view(buf, "buf", writable=False)
    signature, peer = signature_of(array.dtype, array.shape, "buf"), check_destination(dst, planner.size)
    if peer is NOBODY:
        return for_nobody(signature)
    if are_plain(array):
        return _plan(array, signature, _send_body, peer).on(array)
    return Invocation(signature, _staged_send, array, peer)


def recv(planner: Planner, buf: object, src: object, like: object) -> Invocation:
    reception = _Reception(planner, buf, "buf", src, check_like(like))
    target, signature, peer = reception.target, reception.signature, reception.src
    if peer is NOBODY:
        return from_nobody(buf)
    if target is None or signature is None or not are_plain(target):
        return Invocation("", reception.run, receives=True, expects=signature)
    return _plan(target, signature, _recv_body, peer, message_type=Message).on(target, result=buf)


def sendrecv(
    planner: Planner, sendbuf: object, dst: object, recvbuf: object, src: object, like: object
) -> Invocation:
    array, peer = view(sendbuf, "sendbuf", writable=False), check_destination(dst, planner.size)
    reception = _Reception(planner, recvbuf, "recvbuf", src, check_like(like, sendbuf))
    reception.in_use = reception.target is not None and np.may_share_memory(array, reception.target)
    signature = signature_of(array.dtype, array.shape, "sendbuf")
    outgoing = () if peer is NOBODY else (array, peer)
    return Invocation(signature, reception.run, *outgoing, receives=True, expects=reception.signature)


async def _do_nothing(group: Group) -> None:
    pass


def _plan(array: Array, signature: str, body: Body, peer: int | None, **options: Any) -> Plan:
    options.update(is_recordable=True, scales_to=sys.maxsize, variant=(body, peer))
    return plan_for(array, signature, partial(body, peer), **options)


async def _send_body(dst: int, group: Group, data: Span) -> None:
    await group.send(dst, data)


async def _recv_body(src: int | None, group: Group, room: Span) -> None:
    await group._take(src, room)


def signature_of(dtype: np.dtype[Any], shape: tuple[int, ...], argument: str) -> str:
    text = describe(dtype, shape)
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
    return send_a_copy(group, partial(contiguous, array=data), dst)


def send_a_copy(group: Group, make: Callable[[Group], Awaitable[Span]], dst: int) -> Awaitable[None]:
    """The loop turns while the copy is made, and later sends of the tag wait behind this one."""
    bridge = Bridge(group)

    async def copy_and_send() -> None:
        with group._devices.turn(bridge.order(dst)) as earlier:
            data = await make(bridge.group)
            if earlier is not None:
                await earlier
            sent = bridge.send(dst, data)
        await sent

    return bridge.spawn(copy_and_send())


async def _staged_send(group: Group, data: Array, dst: int) -> None:
    await _post(group, data, dst)


class _Reception:
    def __init__(self, planner: Planner, buf: object, argument: str, src: object, kind: Kind) -> None:
        self.buf, self.kind = buf, kind
        self.src = check_source(src, planner.size)
        self.target: Array | None = None
        self.work: Array | None = None
        self.in_use = False
        self.signature: str | None = None
        if buf is not None:
            self.target = view(buf, argument, writable=True)
            self.signature = signature_of(self.target.dtype, self.target.shape, argument)

    async def run(self, group: Group, outgoing: Array | None = None, dst: int = 0) -> Message:
        sent = None if outgoing is None else _post(group, outgoing, dst)
        if self.src is NOBODY:
            if sent is not None:
                await sent
            return Message(self.buf, cast("int", NOBODY))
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
        if signature.startswith((b"arrays ", b"an object ")):
            call = "recv_many" if signature.startswith(b"arrays ") else "recv_object"
            raise MismatchError(f"a message of {show(signature):.200} came, which takes {call}, not recv")
        try:
            dtype, shape = parse(signature.decode())
        except ValueError as error:
            raise TransportError(
                f"a message came with a type and shape that make no sense: {error}"
            ) from None
        if math.prod(shape) * dtype.itemsize != nbytes:
            raise TransportError(f"a message of {nbytes} bytes claims to be {describe(dtype, shape):.200}")
        return self.kind.new(shape, dtype)
