"""The result of a call whose pieces differ in length."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple


class Ragged(NamedTuple):
    """Pieces of different lengths, one from each rank."""

    data: Any
    """The pieces end to end along the first axis."""
    counts: tuple[int, ...]
    """The rows of each piece."""

    def split(self) -> list[Any]:
        """Each rank's piece, as a view of `data`."""
        return [self.data[start:stop] for start, stop in pairwise(accumulate(self.counts, initial=0))]
