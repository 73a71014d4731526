"""Real processes in network namespaces, whose connections are reset, forgotten, cut one way, or long."""

import asyncio
import contextlib
import logging
import subprocess
import time

import numpy as np
import psutil
import pytest

import aiocoll
from aiocoll.testing import kill
from support.groups import PATIENCE, assert_same, assert_usable, persist, values
from support.hosts import Cluster
from support.links import streams_to
from support.net import make_tls, until

pytestmark = pytest.mark.slow

LIVENESS = 2
COUNT = 1 << 19


def run(cluster, fn, *args, **options):
    """`fn(ctx, addresses, *args)` on a rank of each host, with all links made."""
    options = {"token": "test", "timeout": 3 * PATIENCE, **options}
    store, addresses = f"tcp://{cluster.address(0)}:29500", [cluster.address(host) for host in cluster.hosts]

    async def be_rank(rank):
        async with aiocoll.connect(store, rank=rank, size=len(addresses), **options) as ctx:
            await ctx.alltoall(values(0, ctx.size))
            await ctx.agree()
            return await fn(ctx, addresses, *args)

    return [result() for result in [cluster.start(host, be_rank, host) for host in cluster.hosts]]


def drop(*conditions):
    """Have this host's firewall silently drop the incoming packets that meet any of these conditions."""
    rules = "; ".join(f"{condition} drop" for condition in conditions)
    table = f"table ip faults {{ chain in {{ type filter hook input priority 0; {rules}; }}; }}"
    subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)


@contextlib.contextmanager
def redials():
    found, log = [], logging.getLogger("aiocoll")
    log.setLevel(logging.INFO)
    log.addFilter(lambda record: "dials member" in record.msg and found.append(record.getMessage()))
    yield found


def options_for(variant, tmp_path):
    return {
        "plain": {},
        "tls": {"tls": make_tls(tmp_path)},
        "stripes": {"interface": "eth"},
        "streams": {"tcp_streams": 3},
    }[variant]


async def assert_whole(ctx):
    async with await ctx.shrink() as same:
        assert same.size == ctx.size
        await assert_usable(same)


@pytest.mark.parametrize(("hosts", "variant"), [(2, "tls"), (3, "streams"), (4, "stripes"), (5, "plain")])
def test_ten_resets_in_a_row_expel_nobody(hosts, variant, tmp_path):
    async def reset_ten_times(ctx, addresses):
        async def reset():
            await asyncio.sleep(0.02)
            await until(lambda: streams_to(ctx, 0))
            port, (address, peer_port) = (sock := streams_to(ctx, 0)[-1]).getsockname()[1], sock.getpeername()
            command = f"ss -K -t dst {address} sport = {port} dport = {peer_port}".split()
            subprocess.run(command, check=True, capture_output=True)

        errors = []
        with redials() as found:
            for _ in range(10):
                resetting = asyncio.create_task(reset() if ctx.rank == 1 else asyncio.sleep(0))
                while True:
                    errors += await persist(ctx, COUNT)
                    if await ctx.agree(resetting.done()):
                        break
                await resetting
                await persist(ctx, COUNT)
        await assert_whole(ctx)
        return len(found), any(isinstance(error, aiocoll.DataLostError) for error in errors)

    with Cluster(hosts, interfaces=2 if variant == "stripes" else 1, rate="500mbit") as cluster:
        counts, lost_data = zip(*run(cluster, reset_ten_times, **options_for(variant, tmp_path)), strict=True)
    assert min(counts[:2]) >= 10
    assert not any(counts[2:])
    assert all(lost_data)


@pytest.mark.parametrize(("hosts", "variant", "forgotten"), [(2, "tls", "data"), (3, "stripes", "all")])
def test_a_flow_that_a_firewall_forgets_is_replaced(hosts, variant, forgotten, tmp_path):
    async def forget(ctx, addresses):
        if ctx.rank == 1:
            flows = [(each.laddr, each.raddr) for each in psutil.Process().net_connections() if each.raddr]
            if forgotten == "data":
                flows = [(sock.getsockname(), sock.getpeername()) for sock in streams_to(ctx, 0)]
            drop(*(f"ip saddr {far[0]} tcp sport {far[1]} tcp dport {near[1]}" for near, far in flows))
        with redials() as found:
            await persist(ctx, COUNT)
        await assert_whole(ctx)
        return found

    with Cluster(hosts, interfaces=2 if variant == "stripes" else 1) as cluster:
        found = run(cluster, forget, liveness_timeout=LIVENESS, **options_for(variant, tmp_path))
    story = "stopped carrying its connection" if forgotten == "data" else "stopped answering"
    assert any(story in line for lines in found for line in lines)


