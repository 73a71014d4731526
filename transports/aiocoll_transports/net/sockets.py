"""Addresses, and sockets made and tuned the way every part needs them."""

import asyncio
import errno
import ipaddress
import socket
from typing import Any, NamedTuple

from aiocoll_transports.fork import close_in_children

# The kernel cuts this down to net.core.somaxconn. A whole job may dial one rank while its loop is busy.
BACKLOG = 65535
MOST_PROBES = 127  # that Linux allows

# Errors that mean that this process or its host has run out of something.
EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
# Errors from binding an address that is some other host's.
_NOT_LOCAL = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
_LOOPBACK_NAMES = ("localhost", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback")


class AddressInfo(NamedTuple):
    """An address as the kernel takes it."""

    family: socket.AddressFamily
    sockaddr: Any

    @property
    def host(self) -> str:
        """Of a TCP address. Unlike the first item of `sockaddr`, it keeps an IPv6 scope."""
        return socket.getnameinfo(self.sockaddr, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]


class TcpAddress(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class UnixAddress(NamedTuple):
    """A name in the abstract namespace, which belongs to the network namespace and leaves no file."""

    name: str

    def __str__(self) -> str:
        return f"@{self.name}"

    @property
    def info(self) -> AddressInfo:
        return AddressInfo(socket.AF_UNIX, f"\0{self.name}")


Address = TcpAddress | UnixAddress


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").removesuffix(".localdomain").rpartition(".")[2] in _LOOPBACK_NAMES


def is_name(host: str) -> bool:
    """Whether `host` is a name that other hosts may know by another address than this one does."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return not is_loopback(host)
    return False


def address_info(address: str, port: int = 0) -> AddressInfo:
    """For a numeric address."""
    found = socket.getaddrinfo(address.encode(), port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    return AddressInfo(found[0][0], found[0][4])


async def resolve(address: Address) -> list[AddressInfo]:
    """What `address` stands for, IPv4 first. Only a host name costs a look-up."""
    if isinstance(address, UnixAddress):
        return [address.info]
    try:
        host = address.host.encode("ascii" if address.host.isascii() else "idna")
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "not a host name") from None
    try:
        found = socket.getaddrinfo(host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await asyncio.get_running_loop().getaddrinfo(host, address.port, type=socket.SOCK_STREAM)
    infos = dict.fromkeys(AddressInfo(family, sockaddr) for family, _, _, _, sockaddr in found)
    return sorted(infos, key=lambda info: info.family != socket.AF_INET)


def new_socket(family: socket.AddressFamily) -> socket.socket:
    return close_in_children(socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))


def listen_on(info: AddressInfo) -> socket.socket:
    sock = new_socket(info.family)
    try:
        # The connections of a run that has just ended must not keep the next one off its port.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(info.sockaddr)
        sock.listen(BACKLOG)
    except BaseException:
        sock.close()
        raise
    return sock


def is_local(info: AddressInfo) -> bool:
    try:
        with new_socket(info.family) as sock:
            sock.bind(info.sockaddr)
    except OSError as error:
        if error.errno not in _NOT_LOCAL:
            raise
        return False
    return True


def listen_if_local(infos: list[AddressInfo]) -> socket.socket | None:
    """Listen on the first of `infos` that belongs to this host."""
    for info in infos:
        try:
            return listen_on(info)
        except OSError as error:
            if error.errno not in _NOT_LOCAL:
                raise
    return None


def local_address(sock: socket.socket) -> TcpAddress:
    sockaddr = sock.getsockname()
    return TcpAddress(AddressInfo(sock.family, sockaddr).host, sockaddr[1])


def tune(sock: socket.socket, liveness_timeout: float) -> None:
    """Send without delay, and have the kernel fail `sock` once its peer's host has been silent too long.

    The peer's kernel answers the probes, so a busy process is not taken for dead. Probes are whole seconds
    apart, which makes 2 s the shortest timeout. A socket that will carry bulk data needs `stop_timeout`.
    """
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if liveness_timeout * 1000 >= 2**31:
        return
    interval = min(max(int(liveness_timeout / 10), 1), 3600)
    # The kernel looks at the timeout only when a probe is due, and its timers may run an eighth late.
    patience = max(liveness_timeout * 7 / 8 - interval, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(patience * 1000))


def stop_timeout(sock: socket.socket) -> None:
    """The timeout also counts while the peer's window is full, and would kill a peer that is busy.

    The probes go on. They keep a firewall from forgetting an idle flow, and show when it has.
    """
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, MOST_PROBES)


def reason_of(error: BaseException) -> str:
    """The reason alone, without the errno or class that `str` puts before it."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
