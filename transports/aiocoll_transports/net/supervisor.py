"""Looks at a member's TCP links from time to time: for forgotten flows, their load, and more streams."""

import asyncio
from collections.abc import Callable

from aiocoll_transports.net import descriptors
from aiocoll_transports.net.flows import Flows, Load
from aiocoll_transports.net.trial import Trial

BUSY_PERIOD, IDLE_PERIOD = 0.25, 1.0
# Until a link has carried anything, it is taken to do a gigabit a second.
ASSUMED_RATE = 125e6
# What is in flight limits the rate that is measured, so the allowance runs ahead of it.
HEADROOM = 4
# Linux's default buffers keep a little more than this in flight on a connection.
BYTES_PER_STREAM = 2 << 20
SEVERAL_STREAMS = 4


class Supervisor:
    """`streams` is the setting: so many on each path, or None for as many as each link needs.

    `on_measured` is a `LinkOwner`'s. `widen(member, flows, streams)` begins to give a link more streams.
    """

    def __init__(
        self,
        streams: int | None,
        on_measured: Callable[[int, float, bool], None],
        widen: Callable[[int, Flows, int], None],
    ) -> None:
        self._streams = streams
        self._on_measured, self._begin_widening = on_measured, widen
        self._watched: dict[int, Flows] = {}
        self._asked_for: dict[int, int] = {}
        self._trial = Trial()
        self._window_bound: set[int] = set()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, member: int, flows: Flows, is_remote: bool) -> None:
        """Nothing comes between two processes of one machine, and their link holds next to nothing."""
        self._asked_for.pop(member, None)
        self._window_bound.discard(member)
        self._use(member, flows, self._streams or 1)
        if is_remote:
            self._watched[member] = flows
            self._on_measured(member, 2 * ASSUMED_RATE * flows.round_trip, False)
            if self._timer is None:
                self._look_after(BUSY_PERIOD)

    def allowed_streams(self, flows: Flows, wanted: int) -> int:
        """Streams that nobody has asked for leave half of the process's descriptors to others."""
        streams = min(wanted, self._streams or wanted, flows.most_streams)
        if self._streams is None and not descriptors.are_plentiful():
            return flows.streams
        return max(streams, flows.streams)

    def close(self) -> None:
        self._watched.clear()
        if self._timer is not None:
            self._timer.cancel()

    def _look_after(self, period: float) -> None:
        self._timer = self._loop.call_later(period, self._look, self._loop.time())

    def _look(self, last_look: float) -> None:
        self._timer, elapsed = None, self._loop.time() - last_look
        self._watched = {member: flows for member, flows in self._watched.items() if not flows.link.closed}
        looks = [(member, flows, flows.look(elapsed)) for member, flows in self._watched.items()]
        busy = [(member, flows, load) for member, flows, load in looks if load]
        saturated = [flows for _, flows, load in busy if load.is_saturated]
        if saturated and all(flows.streams >= flows.wanted_streams for flows in saturated):
            carried = sum(load.nbytes for _, _, load in busy)
            self._trial.observe(carried, [load.busy_time for _, _, load in busy], elapsed)
        for member, flows, load in busy:
            self._on_measured(member, HEADROOM * load.in_flight, True)
            self._use(member, flows, self._streams or self._streams_for(member, flows, load))
        if self._watched:
            self._look_after(BUSY_PERIOD if busy else IDLE_PERIOD)

    def _streams_for(self, member: int, flows: Flows, load: Load) -> int:
        in_use = min(flows.streams, flows.wanted_streams)
        if load.in_flight > BYTES_PER_STREAM * in_use * len(flows.paths):
            self._window_bound.add(member)
            return max(2 * in_use, SEVERAL_STREAMS)
        if member in self._window_bound:
            return flows.wanted_streams
        if not self._trial.favours_several:
            return 1
        return SEVERAL_STREAMS if load.is_saturated else flows.wanted_streams

    def _use(self, member: int, flows: Flows, wanted: int) -> None:
        if flows.link.closed:
            return
        flows.send_over(wanted)
        if wanted > self._asked_for.get(member, flows.streams):
            self._asked_for[member] = wanted
            if (streams := self.allowed_streams(flows, wanted)) > flows.streams:
                self._begin_widening(member, flows, streams)
