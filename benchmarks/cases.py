"""What `rank.py` times: each case is a supply of steps, the same for every contender."""

import contextlib
import random
import threading
from collections.abc import Callable
from functools import partial
from itertools import cycle, repeat
from time import perf_counter
from typing import NamedTuple

import numpy as np

COLLECTIVES = ("allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall")
PERIOD = 1021


class Step(NamedTuple):
    """`data[:] = fresh` and then `call()`, both timed.

    A buffer that is sent again unchanged stays in the reader's cache, which no real program's does.
    Memory views are the cheapest way to rewrite it, and cost the same for an array and a tensor.
    """

    data: memoryview
    fresh: memoryview
    call: Callable
    check: Callable
    """Takes what the call returned, and says whether the result is right."""


def values(rank, count, start=0):
    """A rank's input from element `start` on: whole numbers, so that sums are exact in any order."""
    period = ((np.arange(PERIOD) + start) * 7 + rank * 131) % PERIOD + 1
    return np.tile(period.astype(np.float32), -(-count // PERIOD))[:count]


def total(size, count, start=0):
    return np.resize(sum(values(rank, PERIOD, start) for rank in range(size)), count)


def flat(buffer):
    """A NumPy view of an array or a tensor. `Tensor.numpy()` would freeze the size of a tensor's storage."""
    return np.from_dlpack(buffer).reshape(-1)


def bytes_of(buffer):
    return memoryview(flat(buffer)).cast("B")


def step(library, buf, call, result, expected):
    """`call` takes this rank's `values` in `buf`, and must leave `expected` at the start of `result`."""
    found = flat(result)[: len(expected)]

    def check(returned):
        right = np.array_equal(found, expected)
        found[:] = 0  # so that later calls cannot pass on this result
        return right

    return Step(bytes_of(buf), bytes_of(values(library.rank, flat(buf).size)), call, check)


def collective(name, library, nbytes):
    """As in nccl-tests, `nbytes` is the size of the larger buffer."""
    rank, size, count = library.rank, library.size, max(1, nbytes // 4)
    piece = max(1, count // size)
    match name:
        case "allreduce":
            shapes, expected = (count, None), total(size, count)
        case "broadcast":
            shapes, expected = (count, None), values(0, count)
        case "allgather":
            shapes = piece, (size, piece)
            expected = np.concatenate([values(peer, piece) for peer in range(size)])
        case "reduce_scatter":
            shapes, expected = (size * piece, piece), total(size, piece, rank * piece)
        case "alltoall":
            shapes = (size, piece), (size, piece)
            expected = np.concatenate([values(peer, piece, rank * piece) for peer in range(size)])
    buf, out = (shape and library.zeros(shape) for shape in shapes)
    return repeat(step(library, buf, library.bind(name, buf, out), buf if out is None else out, expected))


def allreduce_to_out(library, nbytes):
    buf, out = library.zeros(nbytes // 4), library.zeros(nbytes // 4)
    return repeat(step(library, buf, library.bind("allreduce", buf, out), out, total(library.size, len(buf))))


def at_root(name, library, nbytes):
    """A gather or a reduce of `nbytes` into rank 0's `out`."""
    ranks, count = range(library.size), max(1, nbytes // 4 // (library.size if name == "gather" else 1))
    expected = (
        np.concatenate([values(r, count) for r in ranks]) if name == "gather" else total(len(ranks), count)
    )
    buf, out = library.zeros(count), None if library.rank else library.zeros(len(expected))
    result = (buf, values(library.rank, count)) if library.rank else (out, expected)
    return repeat(step(library, buf, library.bind(name, buf, out), *result))


def barrier(library, nbytes):
    buf = library.zeros(1)
    return repeat(step(library, buf, library.bind("barrier", buf), buf, values(library.rank, 1)))


def new_lengths(library, nbytes):
    """Allreduces of each length up to `nbytes` once, in a shuffled order. Then the supply ends."""
    most = nbytes // 4
    whole, expected = library.zeros(most), total(library.size, most)
    fresh = bytes_of(values(library.rank, most))  # one for all steps, or it would not stay in the cache
    for count in random.Random(0).sample(range(2, most + 1), most - 1):  # ranks line up with a length of 1
        buf = whole[:count]
        own = step(library, buf, library.bind("allreduce", buf), buf, expected[:count])
        yield own._replace(fresh=fresh[: 4 * count])


def round_trip(library, nbytes):
    buf, out, peer = library.zeros(nbytes // 4), library.zeros(nbytes // 4), library.rank ^ 1
    send, recv = library.bind("send", buf, None, peer), library.bind("recv", out, None, peer)
    first, second = (send, recv) if library.rank < peer else (recv, send)

    async def awaited():
        await first()
        await second()

    def blocking():
        first()
        second()

    return repeat(step(library, buf, awaited if library.awaited else blocking, out, values(peer, len(out))))


def uneven_counts(count, size, shift=0):
    """About `count` elements in `size` pieces, no two alike."""
    weights = [size + (piece + shift) % size for piece in range(size)]
    return [count * weight // sum(weights) for weight in weights]


def allgatherv(library, nbytes):
    counts = uneven_counts(nbytes // 4, library.size)
    buf, out = library.zeros(counts[library.rank]), library.zeros(sum(counts))
    expected = np.concatenate([values(peer, count) for peer, count in enumerate(counts)])
    return repeat(step(library, buf, library.bind("allgatherv", buf, out), out, expected))


def alltoallv(library, nbytes):
    rank, ranks = library.rank, range(library.size)
    counts = [uneven_counts(nbytes // 4, library.size, peer) for peer in ranks]
    expected = np.concatenate([values(peer, counts[peer][rank], sum(counts[peer][:rank])) for peer in ranks])
    buf, out = library.zeros(sum(counts[rank])), library.zeros(len(expected))
    return repeat(step(library, buf, library.bind("alltoallv", buf, out, counts[rank]), out, expected))


def allgather_object(library, nbytes):
    """Each call's object is a new `bytes`."""
    buf = library.zeros(nbytes // 4)
    expected = [values(peer, len(buf)).tobytes() for peer in range(library.size)]
    fresh, call = memoryview(expected[library.rank]), library.bind("allgather_object", buf)
    return repeat(Step(bytes_of(buf), fresh, call, lambda returned: returned == expected))


def late_in_turn(lateness, library, nbytes):
    """Allreduces, before each of which another rank computes for `lateness` seconds."""
    punctual = next(collective("allreduce", library, nbytes))

    def call_late(call=punctual.call):
        due = perf_counter() + lateness
        while perf_counter() < due:
            pass
        return call()

    late = punctual._replace(call=call_late)
    return cycle(late if rank == library.rank else punctual for rank in range(library.size))


@contextlib.contextmanager
def busy_thread():
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class Case(NamedTuple):
    steps: Callable
    """Takes a contender and a size in bytes, and returns an iterator of steps."""
    lateness: float = 0
    surroundings: Callable = contextlib.nullcontext


CASES = {
    **{name: Case(partial(collective, name)) for name in COLLECTIVES},
    **{name: Case(partial(at_root, name)) for name in ("gather", "reduce")},
    "barrier": Case(barrier),
    **{
        steps.__name__: Case(steps)
        for steps in (allreduce_to_out, new_lengths, round_trip, allgatherv, alltoallv, allgather_object)
    },
    **{f"late_{ms}ms": Case(partial(late_in_turn, ms / 1e3), lateness=ms / 1e3) for ms in (0.3, 3)},
    "beside_busy_thread": Case(partial(collective, "allreduce"), surroundings=busy_thread),
}
