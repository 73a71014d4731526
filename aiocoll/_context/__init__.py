"""`Context`: the calls that users make. Each is checked, takes its place in the order, and starts."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self

from aiocoll._buffers import shared
from aiocoll._collectives import (
    split,
)
from aiocoll._collectives.agree import Voter
from aiocoll._collectives.arguments import check_rank, check_timeout
from aiocoll._collectives.dispatch import Dispatcher
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.refusals import collective, refused_by
from aiocoll._collectives.regroup import Regrouper
from aiocoll._collectives.split import Splitter
from aiocoll._collectives.sweep import Sweeper
from aiocoll._context.messages import MessageCalls
from aiocoll._context.moving import MovingCalls
from aiocoll._context.objects import ObjectCalls
from aiocoll._context.reducing import ReducingCalls
from aiocoll._context.types import (
    Started,
    Tag,
    Timeout,
)
from aiocoll._context.uneven import UnevenCalls
from aiocoll._diagnostics.stats import Stats, take_stats
from aiocoll._engine.executor import Executor
from aiocoll._engine.operation import Operation
from aiocoll._gpu.ops import DeviceOps
from aiocoll._member import LocalMember
from aiocoll._reshard import ReshardPlan, plan_reshard
from aiocoll._stores.store import Store
from aiocoll_transports.errors import ClosedError
from aiocoll_transports.protocol.matching.ledger import COLLECTIVE, MESSAGE
from aiocoll_transports.protocol.observe import recorder
from aiocoll_transports.protocol.observe.wording import name_error


class Context(ReducingCalls, MovingCalls, UnevenCalls, ObjectCalls, MessageCalls):
    """One rank's handle on a group. Get one from `connect`, and use it from that event loop only.

    Each call starts at once and returns an `Operation`. Collectives with the same `tag` pair up across
    ranks in the order of the calls. `timeout` is in seconds; None means the context's for a collective,
    and no limit for `send` and `recv`. A call that is cancelled, times out or is refused fails on the
    peers that wait for it too, and leaves the context usable.
    """

    _member: LocalMember
    _device_ops: DeviceOps
    _planner: Planner
    _sweeper: Sweeper
    _splitter: Splitter[Self]
    _voter: Voter
    _regrouper: Regrouper[Self]
    _parent_ranks: tuple[int | None, ...] | None

    def __init__(self) -> None:
        raise TypeError("a Context comes from aiocoll.connect() or aiocoll.local_group()")

    @classmethod
    def _create(
        cls,
        member: LocalMember,
        context_id: int,
        members: Sequence[int],
        parent_ranks: tuple[int | None, ...] | None = None,
    ) -> Self:
        self = cls.__new__(cls)
        settings = member.settings
        host_numbers: dict[object, int] = {}
        hosts = tuple([host_numbers.setdefault(member.hosts[peer], len(host_numbers)) for peer in members])
        self._member = member
        self._comm = member.endpoint.open_comm(context_id, members, settings.timeout)
        self._device_ops = DeviceOps(member.gpu_runtime, self._comm)
        self._comm.devices, self._comm.pool = self._device_ops, member.pool
        chunk_size = member.chunk_size(members)
        self._executor = Executor(self._comm, self._device_ops, self.rank, hosts, chunk_size)
        situation = member.situation(members)
        self._planner = Planner(self.rank, hosts, situation, chunk_size, self._executor, settings)
        self._collective = Dispatcher(self._planner, COLLECTIVE).start
        self._message = Dispatcher(self._planner, MESSAGE).start
        member.observe(self._comm)
        self._sweeper = Sweeper(self._comm, self._executor)
        create = partial(cls._create, member)
        self._splitter = Splitter(member, self._comm, self._planner, create)
        self._voter = Voter(self._comm, self._executor)
        self._regrouper = Regrouper(member, self._comm, self._executor, self._voter, create)
        self._parent_ranks = parent_ranks
        return self

    @property
    def parent_ranks(self) -> tuple[int | None, ...] | None:
        """Each member's rank in the context that this one was made from, None for one that joined.

        None in all if this context came from `connect`.
        """
        return self._parent_ranks

    def __repr__(self) -> str:
        return f"<Context rank {self.rank} of {self.size}{', closed' * self._comm.closed}>"

    def transport_to(self, peer: int) -> str:
        """How bytes travel to `peer`: "shm", "rdma", "tcp" or "inproc"; before first contact, the plan."""
        channel = self._comm.channels[check_rank(peer, "peer", self.size)]
        return self._member.endpoint.transport_to(channel.member)

    def stats(self) -> Stats:
        """A snapshot of this context's totals: in all, and by collective, peer and transport."""
        return take_stats(self._comm, self._device_ops.routes)

    def describe(self) -> str:
        """The flight recorder, as text: the last calls, those under way, and the messages that are held."""
        return recorder.describe(self._comm)

    def empty(self, shape: int | Iterable[int], dtype: Any = "float32", *, like: object = None) -> Any:
        """An uninitialised array that the other ranks of this host read where it lies, saving a copy.

        With `like="torch"`, or a tensor, it is a tensor on the CPU. This call is local, not collective. Any
        call takes the array or a view of it, whatever the other ranks pass. It outlives the context, and is
        freed with its last view. A forked child shares it.
        """
        if self._comm.closed:
            raise ClosedError(self._comm.why_closed)
        return shared.empty(shape, dtype, like)

    # Resharding

    @collective
    def plan_reshard(
        self,
        have: Mapping[str, object] | None = None,
        want: Mapping[str, object] | None = None,
        *,
        previous: ReshardPlan | None = None,
        tag: Tag = 0,
        timeout: Timeout = None,
    ) -> Started[ReshardPlan]:
        """Work out who sends which boxes of the named arrays to whom. Every rank calls.

        A value is an array, a `Shard`, a `DTensor` or a list of `Shard`s. The plan's `run` moves the data, as
        often as wanted. After `shrink` or `grow`, `previous` keeps the versions that receivers hold.
        """
        return self._collective(plan_reshard, tag, timeout, self, have, want, previous)

    # New contexts on the links of this one

    @collective
    def split(
        self,
        color: int | str | None,
        key: int | None = None,
        *,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Self | None]:
        """Return a new context of the ranks that passed this `color`, ordered by `key` and then by rank.

        Every rank calls; one that passes None gets None. Close the new context yourself, or write
        `async with ctx.split(color) as group`, as you may for `subgroup`, `shrink` and `grow` too.
        If the call is cancelled, members that have the context already see this rank leave it.
        """
        fresh, derive = self._splitter.fresh_id("split"), self._splitter.derive
        return self._collective(split.split, tag, timeout, color, key, algorithm, fresh, derive)

    @refused_by(lambda self, call: self._splitter.refuse_subgroup(call))
    def subgroup(
        self, ranks: Iterable[int], *, tag: Tag = 0, timeout: Timeout = None, algorithm: str = "auto"
    ) -> Operation[Self]:
        """Return a new context of `ranks`, numbered in that order. Only they call, each with the same list.

        Calls for the same ranks and tag pair up in order, apart from this context's other calls.
        """
        return self._splitter.subgroup(ranks, tag, timeout, algorithm)

    # Recovery: the calls that still work when ranks have died

    @refused_by(lambda self, call: self._voter.refuse(call))
    def agree(self, flag: object = True, tag: Tag = 0, *, timeout: Timeout = None) -> Started[bool]:
        """Return every survivor the same answer: true only if every member passed a true `flag`.

        It fails this tag's unfinished collectives and lines up their order again, so agree before
        retrying a call that may have failed on some ranks only.
        """
        return self._voter.agree(bool(flag), tag, check_timeout(timeout))

    @refused_by(lambda self, call: self._regrouper.refuse(call))
    def shrink(
        self, exclude: Iterable[int] = (), quorum: bool = True, *, timeout: Timeout = None
    ) -> Operation[Self]:
        """Return a new context of the survivors, in their order, without the ranks in `exclude`.

        Ranks that are unreachable but not known to have exited may be alive. With `quorum`, the
        survivors must outnumber those, or all raise `PeerLostError`, as an excluded rank does.
        """
        return self._regrouper.shrink(exclude, quorum, timeout)

    @refused_by(lambda self, call: self._regrouper.refuse(call))
    def grow(
        self,
        min: int = 1,
        max: int | None = None,
        store: str | Store | None = None,
        *,
        timeout: Timeout = None,
    ) -> Operation[Self]:
        """Return a new context of the survivors, followed by processes that call `connect(join=True)`.

        Waits until `min` of those are there, and admits up to `max`. They are found through `store`,
        by default the one at which the group met.
        """
        return self._regrouper.grow(min, max, store, timeout)

    # Closing

    async def close(self) -> None:
        """Deliver what was sent, waiting up to `close_timeout` for that, and leave the group.

        Other unfinished calls fail with `ClosedError`. Cancelling this turns it into `abort`.
        """
        await self._close("has closed its context", self._member.settings.close_timeout)

    def abort(self) -> None:
        """Leave the group at once. Unfinished calls fail with `ClosedError`, and sent data may be lost."""
        self._splitter.abort_venues("has aborted its context")
        self._member.abort(self._comm, "has aborted its context")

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
        self._splitter.abort_venues(story)
        await self._member.close(self._comm, story, patience)
        await self._sweeper.wait_closed()
        await self._splitter.wait_closed()
        await self._voter.wait_closed()

    def _abandon(self) -> None:
        """Close a context that its caller never got."""
        self._member.abort(self._comm, "gave up the call that made this context")
