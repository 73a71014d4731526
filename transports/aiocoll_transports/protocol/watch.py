"""The timers of a call that has had to wait: probes, the roll call, the log line and the deadline."""

import asyncio
import bisect
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from aiocoll_transports.errors import CollectiveTimeoutError
from aiocoll_transports.protocol.ledger import MESSAGE, UPKEEP
from aiocoll_transports.protocol.matching import Call
from aiocoll_transports.protocol.notes import Failure
from aiocoll_transports.protocol.recorder import awaited_ranks
from aiocoll_transports.protocol.wording import name_call, name_ranks

if TYPE_CHECKING:
    from aiocoll_transports.protocol.scope import Scope

log = logging.getLogger("aiocoll")

PROBE_AFTER = 0.05
LOOK_AROUND_AFTER = 0.25
LOG_AFTER = 30.0
# A roll call links this rank to all others, so it is held only shortly before its result is needed.
ROLL_CALL_LEAD = 1.0
# Peers get this long to answer even if that is past a very short deadline.
ROLL_CALL_GRACE = 0.1
# Long enough for the loop to poll once, in case it was blocked while the call's data came.
LAST_LOOK = 0.001


def _lead(moment: float) -> float:
    return min(moment / 2, ROLL_CALL_LEAD)


class Watch:
    def __init__(self, scope: "Scope", call: Call) -> None:
        self._scope = scope
        self._call = call
        self._loop = scope.reactor.loop
        self._started = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._roll_called_at = math.inf
        self.answers = {scope.rank: "ended"}
        """What each rank last said of the call. This one need not be asked."""
        self.timeout = scope.timeout_of(call)

        self._steps: list[tuple[float, Callable[[], None]]] = []
        if not call.tag.startswith(MESSAGE):
            self._plan(PROBE_AFTER, self._probe)
            if not call.tag.startswith(UPKEEP):
                self._plan(LOOK_AROUND_AFTER, scope.link_to_neighbours)
                self._plan(self.timeout - _lead(self.timeout), self._call_roll)
                if self.timeout > LOG_AFTER:
                    self._plan(LOG_AFTER - _lead(LOG_AFTER), self._prepare_log)
        elif None in call.awaited():
            self._plan(PROBE_AFTER, scope.link_to_all)
        if scope.tracer is not None:
            self._plan(PROBE_AFTER, partial(scope.tracer.still_waiting, scope, call))
        self._plan(self.timeout, self._near_deadline)
        self._set_timer()

    @property
    def waited(self) -> float:
        return self._loop.time() - self._started

    def stop(self) -> None:
        self._steps.clear()
        if self._timer is not None:
            self._timer.cancel()

    def missing(self) -> list[int]:
        scope = self._scope
        if self._call.tag.startswith(MESSAGE):
            return awaited_ranks(scope, self._call)
        # A rank that has left did its part, or else the call would have failed for want of it.
        return [
            rank
            for rank, channel in enumerate(scope.channels)
            if self.answers.get(rank, "absent") == "absent" and channel not in scope.departed
        ]

    def _plan(self, waited: float, step: Callable[[], None]) -> None:
        if waited < math.inf:
            bisect.insort(self._steps, (waited, step), key=lambda planned: planned[0])

    def _set_timer(self) -> None:
        if self._steps:
            delay = self._started + self._steps[0][0] - self._loop.time()
            self._timer = self._loop.call_later(max(0, delay), self._take_step)

    def _take_step(self) -> None:
        _, step = self._steps.pop(0)
        if not self._call.over and not self._scope.endpoint.forked:
            step()
            self._set_timer()

    def _probe(self) -> None:
        if self._call.probed is None:
            self._call.probed = {}
        for channel in self._call.awaited():
            if channel and channel not in self._call.probed:
                self._scope.probe(self._call, channel)

    def _call_roll(self) -> None:
        self._roll_called_at = self._loop.time()
        # A rank that was present at an earlier roll call may have frozen since.
        self.answers = {rank: state for rank, state in self.answers.items() if state == "ended"}
        for rank, channel in enumerate(self._scope.channels):
            if rank not in self.answers:
                self._scope.probe(self._call, channel, roll_call=True)

    def _prepare_log(self) -> None:
        # Counted from now: if our own loop was blocked, the peers must still get time to answer.
        self._call_roll()
        self._plan(self._roll_called_at - self._started + _lead(LOG_AFTER), self._log)

    def _log(self) -> None:
        scope, name = self._scope, name_call(self._call)
        log.warning("rank %d has waited %g s in %s: %s", scope.rank, LOG_AFTER, name, self._blame())

    def _near_deadline(self) -> None:
        expiry = self._loop.time() + LAST_LOOK
        if self._roll_called_at < math.inf and len(self.answers) < self._scope.size:
            expiry = max(expiry, self._roll_called_at + ROLL_CALL_GRACE)
        self._steps = [(expiry - self._started, self._expire)]

    def _expire(self) -> None:
        scope, missing, blame = self._scope, self.missing(), self._blame()
        text = f"rank {scope.rank} timed out after {self.timeout:g} s: {blame}"
        failure = Failure("timeout", text, scope.rank, tuple(missing), self.timeout)
        message = f"{name_call(self._call)} timed out after {self.timeout:g} s: {blame}"
        scope.fail(self._call, failure, CollectiveTimeoutError(message, missing))

    def _blame(self) -> str:
        missing = self.missing()
        if self._call.tag.startswith(MESSAGE):
            return f"it waited for {name_ranks(missing)}" if missing else "the link is too slow"
        if missing:
            return f"{name_ranks(missing)} did not make the call, or did not answer"
        return "every rank has made the call, so it may only need more time"
