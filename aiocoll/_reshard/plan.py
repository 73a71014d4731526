"""`ReshardPlan`: what lasts from one run to the next, and the start and end of a run."""

import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from aiocoll._gpu.buffers import following, following_later
from aiocoll._reshard.crew import Crew
from aiocoll._reshard.leader import Leader
from aiocoll._reshard.protocol import Run
from aiocoll._reshard.receiver import Holding, Receiver
from aiocoll._reshard.routes import Layout
from aiocoll._reshard.sender import Copy, Sender
from aiocoll._reshard.shards import ShardSet
from aiocoll._settings import Duration
from aiocoll._settings.units import parse_duration
from aiocoll_transports.errors import AbortedError, AiocollError, CollectiveTimeoutError
from aiocoll_transports.protocol.observe.wording import name_ranks


@dataclass(frozen=True)
class ReshardReport:
    """What one `ReshardPlan.run` did on this rank.

    Attributes:
        version: The number of the version that the run moved.
        bytes_sent: The bytes sent to other ranks, including those that this rank relayed.
        bytes_received: The bytes received from other ranks.
        failed: On senders, the receivers that died, gave up or took longer than `receiver_timeout`. All
            senders have the same list.
    """

    version: int
    bytes_sent: int
    bytes_received: int
    failed: list[int]


class _Options(NamedTuple):
    delta: bool
    out: object
    keep_copy: bool
    receiver_timeout: Duration | None
    timeout: Duration | None


class ReshardPlan:
    """Which rank sends which part of each array to whom. Get one from `Context.plan_reshard`."""

    _ctx: Any
    _layout: Layout
    _have: Mapping[str, object]
    _want: Mapping[str, object]
    _latest: int
    """The last version that this rank has begun or heard of."""
    _copy: Copy
    _holding: Holding
    _failed: list[int]
    _is_running = False

    def __init__(self) -> None:
        raise TypeError("a ReshardPlan comes from ctx.plan_reshard(have, want)")

    @classmethod
    def _create(
        cls,
        ctx: Any,
        layout: Layout,
        have: Mapping[str, object],
        want: Mapping[str, object],
        latest: int,
        previous: "ReshardPlan | None",
    ) -> Self:
        self = cls.__new__(cls)
        self._ctx, self._layout, self._have, self._want, self._latest = ctx, layout, have, want, latest
        self._copy, self._holding, self._failed = Copy(), Holding(), []
        if previous is not None:
            previous._latest_when_idle()
            if layout.had:
                self._copy, previous._copy = previous._copy, self._copy
            if layout.wanted == previous._layout.wanted:
                self._holding, previous._holding = previous._holding, self._holding
        return self

    def __repr__(self) -> str:
        layout = self._layout
        return (
            f"<ReshardPlan of rank {self._ctx.rank}: has {len(layout.had)} boxes, wants {len(layout.wanted)}>"
        )

    @property
    def version(self) -> int | None:
        """The newest version that this rank has received whole, and not begun to overwrite since."""
        return self._holding.version or None

    def run(
        self,
        *,
        delta: bool = False,
        out: Mapping[str, object] | None = None,
        keep_copy: bool = True,
        receiver_timeout: Duration | None = None,
        stream: object = None,
        timeout: Duration | None = None,
    ) -> Coroutine[Any, Any, ReshardReport]:
        """Send the present contents of `have` as the next version, and receive them into `want`.

        Every rank calls, and awaits a `ReshardReport`. A receiver that is dead or too slow fails alone.

        Args:
            delta: If true on both sides, a receiver that holds the last version gets only what has changed.
            out: Buffers to receive into, in place of `want`.
            keep_copy: Whether a sender keeps a copy of what it sends, which it needs for the next delta.
            receiver_timeout: How many seconds the senders wait for a receiver; by default the context's.
            timeout: The limit of the run. Without it, a receiver waits for the senders to begin for as long
                as that takes.
        """
        self._count_run()
        follow = following_later(None) if stream is None else partial(following, stream)
        options = _Options(delta, out, keep_copy, receiver_timeout, timeout)
        return self._run(Run(self._ctx, self._layout, self._latest, follow), options)

    def _count_run(self) -> None:
        """A sender's call counts whatever becomes of it, or two senders could mix different steps."""
        if self._ctx.rank in self._layout.senders or self._ctx.rank not in self._layout.receivers:
            self._latest += 1

    async def _run(self, run: Run, options: _Options) -> ReshardReport:
        self._ctx._executor.check_usable()
        was_running, self._is_running = self._is_running, True
        try:
            async with Crew() as crew:
                roles = _Roles(self, run)
                if was_running:
                    raise RuntimeError("this plan is running already; await one run before the next")
                timeout = _seconds(options.timeout, "timeout", math.inf)
                roles.start(crew, options)
                if not await crew.join(timeout):
                    awaited = {line.peer for line in run.lines if line.is_awaited} - {run.rank}
                    raise _timed_out(timeout, awaited or {run.leader})
        finally:
            self._is_running = was_running
            self._latest = max(self._latest, run.version)
            for line in list(run.lines):
                line.close()
        self._failed = run.failed
        if roles.receiver_error is not None:
            raise roles.receiver_error
        return ReshardReport(run.version, run.bytes_sent, run.bytes_received, list(run.failed))

    def _latest_when_idle(self) -> int:
        if self._is_running:
            raise RuntimeError("previous is still running; await or cancel its run before planning again")
        return self._latest