def test_a_peer_that_reads_nothing_for_long_keeps_its_connection():
    async def block(ctx, addresses):
        with redials() as found:
            arrays = [values(index, 100_000) for index in range(40)]
            if ctx.rank == 0:
                await ctx.send(np.concatenate(arrays), 1)
            else:
                message = ctx.recv(np.empty(4_000_000), 0)
                await asyncio.sleep(0.05)
                time.sleep(4 * LIVENESS)
                assert_same((await message).data, np.concatenate(arrays))
            await ctx.barrier()
            return list(found)

    with Cluster(2, rate="500mbit") as cluster:
        assert run(cluster, block, liveness_timeout=LIVENESS, progress="loop") == [[], []]


async def forward(here, there):
    """As docker-proxy does: it accepts a connection first, and then finds out whether anyone listens."""

    async def pump(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(there, 20000)
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    await (await asyncio.start_server(serve, here, 20000)).serve_forever()


def test_a_death_behind_a_port_forwarder_is_noticed():
    async def be_rank(store, rank, options):
        async with aiocoll.connect(store, rank=rank, size=2, token="test", **options) as ctx:
            await ctx.agree()
            if rank == 1:
                kill(ctx)
                return
            with pytest.raises(aiocoll.PeerLostError):
                await ctx.recv(src=1, timeout=PATIENCE)

    with Cluster(3) as cluster:
        store, hidden = f"tcp://{cluster.address(0)}:29500", {"advertise": cluster.address(2), "ports": 20000}
        cluster.start(2, forward, cluster.address(2), cluster.address(1))
        options = [{"liveness_timeout": LIVENESS}, hidden]
        for result in [cluster.start(rank, be_rank, store, rank, options[rank]) for rank in (0, 1)]:
            result()


async def outlast(ctx, addresses, deaf, unheard):
    """How long a collective took to fail once `deaf` had stopped hearing those ranks, and the new group."""
    began = time.monotonic()
    if ctx.rank == deaf:
        hosts = ", ".join(f"10.77.{network}.{rank + 1}" for rank in unheard for network in (0, 1))
        asyncio.get_running_loop().call_later(0.3, drop, f"ip saddr {{ {hosts} }}")
    with pytest.raises(aiocoll.PeerLostError):  # noqa: PT012
        while True:
            await ctx.allreduce(values(0, COUNT), "max")
            await asyncio.sleep(0.05)
    noticed_after = time.monotonic() - began
    try:
        async with await ctx.shrink() as smaller:
            await assert_usable(smaller)
            return noticed_after, smaller.parent_ranks
    except aiocoll.PeerLostError:
        return noticed_after, None


@pytest.mark.parametrize(
    ("hosts", "variant", "deaf", "unheard", "survivors"),
    [
        pytest.param(2, "plain", 1, [0], (), id="one of two stops hearing"),
        pytest.param(3, "tls", 0, [1, 2], (1, 2), id="one of three stops hearing"),
        pytest.param(4, "stripes", 0, [1], (0, 2, 3), id="two of four lose each other"),
        pytest.param(5, "plain", 3, [1], (0, 1, 2, 4), id="two of five lose each other"),
    ],
)
def test_what_cannot_heal_ends_and_a_majority_goes_on(hosts, variant, deaf, unheard, survivors, tmp_path):
    with Cluster(hosts, interfaces=2 if variant == "stripes" else 1) as cluster:
        options = options_for(variant, tmp_path)
        results = run(cluster, outlast, deaf, unheard, liveness_timeout=LIVENESS, **options)
    print("noticed after", [f"{seconds:.1f} s" for seconds, _ in results])
    assert [group for _, group in results] == [
        survivors if rank in survivors else None for rank in range(hosts)
    ]


@pytest.mark.parametrize("variant", ["plain", "tls"])
def test_a_long_link_gets_streams_and_a_window_and_deepens_every_ranks_pipelines(variant, tmp_path):
    async def fill(ctx, addresses):
        endpoint, buf = ctx._member.endpoint, np.empty(4 << 20)
        for _ in range(100):
            buf[:] = values(0, len(buf)) if ctx.rank == 0 else 0
            assert_same(await ctx.broadcast(buf, 0, algorithm="one_to_all"), values(0, len(buf)))
            is_ready = ctx.rank != 2 or (
                len(streams_to(ctx, 0)) >= 4 and ctx._comm.channels[0].window > 4 << 20
            )
            if await ctx.agree(is_ready):
                return endpoint.in_flight
        raise AssertionError("the link never grew")

    with Cluster(3) as cluster:
        cluster.delay(2, 0.02)
        assert min(run(cluster, fill, **options_for(variant, tmp_path))) >= 8 << 20
