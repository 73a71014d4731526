"""The result of a call whose pieces differ in length."""

from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Data = TypeVar("Data", default=Any)
else:  # before Python 3.13 it takes no default
    from typing import TypeVar

    Data = TypeVar("Data")


class Ragged(NamedTuple, Generic[Data]):
    """Pieces of different lengths, one from each rank."""

    data: Data
    """The pieces end to end along the first axis."""
    counts: tuple[int, ...]
    """The rows of each piece."""

    def split(self) -> list[Data]:
        """Each rank's piece, as a view of `data`."""
        data: Any = self.data
        return [data[start:stop] for start, stop in pairwise(accumulate(self.counts, initial=0))]
