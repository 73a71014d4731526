import asyncio
import contextlib
import errno
import gc
import socket
import ssl

import pytest

from aiocoll._settings import TlsFiles
from aiocoll_transports.net import handshake, listener
from aiocoll_transports.net.connection import Connection, ProtocolError
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.handshake import CredentialsError, DiallerHello, Purpose, StrangerError
from support.clock import count_time_in_turns
from support.net import listen_on_loopback, make_tls, no_descriptors, on_both_loops, until

ID = 42
BANNER = b"aiocoll%c\0\r\n\r\n" % handshake.VERSION
HELLO = DiallerHello(Purpose.TCP_DATA, member=1, run=2, ticket=3)
SECRET = Credentials("s3cret")


class Door:
    """A listener that echoes one message."""

    def __init__(self, sock, address, credentials):
        self.address, self.hellos = address, []
        self.listener = listener.Listener([sock], ID, credentials, 30, self.echo)

    async def echo(self, connection, hello):
        self.hellos.append(hello)
        self.encrypted = isinstance(connection.sock, ssl.SSLSocket)
        await connection.write(await connection.read(1 << 23))

    async def dial(self, credentials=SECRET, acceptor=ID, message=b"ping"):
        with contextlib.closing(
            await handshake.dial(self.address, acceptor, HELLO, credentials, 30)
        ) as connection:
            await connection.write(message)
            assert await connection.read(len(message)) == message


@contextlib.asynccontextmanager
async def open_door(credentials=SECRET):
    door = Door(*await listen_on_loopback(), credentials)
    try:
        yield door
    finally:
        door.listener.close()
        await door.listener.wait_closed()


async def assert_dropped(connection):
    with pytest.raises(ConnectionError):
        await connection.read_raw(1 << 16)


@pytest.mark.parametrize("tls", [False, True])
@on_both_loops
async def test_message_larger_than_the_socket_buffers(tmp_path, tls):
    credentials = Credentials("s3cret", make_tls(tmp_path) if tls else None)
    async with open_door(credentials) as door:
        await door.dial(credentials, message=bytes(range(256)) * (1 << 15))
    assert (door.hellos, door.encrypted) == ([HELLO], tls)


@on_both_loops
async def test_connection_reads_no_further_than_its_message_and_survives_a_cancel():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        connection = Connection(ours)
        theirs.send(b"\0\0\0\5he")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(connection.read(5), 0.01)
        theirs.send(b"llo" + b"rest" + b"\xff\xff\xff\xff")
        assert await connection.read(5) == b"hello"
        assert ours.recv(4) == b"rest"
        with pytest.raises(ProtocolError, match="past the limit of 5"):
            await connection.read(5)


@pytest.mark.parametrize(
    "words",
    [b"GET / HTTP/1.1\r\n\r\n", b"abc", b"", b"aiocoll\1\0\r\n\r\n", BANNER + bytes(73)],
)
@on_both_loops
async def test_stray_is_dropped(monkeypatch, words):
    count_time_in_turns()
    monkeypatch.setattr(listener, "HANDSHAKE_TIMEOUT", 0.03)
    async with open_door() as door:
        with contextlib.closing(await Connection.connect(door.address, 30)) as stray:
            await stray.write_raw(words)
            await assert_dropped(stray)
        assert not door.hellos
        await door.dial()


@on_both_loops
async def test_silent_strays_are_evicted_oldest_first(monkeypatch):
    monkeypatch.setattr(listener, "MAX_PENDING", 4)
    monkeypatch.setattr(listener, "HANDSHAKE_TIMEOUT", 600)
    monkeypatch.setattr(listener, "_FAIR_CHANCE", 600)
    async with open_door() as door:
        with contextlib.ExitStack() as stack:
            slow, *strays = [
                stack.enter_context(contextlib.closing(await Connection.connect(door.address, 30)))
                for _ in range(4)
            ]
            await slow.write_raw(BANNER)
            await door.dial()
            await assert_dropped(strays[0])
            for survivor in (slow, *strays[1:]):
                await survivor.read_raw(37)
                assert not survivor.has_news()


@on_both_loops
async def test_crowd_larger_than_the_bound_all_get_in(monkeypatch):
    monkeypatch.setattr(listener, "MAX_PENDING", 16)
    async with open_door() as door:
        await asyncio.gather(*(door.dial() for _ in range(100)))
    assert len(door.hellos) == 100


