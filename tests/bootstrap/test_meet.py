import asyncio
import collections
import contextlib
import socket

import pytest

from aiocoll import serve_store
from aiocoll._bootstrap import follower, leader, lobby
from aiocoll._bootstrap.meet import key_of, meet
from aiocoll._bootstrap.messages import Invitation
from aiocoll._bootstrap.validation import absentees
from aiocoll._settings import Settings
from aiocoll._stores import embedded
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net import connector, handshake
from aiocoll_transports.net.addresses import PublishedAddress
from aiocoll_transports.net.card import this_machine
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.listener import refusal_since
from aiocoll_transports.net.sockets import TcpAddress
from support.clock import count_time_in_turns
from support.net import free_port, make_tls, on_both_loops, until
from support.stores import cancel
from support.wiretap import wiretap

KEY = key_of("default")


class DictStore:
    """A store as a user might write it."""

    def __init__(self):
        self.values, self.calls = {}, collections.Counter()

    async def set(self, key, value):
        self.calls["set"] += 1
        self.values[key] = value

    async def get(self, key):
        self.calls["get"] += 1
        await until(lambda: key in self.values)
        return self.values[key]

    async def compare_set(self, key, expected, value):
        self.calls["compare_set"] += 1
        if self.values.get(key) == expected:
            self.values[key] = value
        return self.values.get(key)

    async def delete(self, key):
        self.calls["delete"] += 1
        self.values.pop(key, None)


@pytest.fixture
def url():
    return f"tcp://127.0.0.1:{free_port()}"


@pytest.fixture
def accepted(monkeypatch):
    """The ranks whose applications have reached a leader."""
    ranks, accept = [], leader.Leader._accept

    def spy(self, applicant):
        ranks.append(applicant.application.rank)
        accept(self, applicant)

    monkeypatch.setattr(leader.Leader, "_accept", spy)
    return ranks


def start(store, rank, size, **options):
    options = {"connect_timeout": 20, "token": "s3cret"} | options
    return asyncio.create_task(meet(Settings(store=store, rank=rank, size=size, **options)))


async def leave(*meetings):
    for meeting in meetings:
        meeting.connector.close()
        await meeting.connector.wait_closed()
        await meeting.close()


async def formed(*tasks):
    """Checks that `tasks`, in rank order, became one group, and closes it."""
    meetings = await asyncio.gather(*tasks)
    await leave(*meetings)
    assert {meeting.cards for meeting in meetings} == {tuple(m.connector.card for m in meetings)}
    assert len({meeting.connector.run for meeting in meetings}) == 1
    return meetings[0].cards


async def all_fail(pattern, *tasks):
    for task in tasks:
        with pytest.raises(RendezvousError, match=pattern) as caught:
            await task
        assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("size", [1, 2, 9])
@on_both_loops
async def test_ranks_meet_on_loopback(url, size):
    cards = await formed(*(start(url, rank, size) for rank in range(size)))
    assert {card.address for card in cards} == {"127.0.0.1"}


@on_both_loops
async def test_ipv6():
    try:
        server = await serve_store("::1", token="s3cret")
    except RendezvousError:
        pytest.skip("no IPv6 loopback")
    async with server:
        cards = await formed(*(start(server.url, rank, 2) for rank in range(2)))
    assert {card.address for card in cards} == {"::1"}


@pytest.mark.parametrize("encrypted", [False, True])
@on_both_loops
async def test_tls_hides_what_the_store_and_the_leader_are_told(tmp_path, encrypted):
    tls = make_tls(tmp_path) if encrypted else None
    async with serve_store(token="s3cret", tls=tls) as server, wiretap() as recordings:
        options = {"tls": tls, "name": "the group's name", "host": "the host's name"}
        await formed(*(start(server.url, rank, 3, **options) for rank in range(3)))
    assert len({address for address, _ in recordings}) == 2
    for secret in b"the group's name", b"the host's name":
        assert any(secret in data for _, data in recordings) != encrypted
    assert not any(b"s3cret" in data for _, data in recordings)


@on_both_loops
async def test_rank_0_may_start_last(url):
    count_time_in_turns()
    others = [start(url, rank, 3) for rank in (1, 2)]
    await asyncio.sleep(0.03)
    await formed(start(url, 0, 3), *others)


@on_both_loops
async def test_store_calls_are_constant_per_rank_and_no_key_stays(monkeypatch):
    monkeypatch.setattr(follower, "_REREAD_INTERVAL", 60)
    store = DictStore()
    await formed(*(start(store, rank, 20) for rank in range(20)))
    assert store.calls == {"get": 20, "compare_set": 2, "delete": 1}
    assert not store.values


