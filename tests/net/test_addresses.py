"""Which addresses a rank listens on and dials, among interfaces that are made up and never bound."""

import asyncio
import contextlib
import socket

import numpy as np
import pytest

import aiocoll
from aiocoll._bootstrap.meet import _choose_bind_addresses
from aiocoll._settings import Settings, resolve
from aiocoll._stores.store import Routed
from aiocoll_transports.net import bind_address
from aiocoll_transports.net.addresses import PublishedAddress, paths
from aiocoll_transports.net.bind_address import BindAddresses
from support.links import LINKS, check_delivery
from support.net import free_port, interface, make_tls, with_interfaces
from support.wiretap import wiretap

LO = interface("lo", "127.0.0.1/8", "::1/128")
DOCKER = interface("docker0", "172.17.0.1/16", speed=10_000)
HOST = (
    DOCKER,
    interface("eth1", "10.1.0.5/24", "fd01::5/64", speed=1000, default=True),
    interface("eth10", "10.10.0.5/24", "2a00::5/64", speed=25_000),
    interface("eth2", "10.2.0.5/24", up=False),
    interface("ib0", "10.3.0.5/16", speed=100_000),
    interface("wan0", "2a01::5/64"),
    LO,
)


def settings(**options):
    return resolve(options=options, environ={})


async def chosen(monkeypatch, known, route, store_host=None, **options):
    """The addresses of each lane."""
    monkeypatch.setattr(bind_address, "is_local", lambda endpoint: True)
    with with_interfaces(*known):
        found = await BindAddresses.choose(route, None, settings(**options).interface, (), store_host)
    return [" ".join(b.address for b in found.addresses if b.lane == lane) for lane in range(found.lanes)]


@pytest.mark.parametrize(
    ("typed", "lanes"),
    [
        ("eth1", ["10.1.0.5 fd01::5"]),
        (" IB ", ["10.3.0.5"]),
        ("eth", ["10.1.0.5 fd01::5", "10.10.0.5 2a00::5"]),
        ("ib*, =eth1,", ["10.3.0.5", "10.1.0.5 fd01::5"]),
        (["^eth10", "eth", "ib0"], ["10.1.0.5 fd01::5", "10.3.0.5"]),
        ("10.0.0.0/8 ^eth10,ib", ["10.1.0.5"]),
        ("10.3.7.7/16", ["10.3.0.5"]),
        ("[FD01::5]", ["fd01::5"]),
        ("eth1,^::/0", ["10.1.0.5"]),
        ("docker0", ["172.17.0.1"]),
        ("^docker,lo", ["10.1.0.5 fd01::5"]),
        ("^eth1", ["10.3.0.5"]),
    ],
)
async def test_interfaces_as_people_type_them(monkeypatch, typed, lanes):
    assert await chosen(monkeypatch, HOST, "10.1.0.5", interface=typed) == lanes


@pytest.mark.parametrize(
    "typed", ["eth9", "eth1,eht10", "eth2", "=eth", "192.168.0.0/16", "ib0,^ib", "^eth,ib,wan"]
)
async def test_an_interface_that_is_not_there_lists_those_that_are(monkeypatch, typed):
    with pytest.raises(ValueError, match=r"^interface=.* has docker0 .*eth2 \(10.2.0.5/24, down\), ib0"):
        await chosen(monkeypatch, HOST, None, interface=typed)


@pytest.mark.parametrize(
    ("known", "route", "store_host", "expected"),
    [
        (HOST, "10.3.0.5", "head", "10.3.0.5"),
        (HOST, "fd01::5", "fd01::1", "fd01::5 10.1.0.5"),
        (HOST, "10.10.0.5", "head", "10.10.0.5"),  # not its public address too
        (HOST, "127.0.0.1", "127.0.0.1", "127.0.0.1"),
        (HOST, "127.0.0.1", "localhost", "127.0.0.1"),
        (HOST, "172.17.0.1", "172.17.0.1", "172.17.0.1"),
        (HOST, "127.0.0.1", "head", "10.1.0.5 fd01::5 10.3.0.5 10.10.0.5"),
        (HOST, "172.17.0.1", "head", "10.1.0.5 fd01::5 10.3.0.5 10.10.0.5"),
        (HOST, "127.0.0.1", "0.0.0.0", "10.1.0.5 fd01::5 10.3.0.5 10.10.0.5"),
        (HOST, None, None, "10.1.0.5 fd01::5"),
        ((DOCKER, HOST[4], LO), None, None, "10.3.0.5"),
        ((DOCKER, LO), None, None, "127.0.0.1"),
        ((LO,), "127.0.0.1", "laptop", "127.0.0.1"),
    ],
)
async def test_the_address_that_is_found(monkeypatch, known, route, store_host, expected):
    assert await chosen(monkeypatch, known, route, store_host) == [expected]


@pytest.mark.parametrize(
    ("typed", "ports"),
    [
        ("7000-7002", [7000, 7001, 7002]),
        (" 7000 : 7001, 80;", [7000, 7001, 80]),
        (7000, [7000]),
        (range(7000, 7002), [7000, 7001]),
        (range(7000, 7005, 4), [7000, 7004]),
        ((np.int32(7000), "7005-7006"), [7000, 7005, 7006]),
    ],
)
def test_ports_as_people_type_them(typed, ports):
    assert [port for span in settings(ports=typed).ports for port in span] == ports


