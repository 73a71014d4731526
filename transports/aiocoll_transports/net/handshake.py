"""The one handshake behind every connection: to a store, to a rendezvous, and between members.

    dialler                                             acceptor
    banner  ->                                       <- banner, its id, its nonce
                       (mutual TLS from here on, if both banners say so)
    purpose, its id, run, ticket, its nonce, proof ->
                                                     <- proof, or nothing in its place

A proof is an HMAC, keyed by the job's token, of the prover's role and of everything said before it.
The dialler proves first, so a stranger learns nothing to guess the token from. The acceptor's id comes
first of all, so a dialler with a stale address finds that out whatever token the newcomer has.

Either loop may be blocked for minutes at any step. The acceptor must drop the slow to bound its
memory; the dialler waits as long as the acceptor's kernel lives, and dials again if it was dropped.
"""

import contextlib
import enum
import errno
import hmac
import secrets
import socket
import ssl
import struct
from collections.abc import Callable
from typing import NamedTuple

from aiocoll_transports.net.connection import Connection, ProtocolError
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.sockets import Address, reason_of
from aiocoll_transports.waiting import Backoff

VERSION = 5  # Of all that travels: this handshake, cards, frames and notes.

_MAGIC = b"aiocoll"
_BANNER = struct.Struct("!7sB?4s")  # Ends in a blank line, which makes text servers answer at once.
_CHALLENGE = struct.Struct("!Q16s")
_HELLO = struct.Struct("!BQQQ16s")
_PROOF_SIZE = 32
_NO_PROOF = bytes(_PROOF_SIZE)
_WRONG_TOKEN = "wrong token; give every process the same token= (or AIOCOLL_TOKEN)"
# A listener that dies resets its backlog once and then refuses. One that keeps hanging up is not ours.
_QUICK_HANGUP = 1.0
_MAX_WORDLESS_HANGUPS = 5


class Purpose(enum.IntEnum):
    STORE = 1
    RENDEZVOUS = 2
    SHM = 3
    TCP_DATA = 4
    TCP_SIDE = 5
    RDMA = 6
    TCP_STREAMS = 7


class DiallerHello(NamedTuple):
    """What a dialler says of itself. Connections that belong together have the same `ticket`."""

    purpose: Purpose
    member: int = 0
    run: int = 0
    ticket: int = 0


class StrangerError(ConnectionRefusedError):
    """Something listens at the address, but not the one who was dialled."""


class CredentialsError(PermissionError):
    """The two ends differ in token, TLS or version. Dialling again will not help."""


def random_id() -> int:
    """63 random bits. Never 0, which is every store's id."""
    return secrets.randbelow(2**63 - 1) + 1


async def dial(
    address: Address,
    acceptor: int,
    hello: DiallerHello,
    credentials: Credentials,
    liveness_timeout: float,
    source: str | None = None,
) -> Connection:
    """Connect to the listener whose id is `acceptor`, and prove the token both ways. Raises OSError."""
    backoff = Backoff()
    while True:
        began = backoff.elapsed
        connection, heard = await _reach(address, acceptor, credentials, liveness_timeout, source)
        try:
            await _prove(connection, heard, hello, credentials)
        except BaseException as error:
            connection.close()
            if backoff.elapsed - began > _QUICK_HANGUP:  # our blocked loop may have been too slow for it
                backoff = Backoff()
            if not isinstance(error, ConnectionError) or backoff.elapsed > liveness_timeout:
                raise
            await backoff.pause()  # If it has died, the next dial is refused.
        else:
            return connection


async def probe(address: Address, acceptor: int, credentials: Credentials, liveness_timeout: float) -> None:
    """Return if `acceptor` says it listens at `address`; ConnectionRefusedError if it surely does not."""
    connection, _ = await _reach(address, acceptor, credentials, liveness_timeout)
    connection.close()


def challenge(connection: Connection, acceptor: int, credentials: Credentials) -> bytes:
    """Send the acceptor's first words, and return them for `accept`."""
    said = _banner(connection, credentials) + _CHALLENGE.pack(acceptor, secrets.token_bytes(16))
    connection.write_now(said)
    return said


