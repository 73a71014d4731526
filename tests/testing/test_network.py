import asyncio
import math
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import DeadlockError, Network, stall
from support.commands import ROOT

MB = 10**6


async def barrier(ctx):
    await ctx.barrier()


def sending(nbytes, *pairs):
    async def fn(ctx):
        sends = [ctx.send(np.zeros(nbytes, np.uint8), dst) for src, dst in pairs if src == ctx.rank]
        await asyncio.gather(*sends, *(ctx.recv(src=src) for src, dst in pairs if dst == ctx.rank))

    return fn


@pytest.mark.parametrize("buffering", [True, False])
@pytest.mark.parametrize("seed", [None, 0, 1, 2])
@pytest.mark.parametrize("count", [0, 3, 200_000])
def test_allreduce_is_right(seed, buffering, count):
    async def fn(ctx):
        assert ctx.transport_to((ctx.rank + 1) % ctx.size) == "simulated"
        return await ctx.allreduce(np.arange(count) * (ctx.rank + 1))

    for result in Network(seed=seed, buffering=buffering).run(fn, 5):
        assert np.array_equal(result, np.arange(count) * 15)


def test_a_message_takes_its_latency_and_its_bytes():
    network = Network(latency="10ms", bandwidth=10 * MB)
    network.run(sending(MB, (0, 1)), 2)
    assert network.elapsed == pytest.approx(0.11, rel=0.01)
    assert network.traffic() == network.traffic(0) == network.traffic(dst=[1]) == (1, MB)
    assert network.traffic(1) == (0, 0)


@pytest.mark.parametrize(
    ("pairs", "seconds", "between_hosts"),
    [
        ([(0, 3)], 1, MB),
        ([(0, 3), (1, 2)], 2, 2 * MB),  # one uplink
        ([(0, 3), (2, 1)], 1, 2 * MB),
        ([(0, 1), (1, 0)], 0.1, 0),
    ],
)
def test_links_between_hosts_share_the_uplink(pairs, seconds, between_hosts):
    network = Network(latency=0, bandwidth="8 Mbit/s", local_bandwidth=10 * MB)
    network.run(sending(MB, *pairs), 4, hosts="aabb")
    assert network.elapsed == pytest.approx(seconds, rel=0.01)
    assert network.traffic(between_hosts=True).bytes == between_hosts


@pytest.mark.parametrize(("dst", "milliseconds"), [(1, 1), (3, 3), (2, 2 + 0 + 2)])
def test_latency_by_pair_and_a_dial_takes_a_round_trip(dst, milliseconds):
    network = Network(latency=lambda src, dst: f"{dst} ms", bandwidth=math.inf)
    network.run(sending(1, (0, dst)), 4)
    assert network.elapsed == pytest.approx(milliseconds / 1000)


def test_sleeps_timeouts_threads_and_polling_run_on_the_virtual_clock():
    network = Network()

    async def fn(ctx):
        await asyncio.sleep(86_400)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.recv(), 3600)
        assert await asyncio.to_thread(sum, [1, 2]) == 3
        operation = ctx.barrier()
        while not operation.done():
            await asyncio.sleep(0)
        await operation

    network.run(fn, 2)
    assert network.elapsed == pytest.approx(90_000, abs=0.01)


def story(seed, pause=0.0):
    network, events = Network(seed=seed), []

    async def fn(ctx):
        for step in range(3):
            sends = [ctx.send(np.array([step]), dst) for dst in range(ctx.size)]
            for _ in range(ctx.size):
                data, src = await ctx.recv()
                events.append((ctx.rank, src, int(data[0]), network.elapsed))
            time.sleep(pause)
            await asyncio.gather(*sends, ctx.allreduce(np.ones(30_000)))
        await asyncio.sleep(1)  # a death would fail the last allreduce on ranks that are still in it
        if ctx.rank == 2:
            aiocoll.testing.kill(ctx, after_bytes=1000)
        try:
            await ctx.allreduce(np.ones(30_000))
        except aiocoll.AiocollError as error:
            events.append((ctx.rank, str(error), network.elapsed))

    network.run(fn, 5)
    return events


