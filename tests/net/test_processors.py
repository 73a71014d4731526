"""How a host is judged. The processors of large hosts and the cgroup file systems are simulated."""

import asyncio
import os
import random

import numpy as np
import pytest

import aiocoll
from aiocoll._collectives import regroup
from aiocoll_transports.engine.reactor import reactor_for
from aiocoll_transports.net import cgroups, connector
from aiocoll_transports.net.addresses import PublishedAddress
from aiocoll_transports.net.card import Card, this_machine, this_process
from aiocoll_transports.net.processors import Processors, are_crowded, scarce_quotas, take_turns
from support.net import until

on = Processors.of
HOST = range(96)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([on([0]), on([64])], False),
        ([on([5]), on([1029]), on([4101])], False),
        ([on([64])] * 2, True),
        ([on(range(64))] * 64, False),
        ([on(range(64))] * 256, True),
        ([on([cpu % 128]) for cpu in range(129)], True),
        ([on(range(0, 8192, 2))] * 4096, False),
        ([on(range(0, 8192, 2))] * 4097, True),
        ([on([0]), on([0]), on(HOST)], True),
        ([on([0]), on([1]), on([0, 1])], True),
    ],
)
def test_taking_turns(ranks, expected):
    assert take_turns(ranks) == are_crowded(ranks) == expected


@pytest.mark.parametrize(
    ("ranks", "scarce", "crowded"),
    [
        pytest.param([on(HOST, {1: 4})] * 4, {}, False, id="enough for all"),
        pytest.param([on(HOST, {1: 4})] * 8, {1: 8}, True, id="shared"),
        pytest.param([on(HOST, {pod: 1}) for pod in range(8)], {}, False, id="one each"),
        pytest.param([on(HOST, {pod: 0.5}) for pod in range(2)], {0: 1, 1: 1}, False, id="half each"),
        pytest.param([on(HOST, {pod: 1, 9: 2}) for pod in range(3)], {9: 3}, True, id="nested"),
        pytest.param([on(HOST, {1: 1})] * 2 + [on(HOST)], {1: 2}, False, id="shared by some"),
        pytest.param([on([0, 1], {1: 2})] * 8, {}, True, id="the cores run out first"),
    ],
)
def test_quotas(ranks, scarce, crowded):
    assert {quota.group: count for quota, count in scarce_quotas(ranks).items()} == scarce
    assert are_crowded(ranks) == are_crowded(ranks[::-1]) == crowded


def test_the_cards_of_the_most_joiners_fit_one_note():
    choose = random.Random(0).sample
    quotas = {2**63 + level: 1.5 for level in range(10)}
    scattered = choose(range(1024), 512)
    assert on(scattered).mask == sum(1 << cpu for cpu in scattered)
    long_address = "2001:0db8:1111:2222:3333:4444:5555:6666"
    addresses = tuple(
        PublishedAddress(address, 65535, address, subnet, lane, 400_000)
        for lane in range(8)
        for address, subnet in [
            ("198.51.100.200", "198.51.100.0/24"),
            (long_address, "2001:db8:1111:2222::/64"),
        ]
    )
    for cpus in scattered, choose(range(8192), 4096):
        card = Card(
            2**63 - 1, this_machine(), this_machine(), this_process(), addresses, "auto", on(cpus, quotas)
        )
        assert Card.parse(card.encode()) == card
        cards = (card.encode(),) * regroup.MOST_JOINERS
        assert len(regroup.encode(regroup.Regrouping(card.id, tuple(range(1024)), cards))) < 63 * 1024


