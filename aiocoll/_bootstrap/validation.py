"""Which applications fit together into one group, and what to say of those that do not. No I/O."""

from collections.abc import Iterable, Sequence

from aiocoll._bootstrap.messages import Application
from aiocoll_transports.net.card import Card
from aiocoll_transports.net.sockets import is_loopback

_MAX_SPANS = 50


def clash(newcomer: Application, leader: Application, holder: Application | None) -> str | None:
    """Why `newcomer` cannot take its place in `leader`'s group, where `holder` may have it already."""
    if newcomer.size != leader.size:
        return (
            f"rank {leader.rank} has size={leader.size}, but rank {newcomer.rank} has size={newcomer.size}; "
            "give every rank the same size, and each job its own name="
        )
    if holder:
        return (
            f"two processes have rank={newcomer.rank} ({_whereabouts(holder.card)} and "
            f"{_whereabouts(newcomer.card)}); give each its own rank, and each job its own name="
        )
    return None


def misfit(cards: Sequence[Card]) -> str | None:
    """Why the members with these cards, by rank, could not all make links to each other."""
    wants = {card.transport: rank for rank, card in reversed(list(enumerate(cards)))}
    if "shm" in wants:
        asker = wants["shm"]
        if "tcp" in wants:
            return (
                f"rank {asker} has transport='shm', but rank {wants['tcp']} has transport='tcp'; "
                "give them the same transport, or 'auto'"
            )
        for rank, card in enumerate(cards):
            if not card.shares_host(cards[asker]):
                return (
                    f"rank {asker} has transport='shm', but rank {rank} is on another host; "
                    "use transport='auto' or 'tcp'"
                )
    if len({card.machine for card in cards}) > 1:
        for rank, card in enumerate(cards):
            if is_loopback(card.address):
                return stranded(rank, card.address)
    return None


def stranded(rank: int, loopback: str) -> str:
    return (
        f"the ranks are on several hosts, but rank {rank} listens on {loopback}; give the store an address "
        "that every host can reach, or set advertise= (or AIOCOLL_ADVERTISE) to each host's own address"
    )


def absentees(size: int, present: Iterable[int], departed: Iterable[int]) -> str:
    """Such as "ranks 2, 5-7 never came; rank 1 came and left"."""
    here = set(present)
    gone = set(departed) - here
    seen = sorted(here | gone)
    gaps = [
        (low + 1, high - 1) for low, high in zip([-1, *seen], [*seen, size], strict=True) if high - low > 1
    ]
    parts = [f"{_ranks(gaps)} never came"] if gaps else []
    if gone:
        parts.append(f"{_ranks([(rank, rank) for rank in sorted(gone)])} came and left")
    return "; ".join(parts) or "every rank came, but the store or one of them is too busy to go on"


def _ranks(spans: Sequence[tuple[int, int]]) -> str:
    """Names the ranks in inclusive `spans`, one by one unless a span is long."""
    words = [
        f"{low}-{high}" if high - low >= 8 else ", ".join(map(str, range(low, high + 1)))
        for low, high in spans[:_MAX_SPANS]
    ]
    if more := sum(high - low + 1 for low, high in spans[_MAX_SPANS:]):
        words.append(f"and {more} more")
    single = len(spans) == 1 and spans[0][0] == spans[0][1]
    return f"{'rank' if single else 'ranks'} {', '.join(words)}"


def _whereabouts(card: Card) -> str:
    return f"process {card.process.partition('-')[0]} at {card.address}"
