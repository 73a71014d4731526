"""What arrives, and what is sent for it, when nothing goes wrong."""

import asyncio
import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import aiocoll
from aiocoll import Shard
from aiocoll._reshard import boxes, leader
from aiocoll.testing import Network
from support.groups import Setup, on_every_link
from support.resharding import assert_same_bits, box_of, shard, share, weights

BFLOAT16 = ml_dtypes.bfloat16
ALL = slice(None)
NBYTES = weights(0).nbytes


@pytest.mark.slow
@on_every_link
def test_rows_become_columns_of_another_type(run, monkeypatch):
    monkeypatch.setattr(leader, "_GATHERING", 60)  # one wave, however busy the machine
    shape = 1031, 2304  # several parts, of uneven shards
    versions = [weights(version, shape) for version in range(3)]

    async def rank(ctx):
        if ctx.rank < 2:
            part = shard(versions[0], share(shape[0], ctx.rank, 2))
            plan = await ctx.plan_reshard(have={"w": part, "step": (step := np.array(0))})
        else:
            part = shard(versions[0], ALL, share(shape[1], ctx.rank % 2, 2), dtype=BFLOAT16, blank=True)
            plan = await ctx.plan_reshard(want={"step": (step := np.array(-1)), "w": part})
        sent = []
        for version, whole in enumerate(versions, 1):
            if ctx.rank < 2:
                part.array[...], step[...] = box_of(whole, part), version
            report = await plan.run(delta=version == 2, keep_copy=version < 3)
            assert (report.version, report.failed, step) == (version, [], version)
            assert plan.version == (None if ctx.rank < 2 else version)
            assert_same_bits(part.array, box_of(whole, part).astype(part.array.dtype))
            sent.append(report.bytes_sent)
        return sent

    full, delta, uncopied = np.sum(run(rank, 6)[:2], axis=0)
    assert full == uncopied == versions[0].size * 2 + 8
    assert 0.02 * full < delta < 0.035 * full


def publish(size, senders, runs, network=None, **options):
    """All senders have the whole of one array, and all others want it. Returns reports by run and rank."""

    async def rank(ctx):
        arrays = {"w": np.zeros_like(weights(0))}
        plan = await ctx.plan_reshard(**{"have" if ctx.rank < senders else "want": arrays})
        reports = []
        for whole in runs:
            if ctx.rank < senders:
                arrays["w"] = whole  # the dict is read again at each run
            reports.append(await plan.run(delta=True))
            assert_same_bits(arrays["w"], whole)
        return reports

    return list(zip(*(network or Network()).run(rank, size, **options), strict=True))


@pytest.mark.parametrize("servers", [1, 2, 9])
def test_a_trainers_traffic_does_not_grow_with_the_servers(servers, small_parts):
    network = Network(bandwidth="10Mbit/s")
    full, delta = publish(1 + servers, 1, [weights(0), weights(1)], network)
    assert [report.bytes_sent for report in full] == [NBYTES] * servers + [0]
    assert {report.bytes_received for report in full[1:]} == {NBYTES}
    assert len({report.bytes_received for report in delta[1:]}) == 1
    assert network.traffic(src=0).bytes < 1.05 * NBYTES
    assert network.elapsed < 1.5 * NBYTES / 1.25e6  # relays pass each part on as it comes


def test_a_chain_enters_each_host_once():
    network = Network()
    publish(7, 1, [weights(0)], network, hosts="abcbcbc")
    assert 2 * NBYTES < network.traffic(between_hosts=True).bytes < 2.1 * NBYTES


def test_senders_with_the_same_piece_share_the_load():
    async def rank(ctx):
        arrays = {"large": np.ones((900, 512), np.float32)} | {f"small{n}": np.ones(99) for n in range(60)}
        plan = await ctx.plan_reshard(**{"have" if ctx.rank < 3 else "want": arrays})
        return (await plan.run()).bytes_sent - 300 * 512 * 4

    small = Network().run(rank, 4)[:3]
    assert sum(small) == 60 * 99 * 8
    assert min(small) > 10 * 99 * 8


def test_a_delta_that_would_be_larger_is_sent_whole_and_no_change_costs_only_checksums(small_parts):
    dense = weights(0)
    dense[:128] += 1
    _, (half, _), (none, _) = publish(2, 1, [weights(0), dense, dense])
    assert NBYTES / 2 <= half.bytes_sent < 0.55 * NBYTES
    assert none.bytes_sent < 0.002 * NBYTES


def test_changes_that_the_cast_rounds_away_are_not_sent():
    async def rank(ctx):
        array = np.ones(10_000, BFLOAT16 if ctx.rank else np.float32)
        plan = await ctx.plan_reshard(**{"want" if ctx.rank else "have": {"w": array}})
        await plan.run()
        if ctx.rank == 0:
            array += 1e-4
        return (await plan.run(delta=True)).bytes_sent

    assert Network().run(rank, 2) == [16, 0]


