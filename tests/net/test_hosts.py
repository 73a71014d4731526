"""Real processes on hosts that are network namespaces."""

import asyncio
import re
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

import aiocoll
from aiocoll_transports.net.bind_address import BindAddresses
from aiocoll_transports.net.interfaces import list_interfaces
from support.hosts import Cluster

pytestmark = pytest.mark.slow

PORT = 29500
MiB = 1 << 20


async def be_rank(rank, size, store, options):
    """What a user can see of a rank that has reduced 4 MiB and talked to every other, or else its error."""
    if isinstance(store, Path):
        store = FolderStore(store)
    options = {"token": "test", "connect_timeout": 30, "timeout": 30, **options}
    try:
        async with aiocoll.connect(store, rank=rank, size=size, **options) as ctx:
            own = psutil.Process().net_connections("tcp")
            total = await ctx.allreduce(np.arange(MiB, dtype=np.int32) + rank)
            assert np.array_equal(total, np.arange(MiB) * size + sum(range(size)))
            assert list(await ctx.alltoall(np.full(size, rank))) == list(range(size))
            await ctx.barrier()
            return {
                "listening": sorted(tuple(each.laddr) for each in own if each.status == "LISTEN"),
                "sent": {name: each.bytes_sent for name, each in psutil.net_io_counters(pernic=True).items()},
                "transports": [ctx.transport_to(peer) for peer in range(size)],
            }
    except (aiocoll.AiocollError, ValueError) as error:
        return {"error": f"{type(error).__name__}: {error}"}


class FolderStore:
    """A user's store, which knows no route. Good for one rank 0 at a time."""

    def __init__(self, folder):
        self.path = lambda key: folder / key.replace("/", "-")

    async def set(self, key, value):
        self.path(f"{key}.new").write_bytes(value)
        self.path(f"{key}.new").rename(self.path(key))

    async def get(self, key):
        while not self.path(key).exists():
            await asyncio.sleep(0.01)
        return self.path(key).read_bytes()

    async def compare_set(self, key, expected, value):
        await self.set(key, value)
        return value

    async def delete(self, key):
        self.path(key).unlink(missing_ok=True)


def run_job(cluster, hosts, store=None, each=None, *, fails=False, **options):
    """A rank on each of `hosts`. `each` gives some ranks their own options, or their own store."""
    store, started = store or f"tcp://{cluster.address(0)}:{PORT}", []
    for rank, host in enumerate(hosts):
        own = options | (each or {}).get(rank, {})
        started.append(cluster.start(host, be_rank, rank, len(hosts), own.pop("store", store), own))
    reports = [result() for result in started]
    assert fails or not [report["error"] for report in reports if "error" in report]
    return reports


def addresses(report):
    return {address for address, _ in report["listening"]}


def test_four_hosts_of_two_ranks_share_memory_within_and_send_the_least_between():
    hosts = [0, 1, 2, 3] * 2
    with Cluster(4) as cluster:
        reports = run_job(cluster, hosts)
    for rank, report in enumerate(reports):
        expected = ["shm" if host == hosts[rank] else "tcp" for host in hosts]
        expected[rank] = "inproc"
        assert report["transports"] == expected
        # 2S(H−1)/H and headers. A ring in the order of the ranks would send 14 MiB.
        assert 6 * MiB < report["sent"]["eth0"] < 7 * MiB


@pytest.mark.parametrize("trap", ["127.0.1.1", "172.17.0.1"], ids=["loopback", "docker"])
def test_a_name_that_misleads_its_own_host(trap):
    """The others know rank 0's host by an address that is not even on its default route."""
    with Cluster(2, interfaces=2) as cluster:
        for host in cluster.hosts:
            cluster.add_docker_bridge(host)
            cluster.name(host, head=cluster.address(0, 1) if host else trap)
        cluster.configure(0, "route add default dev eth0")
        cluster.configure(1, "link delete eth0")
        first, second, third = run_job(cluster, [0, 1, 0], f"tcp://head:{PORT}")
        assert addresses(second) == {cluster.address(1, 1), cluster.address6(1, 1)}
    assert not addresses(first) & {"0.0.0.0", "::"}
    assert [port for address, port in first["listening"] + third["listening"] if address == trap] == [PORT]


@pytest.mark.parametrize("default", [None, 1])
def test_with_no_route_to_go_by_the_bridge_that_every_host_has_is_passed_over(tmp_path, default):
    with Cluster(2, interfaces=2 if default else 1) as cluster:
        for host in cluster.hosts:
            cluster.add_docker_bridge(host)
            if default:
                cluster.configure(
                    host, "route add default dev eth0 metric 20", "route add default dev eth1 metric 3"
                )
        for host, report in enumerate(run_job(cluster, [0, 1], tmp_path)):
            assert addresses(report) == {
                cluster.address(host, default or 0),
                cluster.address6(host, default or 0),
            }


def test_ipv6_alone():
    with Cluster(2) as cluster:
        for host in cluster.hosts:
            cluster.configure(host, f"address delete {cluster.address(host)}/24 dev eth0")
        reports = run_job(cluster, [0, 1], f" TCP://[{cluster.address6(0)}]:{PORT}/")
        assert [addresses(report) for report in reports] == [{cluster.address6(host)} for host in (0, 1)]


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_a_host_with_one_family_joins_hosts_with_both(family):
    with Cluster(3) as cluster:
        gone = f"{cluster.address6(2)}/64" if family == "ipv4" else f"{cluster.address(2)}/24"
        cluster.configure(2, f"address delete {gone} dev eth0")
        for host in cluster.hosts:
            cluster.name(host, head=f"{cluster.address(0)} {cluster.address6(0)}")
        reports = run_job(cluster, [0, 1, 2], f"head:{PORT}")
        assert addresses(reports[2]) == {cluster.address(2) if family == "ipv4" else cluster.address6(2)}