@pytest.fixture
def quotas_in(tmp_path, monkeypatch):
    """Lays out a /proc/self and cgroup folders, and returns the quotas that are found, by folder."""

    def read(membership, mounts, files):
        monkeypatch.setattr(cgroups, "PROC", tmp_path)
        (tmp_path / "cgroup").write_text(membership)
        lines = [f"36 27 0:32 {root} {tmp_path}/{at} rw shared:9 - {kind}\n" for root, at, kind in mounts]
        (tmp_path / "mountinfo").write_text("1 0 8:1 / / rw - ext4 /dev/sda1 rw\n" + "".join(lines))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        folders = {path.stat().st_ino: str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
        return {folders[group]: cpus for group, cpus in cgroups.cpu_quotas().items()}

    return read


V2 = "cgroup2 cgroup2 rw,nsdelegate"


def test_version_2_with_limits_at_several_levels(quotas_in):
    files = {
        "fs/pods/cpu.max": "max 100000",
        "fs/pods/a:b/cpu.max": "400000 100000",
        "fs/pods/a:b/box/cpu.max": "75000 50000",
        "fs/pods/a:b/box/leaf/cgroup.procs": "",
        "fs/pods/other/cpu.max": "1000 100000",
    }
    found = quotas_in("0::/pods/a:b/box/leaf\n", [("/", "fs", V2)], files)
    assert found == {"fs/pods/a:b": 4, "fs/pods/a:b/box": 1.5}


def test_version_2_in_a_namespace(quotas_in):
    assert quotas_in("0::/\n", [("/", r"f\040s", V2)], {"f s/cpu.max": "400000 100000"}) == {"f s": 4}


def test_version_1_with_only_the_container_mounted(quotas_in):
    mounts = [
        ("/", "unified", V2),
        ("/docker/1", "set", "cgroup cgroup rw,cpuset"),
        ("/docker/1", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
    ]
    files = {
        "cpu/cpu.cfs_quota_us": 250000,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/job/cpu.cfs_quota_us": -1,
        "cpu/job/cpu.cfs_period_us": 100000,
    }
    assert quotas_in("3:cpuset:/docker/1\n2:cpu,cpuacct:/docker/1/job\n0::/\n", mounts, files) == {"cpu": 2.5}


@pytest.mark.parametrize(
    ("membership", "root", "limit"),
    [
        ("", "/", "1 1"),
        ("?", "/", "1 1"),
        ("0::/../x", "/", "1 1"),
        ("0::/a", "/b", "1 1"),
        ("0::/", "/", ""),
    ],
)
def test_what_cannot_be_read_or_is_anothers_is_no_limit(quotas_in, membership, root, limit):
    assert quotas_in(membership, [(root, "fs", V2)], {"fs/cpu.max": limit}) == {}


def pace():
    reactor = reactor_for(asyncio.get_running_loop())
    return {name for name in ("shares_loop", "crowded", "rationed") if getattr(reactor, name)}


@pytest.fixture
def one_core(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    monkeypatch.setattr(cgroups, "PROC", cgroups.PROC / "nothing")


async def test_the_pace_follows_the_contexts_that_are_open(one_core):
    async with aiocoll.connect(size=1):
        async with aiocoll.local_group(2, transport="shm") as first:
            async with aiocoll.local_group(2, transport="tcp") as second:
                for ctx in second:
                    ctx.abort()
            assert pace() == {"shares_loop", "crowded"}
            halves = await asyncio.gather(*(ctx.split(ctx.rank) for ctx in first))
        assert pace() == {"shares_loop", "crowded"}
        await asyncio.gather(*(ctx.close() for ctx in halves))
        assert pace() == set()


async def test_a_survivor_that_has_the_core_to_itself_spins_again(one_core):
    async with aiocoll.local_group(2, transport="shm") as (survivor, leaver):
        await leaver.close()
        await until(lambda: survivor._member.endpoint.departures)
        async with await survivor.shrink(quorum=False):
            assert pace() == set()


async def test_ranks_that_share_a_quota_pick_the_algorithm_with_the_least_work(monkeypatch):
    async def algorithms(quota):
        monkeypatch.setattr(connector, "these_processors", lambda: on(HOST, {1: quota}))
        async with aiocoll.local_group(4, transport="shm") as group:
            await asyncio.gather(*(ctx.allreduce(np.ones(1)) for ctx in group))
            return {"all_to_one" in ctx.describe() for ctx in group}, pace()

    assert await algorithms(4) == ({False}, {"shares_loop"})
    assert await algorithms(2) == ({True}, {"shares_loop", "rationed"})
