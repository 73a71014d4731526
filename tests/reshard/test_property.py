"""Random boxes, types and versions against NumPy, with faults, on the simulated network."""

import asyncio
import itertools
import os
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocoll import AiocollError, Shard, testing
from aiocoll._reshard import directory, routes
from support.resharding import assert_same_bits, box_of

EXAMPLES = int(os.environ.get("RESHARD_EXAMPLES", 200))
RECEIVER_TIMEOUT = 1.0
# Virtual seconds from one version to the next, by which all of the last has ended.
PERIOD = 100.0

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SAME = ["u1", "i2", "f4", "f8", "c16", "?", "S3", ">i4", [("x", "f4"), ("n", "i2")], BFLOAT16]
CASTS = [("f4", BFLOAT16), ("f4", "f2"), (BFLOAT16, "f4"), ("f2", BFLOAT16), ("f8", "f4"), ("i2", "i8")]
TYPES = [(had, had) for had in SAME] + CASTS + [("f4", ml_dtypes.float8_e4m3fn)]


class Step(NamedTuple):
    """One version."""

    changed: float
    delta: bool
    keep_copy: bool
    fault: str | None
    victim: int
    after_bytes: int


steps = st.builds(
    Step,
    changed=st.sampled_from([0.02, 0, 0.3, 1]),
    delta=st.sampled_from([True, True, True, False]),
    keep_copy=st.booleans(),
    fault=st.sampled_from([None, "kill", "stall", "reset", "late", "cancel"]),
    victim=st.integers(0, 6),
    after_bytes=st.integers(0, 1500),
)


def tile(rng, box, depth):
    """A random partition, in which boxes need not line up and may be empty."""
    if not box or not depth or rng.random() < 0.15:
        return [box]
    axis = rng.integers(len(box))
    start, stop = box[axis]
    edge = int(rng.integers(start, stop + 1))
    halves = [(*box[:axis], side, *box[axis + 1 :]) for side in ((start, edge), (edge, stop))]
    return [part for half in halves for part in tile(rng, half, depth - 1)]


def blank(rng, box, shape, dtype):
    lengths = [stop - start for start, stop in box]
    array = np.zeros(lengths, dtype, order=rng.choice(["C", "F"]))
    if lengths and rng.random() < 0.2:
        array = np.zeros([*lengths[:-1], 2 * lengths[-1]], dtype)[..., ::-2]
    return Shard(array, offset=[start for start, _ in box], global_shape=shape)


def random_values(rng, shape, dtype):
    """Any bits at all, except that a cast may change which NaN it has."""
    if dtype.kind == "b":
        return np.array(rng.random(shape) < 0.5)
    count = int(np.prod(shape))
    return rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


class World:
    def __init__(self, seed, senders, receivers, shared, program):
        self.rng = rng = np.random.default_rng(seed)
        self.size = senders + receivers - min(shared, senders, receivers)
        ranks = rng.permutation(self.size).tolist()
        senders, receivers = ranks[:senders], ranks[-receivers:]
        self.have, self.sets = {}, {}
        self.versions = [{} for _ in program]
        for name in map(str, range(rng.integers(1, 5))):
            shape = tuple(rng.integers(1, 18, rng.choice([0, 1, 2, 2, 3])).tolist())
            had, wanted = map(np.dtype, TYPES[rng.integers(len(TYPES))])
            whole = tuple((0, length) for length in shape)
            # A second tiling overlaps the first, and some boxes have two holders.
            for box in [box for _ in range(rng.integers(1, 3)) for box in tile(rng, whole, 3)]:
                for rank in set(rng.choice(senders, rng.integers(1, 3)).tolist()):
                    self.have.setdefault(rank, {}).setdefault(name, []).append(blank(rng, box, shape, had))
            tilings = [tile(rng, whole, 2), tile(rng, whole, 1)]
            for rank in receivers:
                tiling, dtype = tilings[rng.random() < 0.3], had if rng.random() < 0.2 else wanted
                chosen = [box for box in tiling if rng.random() < 0.8] or tiling
                for arrays in self.sets.setdefault(rank, [{}, {}]):
                    arrays[name] = [blank(rng, box, shape, dtype) for box in chosen]
            values = self._values(shape, had, wanted)
            for arrays, step in zip(self.versions, program, strict=True):
                values = values.copy()
                np.copyto(values, self._values(shape, had, wanted), where=rng.random(shape) < step.changed)
                arrays[name] = values

    def _values(self, shape, had, wanted):
        values = random_values(self.rng, shape, had)
        if had != wanted and had.kind != "i":
            with np.errstate(all="ignore"):
                values[np.isnan(values.astype("f4").astype(wanted).astype("f4"))] = 0
        return values

    def train(self, rank, version):
        for name, shards in self.have.get(rank, {}).items():
            for shard in shards:
                shard.array[...] = box_of(self.versions[version - 1][name], shard)

    def check(self, arrays, version):
        for name, shards in arrays.items():
            for shard in shards:
                values, dtype = box_of(self.versions[version - 1][name], shard), shard.array.dtype
                with np.errstate(all="ignore"):
                    values = values.astype("f4") if values.dtype == "f2" != dtype else values
                    assert_same_bits(shard.array, values.astype(dtype))

    def scribble(self, arrays):
        for shard in itertools.chain(*arrays.values()):
            if self.rng.random() < 0.5:
                shard.array[...] = random_values(self.rng, shard.array.shape, shard.array.dtype)


