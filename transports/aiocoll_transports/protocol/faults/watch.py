"""The timers of a call that has had to wait: probes, the roll call, the log line and the deadline."""

import asyncio
import bisect
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from aiocoll_transports.errors import CollectiveTimeoutError
from aiocoll_transports.protocol.faults.rollcall import RollCall
from aiocoll_transports.protocol.matching.call import Call
from aiocoll_transports.protocol.matching.ledger import MESSAGE, UPKEEP
from aiocoll_transports.protocol.observe.recorder import awaited_ranks
from aiocoll_transports.protocol.observe.wording import name_call, name_ranks
from aiocoll_transports.protocol.wire.notes import Failure

if TYPE_CHECKING:
    from aiocoll_transports.protocol.communicator import Communicator

log = logging.getLogger("aiocoll")

PROBE_AFTER = 0.05
LOOK_AROUND_AFTER = 0.25
LOG_AFTER = 30.0
# A rank that has answered may freeze later, so a roll call is held only shortly before its result is needed.
ROLL_CALL_LEAD = 1.0
ROLL_CALL_ROUNDS = 4
# Peers get this long to answer even if that is past a very short deadline.
ROLL_CALL_GRACE = 0.1
# Long enough for the loop to poll once, in case it was blocked while the call's data came.
LAST_LOOK = 0.001


def _lead(moment: float) -> float:
    return min(moment / 2, ROLL_CALL_LEAD)


class Watch:
    def __init__(self, comm: "Communicator", call: Call) -> None:
        self._comm = comm
        self._call = call
        self._loop = comm.reactor.loop
        self._started = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._roll_calls: list[RollCall] = []
        self._final_roll_call: RollCall | None = None
        self._answers_due = 0.0
        self.ended: set[int] = set()
        """The ranks on which the call is known to be over."""
        self.timeout = comm.timeout_of(call)

        self._steps: list[tuple[float, Callable[[], None]]] = []
        if not call.tag.startswith(MESSAGE):
            self._plan(PROBE_AFTER, self._probe)
            if not call.tag.startswith(UPKEEP):
                self._plan(LOOK_AROUND_AFTER, comm.link_to_neighbours)
                self._plan(self.timeout - _lead(self.timeout), self._prepare_expiry)
                if self.timeout > LOG_AFTER:
                    self._plan(LOG_AFTER - _lead(LOG_AFTER), self._prepare_log)
        elif None in call.awaited():
            self._plan(PROBE_AFTER, comm.link_to_all)
        if comm.tracer is not None:
            self._plan(PROBE_AFTER, partial(comm.tracer.still_waiting, comm, call))
        self._plan(self.timeout, self._near_deadline)
        self._set_timer()

    @property
    def waited(self) -> float:
        return self._loop.time() - self._started

    def stop(self) -> None:
        self._steps.clear()
        for roll_call in self._roll_calls:
            roll_call.end()
        if self._timer is not None:
            self._timer.cancel()

    def _plan(self, waited: float, step: Callable[[], None]) -> None:
        if waited < math.inf:
            bisect.insort(self._steps, (waited, step), key=lambda planned: planned[0])

    def _set_timer(self) -> None:
        if self._steps:
            delay = self._started + self._steps[0][0] - self._loop.time()
            self._timer = self._loop.call_later(max(0, delay), self._take_step)

    def _take_step(self) -> None:
        _, step = self._steps.pop(0)
        if not self._call.over and not self._comm.endpoint.forked:
            step()
            self._set_timer()

    def _probe(self) -> None:
        self._call.start_probing()
        for channel in self._call.awaited():
            if channel and channel not in (self._call.probed or ()):
                self._comm.probe(self._call, channel)

    def _call_roll(self, duration: float) -> RollCall:
        # Steps are counted from now: if our own loop was blocked, the peers must still get time to answer.
        roll_call = RollCall(self._comm, self._call)
        self._roll_calls.append(roll_call)
        for later in range(1, ROLL_CALL_ROUNDS):
            self._plan(self.waited + duration * later / ROLL_CALL_ROUNDS, roll_call.ask_again)
        return roll_call

    def _prepare_log(self) -> None:
        roll_call = self._call_roll(_lead(LOG_AFTER))
        self._plan(self.waited + _lead(LOG_AFTER), partial(self._log, roll_call))

    def _log(self, roll_call: RollCall) -> None:
        roll_call.end()
        self.ended.update(rank for rank, state in roll_call.attendance.items() if state in ("ended", "gone"))
        blame = self._blame(self._missing(roll_call), roll_call)
        log.warning(
            "rank %d has waited %g s in %s: %s", self._comm.rank, LOG_AFTER, name_call(self._call), blame
        )

    def _prepare_expiry(self) -> None:
        duration = max(self.timeout - self.waited, ROLL_CALL_GRACE)
        self._final_roll_call = self._call_roll(duration)
        self._answers_due = self.waited + duration
        # Callers exclude the ranks that a timeout names, so none is named merely for its neighbours' silence.
        self._plan(self.waited + duration / 2, self._final_roll_call.dial_the_isolated)

    def _near_deadline(self) -> None:
        expiry = self.waited + LAST_LOOK
        if self._final_roll_call is not None and self._final_roll_call.silent():
            expiry = max(expiry, self._answers_due)
        self._plan(expiry, self._expire)

    def _expire(self) -> None:
        comm, missing = self._comm, self._missing(self._final_roll_call)
        story = f"timed out after {self.timeout:g} s: {self._blame(missing, self._final_roll_call)}"
        failure = Failure("timeout", f"rank {comm.rank} {story}", comm.rank, tuple(missing), self.timeout)
        comm.fail(self._call, failure, CollectiveTimeoutError(f"{name_call(self._call)} {story}", missing))

    def _missing(self, roll_call: RollCall | None) -> list[int]:
        comm = self._comm
        if roll_call is None:
            return awaited_ranks(comm, self._call)
        # A rank that has left did its part, or else the call would have failed for want of it.
        return [
            rank
            for rank, channel in enumerate(comm.channels)
            if roll_call.attendance.get(rank, "absent") in ("absent", "behind")
            and rank not in self.ended
            and channel not in comm.departed
        ]

    def _blame(self, missing: list[int], roll_call: RollCall | None) -> str:
        if self._call.tag.startswith(MESSAGE):
            return f"it waited for {name_ranks(missing)}" if missing else "the link is too slow"
        behind = [rank for rank in missing if roll_call and roll_call.attendance.get(rank) == "behind"]
        faults = {
            "did not make the call, or did not answer": sorted(set(missing).difference(behind)),
            "did not keep up with the stream's items": behind,
        }
        if missing:
            return "; ".join(f"{name_ranks(ranks)} {fault}" for fault, ranks in faults.items() if ranks)
        if self._call.kind == "grow":
            return (
                "too few processes have come to join; "
                "each must call connect(join=True) with this group's store, name and token"
            )
        return "every rank has made the call, so it may only need more time"
