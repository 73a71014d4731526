"""Random programs of collectives, with random faults, on the simulated network. A seed fixes all of it.

Every call must give the right value or a documented error, none may hang (the network raises
DeadlockError), no buffer may change or be read once its call has ended, and ranks that end in one
context must have heard the same from every `agree` and `shrink`.
"""

import asyncio
import math
import random
from collections import Counter
from dataclasses import dataclass

import numpy as np

import aiocoll
from aiocoll.algorithms import names
from aiocoll.testing import Network, kill

POISON = -(2**40)
# The latest rank calls 1 s late, and whatever is wrong must then come out within a second.
LONGEST_CALL = 2.0
FAULTS = ["cancel", "cancel at once", "timeout", "refuse", "type", "length", "collective", "skip"]
KINDS = ["allreduce", "broadcast", "barrier", "allgather", "reduce_scatter", "alltoall", "reduce", "scan"]


@dataclass
class Call:
    number: int
    kind: str
    algorithm: str
    length: int
    root: int
    fault: str | None
    culprit: int
    delay: float


@dataclass
class Round:
    calls: dict[str, Call]
    """By tag. They run side by side."""
    sweeps: bool
    kills: list[tuple[int, float]]
    partition: tuple[list[int], float, float | None] | None


def make_program(rng, size):
    numbers = iter(range(1, 1000))

    def make_call():
        kind = rng.choice(KINDS)
        return Call(
            next(numbers),
            kind,
            rng.choice(["auto", *names(kind)]),
            rng.choice([0, 1, 3, 17, 100]),
            rng.randrange(size),
            rng.choice(FAULTS) if rng.random() < 0.3 else None,
            rng.randrange(size),
            rng.expovariate(1000),
        )

    def make_round():
        kills = [(rng.randrange(size), rng.expovariate(300)) for _ in range(2) if rng.random() < 0.07]
        side = rng.sample(range(size), rng.randrange(1, size))
        partition = side, rng.expovariate(300), rng.choice([None, 1.0, 4.999, 5.001, 20.0])
        calls = {tag: make_call() for tag in rng.sample("abc", rng.randint(1, 3))}
        return Round(calls, rng.random() < 0.4, kills, partition if rng.random() < 0.05 else None)

    return [make_round() for _ in range(rng.randint(3, 7))]


def values(call, member, rows):
    return (np.arange(rows * call.length) * 7 + member * 1009 + call.number).reshape(rows, call.length)


def start(ctx, call, members, tag):
    """The operation, the buffer that it was given, and what it should give."""
    guilty = call.fault if call.culprit % ctx.size == ctx.rank else None
    kind, root, rank = call.kind, call.root % ctx.size, ctx.rank
    everyone = np.stack([values(call, member, ctx.size) for member in members])
    buf = everyone[rank].copy()
    options = {"tag": tag, "algorithm": call.algorithm, "timeout": 0.3 if guilty == "timeout" else None}
    if guilty == "type":
        buf = buf.astype(np.uint64)
    elif guilty == "length":
        buf = np.zeros((ctx.size, call.length + 1), np.int64)
    elif guilty == "refuse":
        options["algorithm"] = "no such thing"
    elif guilty == "collective":
        kind, options["algorithm"] = ("allreduce" if kind == "barrier" else "barrier"), "auto"
    if kind == "barrier":
        return ctx.barrier(**options), buf, None
    rooted = {"root": root} if kind in ("broadcast", "reduce") else {}
    expected = {
        "allreduce": everyone.sum(0),
        "broadcast": buf.copy() if rank == root else everyone[root],
        "allgather": everyone,
        "reduce_scatter": everyone.sum(0)[rank : rank + 1],
        "alltoall": everyone[:, rank],
        "reduce": everyone.sum(0) if rank == root else None,
        "scan": buf.copy() if rank == 0 else everyone[: rank + 1].sum(0),
    }[kind]
    return getattr(ctx, kind)(buf, **rooted, **options), buf, expected


