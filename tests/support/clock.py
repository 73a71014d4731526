"""A clock for tests on real sockets and loops in which some short timeout must not fire too soon."""

import asyncio
import heapq
import itertools
import time

TURN = 0.0002


class _TurnClock:
    def __init__(self, loop):
        self.now, self._loop = loop.time(), loop
        self._timers, self._order = [], itertools.count()
        loop.time, loop.call_at, loop.call_later = lambda: self.now, self._call_at, self._call_later
        loop.call_soon(self._tick)

    def skip(self, seconds):
        """As if the loop had been blocked for so long."""
        self.now += seconds

    def _call_later(self, delay, callback, *args, context=None):
        return self._call_at(self.now + delay, callback, *args, context=context)

    def _call_at(self, when, callback, *args, context=None):
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def _tick(self):
        self._loop.call_soon(self._tick)
        time.sleep(TURN)
        self.now += TURN
        due = []
        while self._timers and self._timers[0][0] <= self.now:
            due.append(heapq.heappop(self._timers)[-1])
        for timer in due:
            if not timer.cancelled():
                timer._run()

    # What a TimerHandle asks of its loop, and uvloop's lacks in part.

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        self._loop.call_exception_handler(context)

    def _timer_handle_cancelled(self, timer):
        pass


def count_time_in_turns():
    """From now on each turn of the running loop lasts `TURN` by its clock, however long it really takes.

    So a timeout of 0.1 s allows 500 turns on any machine. A turn really takes no less, for threads and
    servers that the test waits for. Returns the clock, which all ranks on the loop share.
    """
    loop = asyncio.get_running_loop()
    if not hasattr(loop, "turn_clock"):
        loop.turn_clock = _TurnClock(loop)
    return loop.turn_clock
