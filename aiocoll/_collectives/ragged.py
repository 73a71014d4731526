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
    """Pieces of different lengths, one from each rank. It unpacks into `data, counts`.

    Attributes:
        data: One array of all the pieces, end to end along the first axis.
        counts: A tuple of the number of rows in each piece.
    """

    data: Data
    counts: tuple[int, ...]

    def split(self) -> list[Data]:
        """Return a list of each rank's piece, as views of `data`."""
        data: Any = self.data
        return [data[start:stop] for start, stop in pairwise(accumulate(self.counts, initial=0))]
