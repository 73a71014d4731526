"""One rank's part in a step: the call with its fault, and the check of its result against NumPy."""

import asyncio
import contextlib
import math
import random
from dataclasses import replace

import numpy as np

import aiocoll
from aiocoll._buffers import shared
from support import calls
from support.calls import OPS, Case
from support.chaos.blocking import Blocking
from support.chaos.program import CANCELS, Step

# Large buffers repeat this many values, which saves drawing them. A prime, so a misplaced chunk shows.
_PERIOD = 10007
# How each kind of bad argument is made from a call's good ones.
SPOILERS = {
    "bad algorithm": lambda args, kwargs: (args, kwargs | {"algorithm": "no such thing"}),
    "bad timeout": lambda args, kwargs: (args, kwargs | {"timeout": "soon"}),
    "bad tag": lambda args, kwargs: (args, kwargs | {"tag": 1.5}),
    "unknown keyword": lambda args, kwargs: (args, kwargs | {"async_op": True}),
    "missing argument": lambda args, kwargs: ((), kwargs),
    "bad buffer": lambda args, kwargs: ((object(), *args[1:]), kwargs),
}


class CallError(Exception):
    """The call raised `error`. Any other exception comes from a check."""

    def __init__(self, error):
        self.error = error


class NotRefusedError(Exception):
    pass


def _mismatched(case, fault):
    match fault:
        case "other type":
            types = OPS[case.op][1]
            return replace(case, dtype=types[types.index(case.dtype) - 1])
        case "other shape":
            return replace(case, shape=(*(case.shape or (1,)), 2))
        case "other call":
            return Case("allreduce" if case.call == "barrier" else "barrier", seed=case.seed)
    return case


def _arrays_in(result):
    if isinstance(result, np.ndarray):
        yield result
    elif isinstance(result, tuple | list | aiocoll.Replicas):
        for item in result:
            yield from _arrays_in(item)


def poison(array):
    """Overwrite a buffer that aiocoll must be done with. If it is read after all, a peer gets this."""
    array.flags.writeable = True
    array[...] = np.array(77).astype(array.dtype)


def is_poisoned(array):
    return (array == np.array(77).astype(array.dtype)).all()


