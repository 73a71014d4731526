"""Makes any collective call on one rank, and holds its result against NumPy."""

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import aiocoll

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
NUMBERS = ["bool", *INTEGERS, *FLOATS, *COMPLEX]
LAYOUTS = ["contiguous", "transposed", "stepped", "reversed"]


def add_in_two_steps(a, b, out):
    out[...] = a
    out += b


# Each operation, NumPy's, and the types that have it.
OPS = {
    "sum": (np.add, NUMBERS),
    "prod": (np.multiply, NUMBERS),
    "min": (np.minimum, ["bool", *INTEGERS, *FLOATS]),
    "max": (np.maximum, ["bool", *INTEGERS, *FLOATS]),
    "avg": (np.add, [*FLOATS, *COMPLEX]),
    "band": (np.bitwise_and, ["bool", *INTEGERS]),
    "bor": (np.bitwise_or, ["bool", *INTEGERS]),
    "bxor": (np.bitwise_xor, ["bool", *INTEGERS]),
    add_in_two_steps: (np.add, NUMBERS),
}


@dataclass(frozen=True)
class Case:
    call: str
    algorithm: str = "auto"
    dtype: object = "float32"
    op: object = "sum"
    shape: tuple = (5, 3)
    layouts: tuple = ("contiguous",)
    """Taken in turn by the ranks and their buffers."""
    out: bool = False
    replicas: int = 0
    root: int = 0
    base: int | None = None
    seed: int = 0
    shared: tuple = (False,)
    """Whether a buffer is from `ctx.empty`. Taken in turn too."""


def laid_out(values, layout):
    """A copy of `values` with other strides."""
    if layout == "contiguous" or not values.ndim:
        return values.copy()
    if layout == "transposed":
        return values.copy(order="F")
    if layout == "reversed":
        return values[::-1].copy()[::-1]
    return np.repeat(values, 2, axis=-1)[..., ::2]


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert (actual == expected).all(), f"{actual} != {expected}"


@functools.lru_cache(maxsize=512)
def values(case, source, shape):
    """Numbers whose sums and products over 96 sources are exact, in whatever order."""
    random, dtype = np.random.default_rng([case.seed, source]), np.dtype(case.dtype)
    if dtype.kind == "b":
        drawn = random.random(shape) < (0.9 if case.op in ("prod", "min", "band") else 0.1)
    elif dtype.kind in "iu":
        drawn = random.integers(0, 2**63, shape) | (case.op == "prod")
    elif case.op == "prod":
        drawn = random.choice([1, -1, 1j, -1j] if dtype.kind == "c" else [1, -1], shape) * (1 + (source < 3))
    else:
        drawn = random.integers(-2, 3, shape) + (
            1j * random.integers(-2, 3, shape) if dtype.kind == "c" else 0
        )
    return np.asarray(drawn).astype(dtype)


