"""Examines a launcher's job: each host, through its first rank, and each pair of hosts.

A link that fails takes the whole context with it. So each route is first tried with a bare connection, and
until all are known to work, ranks talk only to rank 0, which they reached when they met.
"""

import asyncio
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec
import numpy as np

import aiocoll
from aiocoll._settings import Settings
from aiocoll.cli._doctor import trial
from aiocoll.cli._doctor.host import examine
from aiocoll.cli._doctor.report import Finding, Host, Problem, Report
from aiocoll_transports.net.addresses import Path
from aiocoll_transports.net.card import Card
from aiocoll_transports.net.sockets import reason_of

T = TypeVar("T")

_KNOCK_TIMEOUT = 5.0
_KNOCKS_AT_ONCE = 64
_OPEN_THE_WAY = (
    "set AIOCOLL_INTERFACE or AIOCOLL_ADVERTISE on that host, or open some ports in the firewall and name "
    "them in AIOCOLL_PORTS"
)


class _PeerPath(msgspec.Struct):
    """From one rank to another."""

    ranks: tuple[int, int]
    paths: list[str]
    failure: str | None = None


async def examine_job(settings: Settings) -> Report | None:
    """Every rank calls this, and rank 0 gets the report."""
    # With a name of its own, it cannot be mistaken for a real job on the same store.
    async with aiocoll.connect(name=f"{settings.name} doctor") as ctx:
        meeting = ctx._member.meeting
        assert meeting is not None
        by_host: dict[tuple[str, str], list[int]] = {}
        for rank, card in enumerate(meeting.cards):
            by_host.setdefault((card.host, card.machine), []).append(rank)
        own = next(ranks for ranks in by_host.values() if ctx.rank in ranks)
        tried = [ranks[0] for ranks in by_host.values()] if len(by_host) > 1 else [0, 1]
        peers = list(_partners(tried, ctx.rank))

        near = [card.processors for card in meeting.cards if card.shares_kernel(meeting.connector.card)]
        examined = [await examine(settings, own, meeting._bind, near)] if ctx.rank == own[0] else []
        hosts = await _gather(ctx, examined, list[Host])
        knocked = await _knock_at(meeting.cards, ctx.rank, peers) if len(by_host) > 1 else []
        routes = await _gather(ctx, knocked, list[_PeerPath])
        blocked = await _tell_all(ctx, [route.ranks for route in routes if route.failure])

        pairs = {pair: _pair(pair) for pair in itertools.combinations(tried, 2) if ctx.rank in pair}
        for peer in peers:
            if not {(ctx.rank, peer), (peer, ctx.rank)} & blocked:
                pair = min(ctx.rank, peer), max(ctx.rank, peer)
                await trial.measure(ctx, peer, pairs[pair], settings.timeout)
        tests = await _gather(ctx, [pairs[pair] for pair in pairs if pair[0] == ctx.rank], list[Finding])
        if ctx.rank == 0:
            _add_routes(tests, routes)
        await _tell_all(ctx, [])  # Others would disturb the measurements, or leave too early.
        if not blocked:
            tests.append(Finding("all ranks", ""))
            await trial.check_allreduce(ctx, tests[-1])
    return Report(hosts, tests + _compare_versions(hosts)) if ctx.rank == 0 else None


def _partners(ranks: Sequence[int], rank: int) -> Iterator[int]:
    """The other `ranks`, in an order such that all pairs meet, and each rank is in one pair at a time."""
    if rank in ranks:
        own = ranks.index(rank)
        for step in range(1, 2 ** math.ceil(math.log2(len(ranks)))):
            if own ^ step < len(ranks):
                yield ranks[own ^ step]


def _pair(ranks: tuple[int, int]) -> Finding:
    return Finding("ranks {} and {}".format(*ranks), "", {"ranks": ranks, "route": [], **trial.UNMEASURED})


def _add_routes(pairs: list[Finding], routes: list[_PeerPath]) -> None:
    by_ranks = {route.ranks: route for route in routes}
    for finding in pairs if routes else ():
        low, high = finding.facts["ranks"]
        there, back = by_ranks[low, high], by_ranks[high, low]
        finding.facts["route"] = there.paths
        finding.summary = f"{' and '.join(there.paths)}, {finding.summary or 'blocked'}"
        finding.problems += [
            Problem("error", way.failure, _OPEN_THE_WAY) for way in (there, back) if way.failure
        ]


async def _knock_at(cards: Sequence[Card], rank: int, peers: list[int]) -> list[_PeerPath]:
    turn = asyncio.Semaphore(_KNOCKS_AT_ONCE)

    async def try_route(peer: int) -> _PeerPath:
        route = _PeerPath((rank, peer), [])
        for path in cards[rank].paths_to(cards[peer]):
            source = path.source or cards[rank].address
            try:
                async with turn:
                    source = await _knock(path)
            except OSError as error:
                why = reason_of(error) if error.errno else f"no answer in {_KNOCK_TIMEOUT:g} s"
                route.failure = f"rank {rank} cannot reach rank {peer} at {path.target}: {why}"
            route.paths.append(f"{source} -> {path.target.host}")
        return route

    return await asyncio.gather(*map(try_route, peers))


async def _knock(path: Path) -> str:
    """Connect to a rank's listener and hang up. Returns the local address that the kernel chose."""
    async with asyncio.timeout(_KNOCK_TIMEOUT):
        transport, _ = await asyncio.get_running_loop().create_connection(
            asyncio.Protocol, *path.target, local_addr=(path.source, 0) if path.source else None
        )
    source: str = transport.get_extra_info("sockname")[0]
    transport.close()
    return source


async def _gather(ctx: aiocoll.Context, items: list[T], kind: type[list[T]]) -> list[T]:
    """On rank 0 the items of all ranks, and elsewhere none."""
    if ctx.rank:
        await _send(ctx, items, 0)
        return []
    return items + [item for rank in range(1, ctx.size) for item in await _receive(ctx, kind, rank)]


async def _tell_all(ctx: aiocoll.Context, pairs: list[tuple[int, int]]) -> set[tuple[int, int]]:
    """Rank 0's `pairs`, on every rank."""
    if ctx.rank:
        return set(await _receive(ctx, list[tuple[int, int]], 0))
    for rank in range(1, ctx.size):
        await _send(ctx, pairs, rank)
    return set(pairs)


async def _send(ctx: aiocoll.Context, value: object, rank: int) -> None:
    encoded = np.frombuffer(msgspec.json.encode(value), np.uint8)
    await ctx.send(encoded, rank, tag="report", timeout=ctx._member.settings.timeout)


async def _receive(ctx: aiocoll.Context, kind: type[T], rank: int) -> T:
    message = await ctx.recv(src=rank, tag="report", timeout=ctx._member.settings.timeout)
    return msgspec.json.decode(bytes(message.data), type=kind)


def _compare_versions(hosts: list[Host]) -> list[Finding]:
    found = {each.facts["aiocoll"] for host in hosts for each in host.findings if each.topic == "versions"}
    if len(found) == 1:
        return []
    problem = Problem("warning", "the hosts have different versions of aiocoll", "install one on all")
    return [Finding("versions", " and ".join(sorted(found)), {}, [problem])]
