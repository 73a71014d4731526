"""`agree`, and the voting that `shrink` and `grow` share with it. These still work when ranks have died.

Each runs as a task beside its operation. Cancelling the operation only ends the waiting, since the
others may already have counted this rank's vote.
"""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from aiocoll._collectives.refusals import Refused, valid_tag
from aiocoll._engine.executor import Executor
from aiocoll._engine.operation import Operation
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Group
from aiocoll_transports.errors import MismatchError, PeerLostError
from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.faults.agreement import Agreement, Decide
from aiocoll_transports.protocol.matching.ledger import AGREEMENT, COLLECTIVE, encode_tag

_Result = TypeVar("_Result")

_YES, _NO, _OUT_OF_STEP = b"y", b"n", b"?"


class Voter:
    """Takes this rank's part in the agreements of one context."""

    def __init__(self, comm: Communicator, executor: Executor) -> None:
        self._comm = comm
        self._executor = executor
        self._tasks: set[asyncio.Task[Any]] = set()

    def agree(self, flag: bool, tag: int | str, timeout: float | None) -> Operation[bool]:
        self._comm.fence(encode_tag(COLLECTIVE, tag))
        vote = (_YES if flag else _NO) + self._comm.mark(AGREEMENT)

        async def decide(votes: Mapping[int, bytes]) -> bytes:
            if len({each[1:] for each in votes.values()}) > 1:
                return _OUT_OF_STEP
            return _YES if [each[:1] for each in votes.values()] == [_YES] * self._comm.size else _NO

        async def take_part(agreement: Agreement, unwanted: asyncio.Event) -> bool:
            outcome = await self.outcome("agree", agreement, vote, decide)
            if outcome == _OUT_OF_STEP:
                raise MismatchError(
                    "agree failed: an earlier agree had a bad tag on some ranks only; shrink() lines them up"
                )
            return outcome == _YES

        return self.settle("agree", encode_tag(AGREEMENT, tag), timeout, take_part)

    def refuse(self, call: Refused) -> None:
        tag = call.argument("tag", 1, default=0)
        if valid_tag(AGREEMENT, tag):
            self.agree(False, tag, None).cancel()
        else:  # this rank has skipped a fence too
            for space in AGREEMENT, COLLECTIVE:
                self._comm.refuse_unplaced(space, self._comm.collectives_made)

    async def outcome(self, call: str, agreement: Agreement, vote: bytes, decide: Decide) -> bytes:
        outcome = await agreement.run(vote, decide)
        self._executor.check_usable()
        if outcome is None:
            others = (rank for rank in range(self._comm.size) if rank != self._comm.rank)
            raise PeerLostError(
                f"{call} failed: rank {self._comm.rank} has been excluded from this context", others
            )
        return outcome

    def settle(
        self,
        call: str,
        tag: bytes,
        timeout: float | None,
        take_part: Callable[[Agreement, asyncio.Event], Coroutine[Any, Any, _Result]],
    ) -> Operation[_Result]:
        """Start `take_part` in the tag's next agreement. Its event is set if nobody waits any more."""
        comm = self._comm
        unwanted = asyncio.Event()
        agreement = comm.agreements.open(tag, comm.next_sequence(tag))
        task = self._start_task(take_part(agreement, unwanted))

        async def wait(group: Group) -> _Result:
            await group._wait_for(task)
            return task.result()

        def discard() -> None:
            unwanted.set()
            task.add_done_callback(_drop_result)

        return self._executor.start(tag, timeout, Invocation(call, wait, discard=discard))

    async def wait_closed(self) -> None:
        if self._tasks and not self._comm.endpoint.forked:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _start_task(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        # Not create_task: under an eager task factory the work would start before its call.
        task = asyncio.Task(work, loop=self._comm.reactor.loop, name="aiocoll agreement")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _drop_result(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and task.exception() is None and not isinstance(made := task.result(), bool):
        made._abandon()  # the context of a `shrink` or `grow`
