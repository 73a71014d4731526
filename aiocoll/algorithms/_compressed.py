"""The allreduce for slow links, which quantises what goes from host to host.

A value is rounded twice at most, however many hosts there are: once on its way to the rank that owns its
piece, and once in the sum that the owner hands out. A ring would round it at every hop.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from aiocoll._engine.group import Group
from aiocoll.algorithms import _shared
from aiocoll.algorithms._blocks import MOST_CHUNKS
from aiocoll.algorithms._topology import ranks_by_host
from aiocoll_transports.devices import kernels
from aiocoll_transports.devices.kernels import QUANTISED_BLOCK, Quantiser
from aiocoll_transports.devices.span import Reducer, Span

DEPTH = 6
# A piece is encoded in one go and read several times, so it stays in cache whatever `chunk_size` is.
LARGEST_PIECE = 128 * 1024

_BYTES, _FLOATS = Span.of(np.empty(0, np.uint8)), Span.of(np.empty(0, np.float32))
_SUM = Reducer(kernels.find(np.float32, "sum"))


async def allreduce(
    group: Group, buf: Span, quantiser: Quantiser, divisor: int, errors: Sequence[Span] = ()
) -> None:
    """2 steps between H hosts; 2S(H−1)/H bytes leave each, less what `quantiser` saves. Sums in float32.

    Hosts of several ranks work in lanes, as in `hierarchical`. With `errors`, which are two float32 spans as
    long as `buf`, the first is added to `buf` and the second gets this rank's new rounding error.
    """
    group = group._reducing(_SUM)
    hosts = ranks_by_host(group.hosts)
    lanes = min(map(len, hosts.values()))
    within = group.subset(hosts[group.hosts[group.rank]])
    across = group.subset([ranks[within.rank] for ranks in hosts.values()]) if within.rank < lanes else None

    async def allreduce_segment(spans: list[Span]) -> None:
        segment, *errors = spans
        total = segment if segment.dtype == np.float32 else group.scratch(_FLOATS, len(segment))
        if total is not segment:
            await group._convert(total, segment, kernels.find_cast(total.dtype, segment.dtype))
        counts = _counts(len(segment), lanes) + [0] * (within.size - lanes)
        error = None
        if errors:
            await group.local(total, total, errors[0])
            if within.size > 1:  # this rank rounds only its lane
                errors[1].array.fill(0)
            error = errors[1].cut(counts)[within.rank]
        await _shared.reduce_slices(within, total, counts)
        if across is not None:
            await _allreduce_lane(across, quantiser, total.cut(counts)[within.rank], error)
        await _shared.gather_slices(within, total, counts)
        if divisor > 1:
            await group._convert(total, total, kernels.find_division(total.dtype), divisor)
        if total is not segment:
            await group._convert(segment, total, kernels.find_cast(segment.dtype, total.dtype))

    piece = max(min(group.chunk_size, LARGEST_PIECE) // _FLOATS.itemsize, QUANTISED_BLOCK)
    longest = piece * min(lanes * len(hosts), MOST_CHUNKS)
    lengths = _counts(len(buf), -(-len(buf) // longest) or 1)
    segments = zip(*(span.cut(lengths) for span in (buf, *errors)), strict=True)
    await group.pipeline(map(list, segments), allreduce_segment, depth=DEPTH, adaptive=True)


async def _allreduce_lane(group: Group, quantiser: Quantiser, lane: Span, error: Span | None) -> None:
    rank, size = group.rank, group.size
    counts = _counts(len(lane), size)
    pieces, errors = lane.cut(counts), None if error is None else error.cut(counts)
    sizes = [quantiser.encoded_bytes(count) for count in counts]
    encoded = group.scratch(_BYTES, sum(sizes)).cut(sizes)
    addends = group.scratch(_BYTES, sizes[rank] * (size - 1)).split(size - 1)
    ahead = [(rank + distance) % size for distance in range(1, size)]
    behind = ahead[::-1]

    async def encode(owner: int) -> None:
        await group._encode(quantiser, encoded[owner], pieces[owner])
        if errors is not None:
            await group._rounding_error(quantiser, errors[owner], encoded[owner], pieces[owner])

    receives = [group.recv(peer, addend) for peer, addend in zip(behind, addends, strict=True)]
    sends = []
    for peer in ahead:
        await encode(peer)
        sends.append(group.send(peer, encoded[peer]))
    # In a fixed order, which must not depend on who is quickest.
    for received, addend in zip(receives, addends, strict=True):
        await received
        await group._decode(quantiser, pieces[rank], addend, pieces[rank])
    await encode(rank)
    handed_out = group.multicast(ahead, encoded[rank])
    for sent in sends:
        await sent
    receives = [group.recv(peer, encoded[peer]) for peer in behind]
    await group._decode(quantiser, pieces[rank], encoded[rank])  # so that it has the same bits as the others
    for received, peer in zip(receives, behind, strict=True):
        await received
        await group._decode(quantiser, pieces[peer], encoded[peer])
    await handed_out


def _counts(length: int, parts: int) -> list[int]:
    """Near-equal lengths that cut no quantised block in two."""
    blocks = -(-length // QUANTISED_BLOCK)
    edges = [min(length, blocks * part // parts * QUANTISED_BLOCK) for part in range(parts + 1)]
    return [stop - start for start, stop in pairwise(edges)]