class Rank:
    """One rank's part in a case, with a method for each call."""

    def __init__(self, ctx, case):
        self.ctx, self.case, self.rank, self.size = ctx, case, ctx.rank, ctx.size
        self.root = case.root % ctx.size
        self.is_root = self.rank == self.root
        self.turn = ctx.rank
        self.inputs = []
        self.ranks = range(ctx.size)
        # How many rows rank i has for rank j.
        self.rows = np.random.default_rng(case.seed).integers(0, 4, (ctx.size, ctx.size))

    def call(self, *args, **kwargs):
        return getattr(self.ctx, self.case.call)(*args, algorithm=self.case.algorithm, **kwargs)

    def empty(self, shape, dtype):
        return self.ctx.empty(shape, dtype)

    def values(self, source, shape=None):
        return values(self.case, source, self.case.shape if shape is None else shape)

    def uneven(self, source, rows):
        return self.values(source, (int(rows), *self.case.shape[1:]))

    def buffer(self, content, *, written=False):
        self.turn += 1
        array = laid_out(content, self.case.layouts[self.turn % len(self.case.layouts)])
        if self.case.shared[self.turn % len(self.case.shared)] and array.flags.c_contiguous:
            array = self.empty(content.shape, content.dtype)
            array[...] = content
        if not written:
            array.flags.writeable = False
            self.inputs.append((array, content))
        return array

    def out(self, expected, spare=0):
        shape = (len(expected) + spare, *expected.shape[1:]) if spare else expected.shape
        return self.buffer(np.ones(shape, expected.dtype), written=True) if self.case.out else None

    def replicated(self, make):
        """One buffer from `make(source)`, or a `Replicas` of them."""
        count = self.case.replicas
        return (
            aiocoll.Replicas([make(self.rank * count + i) for i in range(count)])
            if count
            else make(self.rank)
        )

    def reduced(self, ranks, shape=None):
        count = ranks * (self.case.replicas or 1)
        total = np.asarray(
            functools.reduce(OPS[self.case.op][0], (self.values(i, shape) for i in range(count)))
        )
        if self.case.op != "avg":
            return total
        return np.asarray(total.astype(np.result_type(total, np.float64)) / count).astype(total.dtype)

    def expect(self, result, expected, given=None):
        assert given is None or result is given
        arrays = list(result) if self.case.replicas else [result]
        assert len(arrays) == (self.case.replicas or 1)
        for array in arrays:
            if self.case.op == "avg":
                assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
                epsilon = float(ml_dtypes.finfo(array.dtype).eps)
                np.testing.assert_allclose(array.astype(complex), expected.astype(complex), rtol=2 * epsilon)
            else:
                assert_same(array, expected)

    async def reduce_with(self, expected, *args, **kwargs):
        buf = self.replicated(lambda source: self.buffer(self.values(source), written=not self.case.out))
        out = self.replicated(lambda _: self.out(expected)) if self.case.out else None
        result = await self.call(buf, *args, self.case.op, out=out, **kwargs)
        self.expect(result, expected, buf if out is None else out)

    async def barrier(self):
        assert await self.call() is None

    async def allreduce(self):
        await self.reduce_with(self.reduced(self.size), base=self.case.base)

    async def scan(self):
        await self.reduce_with(self.reduced(self.rank + 1))

    async def reduce(self):
        if self.is_root:
            await self.reduce_with(self.reduced(self.size), self.root)
        else:
            assert await self.call(self.buffer(self.values(self.rank)), self.root, self.case.op) is None

    async def reduce_scatter(self):
        counts = self.rows[0] if self.case.seed % 2 or not self.case.shape else None
        shape = self.case.shape if counts is None else (int(counts.sum()), *self.case.shape[1:])
        cuts = self.size if counts is None else counts.cumsum()
        expected = np.array_split(self.reduced(self.size, shape), cuts)[self.rank]
        buf = self.replicated(lambda source: self.buffer(self.values(source, shape)))
        out = self.replicated(lambda _: self.out(expected)) if self.case.out else None
        self.expect(await self.call(buf, self.case.op, counts=counts, out=out), expected, out)

    async def broadcast(self):
        buf = self.replicated(lambda source: self.buffer(self.values(source), written=True))
        self.expect(await self.call(buf, self.root), self.values(self.root * (self.case.replicas or 1)), buf)

    async def allgather(self, *root):
        expected = np.stack([self.values(rank) for rank in self.ranks], dtype=self.case.dtype)
        out = self.out(expected)
        self.expect(await self.call(self.buffer(self.values(self.rank)), *root, out=out), expected, out)

    async def gather(self):
        if self.is_root:
            await self.allgather(self.root)
        else:
            assert await self.call(self.buffer(self.values(self.rank)), self.root) is None

    async def scatter(self):
        whole = self.values(self.root, (self.size, *self.case.shape))
        expected = whole[self.rank, ...]
        out = self.out(expected)
        self.expect(
            await self.call(self.buffer(whole) if self.is_root else None, self.root, out=out), expected, out
        )

    async def alltoall(self):
        shape = (self.size, *self.case.shape)
        expected = np.stack(
            [self.values(rank, shape)[self.rank, ...] for rank in self.ranks], dtype=self.case.dtype
        )
        out = self.out(expected)
        self.expect(await self.call(self.buffer(self.values(self.rank, shape)), out=out), expected, out)

    async def expect_pieces(self, pieces, *args):
        expected = np.concatenate(pieces, dtype=self.case.dtype)
        out = self.out(expected, spare=self.rank % 2)
        result = await self.call(*args, out=out)
        assert result.counts == tuple(map(len, pieces))
        assert_same(result.data, expected)
        for actual, piece in zip(result.split(), pieces, strict=True):
            assert_same(actual, piece)
        if out is not None:
            assert_same(out[: len(expected)], expected)
            assert (out[len(expected) :] == 1).all()

    async def allgatherv(self, *root):
        pieces = [self.uneven(rank, self.rows[0, rank]) for rank in self.ranks]
        await self.expect_pieces(pieces, self.buffer(pieces[self.rank]), *root)

    async def gatherv(self):
        if self.is_root:
            await self.allgatherv(self.root)
        else:
            assert (
                await self.call(self.buffer(self.uneven(self.rank, self.rows[0, self.rank])), self.root)
                is None
            )

    def piece_from(self, source):
        whole, start = self.uneven(source, self.rows[source].sum()), self.rows[source, : self.rank].sum()
        return whole[start : start + self.rows[source, self.rank]]

    def whole(self):
        return self.buffer(self.uneven(self.rank, self.rows[self.rank].sum())), self.rows[self.rank]

    async def scatterv(self):
        expected = self.piece_from(self.root)
        args = self.whole() if self.is_root else (None, None)
        assert_same(await self.call(*args, self.root, out=self.out(expected, spare=self.rank % 2)), expected)

    async def alltoallv(self):
        await self.expect_pieces([self.piece_from(rank) for rank in self.ranks], *self.whole())

    async def many(self, expected, *args, **kwargs):
        shapes = [(), self.case.shape, (0,), (2, 1), (3,), (1,)]
        arrays = [self.buffer(self.values(self.rank, shape), written=True) for shape in shapes]
        if self.case.seed % 2:  # a dict, in an order of this rank's own
            arrays = dict(sorted(enumerate(arrays), key=lambda item: (item[0] + self.rank) % len(shapes)))
        assert await self.call(arrays, *args, **kwargs) is arrays
        for index, shape in enumerate(shapes):
            self.expect(arrays[index], expected(shape))

    async def allreduce_many(self):
        await self.many(lambda shape: self.reduced(self.size, shape), self.case.op, base=self.case.base)

    async def broadcast_many(self):
        await self.many(lambda shape: self.values(self.root, shape), self.root)

    def object(self, rank):
        return {"rank": rank, "text": "é" * 20 * int(self.rows[0, rank])}

    async def broadcast_object(self):
        assert await self.call(self.object(self.rank), self.root) == self.object(self.root)

    async def allgather_object(self):
        assert await self.call(self.object(self.rank)) == [self.object(rank) for rank in self.ranks]


# Each call, and the collective whose algorithms it takes.
CALLS = {
    **{name: name for name in ["barrier", "allreduce", "scan", "reduce", "reduce_scatter", "broadcast"]},
    **{name + v: name for name in ["allgather", "gather", "scatter", "alltoall"] for v in ("", "v")},
    **{name: name.partition("_")[0] for name in ["allreduce_many", "broadcast_many"]},
    **{name: name.partition("_")[0] for name in ["broadcast_object", "allgather_object"]},
}
REDUCING = {"allreduce", "scan", "reduce", "reduce_scatter", "allreduce_many"}
REPLICATED = {"allreduce", "reduce_scatter", "broadcast"}


async def check(ctx, *cases):
    """Returns how many cases it checked."""
    for case in cases:
        rank = Rank(ctx, case)
        try:
            await getattr(rank, case.call)()
            for array, content in rank.inputs:
                assert_same(array, content)
        except AssertionError as error:
            error.add_note(repr(case))
            raise
    return len(cases)
