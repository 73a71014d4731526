"""`redis://` and `rediss://` stores.

A value is a list of one element, since Redis can wait for a list: rotating it in place blocks until it
exists, and leaves it there. Every key expires. Its writer renews it while it lives, so that only what a
killed run left behind goes away.
"""

import asyncio
import contextlib
import socket
import ssl
from functools import cache, partial
from typing import Any

from aiocoll._stores.client import StoreClient, route_to
from aiocoll._stores.redis_url import RedisServer
from aiocoll._stores.store import StoreLostError
from aiocoll._stores.wire import StoreRequest, Verb
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net.sockets import reason_of
from aiocoll_transports.waiting import Tasks, deadline

# Arguments: the lifetime in ms, the value, and whether to write "always", "if-empty", or "if" it holds this.
_WRITE = """
local held = redis.call('LINDEX', KEYS[1], 0)
if ARGV[3] == 'always' or (ARGV[3] == 'if-empty' and not held) or (ARGV[3] == 'if' and held == ARGV[4]) then
    redis.call('RPUSH', KEYS[1], ARGV[2])
    redis.call('LTRIM', KEYS[1], -1, -1)
    redis.call('PEXPIRE', KEYS[1], ARGV[1])
    return ARGV[2]
end
return held
"""
# Passing states for which the redis package, or its older releases, have no class of error.
_NOT_READY = ("BUSY ", "MASTERDOWN ", "NOREPLICAS ", "UNBLOCKED ")
_CHECK_INTERVAL = 1  # seconds
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}


@cache
def _abrupt(kind: Any) -> Any:
    """`kind`, but closed at once: a polite end to TLS waits for the server, and may outlast the loop."""

    class Abrupt(kind):  # type: ignore[misc]
        def _connection_arguments(self) -> dict[str, Any]:
            return {**super()._connection_arguments(), "ssl": None}

        async def _connect(self) -> None:
            """TLS begins once we hold the connection, for asyncio's own ends politely when cancelled."""
            await super()._connect()
            if tls := super()._connection_arguments().get("ssl"):
                try:
                    async with deadline(self.socket_connect_timeout):
                        await self._writer.start_tls(tls, server_hostname=self.host)
                except BaseException:
                    await self.disconnect(nowait=True)
                    raise

        async def disconnect(self, *args: Any, **options: Any) -> None:
            if writer := getattr(self, "_writer", None):
                writer.transport.abort()
            await super().disconnect(*args, **options)

    return Abrupt


