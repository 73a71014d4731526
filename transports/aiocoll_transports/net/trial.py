"""Finds out whether more streams carry more.

A cap on each flow looks just like a full link, on which more streams only get in each other's way. So they
are tried once. A process judges all its links together, since one link can gain at the cost of the others.
"""

import enum

# Seconds of sending that a rate is measured over. After a loss, many bytes are acknowledged at once.
MEASURING_TIME = 0.6
GAIN_NEEDED = 1.5


class Stage(enum.Enum):
    ONE_STREAM = enum.auto()
    SEVERAL_STREAMS = enum.auto()
    WON = enum.auto()
    LOST = enum.auto()


class Trial:
    def __init__(self) -> None:
        self.stage = Stage.ONE_STREAM
        self._nbytes, self._seconds, self._rate_to_beat = 0, 0.0, 0.0

    @property
    def favours_several(self) -> bool:
        return self.stage in (Stage.SEVERAL_STREAMS, Stage.WON)

    def observe(self, nbytes: int, busy_times: list[float], elapsed: float) -> None:
        """What all links have carried since the last look, while some were saturated.

        Nothing tells how far their busy times overlapped, so one stream gets the benefit of that doubt.
        """
        if self.stage in (Stage.WON, Stage.LOST):
            return
        is_first = self.stage is Stage.ONE_STREAM
        self._nbytes += nbytes
        self._seconds += max(busy_times) if is_first else min(sum(busy_times), elapsed)
        if self._seconds < MEASURING_TIME:
            return
        rate, self._nbytes, self._seconds = self._nbytes / self._seconds, 0, 0.0
        if is_first:
            self.stage, self._rate_to_beat = Stage.SEVERAL_STREAMS, GAIN_NEEDED * rate
        else:
            self.stage = Stage.WON if rate > self._rate_to_beat else Stage.LOST
