"""Ray and Dask on real local clusters, on a test host that has only loopback."""

import asyncio
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import aiocoll
from aiocoll._integrations.workers import Attempt, WorkerState, _check, form_group
from support.clock import count_time_in_turns
from support.commands import ROOT
from support.hosts import Cluster, ip
from support.launchers import need, run_on
from support.net import on_both_loops


@pytest.fixture
def host():
    with Cluster(1) as cluster:
        ip("-n", cluster.namespace(0), "link", "delete", "eth0")
        yield cluster


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_ray(host):
    need("ray")
    scenario = Path(__file__).with_name("ray_scenario.py")
    # Ray's sockets need a short path. With clusters off, it keeps to loopback.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        quiet = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ADDRESS": "local",
        }
        output = run_on(host, sys.executable, scenario, scratch, HOME=scratch, **quiet)
    assert all(f"rank {rank} has the weights [1.5 1.5 1.5]" in output for rank in range(2))


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_dask_example(host):
    need("distributed")
    output = run_on(host, sys.executable, ROOT / "examples/dask_workers.py")
    assert all(f"rank {rank} has the mean 999.5" in output for rank in range(2))


async def dask_scenario():
    from distributed import Client, LocalCluster, Worker

    import aiocoll.dask

    async def count(ctx):
        return ctx.rank, int(await ctx.allreduce(np.array(1)))

    async def task():
        return await count(aiocoll.dask.context())

    async def fail_on_last(ctx):
        if ctx.rank == ctx.size - 1:
            raise KeyError("the cause")
        await ctx.barrier()

    async def cut_off_first(ctx):
        """What the scheduler sees of a worker that is killed."""
        if ctx.rank == 0:
            (worker,) = (each for each in Worker._instances if each.name == 2)
            for comm in list(worker._comms):
                comm.abort()

    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    async with (
        LocalCluster(n_workers=3, asynchronous=True, **options) as cluster,
        Client(cluster, asynchronous=True) as client,
    ):
        for workers, pattern in ([], "no workers"), ([0, 0], "twice"), (["absent"], "the cluster has"):
            with pytest.raises(ValueError, match=pattern):
                await aiocoll.dask.connect(client, workers)
        with pytest.raises(ValueError, match="no group"):
            await aiocoll.dask.run(client, count)

        everyone = await aiocoll.dask.connect(client)
        pair = await aiocoll.dask.connect(client, [2, 0], name="pair")
        assert pair == [cluster.workers[2].address, cluster.workers[0].address]
        assert await aiocoll.dask.run(client, count, name="pair") == [(0, 2), (1, 2)]
        async with Client(cluster, asynchronous=True, set_as_default=False) as other:
            await aiocoll.dask.connect(other, [1], name="pair")
            await aiocoll.dask.disconnect(other, name="pair")
        assert await aiocoll.dask.run(client, count, name="pair") == [(0, 2), (1, 2)]
        tasks = [client.submit(task, workers=[worker], pure=False) for worker in everyone]
        assert await client.gather(tasks) == [(0, 3), (1, 3), (2, 3)]
        with pytest.raises(RuntimeError, match="async def"):
            await client.submit(aiocoll.dask.context)

        with pytest.raises(KeyError, match="the cause"):
            await aiocoll.dask.run(client, fail_on_last)
        with pytest.raises(aiocoll.ClosedError, match=r"rank 0 is closed.*connect anew"):
            await aiocoll.dask.run(client, count)
        await aiocoll.dask.connect(client, [0], name="alone")
        with pytest.raises(TypeError, match="async def"):
            await aiocoll.dask.run(client, lambda ctx: ctx.rank, name="alone")

        with pytest.raises(aiocoll.PeerLostError, match=r"ranks \[0\] have left"):
            await aiocoll.dask.run(client, cut_off_first, name="pair")
        await cluster.workers[2].close()
        with pytest.raises(aiocoll.PeerLostError):
            await aiocoll.dask.run(client, count, name="pair")
        await aiocoll.dask.connect(client)
        return await aiocoll.dask.run(client, count)


@pytest.mark.slow
def test_dask(host):
    need("distributed")
    assert host.start(0, dask_scenario)() == [(0, 2), (1, 2)]


def states(count):
    made = [WorkerState(lambda: "127.0.0.2") for _ in range(count)]
    return made, [lambda step, state=state: step(state) for state in made]


@on_both_loops
async def test_members_listen_where_their_engine_does(tmp_path):
    made, members = states(2)
    for options, address in ({}, "127.0.0.2"), ({"store": tmp_path, "advertise": "127.0.0.3"}, "127.0.0.3"):
        await form_group(members, "job", options)
        assert {card.address for card in made[0].contexts["job"]._member.meeting.cards} == {address}
        await asyncio.gather(*(state.leave("job") for state in made))


@pytest.mark.slow
@pytest.mark.parametrize("absent", [0, 1])
async def test_a_member_that_is_never_scheduled(monkeypatch, absent):
    count_time_in_turns()
    monkeypatch.setattr("aiocoll._integrations.workers._CLEANUP_TIMEOUT", 0.5)
    monkeypatch.setenv("AIOCOLL_CONNECT_TIMEOUT", "1")
    made, members = states(2)
    members[absent] = lambda step: asyncio.Event().wait()
    with pytest.raises(
        aiocoll.RendezvousError, match=rf"rank {absent} never came|ranks \[.*{absent}\] do not"
    ):
        await form_group(members, "job", {})
    assert not any(state.contexts for state in made)


@on_both_loops
async def test_cancelling_at_any_point_leaves_nothing():
    made, members = states(2)
    for turns in range(10**4):
        forming = asyncio.create_task(form_group(members, "job", {}))
        for _ in range(turns):
            await asyncio.sleep(0)
        if not forming.cancel():
            break
        await asyncio.wait([forming])
        assert not any(state.contexts for state in made)
    await asyncio.gather(*(state.contexts["job"].close() for state in made))


def test_the_driver_makes_no_folder_for_its_members(tmp_path):
    _check("job", {"trace": tmp_path / "traces"})
    assert not list(tmp_path.iterdir())


def test_an_engines_log_shows_no_secret():
    assert "hunter2" not in repr(Attempt("id", "job", 2, {"token": "hunter2"}))
