import asyncio
import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocoll import Store, serve_store
from aiocoll._bootstrap.meet import key_of
from aiocoll._settings import Settings
from aiocoll._stores import wire
from aiocoll._stores.schemes import open_store
from aiocoll._stores.store import StoreLostError
from aiocoll._stores.tcp import TcpStore
from aiocoll._stores.url import split_url, tcp_address
from aiocoll._stores.wire import StoreRequest, Verb
from aiocoll_transports.errors import ClosedError, RendezvousError
from aiocoll_transports.net.connection import ProtocolError
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.sockets import TcpAddress
from support.clock import count_time_in_turns
from support.net import free_port, on_both_loops, until


def client(port, token=None):
    return TcpStore(TcpAddress("127.0.0.1", port), Credentials(token))


@contextlib.asynccontextmanager
async def served():
    async with serve_store() as server:
        store = client(server.port)
        try:
            yield server, store
        finally:
            await store.close()


@on_both_loops
async def test_operations():
    async with served() as (server, store):
        assert isinstance(store, Store)
        assert await store.compare_set("ключ", b"", b"no") is None
        assert await store.compare_set("ключ", None, b"") == b""
        assert await store.compare_set("ключ", None, b"no") == b""
        assert await store.compare_set("ключ", b"", b"one") == b"one"
        assert await store.get("ключ") == b"one"
        await store.set("ключ", big := bytes(range(256)) * (wire.MAX_VALUE // 256))
        assert await store.compare_set("ключ", big, big[::-1]) == big[::-1]
        await store.delete("ключ")
        await store.delete("ключ")
        assert await store.compare_set("ключ", b"", b"no") is None
        assert server._table.used == 0


@on_both_loops
async def test_get_waits_and_a_cancelled_one_leaves_nothing():
    async with served() as (server, store):
        gets = [asyncio.create_task(store.get(key)) for key in ("a", "a", "a", "b")]
        await until(lambda: server._table.waiting == 4)
        gets.pop().cancel()
        gets.pop().cancel()
        await until(lambda: server._table.waiting == 2)
        await store.set("a", b"here")
        assert await asyncio.gather(*gets) == [b"here", b"here"]
        assert not server._table._waiters


@on_both_loops
async def test_limits(monkeypatch):
    monkeypatch.setattr(wire, "MAX_TOTAL", 1000)
    monkeypatch.setattr(wire, "MAX_WAITERS", 0)
    async with served() as (_, store):
        with pytest.raises(ValueError, match="key has 4098 bytes"):
            await store.get("é" * 2049)
        with pytest.raises(ValueError, match="value has 1048577 bytes"):
            await store.set("a", bytes(wire.MAX_VALUE + 1))
        with pytest.raises(TypeError, match="value must be bytes, not str"):
            await store.set("a", "text")
        with pytest.raises(RendezvousError, match="calls waiting"):
            await store.get("a")
        await store.set("a", bytes(600))
        await store.set("a", bytes(700))
        with pytest.raises(RendezvousError, match="is full"):
            await store.set("b", bytes(600))
        await store.delete("a")
        await store.set("b", bytes(600))


@on_both_loops
async def test_late_store_is_retried_and_a_lost_one_reported():
    count_time_in_turns()
    port = free_port()
    impatient = client(port)
    impatient.patience = 0.01
    with pytest.raises(RendezvousError, match=rf"127.0.0.1:{port} \(Connection refused\); check"):
        await impatient.get("a")
    store = client(port)
    get = asyncio.create_task(store.get("a"))
    await until(lambda: store.trouble == "Connection refused")
    server = await asyncio.create_task(serve_store(port=port))
    await until(lambda: server._table.waiting)
    await server.close()
    with pytest.raises(StoreLostError):
        await get
    await store.close()
    with pytest.raises(ClosedError):
        await store.get("a")


@on_both_loops
async def test_token_is_read_as_connect_reads_it(monkeypatch):
    monkeypatch.setenv("AIOCOLL_TOKEN", "from env")
    for given_token, effective in [(b" s3cret\n", "s3cret"), (None, "from env")]:
        async with serve_store(token=given_token) as server:
            assert repr(server) == f"<StoreServer tcp://127.0.0.1:{server.port}>"
            store = client(server.port, effective)
            await store.set("a", b"")
            await store.close()
            with pytest.raises(RendezvousError, match="wrong token"):
                await client(server.port).get("a")


@on_both_loops
async def test_busy_port():
    async with serve_store() as server:
        with pytest.raises(RendezvousError, match=f"{server.port}: Address already in use.*port=0"):
            await serve_store(port=server.port)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"host": " "}, ValueError),
        ({"host": None}, TypeError),
        ({"port": 65536}, ValueError),
        ({"port": 1.5}, TypeError),
        ({"token": 5}, TypeError),
    ],
)
def test_bad_argument(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        serve_store(**arguments)


REQUESTS = st.builds(StoreRequest, st.sampled_from(Verb), st.text(), st.binary(), st.none() | st.binary())


@pytest.mark.slow
@settings(deadline=None)
@given(REQUESTS)
def test_request_round_trip(request):
    assert wire.parse_request(wire.encode(request)) == request


@st.composite
def damaged_requests(draw):
    message = wire.encode(draw(REQUESTS))
    start = draw(st.integers(0, len(message)))
    return message[:start] + draw(st.binary(max_size=3)) + message[draw(st.integers(start, len(message))) :]


@settings(deadline=None, max_examples=300)
@given(st.binary() | damaged_requests())
def test_parser_refuses_or_returns_a_request(message):
    with contextlib.suppress(ProtocolError):
        request = wire.parse_request(message)
        assert wire.parse_request(wire.encode(request)) == request


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("tcp://127.0.0.1:29500", "127.0.0.1"),
        ("  TCP://Node-1.Example:29500/ ", "node-1.example"),
        ("node_1:29500", "node_1"),
        ("tcp:// node : 29500", "node"),
        ("[::1]:29500", "::1"),
        ("tcp://[FE80:0::1%eth0]:29500//", "fe80::1%eth0"),
    ],
)
def test_url(text, host):
    assert tcp_address(split_url(text)) == (host, 29500)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("node", "needs a port"),
        ("node:0", "needs a port"),
        ("node:65536", "needs a port"),
        ("node:８０", "needs a port"),  # noqa: RUF001
        ("tcp://:80", "names no host"),
        ("tcp://\x1b[2J:80", "not tcp://host:port"),
        ("::1:80", "brackets"),
        ("[node]:80", "no IPv6 address"),
        ("node:80/job", "name="),
        ("node:80?password=hunter2", "query"),
        ("tcp://me:hunter2@node:80", "token="),
        ("ftp://me:hun@ter2/hunter2@node:80", "unknown scheme; use tcp://"),
        ("ftp://me:hunter2?@node", "unknown scheme"),
        ("ftp://node?password=a@hunter2", "unknown scheme"),
    ],
)
def test_bad_url(text, pattern):
    with pytest.raises(ValueError, match=pattern) as caught:
        open_store(text, Credentials(), Settings())
    assert "hunter2" not in str(caught.value)
    assert str(caught.value).isprintable()


def test_any_name_gives_a_key_of_its_own():
    names = [
        "a",
        "a/b",
        "x" * 10**5,
        "x" * 10**5 + "y",
        "\0",
        "\udc80",
        key_of("a/b").removeprefix("aiocoll/"),
    ]
    keys = {key_of(name) for name in names}
    assert len(keys) == len(names)
    assert all(key.isprintable() and len(key) < 300 for key in keys)
