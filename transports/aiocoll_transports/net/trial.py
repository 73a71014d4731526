"""Finds out whether more streams carry more.

A cap on each flow looks just like a full link, on which more streams only get in each other's way. So they are
tried once. A process judges all its links together, since one link can gain at the cost of the others.
"""

import enum

# A busier look is a better measure, since rates are counted in the kernel's ticks.
LEAST_BUSY_TIME = 0.05
LOOKS_AT_ONE, LOOKS_AT_SEVERAL = 2, 3
GAIN_NEEDED = 1.25


class Stage(enum.Enum):
    ONE_STREAM = enum.auto()
    SEVERAL_STREAMS = enum.auto()
    WON = enum.auto()
    LOST = enum.auto()


class Trial:
    def __init__(self) -> None:
        self.stage = Stage.ONE_STREAM
        self._rates: list[float] = []
        self._rate_to_beat = 0.0

    @property
    def favours_several(self) -> bool:
        return self.stage in (Stage.SEVERAL_STREAMS, Stage.WON)

    def observe(self, nbytes: int, busy_time: float) -> None:
        """What all links have carried since the last look, while some were saturated."""
        if self.stage in (Stage.WON, Stage.LOST) or busy_time < LEAST_BUSY_TIME:
            return
        self._rates.append(nbytes / busy_time)
        if self.stage is Stage.ONE_STREAM:
            if len(self._rates) == LOOKS_AT_ONE:
                self.stage, self._rate_to_beat = Stage.SEVERAL_STREAMS, GAIN_NEEDED * max(self._rates)
                self._rates.clear()
        elif self._rates[-1] > self._rate_to_beat:
            self.stage = Stage.WON
        elif len(self._rates) == LOOKS_AT_SEVERAL:
            self.stage = Stage.LOST
