import asyncio
import contextlib
import errno
import os
import random
import socket
import ssl

import msgspec
import pytest
from msgspec.structs import replace

from aiocoll_transports.errors import TransportError
from aiocoll_transports.net import connector
from aiocoll_transports.net.addresses import PublishedAddress
from aiocoll_transports.net.bind_address import BindAddresses
from aiocoll_transports.net.card import Card
from aiocoll_transports.net.connection import Connection
from aiocoll_transports.net.connector import SocketConnector
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.processors import Processors
from aiocoll_transports.shm.segment import PeerSegment, Rings, Segment
from support.clock import count_time_in_turns
from support.net import make_tls, no_descriptors, on_both_loops, until, use_fake_links


@pytest.fixture(autouse=True)
def fake_links(monkeypatch):
    use_fake_links(monkeypatch)


class Member:
    """A connector and its owner."""

    def __init__(self, connector):
        self.connector, self.id = connector, connector.card.id
        self.links, self.failures, self.banned = {}, {}, set()

    def admits(self, member):
        return member not in self.links and member not in self.banned

    def may_admit_later(self, member):
        return False

    def attach(self, member, link):
        assert member not in self.links
        self.links[member] = link

    def dial_failed(self, member, error):
        self.failures[member] = error

    async def reach(self, peer):
        self.connector.dial(peer.id)
        assert peer.id not in self.links | self.failures
        await until(lambda: peer.id in self.links | self.failures)
        return self.links.get(peer.id) or self.failures[peer.id]


@contextlib.asynccontextmanager
async def members(*options, start=True, tls=None):
    bind, credentials = await BindAddresses.choose("127.0.0.1"), Credentials("secret", tls)
    group = [Member(SocketConnector(bind, credentials, **each)) for each in options]
    try:
        for member in group if start else ():
            member.connector.introduce(other.connector.card for other in group)
            member.connector.start(member)
        yield group
    finally:
        for member in group:
            member.connector.close()
            await member.connector.wait_closed()
            for link in member.links.values():
                link.close()


def moved(member, port):
    card = member.connector.card
    return replace(card, addresses=(replace(card.addresses[0], port=port),))


async def assert_joined(a, b):
    """The two ends are of one connection, with no byte of the handshake left over or missing."""
    await until(lambda: b.id in a.links and a.id in b.links)
    near, far = a.links[b.id], b.links[a.id]
    for one, other in ((near, far), (far, near)):
        await Connection(one.data).write(b"first")
        assert await Connection(other.data).read(5) == b"first"
    if isinstance(near.other, Rings):
        assert near.other.created_here != far.other.created_here
    else:
        assert near.other.getsockname() == far.other.getpeername()
        assert not Connection(near.other).has_news()
        assert not Connection(far.other).has_news()
    assert not a.failures
    assert not b.failures


@pytest.mark.parametrize(
    ("first", "second", "route"),
    [
        ({}, {}, "shm"),
        ({"transport": "shm"}, {}, "shm"),
        ({"transport": "tcp"}, {}, "tcp"),
        ({}, {"transport": "tcp"}, "tcp"),
        ({"host": "a"}, {"host": "b"}, "tcp"),
    ],
)
@on_both_loops
async def test_route(first, second, route):
    async with members(first, second) as (a, b):
        assert a.connector.route(b.id) == b.connector.route(a.id) == route
        link = await a.reach(b)
        assert (link.data.family == socket.AF_UNIX) == (route == "shm")
        await assert_joined(a, b)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@on_both_loops
async def test_dials_that_cross_leave_one_link(transport):
    for lag in range(40):
        async with members(*[{"transport": transport}] * 2) as group:
            a, b = sorted(group, key=lambda member: member.id, reverse=lag % 2)
            a.connector.dial(b.id)
            for _ in range(lag // 2):
                await asyncio.sleep(0)
            if b.admits(a.id):
                b.connector.dial(a.id)
            await assert_joined(a, b)


@on_both_loops
async def test_everybody_dials_everybody():
    async with members(*({"host": str(n % 2)} for n in range(8))) as group:
        pairs = [(a, b) for a in group for b in group if a is not b]
        random.Random(0).shuffle(pairs)
        for a, b in pairs:
            if a.admits(b.id):
                a.connector.dial(b.id)
            await asyncio.sleep(0)
        for a, b in pairs:
            await assert_joined(a, b)


@on_both_loops
async def test_only_the_side_socket_times_out():
    async with members(*[{"transport": "tcp", "liveness_timeout": 10}] * 2) as (a, b):
        await a.reach(b)
        for link in (a.links[b.id], b.links[a.id]):
            assert link.data.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            assert link.data.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 127
            assert not link.data.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
            assert link.other.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert 5000 < link.other.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) < 10000
            assert not link.data.getblocking()
            assert not link.other.getblocking()


@on_both_loops
async def test_tls_covers_the_data_socket(tmp_path):
    async with members({"host": "x"}, {"host": "y"}, {"host": "y"}, tls=make_tls(tmp_path)) as (a, b, c):
        link = await a.reach(b)
        assert isinstance(link.data, ssl.SSLSocket)
        assert b.links[a.id].data.getpeercert()
        assert type(link.other) is socket.socket
        await assert_joined(a, b)
        assert type((await b.reach(c)).data) is socket.socket


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@on_both_loops
async def test_early_dial_waits_for_start_and_introduction(transport):
    count_time_in_turns()
    async with members(*[{"transport": transport}] * 2, start=False) as (a, b):
        a.connector.introduce([b.connector.card])
        a.connector.start(a)
        a.connector.dial(b.id)
        for step in (lambda: b.connector.start(b), lambda: b.connector.introduce([a.connector.card])):
            await asyncio.sleep(0.02)
            assert not a.links
            step()
        await assert_joined(a, b)


