"""Orders of ranks that follow from who shares a host. Each is worked out once, not once per call."""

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
