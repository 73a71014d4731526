import asyncio

import numpy as np
import pytest

from aiocoll import AbortedError, MismatchError, ReshardPlan, Shard
from aiocoll.testing import Network
from support.groups import assert_usable


def rows(start, stop, shape=(8, 4), dtype=np.float32):
    return Shard(np.zeros((stop - start, *shape[1:]), dtype), offset=(start, 0), global_shape=shape)


def plan_with(want, have=None):
    """Ranks 0 and 1 have rows 0 to 3 and 4 to 6 of "w", and rank 2 wants. Returns each rank's error."""

    async def rank(ctx):
        arguments = [({"w": rows(0, 4)},), ({"w": rows(4, 7)},), (have, want)][ctx.rank]
        try:
            await ctx.plan_reshard(*arguments)
        except Exception as error:
            await assert_usable(ctx)
            return error

    return Network().run(rank, 3)


@pytest.mark.parametrize(
    ("want", "text"),
    [
        ({"w": rows(2, 8)}, r"'w'\[7:8, 0:4\] is wanted by rank 2, but nobody has it; ranks 0-1 must"),
        ({"v": np.zeros(())}, r"'v'\[...\] is wanted by rank 2, but nobody has it; no rank has that name"),
        ({"w": rows(0, 2, (9, 4))}, r"'w' has the global shape \(8, 4\) on ranks 0-1 but \(9, 4\) on rank 2"),
        ({"w": np.zeros((4, 4), "f4")}, r"\(4, 4\) on rank 2; pass a Shard"),
        ({"w": rows(0, 2, dtype=np.int8)}, "'w' is float32 on rank 0 but wanted as int8 by rank 2"),
    ],
)
def test_ranks_that_do_not_fit_all_hear_why(want, text):
    for error in plan_with(want):
        with pytest.raises(MismatchError, match=text):
            raise error


def placed(array, offset=(0, 0), global_shape=(8, 4)):
    return Shard(array, offset=offset, global_shape=global_shape)


MEMORY = np.zeros((4, 4), np.float32)


@pytest.mark.parametrize(
    ("have", "want", "kind", "text"),
    [
        (
            None,
            {"w": rows(6, 9)},
            ValueError,
            r"want\['w'\] on rank 2 is the box \[6:9, 0:4\], which lies out",
        ),
        ({"w": rows(-1, 2)}, None, ValueError, r"have\['w'\] on rank 2 is the box \[-1:2, 0:4\], which lies"),
        (None, {"w": placed(MEMORY, (0,))}, ValueError, r"want\['w'\] on rank 2 .* one number for each axis"),
        (None, {"w": placed(MEMORY, (0.5, 0))}, TypeError, r"want\['w'\] on rank 2 .* tuple of ints"),
        (None, {"w": [rows(0, 3), rows(2, 5)]}, ValueError, r"want\['w'\] on rank 2 .* which overlap"),
        (
            None,
            {"w": MEMORY, "v": MEMORY[2:]},
            ValueError,
            r"want\['v'\] and want\['w'\] share memory on rank 2",
        ),
        (None, {"w": [placed(MEMORY), placed(MEMORY, (4, 0))]}, ValueError, "share memory on rank 2"),
        ({"v": MEMORY}, {"w": placed(MEMORY)}, ValueError, r"want\['w'\] and have\['v'\] share memory"),
        (None, {"w": np.frombuffer(bytes(4), "f4")}, ValueError, r"want\['w'\] .* is read-only"),
        (None, {"w": [MEMORY]}, TypeError, r"want\['w'\] is a list with something other than Shards"),
        (None, {"w": np.array([None])}, TypeError, "Python objects"),
        (None, {1: MEMORY}, TypeError, "name each array with a str"),
        ({"\ud800": MEMORY}, None, ValueError, "UTF-8"),
        ([MEMORY], None, TypeError, "have is a list; pass a dict"),
    ],
)
def test_a_bad_argument_is_refused_and_quoted_to_the_others(have, want, kind, text):
    for rank, error in enumerate(plan_with(want, have)):
        with pytest.raises(kind if rank == 2 else AbortedError, match=text):
            raise error


def test_arrays_that_are_loaded_at_each_look_up_are_refused(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.zeros((8, 4), np.float32))
    with np.load(tmp_path / "w.npz") as saved, pytest.raises(TypeError, match="new array at each look-up"):
        raise plan_with(saved)[2]


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        (
            {"out": {"w": np.zeros(5)}},
            ValueError,
            r"out on rank 1 has 'w' as float64\[0:5\] .* where the plan",
        ),
        ({"out": {"w": np.zeros(4, "f4")}}, ValueError, "has 'w' as float32"),
        ({"out": {}}, ValueError, "has nothing more where the plan has 'w'"),
        ({"out": [np.zeros(4)]}, TypeError, "out is a list"),
        ({"timeout": "soon"}, ValueError, "timeout='soon'"),
        ({"receiver_timeout": -1}, ValueError, "receiver_timeout=-1"),
        ({"delta": True, "keep_copy": False}, ValueError, "pass one of them"),
    ],
)
def test_a_receiver_may_call_again_after_a_refused_run(options, kind, text):
    async def rank(ctx):
        array = np.arange(4.0) * (ctx.rank == 0)
        plan = await ctx.plan_reshard(**{"want" if ctx.rank else "have": {"w": array}})
        if ctx.rank:
            with pytest.raises(kind, match=text):
                await plan.run(**options)
            assert not array.any()
        assert (await plan.run()).version == 1
        assert array.tolist() == [0, 1, 2, 3]

    Network().run(rank, 2)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_senders_refused_run_fails_that_version_for_all(culprit):
    async def rank(ctx):
        arrays = {"w": rows(4 * ctx.rank, 4 * ctx.rank + 4) if ctx.rank < 2 else rows(0, 8)}
        plan = await ctx.plan_reshard(**{"have" if ctx.rank < 2 else "want": arrays})
        planned = arrays["w"]
        if ctx.rank == culprit:
            arrays["w"] = rows(0, 1)
        with pytest.raises(ValueError if ctx.rank == culprit else AbortedError, match=r"plan has|version 1"):
            await plan.run()
        arrays["w"] = planned
        assert (await plan.run()).version == 2

    Network().run(rank, 3)


def test_a_plan_runs_once_at_a_time():
    async def rank(ctx):
        plan = await ctx.plan_reshard(**{"want" if ctx.rank else "have": {"w": np.zeros(1)}})
        if ctx.rank == 0:
            await ctx.recv(src=1)
            return await plan.run()
        running = asyncio.create_task(plan.run())
        await asyncio.sleep(1)
        with pytest.raises(RuntimeError, match="running already"):
            await plan.run()
        with pytest.raises(RuntimeError, match="previous is still running"):
            ctx.plan_reshard(previous=plan, tag="other")
        with pytest.raises(TypeError, match="previous is a dict"):
            ctx.plan_reshard(previous={}, tag="other")
        await ctx.send(0, 0)
        return await running

    assert [report.version for report in Network().run(rank, 2)] == [1, 1]
    with pytest.raises(TypeError, match="comes from"):
        ReshardPlan()