def test_a_seed_replays_a_run_however_long_it_really_takes():
    assert story(7) == story(7, pause=0.001)


@pytest.mark.slow
def test_a_seed_replays_a_run_in_another_process():
    program = f"import runpy, sys; sys.path.append({str(ROOT / 'tests')!r}); "
    program += f"print(runpy.run_path({__file__!r})['story'](7))"
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.strip() == str(story(7))


def test_seeds_shuffle_senders_but_not_one_senders_messages():
    async def fn(ctx):
        if ctx.rank:
            await asyncio.gather(*[ctx.send(np.array(number), 0) for number in range(5)])
            return None
        return [(message.src, int(message.data)) for message in [await ctx.recv() for _ in range(10)]]

    orders = {tuple(Network(seed=seed).run(fn, 3)[0]) for seed in range(10)}
    assert len(orders) > 3
    for order in orders:
        assert sorted(order, key=lambda message: message[0]) == sorted(order)


def test_a_seeded_link_may_read_the_buffer_late():
    async def fn(ctx):
        if ctx.rank:
            return int((await ctx.recv()).data)
        buf = np.array(1)
        operation = ctx.send(buf, 1)
        buf[...] = 2  # the bug that this finds
        return await operation

    assert {Network(seed=seed).run(fn, 2)[1] for seed in range(10)} == {1, 2}


async def send_then_recv(ctx):
    await ctx.send(np.zeros(2), 1 - ctx.rank)
    await ctx.recv()


def test_no_buffering_exposes_a_deadlock():
    Network().run(send_then_recv, 2)
    with pytest.raises(DeadlockError) as caught:
        Network(buffering=False, seed=3).run(send_then_recv, 2, return_exceptions=True)
    place = f"{__file__}:{send_then_recv.__code__.co_firstlineno + 1}"
    assert str(caught.value).splitlines()[1:] == [
        f"  rank 0: send of float64[2] waits for rank 1; at {place}",
        f"  rank 1: send of float64[2] waits for rank 0; at {place}",
    ]
    assert caught.value.__notes__ == ["Simulated with seed=3."]


async def one_stays_away(ctx, **options):
    if ctx.rank == 1:
        await ctx.recv(tag="never")
    await ctx.barrier(**options)


def test_a_deadlock_does_not_wait_for_the_default_timeout(caplog):
    network = Network()
    with pytest.raises(DeadlockError, match=r"barrier #0 waits for rank 1.*\n.*'never' waits for any rank"):
        network.run(one_stays_away, 2)
    assert network.elapsed < 1
    assert not caplog.records


def test_a_deadlock_names_stalled_ranks_and_those_in_their_own_code():
    async def fn(ctx):
        if ctx.rank == 0:
            await asyncio.Event().wait()
        stall(ctx)

    with pytest.raises(
        DeadlockError, match=r"rank 0: at .*test_network.py:\d+\n  ranks 1-2: stalled; returned"
    ):
        Network().run(fn, 3)


@pytest.mark.parametrize(("of_call", "of_context"), [(900, None), (None, 900)])
def test_timeouts_that_were_asked_for_fire(of_call, of_context):
    network = Network()
    with pytest.raises(aiocoll.CollectiveTimeoutError) as caught:
        network.run(lambda ctx: one_stays_away(ctx, timeout=of_call), 3, timeout=of_context)
    assert caught.value.missing == [1]
    assert network.elapsed == pytest.approx(900, abs=0.2)


def test_a_mismatch_is_no_deadlock():
    with pytest.raises(aiocoll.MismatchError):
        Network().run(lambda ctx: ctx.broadcast(np.zeros(1), root=1 - ctx.rank), 2)


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_a_partition_that_heals_in_time_loses_nothing(seed):
    network = Network(seed=seed)

    async def fn(ctx):
        if ctx.rank == 0:
            network.partition([0, 1, 2])
            asyncio.get_running_loop().call_later(9, network.heal)
        result = await ctx.allreduce(np.ones(10))
        await asyncio.sleep(20)
        await ctx.barrier()
        return result[0]

    assert network.run(fn, 6, liveness_timeout=10) == [6] * 6
    assert network.elapsed == pytest.approx(29, abs=0.1)


