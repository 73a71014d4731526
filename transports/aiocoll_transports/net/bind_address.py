"""Where a process listens for its peers, and the addresses that it gives them."""

import contextlib
import errno
import socket
from collections.abc import Sequence
from typing import NamedTuple, Self

from aiocoll_transports.net import interfaces
from aiocoll_transports.net.addresses import MAX_ADDRESSES, PublishedAddress
from aiocoll_transports.net.interfaces import Interface, IpInterface, Selection, by_promise
from aiocoll_transports.net.sockets import (
    AddressInfo,
    TcpAddress,
    address_info,
    is_local,
    is_loopback,
    is_name,
    listen_if_local,
    listen_on,
    resolve,
)
from aiocoll_transports.protocol.wire.stripes import LANE_LIMIT

LOOPBACK = "127.0.0.1"
WILDCARDS = ("0.0.0.0", "::")


class BindAddress(NamedTuple):
    """One local address to listen on. `PublishedAddress` explains the fields."""

    address: str
    interface: str = ""
    subnet: str = ""
    lane: int = 0
    speed: int = 0


class BindAddresses(NamedTuple):
    """All the local addresses that a process listens on."""

    addresses: tuple[BindAddress, ...]
    reason: str
    """How they were chosen. Completes "the address comes from"."""
    forwarded: str | None = None
    """The address, not this host's own, that leads to the first address."""
    ports: Sequence[range] = ()

    @classmethod
    async def choose(
        cls,
        route: str | None,
        advertise: str | None = None,
        selection: Selection | None = None,
        ports: Sequence[range] = (),
        store_host: str | None = None,
    ) -> Self:
        """`route` is the local address from which the store, known as `store_host`, is reached, if any.

        An advertised address that is not ours is taken to be forwarded to us, as behind a NAT.
        """
        if advertise and (own := await _own_address(advertise)):
            return cls((BindAddress(own),), f"advertise={advertise!r:.80}", None, ports)
        addresses, reason = _find_addresses(route, selection, store_host)
        if advertise:
            return cls(addresses[:1], f"advertise={advertise!r:.80}", advertise, ports)
        return cls(addresses, reason, None, ports)

    @property
    def lanes(self) -> int:
        return len({local.lane for local in self.addresses})

    def listen(self) -> tuple[list[socket.socket], tuple[PublishedAddress, ...]]:
        """A listening socket for each address, and how peers reach them."""
        with contextlib.ExitStack() as undo:
            sockets = [undo.enter_context(self._listen_at(local.address)) for local in self.addresses]
            published = tuple(
                PublishedAddress(
                    self.forwarded or address, sock.getsockname()[1], address, subnet, lane, speed
                )
                for sock, (address, _, subnet, lane, speed) in zip(sockets, self.addresses, strict=True)
            )
            undo.pop_all()
        return sockets, published

    def _listen_at(self, address: str) -> socket.socket:
        if not self.ports:
            return listen_on(address_info(address))
        for span in self.ports:
            for port in span:
                try:
                    return listen_on(address_info(address, port))
                except OSError as error:
                    if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                        raise
        shown = ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else f"{span[0]}" for span in self.ports)
        raise OSError(
            errno.EADDRINUSE,
            f"every one of ports={shown!r:.80} is taken or forbidden on {address}; give a range such as "
            "'20000-20099', with a port for each rank of the host and one more for rank 0",
        )


def listen_as(name: str, infos: list[AddressInfo], selection: Selection | None = None) -> list[socket.socket]:
    """Listen wherever others may look for `name`, which is `infos` here; nowhere if it is not ours."""
    if not (first := listen_if_local(infos)):
        return []
    with contextlib.ExitStack() as undo:
        sockets = [undo.enter_context(first)]
        bound, port = first.getsockname()[:2]
        hosts = [info.sockaddr[0] for info in infos]
        if is_name(name) and _misleads(name, bound, known := interfaces.list_interfaces()):
            chosen = _outward(selection.allowed(known) if selection else known)
            chosen += selection.pick(known) if selection else []
            hosts += [local.address for local in _addresses_on(chosen)]
        for host in dict.fromkeys(hosts):
            if host != bound:
                with contextlib.suppress(OSError):  # The first socket alone decides who has the port.
                    sockets.append(undo.enter_context(listen_on(address_info(host, port))))
        undo.pop_all()
    return sockets


