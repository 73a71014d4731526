"""Orders and teams of ranks. Each is worked out once, not once per call."""

import math
from functools import lru_cache
from typing import NamedTuple


class Tour(NamedTuple):
    ranks: tuple[int, ...]
    """The rank at each place."""
    places: dict[int, int]
    """The place of each rank."""


@lru_cache(maxsize=64)
def ranks_by_host(hosts: tuple[int, ...]) -> dict[int, list[int]]:
    members: dict[int, list[int]] = {}
    for rank, host in enumerate(hosts):
        members.setdefault(host, []).append(rank)
    return members


@lru_cache(maxsize=256)
def tour(hosts: tuple[int, ...], first: int = 0) -> Tour:
    """All ranks, starting with `first`, in an order that enters each host once."""
    home = hosts[first]
    ranks = sorted(range(len(hosts)), key=lambda rank: (hosts[rank] != home, hosts[rank], rank != first))
    return Tour(tuple(ranks), {rank: place for place, rank in enumerate(ranks)})


class Level(NamedTuple):
    """One step of spreading something from every rank to every rank, as one rank sees it."""

    sources: tuple[int, ...]
    """Whom it reads from, in ascending order. It is one of them itself."""
    stand_for: tuple[range, ...]
    """The ranks whose parts each source has by then."""
    own: int
    """Its own place in those two."""
    readers: tuple[int, ...]
    """The others that read from it, starting with the next, so that not all turn to the same one at once."""


@lru_cache(maxsize=256)
def levels(size: int, rank: int, few: int) -> tuple[Level, ...]:
    """One level for up to `few` ranks. More form about √P teams of consecutive ranks.

    The first level is then within the team, and the second with one rank of each other team.
    """
    count = 1 if size <= few else math.isqrt(size - 1) + 1
    teams = [range(size * team // count, size * (team + 1) // count) for team in range(count)]
    own, team = next((own, team) for own, team in enumerate(teams) if rank in team)
    seat = team.index(rank)
    within = Level(
        tuple(team), tuple(range(each, each + 1) for each in team), seat, (*team[seat + 1 :], *team[:seat])
    )
    if count == 1:
        return (within,)
    # Teams differ in size by one at most. The rank that a shorter team has no match for reads from its first.
    sources = tuple(other[seat % len(other)] for other in teams)
    readers = tuple(each for other in teams[own + 1 :] + teams[:own] for each in other[seat :: len(team)])
    return within, Level(sources, tuple(teams), own, readers)