@pytest.mark.parametrize(
    ("interface", "shares"), [("eth", [0.5, 0.5]), ("10.77.1.0/24", [0, 1]), ("^ETH0", [0, 1])]
)
def test_traffic_takes_the_interfaces_that_are_given(interface, shares):
    with Cluster(2, interfaces=2) as cluster:
        # Interfaces pair up by subnet, in whatever order they are named.
        each = {1: {"interface": "eth1, eth0"}} if all(shares) else {}
        for report in run_job(cluster, [0, 1], each=each, interface=interface):
            sent = [report["sent"][name] / (4 * MiB) for name in ("eth0", "eth1")]
            assert sent == pytest.approx(shares, abs=0.15)


async def lose_a_lane(rank, store, unplug):
    options = {"token": "test", "interface": "eth", "liveness_timeout": 2, "timeout": 30}
    async with aiocoll.connect(store, rank=rank, size=2, **options) as ctx:
        await ctx.barrier()
        if rank:
            subprocess.run(unplug, check=True)
        with pytest.raises(aiocoll.PeerLostError) as lost:
            await ctx.allreduce(np.ones(MiB))
        return lost.value.ranks


def test_a_lane_that_goes_silent_fails_the_call():
    with Cluster(2, interfaces=2) as cluster:
        store, unplug = f"tcp://{cluster.address(0)}:{PORT}", cluster.unplug_command(1, 1)
        started = [cluster.start(rank, lose_a_lane, rank, store, unplug) for rank in (0, 1)]
        assert [result() for result in started] == [[1], [0]]


def test_ranks_behind_a_nat_and_a_firewall():
    """Host 2 forwards some ports of its address to host 0, which host 1 has no other way to reach."""
    with Cluster(3, interfaces=2) as cluster:
        inner, public = cluster.address(0, 1), cluster.address(2)
        cluster.configure(0, "link delete eth0", f"route add default via {cluster.address(2, 1)}")
        cluster.configure(1, "link delete eth1")
        rules = f"""table ip nat {{
            chain inward {{ type nat hook prerouting priority -100
                            iif eth0 tcp dport 7000-7003 dnat to {inner}; }}
            chain outward {{ type nat hook postrouting priority 100
                             oif eth0 masquerade; }}
        }}"""
        cluster.forward(2, rules)
        behind = {
            "store": f"tcp://{inner}:7000",
            "advertise": public,
            "ports": "7000 - 7003",
            "transport": "tcp",
        }
        reports = run_job(cluster, [0, 1, 0], f"tcp://{public}:7000", each={0: behind, 2: behind})
    assert {port for rank in (0, 2) for _, port in reports[rank]["listening"]} <= {7000, 7001, 7002, 7003}


def test_unreachable_peers_are_named_with_their_address_and_the_setting():
    with Cluster(3) as cluster:
        wrong = {rank: {"advertise": f"10.78.0.{rank}"} for rank in (1, 2)}
        errors = [report["error"] for report in run_job(cluster, [0, 1, 2], each=wrong, fails=True)]
    named = r"PeerLostError.*rank (\d) .*10\.78\.0\.\1:\d+.*advertise='10\.78\.0\.\1'.*interface="
    assert any(re.match(named, error) for error in errors), errors


async def look_for_rank_0(store):
    """The first error that comes after rank 0 has said where it is."""
    for _ in range(60):
        error = (await be_rank(1, 2, store, {"connect_timeout": 0.5}))["error"]
        if "last known address" in error and "gives" in error:
            break
    return error


def test_an_unreachable_rank_0_is_named_with_its_address_and_the_setting():
    with Cluster(2, interfaces=2) as cluster:
        cluster.configure(1, "link delete eth1")
        store = f"tcp://{cluster.address(0)}:{PORT}"
        cluster.start(0, be_rank, 0, 2, store, {"interface": "eth1"})
        error = cluster.start(1, look_for_rank_0, store)()
    assert re.search(r"rank 0 .*10\.77\.1\.1:\d+.*unreachable.*interface='eth1'", error), error


async def survey():
    return list_interfaces(), await BindAddresses.choose(None)


def test_the_survey_reads_the_kernels_tables():
    with Cluster(1, interfaces=3) as cluster:
        cluster.add_docker_bridge(0)
        cluster.configure(0, "link set eth0 down", "route add default via fd77:2::9")
        interfaces, bind = cluster.start(0, survey)()
        error = run_job(cluster, [0], interface="ib0", fails=True)[0]["error"]
    assert [each.name for each in interfaces if each.is_real] == ["eth1", "eth2"]
    assert [local[:3] for local in bind.addresses] == [
        ("10.77.2.1", "eth2", "10.77.2.0/24"),
        ("fd77:2::1", "eth2", "fd77:2::/64"),
    ]
    assert bind.addresses[0].speed == 10_000  # what every veth claims
    assert re.search(r"'ib0' matches no .* eth0 \(10.77.0.1/24, down\), eth1 \(10.77.1.1/24, fd77", error)
