"""Store URLs, as people type them. No error shows a part of one that might be a password."""

import ipaddress
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from aiocoll._settings.readers import unquoted
from aiocoll_transports.net.sockets import TcpAddress

MAX_URL = 8192

_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]*)\]|(?P<name>[^\s:\[\]]*))\s*(?::\s*(?P<port>[^:]*))?")
_HOST_NAME = re.compile(r"[\w.-]{1,253}")
_SCHEME = r"(?i)([a-z][a-z0-9+.-]*)\s*://|(file|mpi|rediss?|tcp):(?![0-9])|(mpi)$"
_HARMLESS = r"(?:\[[\w:.%]*\]|[\w.-]+)(?::[0-9]{1,5}(?![^/?]))?(?:/[0-9]*(?![^/?]))?[:/?]?|:?"


class StoreUrl(NamedTuple):
    scheme: str
    rest: str

    def __repr__(self) -> str:
        """Safe to show: only what is clearly a host, a port, a database or a directory."""
        _, at, place = self.rest.rpartition("@")
        if at and re.search("[?=]", self.rest):  # The @ may be in a password that comes after the host.
            shown = ""
        elif self.scheme == "file" and not at:
            shown = place.partition("?")[0]
        else:
            shown = match[0] if (match := re.match(_HARMLESS, place)) else ""
        return repr(f"{self.scheme}://{'***@' * bool(at)}{shown}{'***' * (shown != place)}"[:300])

    def problem(self, what: str) -> ValueError:
        return ValueError(f"store={self!r} {what}")


def split_url(text: str) -> StoreUrl:
    if len(text) > MAX_URL:
        raise ValueError(f"store has {len(text)} characters; a URL has at most {MAX_URL}")
    text = unquoted(text.removeprefix("\ufeff"))
    if match := re.match(_SCHEME, text):
        return StoreUrl((match[1] or match[2] or match[3]).lower(), text[match.end() :].strip())
    if text.startswith(("/", "./", "../", "~")) or text in (".", ".."):
        return StoreUrl("file", text.replace("%", "%25").replace("?", "%3F"))
    return StoreUrl("tcp", text)


def tcp_address(url: StoreUrl) -> TcpAddress:
    place = url.rest.rstrip("/").strip()
    if "@" in place:
        raise url.problem("cannot hold a user or password; pass the job's secret as token=")
    if re.search(r"[/?#]", place):
        raise url.problem(
            "cannot have a path or query; write tcp://host:port, and tell groups apart by name=; "
            "for a directory, write ./name"
        )
    return host_and_port(url, place)


def host_and_port(url: StoreUrl, place: str, default_port: str = "") -> TcpAddress:
    form = f"{url.scheme}://host:port"
    if not (match := _HOST_AND_PORT.fullmatch(place)):
        raise url.problem(f"is not {form}; an IPv6 address needs brackets, as in {url.scheme}://[::1]:29500")
    if match["ipv6"] is not None:
        try:
            host = str(ipaddress.IPv6Address(match["ipv6"].strip()))
        except ValueError:
            raise url.problem(
                f"has no IPv6 address in its brackets; write {url.scheme}://[::1]:29500"
            ) from None
    elif not _HOST_NAME.fullmatch(host := match["name"].lower()):
        raise url.problem(f"names no host; write {form}, with the address of the host that serves it")
    port = match["port"] or default_port
    if not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        other = "; for any free port, use serve_store(), and for a directory, write ./name"
        raise url.problem(
            f"needs a port from 1 to 65535, as in {url.scheme}://host:29500{other * (url.scheme == 'tcp')}"
        )
    return TcpAddress(host, int(port))


def file_directory(url: StoreUrl) -> Path:
    if "?" in url.rest:  # torch's ?rank=1 would send each rank to a directory of its own
        raise url.problem("cannot have a query; pass rank= and size= apart, and write a name's ? as %3F")
    path = unquote(re.sub("(?i)^localhost/", "/", url.rest), errors="surrogateescape")
    if "\0" in path or not re.match(r"[/~]|\.\.?(/|$)", path):
        raise url.problem("names no directory; write file:///shared/dir, with three slashes, or file://./dir")
    return Path(os.path.abspath(os.path.expanduser(path)))