@pytest.mark.parametrize("transport", ["auto", "shm", "tcp"])
@pytest.mark.parametrize("why", ["dead", "banned", "other run"])
@on_both_loops
async def test_refusal(transport, why):
    async with members(*[{"transport": transport}] * 2) as (a, b):
        if why == "dead":
            b.connector.close()
        elif why == "banned":
            b.banned.add(a.id)
        else:
            b.connector.run = 7
        error = await a.reach(b)
        assert isinstance(error, ConnectionRefusedError)
        assert str(b.connector.card.unix if transport == "shm" else b.connector.card.tcp) in str(error)
        assert not b.links
        assert await a.connector.has_exited(b.id) == (why == "dead")


@on_both_loops
async def test_another_listener_on_the_port_proves_an_exit_but_silence_does_not(monkeypatch):
    count_time_in_turns()
    async with members({}, {}, {}) as (a, b, c):
        a.connector.introduce([moved(b, c.connector.card.tcp.port)])
        assert await a.connector.has_exited(b.id)
        monkeypatch.setattr(connector, "PROBE_TIMEOUT", 0.05)
        with socket.create_server(("127.0.0.1", 0)) as silent:
            a.connector.introduce([moved(b, silent.getsockname()[1])])
            assert not await a.connector.has_exited(b.id)


@on_both_loops
async def test_connect_that_the_kernel_cannot_complete_times_out():
    async with members({"transport": "tcp", "liveness_timeout": 0.1}, {}) as (a, b):
        # With its backlog full, a listener ignores further connections.
        with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
            port = full.getsockname()[1]
            with socket.create_connection(("127.0.0.1", port)):
                a.connector.introduce([moved(b, port)])
                error = await a.reach(b)
        assert isinstance(error, TimeoutError)
        assert f"127.0.0.1:{port}" in str(error)


@on_both_loops
async def test_peer_is_not_blamed_for_our_lack_of_descriptors():
    async with members({}, {}) as (a, b):
        with no_descriptors():
            error = await a.reach(b)
        assert isinstance(error, TransportError)
        assert "ulimit -n" in str(error)


@pytest.mark.parametrize("step", [(Segment, "__init__"), (PeerSegment, "open"), (Rings, "create_file")])
@on_both_loops
async def test_without_a_segment_auto_falls_back_and_shm_says_so(monkeypatch, step):
    def fail(*arguments):
        raise OSError(errno.ENOMEM, "no memory")

    monkeypatch.setattr(*step, fail)
    async with members({}, {}, {"transport": "shm"}) as (a, b, c):
        b.connector.dial(a.id)
        await a.reach(b)
        await assert_joined(a, b)
        assert a.connector.route(b.id) == b.connector.route(a.id) == "tcp"
        for error in (await a.reach(c), await c.reach(b)):
            assert isinstance(error, TransportError)
            assert "transport='auto'" in str(error)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@on_both_loops
async def test_closing_at_any_point_leaves_nothing(transport):
    for turns in range(30):
        async with members(*[{"transport": transport}] * 2) as (a, b):
            a.connector.dial(b.id)
            b.connector.dial(a.id)
            for _ in range(turns):
                await asyncio.sleep(0)
            b.connector.close()
            await until(lambda: a.links or a.failures)
            assert all(isinstance(error, ConnectionRefusedError) for error in a.failures.values())


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
@on_both_loops
async def test_forked_child_does_not_keep_a_listener_alive():
    async with members({}, {}) as (a, b):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            if not (child := os.fork()):
                theirs.send(b"!")
                theirs.recv(1)
                os._exit(0)
            try:
                ours.recv(1)
                assert not await a.connector.has_exited(b.id)
                b.connector.close()
                assert await a.connector.has_exited(b.id)
            finally:
                ours.send(b"!")
                os.waitpid(child, 0)


async def test_an_unforeseen_error_ends_the_dial_and_is_reported(monkeypatch):
    reports = []
    asyncio.get_running_loop().set_exception_handler(lambda _, report: reports.append(report["exception"]))
    async with members({}, {}) as (a, b):
        monkeypatch.setattr(Rings, "create_file", lambda: 1 / 0)
        failure = await a.reach(b)
    assert type(failure) is TransportError
    assert "ZeroDivisionError" in str(failure)
    assert [type(error) for error in reports] == [ZeroDivisionError]


CARD = Card(
    1, "host", "machine", "process", (PublishedAddress("::1", 80, "::1"),), "auto", Processors.of([0])
)


def test_card_round_trip():
    assert Card.parse(CARD.encode()) == CARD
    assert str(CARD.tcp) == "[::1]:80"


@pytest.mark.parametrize(
    "change",
    [
        {"id": 0},
        {"id": 2**63},
        {"id": True},
        {"addresses": [["::1", "80", "::1", "", 0, 0]]},
        {"addresses": [["::1", 80]]},
        {"addresses": [["\x1b[2J", 80, "::1"]]},
        {"addresses": []},
        {"host": "\x1b[2J"},
        {"host": "h" * 256},
        {"transport": "pigeon"},
        {"processors": [b"not deflated", []]},
        {"processors": [b"", []]},
        {"processors": [CARD.processors.packed, [[1, 0.0]]]},
        {"x": 1},
    ],
)
def test_bad_card(change):
    fields = msgspec.structs.asdict(CARD) | change
    with pytest.raises(ValueError, match=r"Expected|must"):
        Card.parse(msgspec.msgpack.encode(list(fields.values())))