class _Roles:
    """Making this opens a sender's lines, so that its peers hear of any error from then on."""

    def __init__(self, plan: ReshardPlan, run: Run) -> None:
        self._plan, self._run = plan, run
        sends = run.rank in run.layout.senders
        self._leader = Leader(run, plan._failed) if sends and run.rank == run.leader else None
        self._sender = Sender(run, plan._copy) if sends else None
        self.receiver_error: AiocollError | None = None
        """That of a rank which sends too, and must go on sending."""

    def start(self, crew: Crew, options: _Options) -> None:
        run = self._run
        seconds = _seconds(options.receiver_timeout, "receiver_timeout", run.patience)
        run.patience = _seconds(options.timeout, "timeout", run.patience)
        if options.delta and not options.keep_copy:
            raise ValueError("delta=True compares with the copy that keep_copy=False drops; pass one of them")
        crew.start(self._play(crew, options, seconds))

    async def _play(self, crew: Crew, options: _Options, seconds: float) -> None:
        run, plan = self._run, self._plan
        had, target = await self._read(options)
        if self._leader is not None:
            crew.start(self._among_senders(partial(self._leader.lead, seconds)))
        if self._sender is not None:
            send = partial(self._sender.send, had, delta=options.delta, keep_copy=options.keep_copy)
            crew.start(self._among_senders(send))
        if run.rank in run.layout.receivers and run.layout.senders:
            if self._sender is None:
                await run.await_summons()
            line = run.line_to_leader("receiver")
            try:
                await Receiver(run, plan._holding, target).receive(line, delta=options.delta)
            except AiocollError as error:
                line.close()
                self.receiver_error = error

    async def _among_senders(self, role: Callable[[], Awaitable[None]]) -> None:
        try:
            await role()
        except AbortedError as error:
            raise AbortedError(
                f"rank {error.rank} gave up version {self._run.version}: a sender's run failed, or came too "
                "late; run again on all senders",
                error.rank,
            ) from None

    async def _read(self, options: _Options) -> tuple[ShardSet, ShardSet]:
        run, plan = self._run, self._plan
        had = ShardSet(plan._have, "have", run.rank)
        arrays, argument = (plan._want, "want") if options.out is None else (options.out, "out")
        target = ShardSet(arrays, argument, run.rank)
        for shards, labels in (had, run.layout.had), (target, run.layout.wanted):
            await shards.read(run.pacer.step, writable=shards is target, following=run.following)
            shards.check_layout(labels)
        target.check_apart(had)
        return had, target


def _seconds(value: object, argument: str, default: float) -> float:
    return default if value is None else parse_duration(value, argument)


def _timed_out(timeout: float, awaited: set[int]) -> CollectiveTimeoutError:
    text = f"a reshard timed out after {timeout:g} s: it waited for {name_ranks(awaited)}"
    return CollectiveTimeoutError(text, awaited)