class RedisStore(StoreClient):
    """Each call has a connection of its own, so a formed group holds none open."""

    advice = "check that Redis listens there and is ready, and write rediss:// if it wants TLS"

    def __init__(self, server: RedisServer, liveness_timeout: float) -> None:
        super().__init__()
        self._server = server
        self._lifetime = round(server.ttl * 1000)
        try:
            import redis.asyncio
        except ImportError:
            raise RendezvousError(
                f"store={str(self)!r} needs the redis package: pip install 'aiocoll[redis]'"
            ) from None
        self._errors = errors = redis.exceptions
        self._not_ready = errors.BusyLoadingError, errors.TryAgainError, errors.ClusterDownError
        self._new_connection = partial(
            _abrupt(redis.asyncio.Connection if server.tls is None else redis.asyncio.SSLConnection),
            host=server.address.host,
            port=server.address.port,
            db=server.database,
            username=server.username,
            password=server.password,
            protocol=2,
            socket_timeout=None,
            socket_connect_timeout=liveness_timeout,
            socket_keepalive=True,
            socket_keepalive_options=_KEEPALIVE,
            **(server.tls or {}),
        )
        self._spare: list[Any] = []  # Disconnected, but with their certificates loaded.
        self._written: dict[str, bytes] = {}
        self._renewal: asyncio.TimerHandle | None = None
        self._renewing = Tasks()

    def __str__(self) -> str:
        scheme = "redis" if self._server.tls is None else "rediss"
        return f"{scheme}://{self._server.address}/{self._server.database}"

    async def route(self) -> str:
        await self._command("PING")
        return await self._reach(partial(route_to, self._server.address))

    async def close(self) -> None:
        await super().close()
        if self._renewal:
            self._renewal.cancel()
        self._renewing.cancel()
        await self._renewing.wait()

    async def _perform(self, request: StoreRequest) -> bytes | None:
        verb, key, value, expected = request
        if verb == Verb.GET:
            return await self._wait_for(key)
        if verb == Verb.DELETE:
            self._written.pop(key, None)
            await self._command("DEL", key)
            return None
        condition = "always" if verb == Verb.SET else "if-empty" if expected is None else "if"
        held = await self._command("EVAL", _WRITE, 1, key, self._lifetime, value, condition, expected or b"")
        if held == value:
            self._written[key] = held
            self._plan_renewal()
        return held

    async def _wait_for(self, key: str) -> bytes | None:
        """A server that was flushed, or restarted between two calls, shows only by the loss of our keys."""
        held = await self._command("BRPOPLPUSH", key, key, _CHECK_INTERVAL if self._written else 0)
        if held is None:
            for own in list(self._written):
                if not await self._command("EXISTS", own) and self._written.pop(own, None) is not None:
                    raise StoreLostError(f"the store at {self} has lost its keys")
        return held

    def _plan_renewal(self) -> None:
        if self._written and not self._renewal and not self._closed.is_set():
            self._renewal = asyncio.get_running_loop().call_later(
                self._server.ttl / 4, lambda: self._renewing.spawn(self._renew())
            )

    async def _renew(self) -> None:
        for key, value in list(self._written.items()):
            with contextlib.suppress(RendezvousError):  # The next call that matters will report it.
                await self._command("EVAL", _WRITE, 1, key, self._lifetime, value, "if", value)
        self._renewal = None
        self._plan_renewal()

    async def _command(self, *words: object) -> bytes | None:
        connection = self._spare.pop() if self._spare else self._new_connection()
        try:
            return await self._reach(partial(self._attempt, connection, words))
        except self._errors.AuthenticationError as error:
            raise self._refusal(error, "check the URL's user and password: redis://:PASSWORD@host") from None
        except (self._errors.ConnectionError, self._errors.TimeoutError) as error:
            raise StoreLostError(f"lost the store at {self}: {self._quote(error)}") from None
        except self._errors.RedisError as error:
            raise self._refusal(
                error, "give a primary server, a database that it has, and a user who may use lists and EVAL"
            ) from None
        finally:
            await connection.disconnect(nowait=True)
            self._spare.append(connection)

    async def _attempt(self, connection: Any, words: tuple[object, ...]) -> bytes | None:
        """Raises OSError if the server has not carried the command out, but may soon."""
        try:
            await self._connect(connection)
            if words[0] == "BRPOPLPUSH":  # That its answer takes long is no trouble.
                self.trouble = None
            await connection.send_command(*words)
            reply: bytes | None = await connection.read_response()
            return reply
        except self._errors.RedisError as error:
            if not (isinstance(error, self._not_ready) or str(error).startswith(_NOT_READY)):
                raise
            await connection.disconnect(nowait=True)
            raise OSError(self._quote(error)) from None

    async def _connect(self, connection: Any) -> None:
        """Raises OSError for what may pass by itself."""
        try:
            await connection.connect()
        except self._errors.AuthenticationError:
            raise
        except (self._errors.ConnectionError, self._errors.TimeoutError) as error:
            cause = error.__context__
            if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
                raise self._refusal(
                    cause,
                    "name the authority with ?ssl_ca_certs=FILE, and a client's certificate with "
                    "&ssl_certfile=FILE&ssl_keyfile=FILE; without TLS, write redis://",
                ) from None
            raise OSError(self._quote(error)) from None

    def _refusal(self, error: BaseException, fix: str) -> RendezvousError:
        return RendezvousError(f"cannot use the store at {self}: {self._quote(error)}; {fix}")

    def _quote(self, error: BaseException) -> str:
        """A server that does not know a command repeats its arguments, be they a password."""
        text = reason_of(error).partition(", with args beginning with")[0]
        if self._server.password:
            text = text.replace(self._server.password, "***")
        return "".join(filter(str.isprintable, text[:300])).rstrip(".")
