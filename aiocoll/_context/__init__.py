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
    """One rank's handle on a group. Get one from `connect`, and use it on that event loop only.

    A call that communicates starts at once and returns an `Operation`. Await that for the result that is
    described here. Every rank must make a collective call; only the two ranks concerned send and receive a
    message. `abandon`, `abort`, `describe`, `empty`, `stats` and `transport_to` are plain methods.

    A buffer is a NumPy, torch, CuPy or JAX array, or anything else with DLPack or the buffer protocol. Leave
    it alone until the call has ended. Its rows are its items along the first axis.

    A bad argument raises `TypeError` or `ValueError`. Awaiting a call raises `MismatchError` if the ranks'
    calls differ, `PeerLostError` if a rank that it needs is gone, and `CollectiveTimeoutError` if time runs
    out. A collective that is cancelled, times out or is refused also fails on the peers that wait for it. The
    context stays usable.

    These arguments mean the same in every call that has them.

    Keyword Args:
        tag: An int or str. Collectives with the same tag pair up across ranks in the order of the calls, and
            so do messages. Give each task that calls on its own schedule a tag of its own.
        timeout: The limit in seconds. None means the context's timeout for a collective, and no limit for a
            message.
        algorithm: "auto", or one of `aiocoll.algorithms.names`.
        root: The rank that has the data to send, or that gets the result.
        out: A buffer to write the result to. Without it, a call that does not work in place makes a new array
            of the same library as `buf`.
        like: The library of a new array on a rank that passes no buffer: an array, or "numpy" (the default),
            "torch", "jax" or "cupy".
        codec: What encodes objects: anything with `dumps` and `loads`. With `pickle`, peers can run code in
            this process. An encoded object may take up to 256 MiB.
        stream: The CUDA stream on which a GPU buffer is ordered.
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
        """Each member's rank in the context that this one was made from, or None for one that joined.

        The property itself is None if this context came from `connect`.
        """
        return self._parent_ranks

    def __repr__(self) -> str:
        return f"<Context rank {self.rank} of {self.size}{', closed' * self._comm.closed}>"

    def transport_to(self, peer: int) -> str:
        """Return the name of the transport to rank `peer`: "shm", "rdma", "tcp" or "inproc".

        Before the two ranks have communicated, it is the transport that they plan to use.
        """
        channel = self._comm.channels[check_rank(peer, "peer", self.size)]
        return self._member.endpoint.transport_to(channel.member)

    def stats(self) -> Stats:
        """Return a `Stats` of the calls and bytes so far: in all, and by collective, peer and transport."""
        return take_stats(self._comm, self._device_ops.routes)

    def describe(self) -> str:
        """Return a text for debugging: the last calls, those under way, and the messages not yet received."""
        return recorder.describe(self._comm)

    def empty(self, shape: int | Iterable[int], dtype: Any = "float32", *, like: object = None) -> Any:
        """Return an uninitialised NumPy array in shared memory, which saves a copy within a host.

        With `like="torch"`, or a tensor, it returns a tensor on the CPU. Only this rank calls. Any call takes
        the array or a view of it, whatever the other ranks pass. It outlives the context, and is freed with
        its last view. A forked child shares it.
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
        """Return a `ReshardPlan` that moves named arrays between ranks that shard them differently.

        Every rank calls. No data moves until `ReshardPlan.run`, which may be called again and again.

        Args:
            have: What this rank can send, by name. A value is an array, a `Shard`, a list of shards or a
                `DTensor`.
            want: The buffers that this rank wants filled, in the same form.
            previous: The plan from before a `shrink` or `grow`, so that receivers keep their versions.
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

        Every rank calls; one that passes None gets None. Close the new context yourself, or write `async with
        ctx.split(color) as group`, as you may for `subgroup`, `shrink` and `grow` too. If you cancel the
        call, members that already have the new context see this rank leave it.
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
        """Hold a vote that works even if ranks have died, and return every survivor the same bool.

        The answer is true only if every member passed a true `flag`. The call also fails this tag's
        unfinished collectives and restarts their order on all ranks. So agree before you retry a call that
        may have failed on some ranks only.
        """
        return self._voter.agree(bool(flag), tag, check_timeout(timeout))

    @refused_by(lambda self, call: self._regrouper.refuse(call))
    def shrink(
        self, exclude: Iterable[int] = (), quorum: bool = True, *, timeout: Timeout = None
    ) -> Operation[Self]:
        """Return a new context of the surviving ranks, in their order. Every survivor calls.

        Args:
            exclude: Ranks to leave out although they are alive. They raise `PeerLostError`.
            quorum: Require the survivors to outnumber the ranks that are unreachable but not known to have
                exited, or else raise `PeerLostError`. This keeps both sides of a network partition from going
                on.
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

        Args:
            min: How many newcomers to wait for.
            max: How many to admit at most, or None for no limit.
            store: Where to find them. By default it is the store at which the group met.
        """
        return self._regrouper.grow(min, max, store, timeout)

    # Closing

    async def close(self) -> None:
        """Deliver the messages that were sent, and leave the group. `async with` does this for you.

        It waits up to the setting `close_timeout` for the delivery. Other unfinished calls fail with
        `ClosedError`. Cancelling it has the effect of `abort`.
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
