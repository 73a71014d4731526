"""`Context`: the calls that users make. Each is checked, takes its place in the order, and starts."""

import json
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeAlias, TypeVar, overload

from aiocoll._buffers import shared
from aiocoll._collectives import (
    fused,
    gather,
    messages,
    object_pieces,
    objects,
    reduce,
    scattered,
    split,
    spread,
    uneven,
)
from aiocoll._collectives.agree import Voter
from aiocoll._collectives.arguments import check_rank, check_timeout
from aiocoll._collectives.dispatch import Dispatcher
from aiocoll._collectives.messages import Message
from aiocoll._collectives.objects import Codec
from aiocoll._collectives.operators import Op
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.ragged import Ragged
from aiocoll._collectives.refusals import collective, refused_by
from aiocoll._collectives.regroup import Regrouper
from aiocoll._collectives.residual import Residual
from aiocoll._collectives.split import Splitter
from aiocoll._collectives.stream import Stream, broadcast_stream
from aiocoll._collectives.sweep import Sweeper
from aiocoll._collectives.wildcards import ANY, NOBODY, AnyTag, Nobody
from aiocoll._diagnostics.stats import Stats, take_stats
from aiocoll._engine.entry import cached_collective, cached_message
from aiocoll._engine.executor import Executor
from aiocoll._engine.operation import Operation
from aiocoll._gpu.ops import DeviceOps
from aiocoll._member import LocalMember
from aiocoll._reshard import ReshardPlan, plan_reshard
from aiocoll._settings import Duration
from aiocoll._stores.store import Store
from aiocoll_transports.errors import ClosedError
from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.matching.ledger import COLLECTIVE, MESSAGE, WILDCARD, encode_tag
from aiocoll_transports.protocol.observe import recorder
from aiocoll_transports.protocol.observe.wording import name_error

Tag: TypeAlias = int | str
Timeout: TypeAlias = Duration | None
Buffer = TypeVar("Buffer")
Out = TypeVar("Out")


def _receiving(tag: object) -> object:
    """Only a receive may have `ANY`."""
    return WILDCARD if tag is ANY else tag


