"""A recorded schedule and its coroutine send the same messages and leave the same bits, so ranks can mix.

Messages are compared strand by strand: how the strands of a pipeline interleave is a matter of timing.
"""

import asyncio
import contextlib
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import pytest

from aiocoll._connect import closing_all, link_locally, local_settings
from aiocoll.algorithms._registry import ALGORITHMS, BUILT_IN, RECORDABLE
from aiocoll_transports.inproc.connector import Hub
from aiocoll_transports.protocol.wire.channel import LARGEST_EAGER
from aiocoll_transports.protocol.wire.link import FrameLink
from support.frames import DATA, EAGER, HEADER, OFFER

CHUNK = 4  # elements of float32


@dataclass
class Message:
    kind: int
    size: int
    payload: bytes


class Tap(FrameLink):
    """Adds the messages that it carries to `log`, under their sender, receiver and strand."""

    def __init__(self, route, log):
        super().__init__("tap", 256 * 1024)
        self.route, self.log, self.numbered = route, log, {}

    def transmit(self, head, payload, loan):
        kind, *_, number, strand, size, _ = HEADER.unpack_from(head)
        if kind in (EAGER, OFFER):
            self.numbered[number] = Message(kind, size, bytes(payload))
            self.log[*self.route, strand].append(self.numbered[number])
        elif kind == DATA:
            self.numbered[number].payload += payload
        asyncio.get_running_loop().call_soon(self.peer.deliver, head + payload)
        return False

    def close(self):
        if not self.closed:
            super().close()
            asyncio.get_running_loop().call_soon(self.peer.end, "its connection closed")


@dataclass
class Case:
    collective: str
    algorithm: str
    options: dict

    @property
    def body(self):
        return ALGORITHMS[self.collective][self.algorithm]

    def start(self, ctx, data):
        """Returns the operation, and the array that the call may have written to besides its result."""
        call, options = getattr(ctx, self.collective), {"algorithm": self.algorithm, **self.options}
        buf = data[ctx.rank].copy()
        if self.collective == "barrier":
            return call(**options), buf
        if self.collective == "alltoall":
            buf = buf + np.arange(ctx.size, dtype=buf.dtype)[:, None]
        if options.pop("apart", False):
            options["out"] = np.zeros_like(buf)
        if "root" in options:
            options["root"] %= ctx.size
        return call(buf, **options), buf


# The root of a scatter first tells its buffer's type, so that call is never recorded.
OPTIONS = {
    "allreduce": [{}, {"op": "avg", "apart": True}],
    "reduce_scatter": [{}],
    "allgather": [{}],
    "broadcast": [{"root": 2}],
    "reduce": [{"root": 0}, {"root": -1, "op": "avg", "apart": True}],
    "scan": [{}, {"op": "avg", "apart": True}],
    "gather": [{"root": 1}],
    "scatter": [],
    "alltoall": [{}],
    "barrier": [{}],
}


def cases(variant):
    """Every built-in algorithm, with the options whose turn it is."""
    return [
        Case(collective, name, OPTIONS[collective][variant % len(OPTIONS[collective])] | settings)
        for collective, bodies in ALGORITHMS.items()
        for name, body in bodies.items()
        if body in RECORDABLE and OPTIONS[collective]
        for settings in ([{"base": 2}, {"base": 3}] if name == "bcube" else [{}])
    ]


def wrapped(body):
    async def wrapper(group, *args, **settings):
        await body(group, *args, **settings)

    return wrapper


@contextlib.contextmanager
def ranks_that_run(body):
    """Yields the set of ranks on which Python enters `body`."""
    ranks = set()

    def notice(frame, event, _):
        if frame.f_code is body.__code__:
            ranks.add(frame.f_locals["group"].rank)

    earlier = sys.getprofile()
    sys.setprofile(notice)
    try:
        yield ranks
    finally:
        sys.setprofile(earlier)


class Ranks:
    """Those that are `stepped` know each algorithm by its name, but as a user's function."""

    def __init__(self, stepped, credit):
        self.stepped, self.credit, self.log = set(stepped), credit, defaultdict(list)

    @contextlib.asynccontextmanager
    async def on(self, hosts, **options):
        settings = local_settings(len(hosts), {"timeout": 50, **options})
        async with closing_all(await link_locally(Hub("tap", self._pair), hosts, settings)) as self.contexts:
            yield self

    def _pair(self, a, b):
        near, far = Tap((a, b), self.log), Tap((b, a), self.log)
        near.peer, far.peer = far, near
        if not self.credit:
            near.window = far.window = 0
        return near, far

    async def run(self, case, data):
        """Returns the bits that each rank is left with, and the messages."""
        self.log.clear()
        started = {ctx.rank: case.start(ctx, data) for ctx in self.contexts if ctx.rank not in self.stepped}
        stepped = {case.algorithm: wrapped(case.body)}
        with (
            mock.patch.dict(ALGORITHMS[case.collective], stepped),
            mock.patch.dict(BUILT_IN[case.collective], stepped),
        ):
            started |= {rank: case.start(self.contexts[rank], data) for rank in self.stepped}
        bits = {}
        for rank, (operation, buf) in started.items():
            result = await operation
            bits[rank] = buf.tobytes(), None if result is None else result.tobytes()
        return bits, dict(self.log)


async def compare(hosts, counts, *, variant, credit=True, **options):
    """Returns the kinds of frame with which messages began."""
    size, random, kinds = len(hosts), np.random.default_rng(0), set()
    async with (
        Ranks(range(size), credit).on(hosts, **options) as stepped,
        Ranks([], credit).on(hosts, **options) as recorded,
        Ranks(range(variant % 2, size, 2), credit).on(hosts, **options) as mixed,
    ):
        for case in cases(variant):
            for count in counts[:1] if case.collective == "barrier" else counts:
                data = random.standard_normal((size, count), np.float32)
                expected = _, messages = await stepped.run(case, data)
                kinds.update(message.kind for strand in messages.values() for message in strand)
                for ranks in recorded, mixed:
                    run, where = partial(ranks.run, case, data), f"{case}, {count=}, {ranks.stepped=}"
                    # Recording enters the body too: at a plan's first call, and once for each length.
                    for _ in range(2 if count == counts[0] else 1):
                        assert await run() == expected, where
                    with ranks_that_run(case.body) as in_python:
                        assert await run() == expected, where
                    assert in_python == ranks.stepped, where
    return kinds


@pytest.mark.parametrize("hosts", [*("a" * size for size in range(1, 10)), "abab", "aab", "abcde", "bacaabb"])
async def test_any_ranks_and_lengths(hosts):
    size = len(hosts)
    counts = sorted({0, size - 1, CHUNK, 2 * CHUNK * size + 3})
    assert await compare(hosts, counts, variant=size, chunk_size=4 * CHUNK) <= {EAGER}


@pytest.mark.parametrize("hosts", ["aa", "aba", "aaaa", "abcab"])
async def test_when_every_message_is_offered(hosts):
    counts = 0, 2 * CHUNK * len(hosts) + 3
    assert await compare(hosts, counts, variant=len(hosts) + 1, credit=False, chunk_size=4 * CHUNK) == {OFFER}


async def test_messages_of_many_frames():
    assert await compare("ab", [LARGEST_EAGER // 4 + 5], variant=0) == {EAGER, OFFER}
