"""What a process may use of its host's processors, and whether that is enough for a number of ranks.

Ranks can be short of two things. With too few processors they take turns, so one that waits should yield.
With too small a quota they all run at once and are then all stopped until the next period: a yield hands
nothing over, and every microsecond of spinning is missing later.
"""

import functools
import operator
import os
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Self

from msgspec import Meta

from aiocoll_transports.net.cgroups import cpu_quotas
from aiocoll_transports.net.record import Record

_MOST_CPUS = 1 << 16
# These two keep a card small enough for all joiners' to fit one note.
_LONGEST_MASK = 144
_MOST_QUOTAS = 3


class Quota(Record, frozen=True):
    group: Annotated[int, Meta(ge=0)]
    """Equal for those processes of a kernel that draw on it together."""
    cpus: Annotated[float, Meta(gt=0)]


class Processors(Record, frozen=True):
    packed: Annotated[bytes, Meta(max_length=_LONGEST_MASK)]
    """The deflated `mask`. Those of even the largest hosts are regular, and come to a few bytes."""
    quotas: Annotated[tuple[Quota, ...], Meta(max_length=_MOST_QUOTAS)] = ()
    """The smallest first."""

    def __post_init__(self) -> None:
        if not self.mask:
            raise ValueError("a process must have a processor")

    @classmethod
    def of(cls, cpus: Collection[int], quotas: Mapping[int, float] | None = None) -> Self:
        packed = _pack(cpus)
        if len(packed) > _LONGEST_MASK:  # Only a haphazard choice among more than 1,024.
            packed = _pack(range(min(cpus), max(cpus) + 1))
        smallest = sorted((quotas or {}).items(), key=operator.itemgetter(1))[:_MOST_QUOTAS]
        return cls(packed, tuple(Quota(*quota) for quota in smallest))

    @property
    def mask(self) -> int:
        """A bit for each processor that the process may run on."""
        try:
            return int.from_bytes(zlib.decompressobj().decompress(self.packed, _MOST_CPUS // 8), "little")
        except zlib.error:
            raise ValueError("a set of processors must be a deflated mask") from None

    @property
    def capacity(self) -> float:
        """How many processors the process could keep busy."""
        return min([self.mask.bit_count(), *(quota.cpus for quota in self.quotas)])


def these_processors() -> Processors:
    return Processors.of(os.sched_getaffinity(0), cpu_quotas())


def take_turns(ranks: Collection[Processors]) -> bool:
    """Whether these ranks of one kernel outnumber their processors, in all or among those bound alike."""
    bound = Counter(rank.mask for rank in ranks)
    return len(ranks) > count_cpus(ranks) or any(count > mask.bit_count() for mask, count in bound.items())


def scarce_quotas(ranks: Collection[Processors]) -> dict[Quota, int]:
    """The quotas that these ranks of one kernel would use up by spinning, and how many draw on each."""
    drawing: dict[Quota, list[Processors]] = {}
    for rank in ranks:
        for quota in rank.quotas:
            drawing.setdefault(quota, []).append(rank)
    return {
        quota: len(those)
        for quota, those in drawing.items()
        if quota.cpus < min(len(those), count_cpus(those))
    }


def are_crowded(ranks: Collection[Processors]) -> bool:
    """Whether the work of these ranks of one kernel adds up, so that the algorithm with the least is best.

    It does not where each has a quota of its own: there it pays to spread the work evenly.
    """
    return take_turns(ranks) or len(ranks) in scarce_quotas(ranks).values()


def count_cpus(ranks: Collection[Processors]) -> int:
    return functools.reduce(operator.or_, (rank.mask for rank in set(ranks)), 0).bit_count()


def _pack(cpus: Collection[int]) -> bytes:
    return zlib.compress(sum(1 << cpu for cpu in cpus).to_bytes(max(cpus) // 8 + 1, "little"))