async def accept(
    connection: Connection, said: bytes, credentials: Credentials, on_banner: Callable[[], None]
) -> DiallerHello:
    """The rest of the acceptor's side. Raises OSError unless the dialler proves the token."""
    heard = await connection.read_raw(_BANNER.size)
    if heard != said[: _BANNER.size]:
        if heard.startswith(_MAGIC):
            _check_banner(heard, connection, credentials)
        raise ProtocolError("the dialler speaks another protocol")
    on_banner()
    if credentials.tls_server and _uses_tls(connection, credentials):
        try:
            await connection.start_tls(credentials.tls_server, server_side=True)
        except ssl.SSLError:
            # Closing over unread bytes would reset the connection before the dialler has read why.
            connection.drop_tls()
            with contextlib.suppress(OSError):
                await connection.read_raw(1 << 14)
            raise
    reply = await connection.read_raw(_HELLO.size + _PROOF_SIZE)
    transcript = said + reply[: _HELLO.size]
    if not hmac.compare_digest(reply[_HELLO.size :], credentials.sign(b"dialler" + transcript)):
        connection.write_now(_NO_PROOF)
        raise CredentialsError(errno.EACCES, _WRONG_TOKEN)
    purpose, member, run, ticket, _ = _HELLO.unpack_from(reply)
    if purpose not in list(Purpose):
        raise ProtocolError(f"unknown purpose {purpose}")
    connection.write_now(credentials.sign(b"acceptor" + transcript))
    return DiallerHello(Purpose(purpose), member, run, ticket)


def _uses_tls(connection: Connection, credentials: Credentials) -> bool:
    return credentials.tls_client is not None and connection.sock.family != socket.AF_UNIX


def _banner(connection: Connection, credentials: Credentials) -> bytes:
    return _BANNER.pack(_MAGIC, VERSION, _uses_tls(connection, credentials), b"\r\n\r\n")


async def _reach(
    address: Address,
    acceptor: int,
    credentials: Credentials,
    liveness_timeout: float,
    source: str | None = None,
) -> tuple[Connection, bytes]:
    """A connection on which `acceptor` has spoken its first words, and those words."""
    backoff = Backoff()
    for _ in range(_MAX_WORDLESS_HANGUPS):
        connection = None
        try:
            connection = await Connection.connect(address, liveness_timeout, source)
            return connection, await _hear_challenge(connection, acceptor, credentials)
        except BaseException as error:
            if connection:
                connection.close()
            if not isinstance(error, ConnectionResetError | ConnectionAbortedError | BrokenPipeError):
                raise
        await backoff.pause()
    raise ConnectionResetError(errno.ECONNRESET, "whatever listens there hangs up without a word")


async def _hear_challenge(connection: Connection, acceptor: int, credentials: Credentials) -> bytes:
    with contextlib.suppress(ConnectionError):  # What it said before it hung up tells more.
        await connection.write_raw(_banner(connection, credentials))
    for expected in _MAGIC:
        if (await connection.read_raw(1))[0] != expected:
            raise StrangerError(errno.ECONNREFUSED, "another program listens there")
    heard = _MAGIC + await connection.read_raw(_BANNER.size + _CHALLENGE.size - len(_MAGIC))
    if _CHALLENGE.unpack_from(heard, _BANNER.size)[0] != acceptor:
        raise StrangerError(errno.ECONNREFUSED, "another aiocoll listener has taken the address")
    return heard


def _check_banner(heard: bytes, connection: Connection, credentials: Credentials) -> None:
    _, version, tls, _ = _BANNER.unpack_from(heard)
    if version != VERSION:
        raise CredentialsError(
            errno.EACCES,
            f"it speaks version {version} of the protocol and this process version {VERSION}; "
            "install the same aiocoll everywhere",
        )
    if tls != _uses_tls(connection, credentials):
        difference = "it uses TLS and this process does not" if tls else "it does not use TLS"
        raise CredentialsError(errno.EACCES, f"{difference}; give tls= everywhere or nowhere")


async def _prove(connection: Connection, heard: bytes, hello: DiallerHello, credentials: Credentials) -> None:
    _check_banner(heard, connection, credentials)
    packed = _HELLO.pack(*hello, secrets.token_bytes(16))
    try:
        if credentials.tls_client and _uses_tls(connection, credentials):
            await connection.start_tls(credentials.tls_client, server_side=False)
        await connection.write_raw(packed + credentials.sign(b"dialler" + heard + packed))
        proof = await connection.read_raw(_PROOF_SIZE)
    except ssl.SSLError as error:
        raise CredentialsError(
            errno.EACCES, f"TLS failed ({reason_of(error)}); every cert must be signed by the same ca"
        ) from None
    if not hmac.compare_digest(proof, credentials.sign(b"acceptor" + heard + packed)):
        raise CredentialsError(errno.EACCES, _WRONG_TOKEN)