class Context:
    """One rank's handle on a group. Get one from `connect`, and use it from that event loop only.

    Each call starts at once and returns an `Operation`. Collectives with the same `tag` pair up across
    ranks in the order of the calls. `timeout` is in seconds; None means the context's for a collective,
    and no limit for `send` and `recv`. A call that is cancelled, times out or is refused fails on the
    peers that wait for it too, and leaves the context usable.
    """

    _member: LocalMember
    _comm: Communicator
    _device_ops: DeviceOps
    _executor: Executor
    _planner: Planner
    _collective: Callable[..., Operation[Any]]
    _message: Callable[..., Operation[Any]]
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
    def rank(self) -> int:
        return self._comm.rank

    @property
    def size(self) -> int:
        return self._comm.size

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

    # Reductions

    @overload
    def allreduce(
        self,
        buf: Buffer,
        op: Op = ...,
        *,
        out: None = None,
        accumulate: Any = ...,
        compress: str | None = ...,
        residual: Residual | None = ...,
        stream: object = ...,
        tag: Tag = ...,
        timeout: Timeout = ...,
        algorithm: str = ...,
        base: int | None = ...,
    ) -> Operation[Buffer]: ...

    @overload
    def allreduce(
        self,
        buf: object,
        op: Op = ...,
        *,
        out: Out,
        accumulate: Any = ...,
        compress: str | None = ...,
        residual: Residual | None = ...,
        stream: object = ...,
        tag: Tag = ...,
        timeout: Timeout = ...,
        algorithm: str = ...,
        base: int | None = ...,
    ) -> Operation[Out]: ...

    @cached_collective
    @collective
    def allreduce(
        self,
        buf: object,
        op: Op = "sum",
        *,
        out: object = None,
        accumulate: Any = None,
        compress: str | None = None,
        residual: Residual | None = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
        base: int | None = None,
    ) -> Operation[Any]:
        """Reduce every rank's `buf`, element by element. All ranks get the same bits.

        The result replaces `buf`, or goes to `out` and leaves `buf` as it was; that buffer is returned.
        `accumulate="float32"` keeps 16-bit floats in float32 until the end. `base` is for "bcube".
        `compress="bfloat16"` or `"int8"` rounds what leaves a host, for a sum or mean of floats. A `residual`
        carries the rounding error into the next call.
        """
        options = accumulate, algorithm, base, compress, residual
        return self._collective(reduce.allreduce, tag, timeout, buf, op, out, *options, stream=stream)

    @cached_collective
    @collective
    def reduce(
        self,
        buf: object,
        root: int = 0,
        op: Op = "sum",
        *,
        out: object = None,
        accumulate: Any = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """As `allreduce` on the root. Elsewhere it returns None, and touches neither `buf` nor `out`."""
        return self._collective(
            reduce.reduce, tag, timeout, buf, root, op, out, accumulate, algorithm, stream=stream
        )

    @cached_collective
    @collective
    def reduce_scatter(
        self,
        buf: object,
        op: Op = "sum",
        *,
        counts: Iterable[int] | None = None,
        out: object = None,
        accumulate: Any = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """Reduce every rank's `buf`, and return this rank its `counts[rank]` rows of the result.

        By default the rows are cut as `np.array_split` cuts. `buf` is unchanged unless `out` is a view of it.
        """
        return self._collective(
            reduce.reduce_scatter, tag, timeout, buf, op, counts, out, accumulate, algorithm, stream=stream
        )

    @cached_collective
    @collective
    def scan(
        self,
        buf: object,
        op: Op = "sum",
        *,
        out: object = None,
        accumulate: Any = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """Replace `buf`, or fill `out`, with the reduction over ranks 0 to this one, and return it."""
        return self._collective(reduce.scan, tag, timeout, buf, op, out, accumulate, algorithm, stream=stream)

    @collective
    def allreduce_many(
        self,
        arrays: Iterable[object] | Mapping[Any, object],
        op: Op = "sum",
        *,
        accumulate: Any = None,
        compress: str | None = None,
        residual: Residual | None = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
        base: int | None = None,
    ) -> Operation[Any]:
        """`allreduce` each array of a list, or of a dict by key, in place, in one call. Returns `arrays`."""
        options = accumulate, algorithm, base, compress, residual
        return self._collective(fused.allreduce_many, tag, timeout, arrays, op, *options, stream=stream)

    # Collectives that only move data. Pieces are cut along the first axis, and counts are in rows.

    @cached_collective
    @collective
    def barrier(self, *, tag: Tag = 0, timeout: Timeout = None, algorithm: str = "auto") -> Operation[None]:
        """Wait until every rank has made this call."""
        return self._collective(spread.barrier, tag, timeout, algorithm)

    @cached_collective
    @collective
    def broadcast(
        self,
        buf: Buffer,
        root: int = 0,
        *,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Buffer]:
        """Fill every rank's `buf` with the root's, and return `buf`."""
        return self._collective(spread.broadcast, tag, timeout, buf, root, algorithm, stream=stream)

    @collective
    def broadcast_many(
        self,
        arrays: Iterable[object] | Mapping[Any, object],
        root: int = 0,
        *,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """`broadcast` each array of a list, or of a dict by key, in one call. Returns `arrays`."""
        return self._collective(fused.broadcast_many, tag, timeout, arrays, root, algorithm, stream=stream)

    @collective
    def broadcast_stream(
        self,
        items: Iterable[tuple[str, object]]
        | AsyncIterable[tuple[str, object]]
        | Mapping[str, object]
        | None = None,
        root: int = 0,
        *,
        out: Mapping[str, object] | None = None,
        like: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Stream:
        """Send the root's `(name, array)` pairs to all ranks, which take them from the `Stream` in turn.

        Other ranks pass None, and get new arrays of `like`'s kind, or `out[name]` filled in place. The
        whole stream is one call, with one place in the order and one `timeout`. An array on a GPU follows
        the CUDA `stream` as it stands when that array's turn comes.
        """
        result = Stream.__new__(Stream)
        result._operation = self._collective(
            broadcast_stream, tag, timeout, result, items, root, out, like, stream, algorithm
        )
        return result

    @cached_collective
    @collective
    def allgather(
        self,
        buf: object,
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """Return every rank's `buf`, as an array of shape `(size, *buf.shape)`.

        `out` may also be flat, joined along the first axis, or a list of arrays, and may contain `buf`.
        """
        return self._collective(gather.allgather, tag, timeout, buf, out, algorithm, stream=stream)

    @cached_collective
    @collective
    def gather(
        self,
        buf: object,
        root: int = 0,
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """As `allgather` on the root. Elsewhere it returns None, and does not touch `out`."""
        return self._collective(gather.gather, tag, timeout, buf, root, out, algorithm, stream=stream)

    @collective
    def scatter(
        self,
        buf: object,
        root: int = 0,
        *,
        out: object = None,
        like: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """Return row `rank` of the root's `buf`, of shape `(size, …)`.

        Other ranks pass None, and get an array of `like`'s kind unless they pass `out`.
        """
        return self._collective(spread.scatter, tag, timeout, buf, root, out, like, algorithm, stream=stream)

    @cached_collective
    @collective
    def alltoall(
        self,
        buf: object,
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """Send row `j` of `buf` to rank `j`, and return what came, a row from each. `out` may be `buf`."""
        return self._collective(gather.alltoall, tag, timeout, buf, out, algorithm, stream=stream)

    @collective
    def allgatherv(
        self,
        buf: object,
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Ragged]:
        """Return every rank's rows, end to end, and how many each had. `out` may have rows to spare."""
        return self._collective(uneven.allgatherv, tag, timeout, buf, out, algorithm, stream=stream)

    @collective
    def gatherv(
        self,
        buf: object,
        root: int = 0,
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Ragged | None]:
        """As `allgatherv` on the root. Elsewhere it returns None, and does not touch `out`."""
        return self._collective(uneven.gatherv, tag, timeout, buf, root, out, algorithm, stream=stream)

    @collective
    def scatterv(
        self,
        buf: object,
        counts: Iterable[int] | None,
        root: int = 0,
        *,
        out: object = None,
        like: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """Return this rank's `counts[rank]` rows of the root's `buf`.

        Other ranks pass None for both. `out` may have rows to spare; else the result is of `like`'s kind.
        """
        return self._collective(
            spread.scatterv, tag, timeout, buf, counts, root, out, like, algorithm, stream=stream
        )

    @collective
    def alltoallv(
        self,
        buf: object,
        counts: Iterable[int],
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Ragged]:
        """Send `counts[j]` rows of `buf` to rank `j`, and return what came. `out` may have rows to spare."""
        return self._collective(uneven.alltoallv, tag, timeout, buf, counts, out, algorithm, stream=stream)

    @collective
    def broadcast_object(
        self,
        obj: object = None,
        root: int = 0,
        *,
        codec: Codec = json,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """Return the root's `obj`, as `codec` decodes it on every rank. Encoded, it may take 256 MiB."""
        return self._collective(objects.broadcast_object, tag, timeout, obj, root, codec, algorithm)

    @collective
    def allgather_object(
        self,
        obj: object,
        *,
        codec: Codec = json,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[list[Any]]:
        """Return a list of every rank's `obj`, as `codec` decodes it. Encoded, each may take 256 MiB."""
        return self._collective(objects.allgather_object, tag, timeout, obj, codec, algorithm)

    @collective
    def gather_object(
        self,
        obj: object,
        root: int = 0,
        *,
        codec: Codec = json,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[list[Any] | None]:
        """As `allgather_object` on the root. Elsewhere it returns None."""
        return self._collective(object_pieces.gather_object, tag, timeout, obj, root, codec, algorithm)

    @collective
    def scatter_object(
        self,
        objs: Iterable[object] | None = None,
        root: int = 0,
        *,
        codec: Codec = json,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """Return item `rank` of the root's `objs`, as `codec` decodes it. Other ranks pass None."""
        return self._collective(object_pieces.scatter_object, tag, timeout, objs, root, codec, algorithm)

    @collective
    def alltoall_object(
        self,
        objs: Iterable[object],
        *,
        codec: Codec = json,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[list[Any]]:
        """Send item `j` of `objs` to rank `j`, and return a list of what came, an object from each."""
        return self._collective(object_pieces.alltoall_object, tag, timeout, objs, codec, algorithm)

    # Messages. A `dst` or `src` of `NOBODY` makes that half of a call do nothing.

    @cached_message
    def send(
        self,
        buf: object,
        dst: int | Nobody,
        *,
        rows: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
    ) -> Operation[None]:
        """Send `buf` to rank `dst`. Ends once `buf` may be reused, which may be only after the `recv`.

        With `rows`, a list or array of indices, it sends `buf[rows]` from where those lie.
        """
        if rows is not None:
            return self._message(scattered.send_rows, tag, timeout, buf, dst, rows, stream=stream)
        return self._message(messages.send, tag, timeout, buf, dst, stream=stream)

    @cached_message
    def recv(
        self,
        buf: object = None,
        src: int | Nobody | None = None,
        *,
        rows: object = None,
        like: object = None,
        stream: object = None,
        tag: Tag | AnyTag = 0,
        timeout: Timeout = None,
    ) -> Operation[Message]:
        """Receive the next message of this tag from `src`, or from anyone. Cancelling loses no message.

        `buf` must have the sender's shape and type, or with `rows`, `buf[rows]` must. Without it an array is
        allocated, of `like`'s kind. With `tag=ANY`, the result's `.tag` says which it was.
        """
        if rows is not None:
            return self._message(scattered.recv_rows, _receiving(tag), timeout, buf, src, rows, stream=stream)
        return self._message(messages.recv, _receiving(tag), timeout, buf, src, like, stream=stream)

    def sendrecv(
        self,
        sendbuf: object,
        dst: int | Nobody,
        recvbuf: object = None,
        src: int | Nobody | None = None,
        *,
        like: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
    ) -> Operation[Message]:
        """`send` and `recv` at once, which cannot deadlock. The buffers may be the same."""
        return self._message(messages.sendrecv, tag, timeout, sendbuf, dst, recvbuf, src, like, stream=stream)

    def send_many(
        self,
        arrays: Iterable[object],
        dst: int | Nobody,
        *,
        rows: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
    ) -> Operation[None]:
        """Send a list of arrays, or these `rows` of each, as one message for `recv_many`."""
        return self._message(scattered.send_many, tag, timeout, arrays, dst, rows, stream=stream)

    def recv_many(
        self,
        arrays: Iterable[object],
        src: int | Nobody | None = None,
        *,
        rows: object = None,
        stream: object = None,
        tag: Tag | AnyTag = 0,
        timeout: Timeout = None,
    ) -> Operation[Message]:
        """Receive a message of `send_many` into arrays of the same types and shapes, or into their `rows`."""
        return self._message(scattered.recv_many, _receiving(tag), timeout, arrays, src, rows, stream=stream)

    def send_object(
        self, obj: object, dst: int | Nobody, *, codec: Codec = json, tag: Tag = 0, timeout: Timeout = None
    ) -> Operation[None]:
        """Send `obj` as `codec` encodes it now, in at most 256 MiB, for `recv_object`."""
        return self._message(object_pieces.send_object, tag, timeout, obj, dst, codec)

    def recv_object(
        self,
        src: int | Nobody | None = None,
        *,
        codec: Codec = json,
        tag: Tag | AnyTag = 0,
        timeout: Timeout = None,
    ) -> Operation[Message]:
        """Receive a message of `send_object`, which must have used the same `codec`."""
        return self._message(object_pieces.recv_object, _receiving(tag), timeout, src, codec)

    def abandon(self, peer: int | Nobody, tag: Tag) -> None:
        """End the messages of this tag between this rank and `peer`, both ways. It does not wait.

        On both ranks, calls under way raise `AbortedError`, and messages that wait for a receive are dropped.
        Later calls raise too, for the last 4,096 such tags. So do not use the tag again.
        """
        self._executor.check_usable()
        if peer is not NOBODY:
            channel = self._comm.channels[check_rank(peer, "peer", self.size)]
            self._comm.abandoned_tags.abandon(channel, encode_tag(MESSAGE, tag))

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
    ) -> Operation[ReshardPlan]:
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

        Every rank calls; one that passes None gets None. The new context is closed on its own.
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
    def agree(self, flag: object = True, tag: Tag = 0, *, timeout: Timeout = None) -> Operation[bool]:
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