class Part(calls.Rank):
    """`waits` is how a blocking rank may wait for the call: "wait_here", "wait_in_thread" or None."""

    def __init__(self, player, ctx, tag, step, waits=None):
        self.fault = step.fault if step.culprit % ctx.size == ctx.rank else None
        super().__init__(ctx, _mismatched(step.case, self.fault))
        self.player, self.tag, self.step = player, tag, step
        self.waits = waits if isinstance(ctx, Blocking) and self.fault not in CANCELS else None
        self.buffers = []

    async def play(self):
        await getattr(self, self.case.call)()

    def values(self, source, shape=None):
        shape = self.case.shape if shape is None else shape
        if math.prod(shape) <= _PERIOD:
            return super().values(source, shape)
        return np.resize(super().values(source, (_PERIOD,)), shape)

    def empty(self, shape, dtype):
        return shared.empty(shape, dtype, None)  # the context may have been closed

    def buffer(self, content, *, written=False):
        array = super().buffer(content, written=written)
        self.buffers.append(array)
        return array

    def call(self, *args, **kwargs):
        return self.make(self.case.call, *args, algorithm=self.case.algorithm, tag=self.tag, **kwargs)

    async def make(self, name, *args, **kwargs):
        """Make a call with this rank's fault, which strikes only once."""
        fault, self.fault = self.fault, None
        if fault in SPOILERS:
            args, kwargs = SPOILERS[fault](args, kwargs)
        elif fault == "timeout":
            kwargs["timeout"] = self.step.delay
        try:
            operation = self.start(name, args, kwargs, fault)
            await self.player.linger()
            result = await asyncio.wait_for(operation, self.step.delay if fault == "cancel" else None)
        except (Exception, asyncio.CancelledError) as error:
            if asyncio.current_task().cancelling():
                raise
            if fault in SPOILERS and not isinstance(error, TypeError | ValueError | aiocoll.ClosedError):
                raise NotRefusedError(f"{fault}: raised {error!r}") from error
            raise CallError(error) from error
        if fault in SPOILERS:
            raise NotRefusedError(f"{fault}: accepted")
        self.buffers += _arrays_in(result)
        return result

    def start(self, name, args, kwargs, fault):
        if self.waits:
            return getattr(self.ctx, self.waits)(name, *args, **kwargs)
        operation = getattr(self.ctx, name)(*args, **kwargs)
        if name == "broadcast_stream":
            return self.take(operation, leaves=fault == "cancel at once")
        if fault == "cancel at once":
            operation.cancel()
        return operation

    def nth(self, source, index):
        """Values of their own for each of several arrays from one rank: large, small, empty, large."""
        return self.values(source * 4 + index, [self.case.shape, (3,), (0, 2), self.case.shape][index])

    # Streams

    async def broadcast_stream(self):
        expected = {f"array {index}": self.nth(self.root, index) for index in range(4)}
        out = {name: self.out(array) for name, array in expected.items()} if self.case.out else None
        self.waits, self.taken = None, {}
        if self.fault == "cancel" and isinstance(self.ctx, Blocking):  # nothing can cancel a thread
            self.fault = "cancel at once"

        def source():
            for name, array in expected.items():
                reused = self.buffer(array, written=True)
                yield name, reused
                poison(reused)

        try:
            await self.call(source() if self.is_root else None, self.root, out=out)
            assert list(self.taken) == list(expected)
        finally:
            for name, array in {} if self.is_root else self.taken.items():  # whole, even after a failure
                self.buffers.append(array)
                self.expect(array, expected[name], out and out[name])

    async def take(self, stream, leaves):
        async with stream as items:
            async for name, array in items:
                self.taken[name] = array
                if leaves:
                    break
        if leaves:
            raise asyncio.CancelledError

    # Messages. Each step has a tag of its own, since `agree` does not line up messages again.

    async def sendrecv(self):
        peer = (self.root - self.rank) % self.size
        expected = self.values(peer)
        mine, out = self.buffer(self.values(self.rank)), self.out(expected)
        message = await self.make("sendrecv", mine, peer, out, peer, tag=self.case.seed)
        assert message.src == peer
        self.expect(message.data, expected, out)

    async def messages(self):
        """Send four round a ring. The culprit's first `recv` may fail, which must lose nothing."""
        dst, src = (self.rank + self.root) % self.size, (self.rank - self.root) % self.size
        # A recv from anyone would wait for a dead sender if another call had reported the death.
        asked = None if self.case.seed % 2 and not self.player.program.loses_ranks else src
        fault, self.fault, self.waits, received = self.fault, None, None, []

        async def send(index):
            array = self.buffer(self.nth(self.rank, index), written=True)
            try:
                await self.make("send", array, dst, tag=self.case.seed)
            finally:
                poison(array)

        async def receive(index):
            out = self.out(self.nth(src, index))
            try:
                received.append((await self.make("recv", out, asked, tag=self.case.seed), out))
            except CallError as failure:
                if not isinstance(failure.error, aiocoll.DataLostError):
                    raise
                received.append((failure, out))  # in its place, so that the next must be the next

        async def receive_all():
            self.fault = fault
            try:
                if fault:
                    with contextlib.suppress(CallError):
                        await receive(0)
            finally:
                while len(received) < 4:
                    await receive(len(received))

        ends = await asyncio.gather(*map(send, range(4)), receive_all(), return_exceptions=True)
        for index, (message, out) in enumerate(received):
            if isinstance(message, CallError):
                assert message.error.rank == src
                ends.append(message)
            else:
                assert message.src == src
                self.expect(message.data, self.nth(src, index), out)
        for error in filter(None, ends):
            raise error

    # New contexts

    async def split(self):
        rng = random.Random(self.case.seed)
        colors, keys = rng.choices([0, 0, "odd", None], k=self.size), rng.choices(range(3), k=self.size)
        color = colors[self.rank]
        made = await self.call(color, keys[self.rank])
        if color is None:
            assert made is None
        else:
            await self.use(made, sorted((r for r in self.ranks if colors[r] == color), key=keys.__getitem__))

    async def subgroup(self):
        rng = random.Random(self.case.root)
        ranks = rng.sample(self.ranks, rng.randint(1, self.size))
        if self.rank in ranks:
            await self.use(await self.call(ranks), ranks)

    async def use(self, made, ranks):
        inner = Part(self.player, made, 0, Step(replace(self.case, call="allreduce", algorithm="auto")))
        inner.buffers, inner.inputs = self.buffers, self.inputs
        try:
            assert (made.parent_ranks, made.rank) == (tuple(ranks), ranks.index(self.rank))
            await inner.play()
        finally:
            await made.close()

    # Recovery. These are steps only with a refusal.

    async def agree(self):
        if self.fault == "bad tag":  # it takes no place, so the peers' call meets this rank's next
            with contextlib.suppress(CallError):
                await self.make("agree")
        assert await self.make("agree") is (self.size == 1)

    async def shrink(self, *args):
        made = await self.make(self.case.call, *args)
        await made.close()
        assert self.step.culprit % self.size not in made.parent_ranks

    async def grow(self):
        await self.shrink(0, 0)
