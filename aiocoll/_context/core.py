"""What every call of a context rests on: its state, how a call starts, messages, and closing."""

from collections.abc import Callable, Sequence
from traceback import clear_frames
from types import TracebackType
from typing import Any, Self, TypeAlias, TypeVar

from aiocoll._collectives import messages
from aiocoll._collectives.arguments import check_rank, check_timeout
from aiocoll._collectives.messages import Message
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.sweep import Sweeper
from aiocoll._context.refusals import Refused, refused_by, valid_tag
from aiocoll._diagnostics.stats import Stats, take_stats
from aiocoll._engine.operation import Operation, Plan, Starter
from aiocoll._gpu.buffers import following
from aiocoll._gpu.gateway import Gateway
from aiocoll._member import Member
from aiocoll._settings import Duration
from aiocoll_transports.protocol.matching.ledger import COLLECTIVE, MESSAGE, encode_tag
from aiocoll_transports.protocol.observe import recorder
from aiocoll_transports.protocol.observe.wording import name_error
from aiocoll_transports.protocol.scope import Scope

Tag: TypeAlias = int | str
Timeout: TypeAlias = Duration | None
Buffer = TypeVar("Buffer")
Out = TypeVar("Out")


class Core:
    _member: Member
    _scope: Scope
    _gateway: Gateway
    _starter: Starter
    _planner: Planner
    _sweeper: Sweeper

    def __init__(self) -> None:
        raise TypeError("a Context comes from aiocoll.connect() or aiocoll.local_group()")

    @classmethod
    def _create(cls, member: Member, context_id: int, members: Sequence[int]) -> Self:
        self = cls.__new__(cls)
        settings = member.settings
        host_numbers: dict[object, int] = {}
        hosts = tuple([host_numbers.setdefault(member.hosts[peer], len(host_numbers)) for peer in members])
        self._member = member
        self._scope = member.endpoint.open_scope(context_id, members, settings.timeout)
        self._gateway = Gateway(member.station, member.endpoint)
        self._scope.detour = self._gateway.detour
        chunk_size = member.chunk_size(members)
        self._starter = Starter(self._scope, member.pool, self._gateway, self.rank, hosts, chunk_size)
        self._planner = Planner(self.rank, hosts, member.are_crowded(members), chunk_size, self._starter)
        member.observe(self._scope)
        self._sweeper = Sweeper(self._scope, self._starter)
        return self

    @property
    def rank(self) -> int:
        return self._scope.rank

    @property
    def size(self) -> int:
        return self._scope.size

    def __repr__(self) -> str:
        return f"<Context rank {self.rank} of {self.size}{', closed' * self._scope.closed}>"

    def transport_to(self, peer: int) -> str:
        """How bytes travel to `peer`: "shm", "rdma", "tcp" or "inproc"; before first contact, the plan."""
        channel = self._scope.channels[check_rank(peer, "peer", self.size)]
        return self._member.endpoint.transport_to(channel.member)

    def stats(self) -> Stats:
        """A snapshot of this context's totals: in all, and by collective, peer and transport."""
        return take_stats(self._scope, self._gateway.routes)

    def describe(self) -> str:
        """The flight recorder, as text: the last calls, and those under way with whom they wait for."""
        return recorder.describe(self._scope)

    # Messages

    def send(
        self, buf: object, dst: int, *, stream: object = None, tag: Tag = 0, timeout: Timeout = None
    ) -> Operation[None]:
        """Send `buf` to rank `dst`. Ends once `buf` may be reused, which may be only after the `recv`."""
        return self._message(messages.send, tag, timeout, buf, dst, stream=stream)

    def recv(
        self,
        buf: object = None,
        src: int | None = None,
        *,
        like: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
    ) -> Operation[Message]:
        """Receive the next message of this tag from `src`, or from anyone. Cancelling loses no message.

        `buf` must have the sender's shape and type. Without it an array is allocated, of `like`'s kind.
        """
        return self._message(messages.recv, tag, timeout, buf, src, like, stream=stream)

    def sendrecv(
        self,
        sendbuf: object,
        dst: int,
        recvbuf: object = None,
        src: int | None = None,
        *,
        like: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
    ) -> Operation[Message]:
        """`send` and `recv` at once, which cannot deadlock. The buffers may be the same."""
        return self._message(messages.sendrecv, tag, timeout, sendbuf, dst, recvbuf, src, like, stream=stream)

    # Closing

    async def close(self) -> None:
        """Deliver what was sent, waiting up to `close_timeout` for that, and leave the group.

        Other unfinished calls fail with `ClosedError`. Cancelling this turns it into `abort`.
        """
        await self._close("has closed its context", self._member.settings.close_timeout)

    def abort(self) -> None:
        """Leave the group at once. Unfinished calls fail with `ClosedError`, and sent data may be lost."""
        self._member.abort(self._scope, "has aborted its context")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            await self.close()
        else:
            await self._close(f"has left after {name_error(error)}", 0)

    async def _close(self, story: str, patience: float) -> None:
        await self._member.close(self._scope, story, patience)
        await self._sweeper.wait_closed()

    def _collective(
        self, plan_call: Callable[..., Plan], tag: Tag, timeout: Timeout, *args: object, stream: object = None
    ) -> Operation[Any]:
        encoded, seconds = encode_tag(COLLECTIVE, tag), check_timeout(timeout)
        return self._starter.start(encoded, seconds, self._plan(plan_call, args, stream))

    def _refuse_collective(self, call: Refused) -> None:
        scope = self._scope
        if tag := valid_tag(COLLECTIVE, call.argument("tag", default=0)):
            scope.refuse(tag, call.name, call.error)
        else:
            scope.refuse_unplaced(COLLECTIVE, scope.collectives_made)

    def _message(
        self, plan_call: Callable[..., Plan], tag: Tag, timeout: Timeout, *args: object, stream: object
    ) -> Operation[Any]:
        self._starter.check_usable()
        encoded, seconds = encode_tag(MESSAGE, tag), check_timeout(timeout)
        return self._starter.start(encoded, seconds, self._plan(plan_call, args, stream))

    def _plan(self, plan_call: Callable[..., Plan], args: tuple[object, ...], stream: object) -> Plan:
        try:
            if stream is None:
                return plan_call(self._planner, *args)
            with following(stream):
                return plan_call(self._planner, *args)
        except BaseException as error:
            clear_frames(error.__traceback__)  # their views would keep the buffers from being resized
            raise


collective = refused_by(Core._refuse_collective)