async def reset_again_and_again(network, rank, rng):
    for _ in range(3):
        await asyncio.sleep(rng.random() * 0.004)
        network.reset(rank)


async def take_step(ctx, network, world, plan, step, out):
    """The report, or the error."""
    fault = step.fault if ctx.rank == step.victim % ctx.size else None
    loop, resets = asyncio.get_running_loop(), None
    if fault == "kill":
        testing.kill(ctx, step.after_bytes)
    elif fault == "stall":
        testing.stall(ctx, step.after_bytes)
        loop.call_later(PERIOD / 4, testing.resume, ctx)
    elif fault == "reset":
        resets = asyncio.create_task(reset_again_and_again(network, ctx.rank, world.rng))
    elif fault == "late":
        await asyncio.sleep(step.after_bytes / 500 * RECEIVER_TIMEOUT)
    options = {"delta": step.delta, "keep_copy": step.delta or step.keep_copy, "out": out}
    try:
        async with asyncio.timeout(0.002 + step.after_bytes * 1e-5 if fault == "cancel" else None):
            return await plan.run(**options, receiver_timeout=RECEIVER_TIMEOUT, timeout=PERIOD / 2)
    except (AiocollError, TimeoutError) as error:
        return error
    finally:
        if resets:
            await resets


@pytest.mark.slow
@pytest.mark.timeout(120 + EXAMPLES)
@settings(max_examples=EXAMPLES, deadline=None, derandomize="RESHARD_EXAMPLES" not in os.environ)
@given(
    seed=st.integers(0, 2**32),
    senders=st.integers(1, 3),
    receivers=st.integers(1, 4),
    shared=st.sampled_from([0, 0, 0, 1, 3]),
    program=st.lists(steps, min_size=2, max_size=5),
    slice_bytes=st.sampled_from([128, 48, 4096]),
    buffering=st.booleans(),
    hosts=st.sampled_from([1, 2, 7]),
)
def test_a_receiver_holds_the_right_bits_or_fails_alone(
    seed, senders, receivers, shared, program, slice_bytes, buffering, hosts
):
    world = World(seed, senders, receivers, shared, program)
    network = testing.Network(seed=seed, jitter="50us", bandwidth=1e6, buffering=buffering)
    outcomes = [{} for _ in program]

    async def rank(ctx):
        sets, clock = world.sets.get(ctx.rank), asyncio.get_running_loop().time
        plan = await ctx.plan_reshard(world.have.get(ctx.rank), sets and sets[0])
        newest = None
        for version, step in enumerate(program, 1):
            await asyncio.sleep(version * PERIOD - clock())
            world.train(ctx.rank, version)
            if newest and world.rng.random() < 0.25:
                world.scribble(newest)
                newest = None
            target = sets and sets[world.rng.integers(2)]
            outcome = await take_step(ctx, network, world, plan, step, target)
            outcomes[version - 1][ctx.rank] = outcome
            if sets and not isinstance(outcome, Exception):
                assert plan.version == outcome.version
            if plan.version == version:
                newest = target
            if plan.version and newest:
                world.check(newest, plan.version)
            if step.fault == "cancel" and sets and ctx.rank not in world.have:
                await catch_up(plan, target, version)
                newest = target if plan.version == version else newest
        await asyncio.sleep((len(program) + 1) * PERIOD - clock())

    async def catch_up(plan, target, version):
        """A run that is cancelled before it has heard of a version leaves that for the next."""
        if plan._latest < version:
            await asyncio.gather(plan.run(out=target, timeout=PERIOD / 4), return_exceptions=True)

    async def checked(ctx):
        try:
            await rank(ctx)
        except AssertionError as error:  # that of a killed rank would be let pass
            wrong.append(error)

    wrong = []
    with (
        mock.patch.multiple(routes, SLICE_BYTES=slice_bytes, _LARGEST_PACKED=slice_bytes // 4),
        mock.patch.object(directory, "_SMALLEST_SHARE", 32),
    ):
        network.run(checked, world.size, hosts=lambda rank: rank % hosts)
    if wrong:
        raise wrong[0]
    judge(world, program, outcomes)


def judge(world, program, outcomes):
    doomed = set()
    for version, (step, by_rank) in enumerate(zip(program, outcomes, strict=True), 1):
        victim = step.victim % world.size
        doomed |= {victim} if step.fault == "kill" else set()
        excused = doomed | ({victim} if step.fault in ("stall", "late", "cancel") else set())
        reports = {rank: outcome for rank, outcome in by_rank.items() if not isinstance(outcome, Exception)}
        assert {report.version for report in reports.values()} <= {version}
        if excused.isdisjoint(world.have):
            assert set(range(world.size)) - excused <= set(reports), by_rank
            (failed,) = {tuple(reports[rank].failed) for rank in world.have}
            assert set(world.sets) - set(reports) - doomed <= set(failed) <= excused