@pytest.mark.parametrize("tls", [False, True])
@on_both_loops
async def test_dialler_dropped_for_slowness_dials_again(monkeypatch, tmp_path, tls):
    count_time_in_turns()
    monkeypatch.setattr(listener, "HANDSHAKE_TIMEOUT", 0.02)
    prove, attempts = handshake._prove, []

    async def dawdle(connection, *args):
        attempts.append(connection)
        if len(attempts) == 1:
            await connection.wait_for_news()
            monkeypatch.setattr(listener, "HANDSHAKE_TIMEOUT", 600)
        await prove(connection, *args)

    monkeypatch.setattr(handshake, "_prove", dawdle)
    credentials = Credentials("s3cret", make_tls(tmp_path) if tls else None)
    async with open_door(credentials) as door:
        await door.dial(credentials)
    assert len(attempts) >= 2
    assert (door.hellos, door.encrypted) == ([HELLO], tls)


@on_both_loops
async def test_dialler_outwaits_a_busy_acceptor():
    count_time_in_turns()
    sock, address = await listen_on_loopback()
    dial = asyncio.create_task(handshake.dial(address, ID, HELLO, SECRET, liveness_timeout=0.01))
    await asyncio.sleep(0.1)
    door = Door(sock, address, SECRET)
    (await dial).close()
    door.listener.close()
    await door.listener.wait_closed()
    assert door.hellos == [HELLO]


@on_both_loops
async def test_listener_survives_running_out_of_descriptors():
    async with open_door() as door:
        with contextlib.closing(await Connection.connect(door.address, 30)) as early:
            with no_descriptors():
                await until(lambda: door.listener._paused)
            assert await early.read_raw(7) == b"aiocoll"
        await door.dial()


@pytest.mark.parametrize("token", ["other", None])
@on_both_loops
async def test_wrong_token(token):
    async with open_door() as door:
        with pytest.raises(CredentialsError, match="wrong token"):
            await door.dial(Credentials(token))
    assert not door.hellos


@on_both_loops
async def test_acceptor_must_prove_the_token_too():
    class Careless(Credentials):
        def sign(self, message):
            return SECRET.sign(message) if message.startswith(b"dialler") else super().sign(message)

    async with open_door(Careless("other")) as door:
        with pytest.raises(CredentialsError, match="wrong token"):
            await door.dial()


@on_both_loops
async def test_stale_address_is_not_blamed_on_the_token():
    async with open_door() as door:
        with pytest.raises(StrangerError) as caught:
            await door.dial(Credentials("other"), acceptor=ID + 1)
    assert caught.value.errno == errno.ECONNREFUSED


@pytest.mark.parametrize("version", [1, 99])
@on_both_loops
async def test_other_version(monkeypatch, version):
    banner = handshake._banner

    def other_acceptor(connection, credentials):
        said = banner(connection, credentials)
        return said if credentials is SECRET else said[:7] + bytes([version]) + said[8:]

    monkeypatch.setattr(handshake, "_banner", other_acceptor)
    async with open_door(Credentials("s3cret")) as door:
        with pytest.raises(CredentialsError, match=f"speaks version {version} .*install the same"):
            await door.dial()


@on_both_loops
async def test_tls_that_does_not_match(tmp_path):
    ours, theirs = make_tls(tmp_path / "ours"), make_tls(tmp_path / "theirs")
    unsigned = TlsFiles(ours.ca, theirs.cert, theirs.key)
    for acceptor, dialler, pattern in [
        (ours, None, "it uses TLS"),
        (None, ours, "it does not use TLS"),
        (ours, unsigned, "same ca"),
        (unsigned, ours, "same ca"),
    ]:
        async with open_door(Credentials("s3cret", acceptor)) as door:
            with pytest.raises(CredentialsError, match=pattern):
                await door.dial(Credentials("s3cret", dialler))
        assert not door.hellos


def test_unusable_tls_files(tmp_path):
    files = make_tls(tmp_path)
    with pytest.raises(ValueError, match=r"ca=.*key\.pem"):
        Credentials(None, TlsFiles(files.key, files.cert, files.key))
    with pytest.raises(ValueError, match=r"key=.*ca\.pem"):
        Credentials(None, TlsFiles(files.ca, files.cert, files.ca))


def test_credentials_do_not_hold_the_token():
    assert "s3cret" not in repr((SECRET, vars(SECRET), gc.get_referents(*vars(SECRET).values())))