async def _own_address(advertise: str) -> str | None:
    infos = await resolve(TcpAddress(advertise, 0))
    if any(info.sockaddr[0] in WILDCARDS for info in infos):
        raise ValueError(f"advertise={advertise!r} cannot be dialled; give one address of this host")
    if not is_name(advertise):
        return next((info.host for info in infos if is_local(info)), None)
    known = interfaces.list_interfaces()
    return next(
        (info.host for info in infos if is_local(info) and not _misleads(advertise, info.host, known)), None
    )


def _find_addresses(
    route: str | None, selection: Selection | None, store_host: str | None
) -> tuple[tuple[BindAddress, ...], str]:
    elsewhere = store_host is not None and (is_name(store_host) or store_host in WILDCARDS)
    if route and is_loopback(route) and not selection and not elsewhere:
        return (BindAddress(route),), "the route to the store"
    known = interfaces.list_interfaces()
    if selection and selection.wanted:
        picked = selection.pick(known)
        if len(picked) > LANE_LIMIT:
            raise selection.problem(
                f"it matches {len(picked)} interfaces, and the limit is {LANE_LIMIT}", known
            )
        return _addresses_on(picked, striped=True, asked=True), f"interface={selection.text!r:.80}"
    allowed = selection.allowed(known) if selection else known
    misled = bool(route and store_host and elsewhere and _misleads(store_host, route, known))
    if route and not misled:
        if holder := _holder(route, allowed):
            first = sorted(holder.addresses, key=lambda address: str(address.ip) != route)
            return _addresses_on([holder._replace(addresses=tuple(first))]), "the route to the store"
        if not _holder(route, known):  # Link-local, or one of the many loopback addresses.
            return (BindAddress(route),), "the route to the store"
    if chosen := _outward(allowed) if misled else by_promise(allowed)[:1]:
        reason = "the default route" if chosen[0].default else f"a guess at {chosen[0].name}"
        return _addresses_on(chosen), reason
    if selection and (by_promise(known) or not _holder(LOOPBACK, allowed)):
        raise selection.problem("it leaves no interface to use", known)
    return (BindAddress(route or LOOPBACK),), "the lack of any other interface"


def _holder(address: str, known: Sequence[Interface]) -> Interface | None:
    return next((each for each in known if any(str(own.ip) == address for own in each.addresses)), None)


def _misleads(host: str, address: str, known: Sequence[Interface]) -> bool:
    """Whether `host`, which leads to `address` here, must lead somewhere else on other hosts.

    Debian maps a host's own name to 127.0.1.1, and a name may also give the address of a Docker bridge.
    """
    holder = _holder(address, known)
    return not is_loopback(host) and (is_loopback(address) or bool(holder and holder.is_host_only))


def _outward(known: Sequence[Interface]) -> list[Interface]:
    """Where others may know this host by name: the most promising interface, and any private ones."""
    real = by_promise(known)
    return real[:1] + [each for each in real[1:] if not each.addresses[0].ip.is_global]


def _addresses_on(
    chosen: Sequence[Interface], *, striped: bool = False, asked: bool = False
) -> tuple[BindAddress, ...]:
    """An address of each family on each interface. A public one is not added to a private one unasked."""
    found = []
    for index, interface in enumerate(chosen):
        families: dict[int, IpInterface] = {}
        for address in interface.addresses:
            exposes = address.ip.is_global and not (asked or interface.addresses[0].ip.is_global)
            if not exposes and is_local(address_info(str(address.ip))):  # A new IPv6 address may not be, yet.
                families.setdefault(address.version, address)
        found += [
            BindAddress(
                str(address.ip), interface.name, str(address.network), index * striped, interface.speed
            )
            for address in families.values()
        ]
    if chosen and not found:
        raise OSError(errno.EADDRNOTAVAIL, f"no address of {chosen[0]} is ready for use")
    return tuple(found[:MAX_ADDRESSES])