@pytest.mark.parametrize("is_embedded", [True, False])
@on_both_loops
async def test_name_is_reused_at_once(url, is_embedded):
    store = url if is_embedded else DictStore()

    async def rank(number):
        rosters = []
        for cycle in range(30):
            meeting = await start(store, (number + cycle) % 3, 3)
            await leave(meeting)
            rosters.append(meeting.cards)
        return rosters

    first, second, third = await asyncio.gather(*map(rank, range(3)))
    assert first == second == third
    assert len(set(first)) == 30


@on_both_loops
async def test_store_is_served_until_its_last_user_closes(url):
    a, b = await asyncio.gather(start(url, 0, 1, name="a"), start(url, 0, 1, name="b"))
    await a.store.set("key", b"kept")
    await leave(a)
    assert await b.store.get("key") == b"kept"
    await leave(b)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))


@on_both_loops
async def test_rank_0_takes_over_from_a_store_that_closes(accepted):
    async with serve_store(token="s3cret") as server:
        early = [start(server.url, rank, 3) for rank in (0, 1)]
        await until(lambda: accepted)
    await formed(*early, start(server.url, 2, 3))


@pytest.mark.parametrize(
    "reply", [b"HTTP/1.0 400 Bad Request\r\n\r\n", b"", None], ids=["http", "hangs up", "mute"]
)
@on_both_loops
async def test_port_held_by_something_else(monkeypatch, reply):
    count_time_in_turns()
    monkeypatch.setattr(embedded, "PROBE_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]

        def answer():
            with occupant.accept()[0] as sock, contextlib.suppress(ConnectionError):
                sock.send(reply)

        if reply is not None:
            asyncio.get_running_loop().add_reader(occupant.fileno(), answer)
        await all_fail(f"port {port} is in use.*another port", start(f"127.0.0.1:{port}", 0, 2))
        asyncio.get_running_loop().remove_reader(occupant.fileno())


@on_both_loops
async def test_busy_store_is_not_taken_for_something_else(monkeypatch):
    count_time_in_turns()
    monkeypatch.setattr(embedded, "PROBE_TIMEOUT", 0.01)
    monkeypatch.setattr(embedded, "_HANDOVER", 0.01)
    async with serve_store(token="s3cret") as server:
        server._listener._pause()
        server._listener._paused.cancel()
        tasks = [start(server.url, rank, 2) for rank in range(2)]
        await asyncio.sleep(0.1)
        server._listener._resume()
        await formed(*tasks)


@pytest.mark.parametrize("leftover", ["dead", "mute", "garbage", "other host"])
@pytest.mark.parametrize("last", [0, 1])
@on_both_loops
async def test_leftover_key(monkeypatch, leftover, last):
    count_time_in_turns()
    monkeypatch.setattr(leader, "RIVAL_TIMEOUT", 0.02)
    monkeypatch.setattr(follower, "_REREAD_INTERVAL", 0.02)
    store = DictStore()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = TcpAddress("127.0.0.1", mute.getsockname()[1] if leftover == "mute" else free_port())
        entry = Invitation(
            5,
            (PublishedAddress(*address, address.host),),
            "far" if leftover == "other host" else this_machine(),
        ).encode()
        store.values[KEY] = b"[" * 9999 if leftover == "garbage" else entry
        tasks = {1 - last: start(store, 1 - last, 2)}
        await asyncio.sleep(0.02)
        tasks[last] = start(store, last, 2)
        await formed(tasks[0], tasks[1])


@on_both_loops
async def test_rank_whose_leader_dies_does_not_join_a_later_run(url, accepted):
    leading, following = start(url, 0, 3), start(url, 1, 3)
    await until(lambda: accepted)
    leading.cancel()
    await all_fail("rank 0 went away", following)
    await asyncio.wait([leading])


@on_both_loops
async def test_rank_that_leaves_is_replaced(url, accepted):
    leading, quitter = start(url, 0, 3), start(url, 1, 3)
    await until(lambda: accepted)
    quitter.cancel()
    await asyncio.wait([quitter])
    await formed(leading, start(url, 1, 3), start(url, 2, 3))


@pytest.mark.parametrize("rank", [0, 1])
@on_both_loops
async def test_two_processes_with_one_rank(monkeypatch, url, accepted, rank):
    monkeypatch.setattr(leader, "LINGER", 20)
    tasks = [start(url, each, 3) for each in (0, 1)]
    await until(lambda: accepted)
    twin = start(url, rank, 3)
    await all_fail(f"two processes have rank={rank}", twin, tasks[1], start(url, 2, 3), tasks[0])


@on_both_loops
async def test_sizes_differ(url, monkeypatch):
    count_time_in_turns()
    monkeypatch.setattr(leader, "LINGER", 0.01)
    await all_fail("rank 0 has size=2, but rank 1 has size=3", start(url, 0, 2), start(url, 1, 3))


@pytest.mark.parametrize(
    ("options", "pattern"),
    [({"transport": "tcp"}, "rank 1 has transport='tcp'"), ({"host": "far"}, "rank 1 is on another host")],
)
@on_both_loops
async def test_transports_that_cannot_agree(url, options, pattern):
    await all_fail(pattern, start(url, 0, 2, transport="shm"), start(url, 1, 2, **options))


@pytest.mark.parametrize("impatient", [0, 2])
@on_both_loops
async def test_timeout_lists_who_never_came(url, impatient):
    count_time_in_turns()
    tasks = {rank: start(url, rank, 4, connect_timeout=0.3 if rank == impatient else 0.5) for rank in (0, 2)}
    await all_fail("ranks 1, 3 never came", *tasks.values())


@pytest.mark.parametrize("is_embedded", [True, False])
@on_both_loops
async def test_rank_0_never_comes(url, is_embedded):
    count_time_in_turns()
    await all_fail(
        "rank 0 never came", start(url if is_embedded else DictStore(), 1, 2, connect_timeout=0.05)
    )


def test_absentees():
    assert absentees(3, [0, 1], []) == "rank 2 never came"
    assert absentees(2**30, [0, 3], [1, 3]) == "ranks 2, 4-1073741823 never came; rank 1 came and left"
    assert absentees(200, range(0, 200, 2), []).endswith("97, 99, and 50 more never came")


@pytest.mark.parametrize("is_embedded", [True, False])
@pytest.mark.parametrize("reason", ["wrong token", "it speaks version 1", "it uses TLS"])
@on_both_loops
async def test_rank_0_says_why_it_refused_a_process(url, tmp_path, monkeypatch, is_embedded, reason):
    def banner_by_token(connection, credentials, banner=handshake._banner):
        said = banner(connection, credentials)
        return said[:7] + b"\1" + said[8:] if credentials.sign(b"") == Credentials("old").sign(b"") else said

    monkeypatch.setattr(handshake, "_banner", banner_by_token)
    clock, store = count_time_in_turns(), url if is_embedded else DictStore()
    options = {"tls": make_tls(tmp_path)} if "TLS" in reason else {"token": "old" if "1" in reason else "bad"}
    began, leading, stranger = clock.now, start(store, 0, 2), start(store, 1, 2, **options)
    await until(lambda: refusal_since(began))
    await cancel(stranger)
    clock.skip(20)
    await all_fail(f"rank 1 never came; .* refused a connection: {reason}", leading)


@pytest.mark.parametrize("is_embedded", [True, False])
@on_both_loops
async def test_wrong_token_is_told_and_harms_nobody(url, is_embedded):
    store = url if is_embedded else DictStore()
    leading = start(store, 0, 2)
    await all_fail("wrong token", start(store, 1, 2, token="other"))
    await formed(leading, start(store, 1, 2))


@on_both_loops
async def test_advertise():
    store = DictStore()
    cards = await formed(start(store, 0, 2, advertise="127.0.0.2"), start(store, 1, 2))
    assert [card.address for card in cards] == ["127.0.0.2", "127.0.0.1"]
    with pytest.raises(ValueError, match="cannot be dialled"):
        await start(store, 0, 2, advertise="0.0.0.0")
    port = free_port()
    with pytest.raises(RendezvousError, match=r"one more for rank 0$"):
        await start(store, 0, 2, advertise="127.0.0.2", ports=(range(port, port + 1),))


@on_both_loops
async def test_loopback_on_several_hosts(monkeypatch):
    count_time_in_turns()
    monkeypatch.setattr(leader, "LINGER", 0.01)
    store = DictStore()
    leading = start(store, 0, 2)
    await until(lambda: store.values)
    assert Invitation.parse(store.values[KEY]).machine == lobby.this_machine()
    monkeypatch.setattr(connector, "this_machine", lambda: "far")
    await all_fail("several hosts.*advertise=", start(store, 1, 2), leading)


@on_both_loops
async def test_spanning_hosts_without_a_token_warns_once(url):
    with pytest.warns(RuntimeWarning, match="no token") as caught:
        await formed(*(start(url, rank, 3, token=None, host=str(rank)) for rank in range(3)))
    assert len(caught) == 1
    await formed(*(start(url, rank, 3, token=None) for rank in range(3)))


@pytest.mark.parametrize("victim", [0, 1])
@on_both_loops
async def test_cancelling_at_any_point_leaves_nothing(url, victim):
    for turns in range(60):
        tasks = [start(url, rank, 2) for rank in range(2)]
        for _ in range(turns):
            await asyncio.sleep(0)
        tasks[victim].cancel()
        await asyncio.wait([tasks[victim]])
        tasks[1 - victim].cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if not isinstance(outcome, asyncio.CancelledError | RendezvousError):
                await leave(outcome)
    assert not embedded._shares
