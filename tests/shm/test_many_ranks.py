"""What two cores cannot time is counted on the simulated network, and 64 real ranks show that it works."""

import asyncio
import math
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest

import aiocoll
from aiocoll.algorithms._topology import levels
from aiocoll.testing import Network
from support import calls
from support.commands import ROOT
from support.frames import HEADER
from support.groups import assert_same
from support.links import MiB
from support.shm import shared_bytes

LINE, RING_WORD, STEP = 64, 8, 1e-3
MANY = 64
SMALL_CALLS = {
    "barrier": lambda ctx: ctx.barrier(),
    "allreduce": lambda ctx: ctx.allreduce(np.ones(2)),
    "broadcast": lambda ctx: ctx.broadcast(np.ones(2), 3),
    "reduce": lambda ctx: ctx.reduce(np.ones(2), 3),
    "allgather": lambda ctx: ctx.allgather(np.ones(2)),
    "reduce_scatter": lambda ctx: ctx.reduce_scatter(np.ones(2 * ctx.size)),
}


@pytest.mark.parametrize("size", [*range(1, 70), 255, 256, 257, 1000])
def test_the_levels_bring_every_ranks_part_to_every_rank_once(size):
    everyones = [levels(size, rank, 8) for rank in range(size)]
    known = [[rank] for rank in range(size)]
    for depth, step in enumerate(zip(*everyones, strict=True)):
        for rank, level in enumerate(step):
            assert level.sources[level.own] == rank
            assert [list(ranks) for ranks in level.stand_for] == [known[source] for source in level.sources]
            assert all(rank in step[reader].sources for reader in level.readers)
        assert sum(len(level.readers) for level in step) == sum(len(level.sources) - 1 for level in step), (
            depth
        )
        known = [[each for ranks in level.stand_for for each in ranks] for level in step]
    assert known == [list(range(size))] * size


@pytest.mark.parametrize("size", [16, 17, 64, pytest.param(256, marks=pytest.mark.slow)])
def test_a_small_call_takes_two_steps_and_cache_lines_that_grow_with_the_root_of_the_ranks(size):
    network, costs = Network(latency=STEP, bandwidth=math.inf), {}

    def lines_of(rank):
        """A message is a record of whole lines, which its reader fetches one by one."""
        messages, nbytes = network.traffic(dst=rank)
        return np.array([messages, (messages * (RING_WORD + HEADER.size) + nbytes) / LINE])

    async def main(ctx):
        loop = asyncio.get_running_loop()
        for turn, (name, call) in enumerate([*SMALL_CALLS.items()] * 2, 1):  # the first round makes the links
            await asyncio.sleep(turn - 0.5 - loop.time() + began.setdefault(0, loop.time()))
            before = lines_of(ctx.rank) if ctx.rank in watched else 0
            await asyncio.sleep(0.25)
            start = loop.time()
            await call(ctx)
            after = lines_of(ctx.rank) if ctx.rank in watched else np.zeros(2)
            if turn > len(SMALL_CALLS):
                costs.setdefault(name, []).append([round((loop.time() - start) / STEP), *(after - before)])

    began, watched = {}, {0, 3, size // 2, size - 1}
    network.run(main, size, hosts=[0] * size)
    partners = 2 * math.ceil(math.sqrt(size))
    for name, by_rank in costs.items():
        steps, messages, lines = np.max(by_rank, axis=0)
        assert 1 <= steps <= 2, name
        assert 1 <= messages <= max(1.5 * partners if name == "reduce_scatter" else partners, 15), name
        if name not in ("allgather", "reduce_scatter"):  # whose results have something of every rank
            assert lines <= messages, name
    assert costs.keys() == SMALL_CALLS.keys()


async def every_call_and_a_large_alltoall(ctx):
    count = 4 * MiB // 8 // ctx.size
    pieces = np.arange(ctx.size)[:, None] * 1000.0 + np.zeros(count)
    assert_same(await ctx.alltoall(pieces + ctx.rank), pieces / 1000 + 1000 * ctx.rank)
    await ctx.barrier()
    memory = shared_bytes().total()
    await ctx.barrier()
    kinds = "barrier", "allreduce", "broadcast", "reduce", "allgather", "reduce_scatter"
    cases = [calls.Case(call, shape=(64, 3), root=9) for call in kinds]
    cases += [calls.Case(call, shape=(64, 100), root=9, shared=(True, False)) for call in kinds]
    await calls.check(ctx, *cases)
    large = ctx.empty(300_000) if ctx.rank % 2 else np.empty(300_000, np.float32)
    large[:] = ctx.rank
    assert (await ctx.allreduce(large) == sum(range(ctx.size))).all()
    return memory, {ctx.transport_to(peer) for peer in range(ctx.size) if peer != ctx.rank}


def be_rank(store, rank, results):
    async def main():
        async with aiocoll.connect(store, rank=rank, size=MANY, connect_timeout=150) as ctx:
            results.put(await every_call_and_a_large_alltoall(ctx))

    aiocoll.run(main())


def fork_ranks(store):
    """Forked, since as many new interpreters would starve the tests beside this one for a minute."""
    fork = multiprocessing.get_context("fork")
    results = fork.SimpleQueue()
    ranks = [fork.Process(target=be_rank, args=(store, rank, results), daemon=True) for rank in range(MANY)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
        assert process.exitcode == 0
    memory, transports = zip(*(results.get() for _ in ranks), strict=True)
    assert transports == ({"shm"},) * MANY
    return sum(memory) / MANY


@pytest.mark.slow
@pytest.mark.timeout(200)
def test_64_processes_are_right_and_share_at_most_8_mib_each(tmp_path):
    environ = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "AIOCOLL_ADVERTISE": "127.0.0.1"}
    memory = float(subprocess.check_output([sys.executable, __file__, f"file://{tmp_path}"], env=environ))
    print(f"{memory / MiB:.2f} MiB a rank")
    assert MiB < memory <= 8 * MiB


if __name__ == "__main__":
    print(fork_ranks(sys.argv[1]))