@pytest.mark.parametrize(("typed", "host"), [(" [FD01::5] ", "fd01::5"), ("Gate.Example/", "gate.example")])
def test_advertise_as_people_type_it(typed, host):
    assert settings(advertise=typed).advertise == host


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("ports", [0, -1, "65536", "9-8", "http", "1-2-3", ",", [], range(10**12), True, 80.0]),
        ("interface", ["^", ",", "10.0.0.0/33", "10.0.0", "eth0\x1b[2J", [], 0]),
        ("advertise", ["10.0.0.1:80", "[::1]:80", "tcp://a", "a b", "10.0.0.256", "u:hunter2@a", 5]),
    ],
)
def test_bad_values(option, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=f"^{option}=") as refused:
            settings(**{option: value})
        assert str(refused.value).isprintable()
        assert "hunter2" not in str(refused.value)


async def test_ports_that_are_taken_are_passed_over_until_none_is_left():
    with socket.create_server(("127.0.0.1", 0)) as taken, contextlib.ExitStack() as undo:
        ports = [taken.getsockname()[1], free_port()]
        found = await BindAddresses.choose("127.0.0.1", ports=settings(ports=ports).ports)
        (sock,), (address,) = found.listen()
        undo.enter_context(sock)
        assert address.port == ports[1]
        with pytest.raises(aiocoll.RendezvousError, match=f"every one of ports='{ports[0]},{ports[1]}' is"):
            async with aiocoll.local_group(2, transport="tcp", ports=ports):
                pass


def published(host, *subnets, speeds=(0, 0, 0)):
    return [
        PublishedAddress(f"10.{n}.0.{host}", 1, f"10.{n}.0.{host}", f"10.{n}.0.0/24", lane, speeds[lane])
        for lane, n in enumerate(subnets)
    ]


@pytest.mark.parametrize(
    ("ours", "theirs", "pairs"),
    [
        ((1, 2), (2, 1), [(1, 1), (2, 2)]),
        ((1, 2, 3), (3, 4, 1), [(1, 1), (3, 3)]),
        ((1, 2), (3, 4, 5), [(1, 3), (2, 4)]),
        ((1, 2), (3, 2), [(None, 2)]),
        ((2,), (1, 2), [(None, 2)]),
        ((1,), (2, 3), [(None, 2)]),
    ],
)
def test_lanes_pair_up_by_subnet_or_else_in_order(ours, theirs, pairs):
    found = paths(published(1, *ours), published(2, *theirs), same_machine=False)
    assert [(path.source, path.target.host) for path in found] == [
        (near and f"10.{near}.0.1", f"10.{far}.0.2") for near, far in pairs
    ]


@pytest.mark.parametrize(
    ("speeds", "expected"), [((25, 10), [10, 10]), ((1, 100), [1, 40]), ((0, 100), [1, 1])]
)
def test_a_lane_is_as_fast_as_its_slower_end(speeds, expected):
    found = paths(published(1, 1, 2, speeds=(10, 40)), published(2, 1, 2, speeds=speeds), same_machine=False)
    assert [path.speed for path in found] == expected


@pytest.mark.parametrize("encrypted", [False, True])
async def test_stripes_are_encrypted_too(tmp_path, encrypted):
    secret, tls = b"for rank 1 alone", make_tls(tmp_path) if encrypted else None
    async with wiretap() as recordings, LINKS["striped"](tls=tls) as (a, b):
        for sender, receiver in (a, b), (b, a):
            data = secret * 200_000
            _, message = await asyncio.gather(sender.send(data, receiver.rank), receiver.recv())
            assert bytes(message.data) == data
        await check_delivery(b, a, 300_001, recv_first=False)
    lanes = sorted((address.host, secret in data) for address, data in recordings if len(data) > 100_000)
    assert lanes == [(f"127.0.{lane}.1", not encrypted) for lane in (1, 1, 2, 2, 3, 3)]


class NamedStore(Routed):
    def __init__(self, url, route):
        self.url, self._route = url, route

    def __str__(self):
        return self.url

    async def route(self):
        return self._route


@pytest.mark.parametrize(
    ("url", "route", "environ", "transport", "expected"),
    [
        ("torch://head:1", "10.3.0.5", {}, "auto", "10.3.0.5"),
        ("redis://***@head:1", "127.0.0.1", {}, "auto", "10.1.0.5"),
        ("redis://***@head:1", "127.0.0.1", {}, "shm", "127.0.0.1"),
        ("file:///shared", None, {"MPI_LOCALNRANKS": "2", "PMI_SIZE": "2"}, "auto", "10.1.0.5"),
        ("mpi://", None, {"MPI_LOCALNRANKS": "2", "PMI_SIZE": "2"}, "auto", "127.0.0.1"),
        ("mpi://", None, {"MPI_LOCALNRANKS": "2", "PMI_SIZE": "4"}, "auto", "10.1.0.5"),
        ("mpi://", None, {}, "auto", "10.1.0.5"),
    ],
)
async def test_what_the_store_tells_of_the_way(monkeypatch, url, route, environ, transport, expected):
    monkeypatch.setattr(bind_address, "is_local", lambda endpoint: True)
    for variable, value in environ.items():
        monkeypatch.setenv(variable, value)
    store = NamedStore(url, route)
    with with_interfaces(*HOST):
        found = await _choose_bind_addresses(
            None if "torch" in url else store, Settings(store=store, transport=transport)
        )
    assert found.addresses[0].address == expected
