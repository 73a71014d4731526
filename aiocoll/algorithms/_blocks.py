"""How large buffers are cut, so that scratch stays bounded and a block is used while it is in cache."""

from collections.abc import Awaitable, Callable, Sequence

from aiocoll._engine.group import Group
from aiocoll_transports.devices.span import Span

MOST_CHUNKS = 16


def block_size(group: Group) -> int:
    """Bytes in a block that may be held or sent as a whole: a chunk for each rank, up to a limit."""
    return group.chunk_size * min(group.size, MOST_CHUNKS)


def share_size(group: Group) -> int:
    """One rank's bytes of such a block."""
    return max(1, block_size(group) // group.size)


def abreast(
    group: Group, spans: list[Span], body: Callable[[list[Span]], Awaitable[None]], max_bytes: int
) -> Awaitable[None]:
    """Await `body` on the first segments of all `spans`, on the second ones, and so on, in a pipeline.

    The longest span sets the number of segments, so it must be equally long on all ranks.
    """
    longest = max(spans, key=len)
    rounds = min(len(longest), -(-longest.nbytes // max_bytes))
    if rounds <= 1:
        return body(spans)

    return group.pipeline(
        map(list, zip(*[span.split(rounds) for span in spans], strict=True)), body, adaptive=True
    )


def gather_abreast(
    group: Group,
    src: Span,
    counts: Sequence[int],
    dst: Span,
    allgather_pieces: Callable[[Group, list[Span]], Awaitable[None]],
) -> Awaitable[None]:
    """An allgather as several small ones. Each puts its part of `src` in place, and sends it from cache."""

    async def gather(own: Span, pieces: list[Span]) -> None:
        await group.local(pieces[group.rank], own)
        await allgather_pieces(group, pieces)

    if dst.nbytes <= group.chunk_size:
        return gather(src, dst.cut(counts))
    return abreast(
        group, [*dst.cut(counts), src], lambda spans: gather(spans[-1], spans[:-1]), group.chunk_size
    )


def reduce_abreast(
    group: Group,
    src: Span,
    counts: Sequence[int],
    dst: Span,
    reduce_pieces: Callable[[Group, list[Span], Span], Awaitable[None]],
    max_bytes: int,
) -> Awaitable[None]:
    """A reduce_scatter as several small ones, each over a segment of every rank's piece."""
    if src.nbytes <= max_bytes:
        return reduce_pieces(group, src.cut(counts), dst)
    return abreast(
        group, [*src.cut(counts), dst], lambda spans: reduce_pieces(group, spans[:-1], spans[-1]), max_bytes
    )