@pytest.mark.parametrize("peer", [1, 2], ids=["linked", "dialled"])
def test_a_partition_is_noticed_on_both_sides_after_the_liveness_timeout(peer):
    network = Network()

    async def fn(ctx):
        network.partition(0)
        if ctx.rank not in (0, peer):
            return await asyncio.sleep(11)
        with pytest.raises(aiocoll.PeerLostError) as caught:
            await ctx.recv(src=peer - ctx.rank)
        assert network.elapsed == pytest.approx(10, abs=0.01)
        return caught.value.ranks

    results = network.run(fn, 4, liveness_timeout=10)
    assert (results[0], results[peer]) == ([peer], [0])


def test_an_exit_cannot_be_seen_across_a_partition():
    network = Network()

    async def fn(ctx):
        if ctx.rank == 0:
            connector = ctx._member.endpoint.connector
            await asyncio.sleep(1)
            network.partition(0)
            assert not await connector.has_exited(1)
            network.heal()
            assert await connector.has_exited(1)

    network.run(fn, 2)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"latency": "soon"}, "latency='soon' is not a duration"),
        ({"latency": math.inf}, "must be finite"),
        ({"latency": lambda a, b: -1}, r"latency\(0, 1\)=-1"),
        ({"bandwidth": lambda a, b: 0 if abs(a - b) == 2 else 1e9}, r"bandwidth\(\d, \d\)=0 is not a rate"),
        ({"local_bandwidth": "fast"}, "local_bandwidth='fast' is not a rate"),
        ({"seed": "7"}, "seed='7' must be an int"),
    ],
)
def test_bad_settings(settings, text):
    with pytest.raises((TypeError, ValueError), match=text):
        Network(**settings).run(barrier, 4)


@pytest.mark.parametrize(
    ("rate", "seconds"), [("8Mbps", 1), ("0.008 Gb/s", 1), ("1 MiB/s", MB / 2**20), ("inf", 0), (2e6, 0.5)]
)
def test_rates_as_people_type_them(rate, seconds):
    network = Network(latency=0, bandwidth=rate)
    network.run(sending(MB, (0, 1)), 2)
    assert network.elapsed == pytest.approx(seconds, rel=0.01)


def test_misuse():
    network = Network()
    with pytest.raises(RuntimeError, match="not run yet"):
        network.traffic()
    with pytest.raises(TypeError, match="leave out transport"):
        network.run(barrier, 2, transport="tcp")

    async def fn(ctx):
        with pytest.raises(RuntimeError, match="plain def"):
            network.run(barrier, 2)
        with pytest.raises(ValueError, match="two sides"):
            network.partition([0], [0, 1])
        with pytest.raises(ValueError, match="sides=2 is out of range"):
            network.partition(2)

    network.run(fn, 2)
    with pytest.raises(RuntimeError, match="not running"):
        network.heal()


@pytest.mark.slow
def test_a_thousand_ranks():
    results = Network().run(lambda ctx: ctx.allreduce(np.array([ctx.rank])), 1024)
    assert np.array_equal(results, [[1023 * 512]] * 1024)


@pytest.mark.slow
def test_the_benchmark_draws_every_algorithm(tmp_path):
    pytest.importorskip("matplotlib")
    command = [
        sys.executable,
        ROOT / "benchmarks" / "simulated.py",
        "--max-ranks=4",
        "--output",
        tmp_path / "a.png",
    ]
    lines = subprocess.check_output(command, text=True).splitlines()
    between_hosts = {name for name in aiocoll.algorithms.names("allreduce") if not name.startswith("shared")}
    assert {line.split()[2] for line in lines} == between_hosts
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
