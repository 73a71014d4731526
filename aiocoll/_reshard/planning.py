"""The collective that makes a plan.

No rank hears of all boxes. Each name falls to one rank, its *directory*, which hears who has and wants what
of that array, matches the boxes, and tells each rank its own pieces. So the work of all ranks together is
linear in the number of boxes and pieces.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec
import numpy as np

from aiocoll._collectives.gather import allgather_numbers
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.split import digest
from aiocoll._engine.plans import Invocation
from aiocoll._gpu.bridge import Bridge
from aiocoll._reshard.boxes import Box
from aiocoll._reshard.directory import Directory, Unmatched, checksum_of
from aiocoll._reshard.plan import ReshardPlan
from aiocoll._reshard.routes import Block, Layout, Route, cut_into_parts
from aiocoll._reshard.shards import ShardSet
from aiocoll.algorithms import Group, Span
from aiocoll_transports.protocol.wire.notes import Failure

# Records are encoded and decoded this many at a time, between which the loop may turn.
_BATCH = 256

# To a directory: whether it is wanted, its slot, and a shard's label.
_Entry: TypeAlias = tuple[bool, int, str, str, tuple[int, ...], Box]
# From a directory: whether it comes in, the sender, the receivers as a mask, the type, and a block.
_Piece: TypeAlias = tuple[bool, int, bytes, str, Block]
# Its source, its destination, and a batch of records.
_Parcel: TypeAlias = tuple[int, int, bytes]

_ENTRIES = msgspec.msgpack.Decoder(list[_Entry])
_PIECES = msgspec.msgpack.Decoder(list[_Piece])
_PARCELS = msgspec.msgpack.Decoder(list[_Parcel])


def plan_reshard(planner: Planner, ctx: Any, have: object, want: object, previous: object) -> Invocation:
    had, wanted = ShardSet(have, "have", planner.rank), ShardSet(want, "want", planner.rank)
    if not (previous is None or isinstance(previous, ReshardPlan)):
        raise TypeError(f"previous is a {type(previous).__name__}; pass an earlier plan, or None")
    version = 0 if previous is None else previous._latest_when_idle()
    fresh = ctx._splitter.fresh_id("reshard")

    async def plan(group: Group) -> ReshardPlan:
        await had.read(group._breathe, writable=False)
        await wanted.read(group._breathe, writable=True)
        wanted.check_apart(had)
        numbers = bool(had.arrays), bool(wanted.arrays), version, fresh
        sends, receives, versions, ids = (await allgather_numbers(group, planner, *numbers)).T
        directory = await _fill_directory(group, had, wanted)
        try:
            pieces = await _match(group, directory)
        except Unmatched as error:  # no rank can finish without this one, so all hear of it
            ctx._comm.fail(Bridge(group).call, Failure("mismatch", str(error), group.rank))
            raise
        outgoing, incoming = await _make_routes(group, await _deliver(group, pieces))
        senders, receivers = np.flatnonzero(sends).tolist(), np.flatnonzero(receives).tolist()
        name = f"{digest(ids.tobytes()):x}"
        layout = Layout(name, senders, receivers, had.labels, wanted.labels, outgoing, incoming)
        return ReshardPlan._create(ctx, layout, had.arrays, wanted.arrays, int(versions.max()), previous)

    return Invocation(planner.signature("plan_reshard"), plan)


async def _fill_directory(group: Group, had: ShardSet, wanted: ShardSet) -> Directory:
    entries: dict[int, list[_Entry]] = {}
    for shards in had, wanted:
        for slot, label in enumerate(shards.labels):
            entry = shards is wanted, slot, *label
            entries.setdefault(checksum_of(label.name) % group.size, []).append(entry)
            await group._breathe()
    directory = Directory()
    for rank, _, batch in await _deliver(group, entries):
        for is_wanted, slot, name, dtype, shape, box in _ENTRIES.decode(batch):
            owners = (directory.wanted if is_wanted else directory.had).setdefault(name, {})
            owners.setdefault((shape, dtype, box), {})[rank] = slot
        await group._breathe()
    return directory


async def _match(group: Group, directory: Directory) -> dict[int, list[_Piece]]:
    pieces: dict[int, list[_Piece]] = {}
    for name in directory.had | directory.wanted:
        for dtype, box, sender, sender_slot, receivers in directory.match(name):
            mask = sum(1 << rank for rank in receivers).to_bytes(max(receivers) // 8 + 1, "little")
            pieces.setdefault(sender, []).append((False, sender, mask, dtype, Block(name, box, sender_slot)))
            for rank, slot in receivers.items():
                pieces.setdefault(rank, []).append((True, sender, mask, dtype, Block(name, box, slot)))
            await group._breathe()
    return pieces


async def _make_routes(group: Group, parcels: list[_Parcel]) -> tuple[list[Route], list[Route]]:
    """Those that go out, and those that come in."""
    found: dict[tuple[bool, int, bytes], dict[str, list[Block]]] = {}
    for _, _, batch in parcels:
        for comes_in, sender, mask, dtype, block in _PIECES.decode(batch):
            found.setdefault((comes_in, sender, mask), {}).setdefault(dtype, []).append(block)
        await group._breathe()
    routes: tuple[list[Route], list[Route]] = [], []
    hosts = group.hosts
    for (comes_in, sender, mask), by_type in sorted(found.items()):
        route = Route(sender, frozenset(_ranks_in(mask)), f"{digest(sender, mask):x}", [])
        routes[comes_in].append(route)
        on_one_host = all(hosts[rank] == hosts[sender] for rank in route.receivers)
        for dtype, pieces in sorted(by_type.items()):
            for part in cut_into_parts(dtype, pieces, on_one_host):
                route.parts.append(part)
                await group._breathe()
    return routes


def _ranks_in(mask: bytes) -> Iterator[int]:
    rest = int.from_bytes(mask, "little")
    while rest:
        yield (rank := rest.bit_length() - 1)
        rest ^= 1 << rank


async def _deliver(group: Group, records: dict[int, list[Any]]) -> list[_Parcel]:
    """An all-to-all in lg P steps, as Bruck's. It needs lg P links at each rank, rather than all P."""
    rank, size = group.rank, group.size
    parcels: list[_Parcel] = []
    for to, listed in records.items():
        for start in range(0, len(listed), _BATCH):
            parcels.append((rank, to, msgspec.msgpack.encode(listed[start : start + _BATCH])))
            await group._breathe()
    for distance in (1 << bit for bit in range((size - 1).bit_length())):
        leaving = [parcel for parcel in parcels if (parcel[1] - rank) % size & distance]
        parcels = [parcel for parcel in parcels if not (parcel[1] - rank) % size & distance]
        to, source = (rank + distance) % size, (rank - distance) % size
        sent = np.frombuffer(msgspec.msgpack.encode(leaving), np.uint8)
        length = np.empty(1, np.int64)
        await group.exchange(to, Span.of(np.array([len(sent)], np.int64)), source, Span.of(length))
        received = np.empty(length[0], np.uint8)
        await group.exchange(to, Span.of(sent), source, Span.of(received))
        parcels += _PARCELS.decode(received.data)
    return sorted(parcels, key=lambda parcel: parcel[0])
