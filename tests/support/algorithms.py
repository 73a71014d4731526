"""Runs coroutines over a `Group` directly, below the calls of a context, and checks them against NumPy."""

import asyncio
import contextlib

import numpy as np

from aiocoll._connect import closing_all, link_locally, local_settings
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Span, names
from aiocoll.algorithms._registry import ALGORITHMS
from aiocoll.algorithms._selection import Situation, choose
from aiocoll_transports.devices import kernels
from aiocoll_transports.devices.span import Reducer
from aiocoll_transports.inproc.connector import Hub
from aiocoll_transports.inproc.link import InprocLink
from aiocoll_transports.protocol.matching.ledger import COLLECTIVE, encode_tag


def every_algorithm(*collectives):
    """(collective, algorithm) pairs, bcube at several bases."""
    return [
        (collective, choose(collective, name, Situation(0, 1, 1), base=base))
        for collective in collectives or ALGORITHMS
        for name in names(collective)
        for base in ((2, 3, 4, 5, 64) if name == "bcube" else (None,))
    ]


def creditless_pair(a, b):
    """Links on which a send is not done until it has been received."""
    links = InprocLink.pair()
    for link in links:
        link.window = 0
    return links


@contextlib.asynccontextmanager
async def ranks_on(hosts, *, credit=True, **options):
    """A context for each entry of `hosts`, or that many on one host."""
    hosts = [0] * hosts if isinstance(hosts, int) else hosts
    hub = Hub() if credit else Hub(pair=creditless_pair)
    settings = local_settings(len(hosts), {"timeout": 20, **options})
    async with closing_all(await link_locally(hub, hosts, settings)) as contexts:
        yield contexts


def reducer_for(op, dtype):
    return Reducer(op if callable(op) else kernels.find(np.dtype(dtype), op))


def start(ctx, body, *args, reducer=None):
    return ctx._executor.start(
        encode_tag(COLLECTIVE, 0), None, Invocation("test()", body, *args, reducer=reducer)
    )


async def run_all(contexts, body, arguments, reducer=None):
    """Run `body(group, *arguments(rank))` on every rank."""
    await asyncio.gather(*[start(ctx, body, *arguments(ctx.rank), reducer=reducer) for ctx in contexts])


def frozen(array):
    """A read-only span, which also shows that an algorithm leaves its input alone."""
    view = array.view()
    view.flags.writeable = False
    return Span.of(view)


class Trial:
    """One call on all ranks. Each method runs an algorithm of its collective, and checks the result.

    `count` is the length of a whole buffer where all ranks have the same, and a piece's mean otherwise.
    """

    def __init__(self, contexts, count, *, op="sum", in_place=False, seed=0):
        self.contexts, self.size, self.count, self.in_place = contexts, len(contexts), count, in_place
        self.random = np.random.default_rng([seed, self.size, count])
        self.root = int(self.random.integers(self.size))
        self.reducer = reducer_for(op, np.int64)

    async def check(self, collective, algorithm):
        try:
            await getattr(self, collective)(algorithm.run)
        except Exception as error:
            error.add_note(f"{collective} by {algorithm.name}: {self.size} ranks, count {self.count}")
            raise

    def data(self, *shape):
        return self.random.integers(1, 1 << 40, shape)

    def counts(self, *shape):
        """Uneven, and about a quarter of them zero."""
        return self.random.integers(0, 2 * self.count + 1, shape) * (self.random.random(shape) > 0.25)

    def run(self, body, arguments):
        return run_all(self.contexts, body, arguments, self.reducer)

    async def allreduce(self, body):
        data = self.data(self.size, self.count)
        expected = data.sum(0)
        await self.run(body, lambda rank: [Span.of(data[rank])])
        assert (data == expected).all()

    async def scan(self, body):
        data = self.data(self.size, self.count)
        expected = data.cumsum(0)
        await self.run(body, lambda rank: [Span.of(data[rank])])
        assert (data == expected).all()

    async def broadcast(self, body):
        data, root = self.data(self.size, self.count), self.root
        expected = data[root].copy()
        await self.run(body, lambda rank: [(frozen if rank == root else Span.of)(data[rank]), root])
        assert (data == expected).all()

    async def reduce(self, body):
        data, root = self.data(self.size, self.count), self.root
        expected = data.sum(0)
        result = data[root] if self.in_place else self.data(self.count)
        await self.run(body, lambda r: [frozen(data[r]), Span.of(result) if r == root else None, root])
        assert (result == expected).all()

    async def reduce_scatter(self, body):
        counts = self.counts(self.size)
        data, cuts = self.data(self.size, counts.sum()), counts.cumsum()[:-1]
        expected = data.sum(0)
        results = [
            np.split(data[rank], cuts)[rank] if self.in_place else self.data(count)
            for rank, count in enumerate(counts)
        ]
        await self.run(body, lambda rank: [frozen(data[rank]), counts.tolist(), Span.of(results[rank])])
        assert (np.concatenate(results) == expected).all()

    async def allgather(self, body):
        counts = self.counts(self.size)
        data = self.data(self.size, counts.sum())
        expected = data[np.repeat(range(self.size), counts), range(counts.sum())]
        pieces = np.split(expected, np.cumsum(counts)[:-1])
        data[...] = 0
        await self.run(body, lambda rank: [frozen(pieces[rank]), counts.tolist(), Span.of(data[rank])])
        assert (data == expected).all()

    async def gather(self, body):
        counts, root = self.counts(self.size), self.root
        data, result = self.data(counts.sum()), self.data(counts.sum())
        sources, pieces = frozen(data).cut(counts), Span.of(result).cut(counts)
        await self.run(body, lambda rank: [sources[rank], pieces if rank == root else None, root])
        assert (result == data).all()

    async def scatter(self, body):
        counts, root = self.counts(self.size), self.root
        data, result = self.data(counts.sum()), self.data(counts.sum())
        pieces, targets = frozen(data).cut(counts), Span.of(result).cut(counts)
        await self.run(body, lambda rank: [pieces if rank == root else None, targets[rank], root])
        assert (result == data).all()

    async def alltoall(self, body):
        counts = self.counts(self.size, self.size)
        counts[self.root] = counts[:, self.root] = 0
        outgoing = [frozen(self.data(row.sum())).cut(row) for row in counts]
        incoming = [Span.of(self.data(column.sum())).cut(column) for column in counts.T]
        await self.run(body, lambda rank: [outgoing[rank], incoming[rank]])
        for rank, pieces in enumerate(incoming):
            assert [piece.array.tobytes() for piece in pieces] == [s[rank].array.tobytes() for s in outgoing]

    async def barrier(self, body):
        """Nobody leaves before the last rank has come."""
        early = [start(ctx, body) for ctx in self.contexts if ctx.rank != self.root]
        for _ in range(20):
            await asyncio.sleep(0)
        left = [operation for operation in early if operation.done()]
        await asyncio.gather(*early, start(self.contexts[self.root], body))
        assert not left