class Run:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.size = self.rng.randint(2, 8)
        self.program = make_program(self.rng, self.size)
        self.network = Network(seed=seed, buffering=self.rng.random() < 0.7)
        self.outcomes = Counter()
        self.released = []
        self.contexts = {}
        self.begun = set()
        self.killed = set()
        self.stories = {}
        self.disturbed = self.partitioned = False

    async def make_call(self, ctx, call, members, tag):
        """Whether the call succeeded here."""
        guilty = call.fault if call.culprit % ctx.size == ctx.rank else None
        await asyncio.sleep(self.rng.expovariate(2000))
        if guilty == "skip":
            return False
        if call.fault == "timeout" and (call.culprit + 1) % ctx.size == ctx.rank:
            await asyncio.sleep(self.rng.choice([0.299, 0.3, 0.302, 1]))
        try:
            operation, buf, expected = start(ctx, call, members, tag)
        except (ValueError, aiocoll.ClosedError) as error:
            assert guilty == "refuse" or members[ctx.rank] in self.killed, error
            return False
        now = asyncio.get_running_loop().time
        began = now()
        try:
            if guilty == "cancel at once":
                operation.cancel()
            result = await asyncio.wait_for(operation, call.delay if guilty == "cancel" else None)
        except (aiocoll.AiocollError, TimeoutError, asyncio.CancelledError) as error:
            assert call.fault or self.disturbed, f"{call} failed for no reason with {error!r}"
            if isinstance(error, aiocoll.PeerLostError):
                assert self.disturbed, error
                assert self.partitioned or {members[rank] for rank in error.ranks} <= self.killed, error
            self.outcomes[type(error).__name__] += 1
            return False
        else:
            if ctx.size > 1 or not guilty:
                assert (result is None) == (expected is None), call
                assert result is None or np.array_equal(result, expected), call
            if result is not None:
                result.view(np.int64)[...] = POISON
                self.released.append(result)
            self.outcomes["right"] += 1
            return True
        finally:
            assert self.partitioned or now() - began < LONGEST_CALL, f"{call} took {now() - began} s"
            buf.view(np.int64)[...] = POISON
            self.released.append(buf)

    def begin(self, number, round_):
        """The first rank to reach a round sets off its disasters."""
        if number in self.begun:
            return
        self.begun.add(number)
        later = asyncio.get_running_loop().call_later
        for victim, delay in round_.kills:
            later(delay, self.kill, victim)
        if round_.partition:
            side, delay, lasts = round_.partition
            later(delay, self.partition, side)
            if lasts is not None:
                later(delay + lasts, self.network.heal)

    def kill(self, victim):
        self.disturbed = True
        self.killed.add(victim)
        kill(self.contexts[victim])

    def partition(self, side):
        self.disturbed = self.partitioned = True
        self.network.partition(side)

    async def be_rank(self, ctx):
        me, members = ctx.rank, list(range(ctx.size))
        self.contexts[me] = ctx
        story = self.stories[me] = []
        made = []
        await asyncio.sleep(0)
        try:
            for number, round_ in enumerate(self.program):
                self.begin(number, round_)
                if round_.sweeps:
                    ctx._scope.sweep_due()

                async def attempt(tag, call, ctx=ctx, members=members):
                    succeeded = await self.make_call(ctx, call, members, tag)
                    agreed = await ctx.agree(succeeded, tag)
                    assert succeeded or not agreed
                    assert agreed or call.fault or self.disturbed
                    return agreed

                answers = await asyncio.gather(
                    *(attempt(*item) for item in round_.calls.items()), return_exceptions=True
                )
                for error in (answer for answer in answers if isinstance(answer, BaseException)):
                    raise error
                story.append(answers)
                if not all(answers) and (number % 2 or not await ctx.agree(tag="roll call")):
                    ctx = await ctx.shrink()
                    made.append(ctx)
                    members = [members[rank] for rank in ctx.parent_ranks]
                    story.append(members)
                    self.outcomes["shrunk"] += 1
            return members if await ctx.agree() else None
        except aiocoll.ClosedError:
            assert me in self.killed
        except aiocoll.PeerLostError:
            assert self.partitioned  # only a minority is turned away
            self.outcomes["minority"] += 1
        finally:
            for context in made:
                await context.close()

    def check(self):
        chunk_size = self.rng.choice([64, 1000, "256K"])
        # With no timeout, lest a hang pass for the documented CollectiveTimeoutError.
        options = {"chunk_size": chunk_size, "liveness_timeout": 5, "timeout": math.inf}
        results = self.network.run(self.be_rank, self.size, **options)
        for error in (result for result in results if isinstance(result, BaseException)):
            assert isinstance(error, asyncio.CancelledError), error  # a killed rank that was asleep
        assert all((buf.view(np.int64) == POISON).all() for buf in self.released)

        groups = {tuple(members) for members in results if isinstance(members, list)}
        assert len(groups) <= 1 or self.partitioned_apart(groups), f"split brain: {groups}"
        survivors = [rank for rank in range(self.size) if rank not in self.killed]
        for group in groups if self.partitioned else [survivors]:
            stories = [self.stories[rank] for rank in group if rank not in self.killed]
            assert all(story == stories[0] for story in stories), stories
        return self.outcomes

    def partitioned_apart(self, groups):
        """A side may go on alone once those that it lost have exited, but groups never overlap."""
        return self.partitioned and sum(map(len, groups)) == len(set().union(*groups))
