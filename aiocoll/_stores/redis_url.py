"""`redis://` and `rediss://` URLs."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from aiocoll._settings import FLAGS
from aiocoll._settings.units import parse_duration
from aiocoll._stores.url import StoreUrl, host_and_port
from aiocoll_transports.net.sockets import TcpAddress

_TTL = 600.0
_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("db", "username", "password", "ttl", *_FILES, "ssl_cert_reqs", "ssl_check_hostname")
_QUERY = rf"(?i)\?(?=\s*(?:{'|'.join(_OPTIONS)})\s*=)|\?(?!.*@)"


@dataclass(frozen=True)
class RedisServer:
    address: TcpAddress
    database: int
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)
    tls: Mapping[str, Any] | None
    """Keywords of redis-py's `SSLConnection`."""
    ttl: float


def redis_server(url: StoreUrl) -> RedisServer:
    """A password may hold any character as it is, except that `%` starts an escape."""
    front, query = [*re.split(_QUERY, url.rest, maxsplit=1), ""][:2]
    account, _, place = front.rpartition("@")
    user, colon, password = account.partition(":")
    if not colon:
        user, password = "", account  # as redis-cli reads it
    place, _, database = place.partition("/")
    address = host_and_port(url, place.strip(), default_port="6379")
    options = {"db": database.strip("/ ") or "0", "username": unquote(user), "password": unquote(password)}
    for pair in filter(None, query.split("&")):
        name, equals, value = pair.partition("=")
        if not equals or name.strip().lower() not in _OPTIONS:
            raise url.problem(f"has an unknown option; after the ? come only {', '.join(_OPTIONS)}")
        options[name.strip().lower()] = unquote(value.strip())
    if not re.fullmatch("[0-9]{1,9}", options["db"]):
        raise url.problem(f"needs a number for its database, as in {url.scheme}://host:6379/0")
    try:
        ttl = parse_duration(options.get("ttl", _TTL), "ttl")
    except ValueError:
        ttl = 0
    if not 0.1 <= ttl <= 10**8:
        raise url.problem("needs a ttl from 0.1 s to 3 years, such as ttl=10m")
    user, password = options["username"], options["password"]
    return RedisServer(address, int(options["db"]), user or None, password or None, _tls(url, options), ttl)


def _tls(url: StoreUrl, options: dict[str, str]) -> dict[str, Any] | None:
    given = {name: value for name, value in options.items() if name.startswith("ssl_")}
    if url.scheme == "redis":
        if given:
            raise url.problem(f"has {min(given)}, which needs TLS; write rediss://, with two s")
        return None
    tls: dict[str, Any] = {name: os.path.expanduser(given[name]) for name in _FILES if name in given}
    for name, path in tls.items():
        if not os.path.isfile(path):
            raise url.problem(f"has an {name} that is not a file; give the path of a PEM file")
    checks = given.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    names = given.get("ssl_check_hostname", "true").lower()
    if checks not in ("required", "none") or names not in FLAGS:
        raise url.problem("takes only ssl_cert_reqs=required or none, and ssl_check_hostname=true or false")
    return tls | {"ssl_cert_reqs": checks, "ssl_check_hostname": FLAGS[names] and checks == "required"}
