"""Store URLs, as people type them."""

import ipaddress
import re
from collections.abc import Callable
from typing import NamedTuple

from aiocoll._settings import Settings
from aiocoll.rendezvous._embedded import EmbeddedStore
from aiocoll.rendezvous._store import OwnedStore
from aiocoll_transports.net.credentials import Credentials
from aiocoll_transports.net.sockets import TcpAddress

_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]*)\]|(?P<name>[^\s:\[\]]*))\s*(?::\s*(?P<port>[^:]*))?")
_HOST_NAME = re.compile(r"[\w.-]{1,253}")


class StoreUrl(NamedTuple):
    scheme: str
    rest: str

    def __repr__(self) -> str:
        """Safe to show: without the user, password and query."""
        _, at, place = self.rest.rpartition("@")
        if at and "?" in self.rest:  # The @ may be in the query, and the ? in the password.
            place = ""
        place, query, _ = place.partition("?")
        return repr(f"{self.scheme}://{'***@' * bool(at)}{place}{'?***' * bool(query)}"[:300])

    def problem(self, what: str) -> ValueError:
        return ValueError(f"store={self!r} {what}")


def split_url(text: str) -> StoreUrl:
    match = re.fullmatch(r"(?:([A-Za-z][A-Za-z0-9+.-]*)\s*://)?\s*(.*)", text.strip(), re.DOTALL)
    assert match
    return StoreUrl((match[1] or "tcp").lower(), match[2])


def tcp_address(url: StoreUrl) -> TcpAddress:
    place = url.rest.rstrip("/").strip()
    if "@" in place:
        raise url.problem("cannot hold a user or password; pass the job's secret as token=")
    if re.search(r"[/?#]", place):
        raise url.problem(
            "cannot have a path or query; write tcp://host:port, and tell groups apart by name="
        )
    if not (match := _HOST_AND_PORT.fullmatch(place)):
        raise url.problem("is not tcp://host:port; an IPv6 address needs brackets, as in tcp://[::1]:29500")
    if match["ipv6"] is not None:
        try:
            host = str(ipaddress.IPv6Address(match["ipv6"].strip()))
        except ValueError:
            raise url.problem("has no IPv6 address in its brackets; write tcp://[::1]:29500") from None
    elif not _HOST_NAME.fullmatch(host := match["name"].lower()):
        raise url.problem("names no host; write tcp://host:port, with the address of rank 0's host")
    port = match["port"] or ""
    if not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise url.problem(
            "needs a port from 1 to 65535, as in tcp://host:29500; for any free port, use serve_store()"
        )
    return TcpAddress(host, int(port))


def _open_tcp(url: StoreUrl, credentials: Credentials, settings: Settings) -> EmbeddedStore:
    return EmbeddedStore(tcp_address(url), credentials, settings)


SCHEMES: dict[str, Callable[[StoreUrl, Credentials, Settings], OwnedStore]] = {"tcp": _open_tcp}


def open_store(text: str, credentials: Credentials, settings: Settings) -> OwnedStore:
    """The store that `text` names, not yet connected. Raises ValueError for a bad URL."""
    url = split_url(text)
    if url.scheme not in SCHEMES:
        known = ", ".join(f"{scheme}://" for scheme in SCHEMES)
        raise url.problem(f"has an unknown scheme; use {known} or a Store object")
    return SCHEMES[url.scheme](url, credentials, settings)