def test_a_rank_that_has_what_it_wants_sends_nothing_for_it():
    async def rank(ctx):
        whole = weights(0)
        rows = shard(whole, share(256, ctx.rank, 2))
        columns = shard(whole, ALL, share(384, ctx.rank, 2), blank=True)
        plan = await ctx.plan_reshard(*([{"w": rows}, {"w": columns}] if ctx.rank < 2 else []))
        report = await plan.run()
        if ctx.rank < 2:
            assert_same_bits(columns.array, box_of(whole, columns))
        return report.version, report.bytes_sent, report.bytes_received

    assert Network().run(rank, 3) == [(1, NBYTES // 4, NBYTES // 4)] * 2 + [(1, 0, 0)]


def test_boxes_of_several_names_fill_one_fused_array():
    async def rank(ctx):
        parts = {"q": weights(0), "k": weights(1)}
        if ctx.rank == 0:
            await (await ctx.plan_reshard(have=parts)).run()
            return
        fused = np.zeros((256, 384, 2), np.float32)
        await (await ctx.plan_reshard(want={"q": fused[..., 0], "k": fused[..., 1]})).run()
        assert_same_bits(fused, np.stack(list(parts.values()), -1))

    Network().run(rank, 2)


@pytest.mark.parametrize("shares_an_array", [False, True])
def test_deltas_work_with_alternating_sets(shares_an_array, small_parts):
    async def rank(ctx):
        sets = [{"w": np.zeros_like(weights(0)), "b": np.zeros(999)} for _ in range(2)]
        if shares_an_array:
            sets[1]["b"] = sets[0]["b"]
        plan = await ctx.plan_reshard(**{"want" if ctx.rank else "have": sets[0]})
        for version in range(5):
            if ctx.rank == 0:
                sets[0]["w"], sets[0]["b"][0] = weights(version), version
            report = await plan.run(delta=True, out=sets[version % 2] if ctx.rank else None)
            if ctx.rank:
                assert_same_bits(sets[version % 2]["w"], weights(version))
                assert sets[version % 2]["b"][0] == version
            if ctx.rank and version:
                assert report.bytes_received < 0.04 * NBYTES
                assert_same_bits(sets[1 - version % 2]["w"], weights(version - 1))

    Network().run(rank, 3)


@pytest.mark.parametrize("culprit", [1, 2, 3])
@pytest.mark.parametrize("how", ["scribbles", "asks for all"])
def test_only_a_receiver_that_cannot_patch_is_sent_everything(culprit, how, small_parts):
    async def rank(ctx):
        array = weights(0)
        plan = await ctx.plan_reshard(**{"want" if ctx.rank else "have": {"w": array}})
        await plan.run()
        if ctx.rank == 0:
            array[...] = weights(1)
        elif ctx.rank == culprit and how == "scribbles":
            array[0, 0] = np.nextafter(array[0, 0], 9)
        report = await plan.run(delta=ctx.rank != culprit or how == "scribbles")
        assert_same_bits(array, weights(1))
        assert report.failed == []
        return round(report.bytes_received / NBYTES)

    assert Network().run(rank, 4) == [rank == culprit for rank in range(4)]


def test_plans_and_messages_do_not_disturb_each_other():
    async def rank(ctx):
        arrays = [np.full(5, n * (ctx.rank == 0)) for n in (1, 2)]
        plans = [await ctx.plan_reshard(**{"want" if ctx.rank else "have": {"w": a}}) for a in arrays]
        anything = ctx.recv(tag=aiocoll.ANY)
        await asyncio.gather(*(plan.run() for plan in plans[:: 1 - 2 * ctx.rank]))
        assert [array[0] for array in arrays] == [1, 2]
        await ctx.send(7, 1 - ctx.rank)
        assert (await anything).data == 7

    Network().run(rank, 2)


@pytest.mark.parametrize("keep_copy", [False, True])
def test_a_sender_takes_no_more_memory_than_its_copy(keep_copy, small_parts):
    whole, columns = weights(0, (1024, 1024)), np.zeros((1024, 512), np.float16)

    async def rank(ctx):
        wanted = Shard(columns, offset=(0, 512), global_shape=whole.shape)
        plan = await ctx.plan_reshard(*([None, {"w": wanted}] if ctx.rank else [{"w": whole}]))
        await ctx.barrier()
        tracemalloc.start()
        for _ in range(2):
            await plan.run(keep_copy=keep_copy)
        return tracemalloc.get_traced_memory()[1]

    try:
        peak = max(Network(buffering=False).run(rank, 2))
    finally:
        tracemalloc.stop()
    assert 0 < peak - keep_copy * columns.nbytes < 0.5 * columns.nbytes


@pytest.mark.slow
def test_many_runs_leave_nothing_behind():
    async def rank(ctx):
        plan = await ctx.plan_reshard(**{"want" if ctx.rank else "have": {"w": np.ones(99)}})
        counts = []
        for _ in range(2):
            for _ in range(100):
                await plan.run(delta=True)
            await ctx.barrier()
            gc.collect()
            counts.append((len(gc.get_objects()), len(ctx._comm.lanes())))
            await ctx.barrier()
        return np.diff(counts, axis=0)[0]

    assert (np.array(Setup("inproc", "uvloop")(rank, 3)) < [100, 10]).all()


def test_the_work_of_planning_is_linear(monkeypatch):
    """Each rank has some rows of one array and wants others, and has and wants small arrays of its own."""
    tests, intersection = [], boxes.intersection
    monkeypatch.setattr(boxes, "intersection", lambda *pair: tests.append(0) or intersection(*pair))

    async def rank(ctx):
        def rows(start):
            return Shard(np.zeros(4), offset=[start], global_shape=[4 * ctx.size + 4])

        have = {f"{ctx.rank}.{n}": np.zeros(2) for n in range(50)} | {"w": rows(4 * ctx.rank)}
        want = {f"{(ctx.rank + 1) % ctx.size}.{n}": np.zeros(2) for n in range(50)}
        await ctx.plan_reshard(have, want | {"w": rows(max(0, 4 * ctx.rank - 2))})

    def cost(size):
        tests.clear()
        (network := Network()).run(rank, size)
        return len(tests) / size, network.traffic().bytes / size / np.log2(size)

    assert (np.divide(cost(64), cost(16)) < 1.5).all()
