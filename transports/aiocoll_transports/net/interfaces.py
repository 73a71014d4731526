"""This host's network interfaces, and which of them to use. Reads the kernel's tables and sends nothing."""

import contextlib
import fnmatch
import ipaddress
import re
import socket
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

IpInterface: TypeAlias = ipaddress.IPv4Interface | ipaddress.IPv6Interface
IpNetwork: TypeAlias = ipaddress.IPv4Network | ipaddress.IPv6Network

MAX_SPEED = 2**31 - 1

# What container engines and hypervisors add to a host. Many hosts have the same address on these.
_HOST_ONLY = re.compile(
    r"docker.*|br-[0-9a-f]{12}|(virbr|lxcbr|lxdbr|incusbr|podman|cni|cbr|nerdctl|vboxnet|vmnet)\d.*"
    r"|cni-.*|kube-.*|flannel.*|cilium_.*|nodelocaldns"
)
_NAME = re.compile(r"=?[\w.@*?-]{1,32}")
_ROUTE_UP, _ROUTE_REJECT = 0x1, 0x200


class Interface(NamedTuple):
    name: str
    addresses: tuple[IpInterface, ...]
    """IPv4 first. Without link-local IPv6 addresses, whose scope means nothing to another host."""
    speed: int = 0
    """In Mbit/s, or 0 if the driver does not say."""
    up: bool = True
    default: bool = False
    """Whether the default route leaves by it."""

    @property
    def is_loopback(self) -> bool:
        return any(address.ip.is_loopback for address in self.addresses)

    @property
    def is_host_only(self) -> bool:
        return not self.default and bool(_HOST_ONLY.fullmatch(self.name))

    @property
    def is_usable(self) -> bool:
        return self.up and bool(self.addresses)

    @property
    def is_real(self) -> bool:
        """Whether other hosts may be able to reach it."""
        return self.is_usable and not self.is_loopback and not self.is_host_only

    def __str__(self) -> str:
        facts = [*map(str, self.addresses)] or ["no address"]
        return f"{self.name} ({', '.join(facts if self.up else [*facts, 'down'])})"


def list_interfaces() -> list[Interface]:
    """Those of the calling thread's network namespace, by name."""
    import psutil

    states, default = psutil.net_if_stats(), _default_interface()
    found: dict[str, list[IpInterface]] = {}
    for label, entries in psutil.net_if_addrs().items():
        addresses = found.setdefault(label.partition(":")[0], [])  # eth0:1 labels an address of eth0
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address:
                prefix = f"/{int(ipaddress.ip_address(entry.netmask)).bit_count()}" if entry.netmask else ""
                addresses.append(ipaddress.ip_interface(entry.address + prefix))
    return [
        Interface(
            name,
            tuple(sorted(addresses, key=lambda address: address.version)),
            min(max(states[name].speed, 0), MAX_SPEED),
            states[name].isup,
            name == default,
        )
        for name, addresses in sorted(found.items())
        if name in states
    ]


def _default_interface() -> str | None:
    """That of the default route with the lowest metric, IPv4 before IPv6."""
    routes = []
    for row in _table("route")[1:]:
        if row[1] == row[7] == "00000000":
            routes.append((4, int(row[6]), int(row[3], 16), row[0]))
    for row in _table("ipv6_route"):
        if row[1] == "00":
            routes.append((6, int(row[5], 16), int(row[8], 16), row[9]))
    usable = (
        name for _, _, flags, name in sorted(routes) if flags & (_ROUTE_UP | _ROUTE_REJECT) == _ROUTE_UP
    )
    return next(usable, None)


def _table(name: str) -> list[list[str]]:
    with contextlib.suppress(OSError), open(f"/proc/thread-self/net/{name}", errors="replace") as table:
        return [line.split() for line in table]
    return []


def by_promise(interfaces: Sequence[Interface]) -> list[Interface]:
    """The real interfaces: the default route's, and then the fastest first."""
    real = [interface for interface in interfaces if interface.is_real]
    return sorted(real, key=lambda interface: (not interface.default, -interface.speed))


class Selection(NamedTuple):
    """What `interface=` says: names, prefixes, patterns and subnets; those after a ^ are excluded."""

    text: str
    wanted: tuple[str | IpNetwork, ...]
    excluded: tuple[str | IpNetwork, ...]

    @classmethod
    def parse(cls, text: str, argument: str = "interface") -> Self:
        wanted, caret, excluded = text.partition("^")
        selection = cls(text, _terms(wanted, text, argument), _terms(excluded, text, argument))
        if not (selection.excluded if caret else selection.wanted):
            raise ValueError(f"{argument}={text!r:.80} names no interface; write 'eth0', or '^docker0'")
        return selection

    def allowed(self, interfaces: Sequence[Interface]) -> list[Interface]:
        """`interfaces` without the addresses that are excluded."""
        barred = {pair for term in self.excluded for pair in _matches(term, interfaces)}
        return [
            each._replace(addresses=tuple(a for a in each.addresses if (each.name, a) not in barred))
            for each in interfaces
        ]

    def pick(self, interfaces: Sequence[Interface]) -> list[Interface]:
        """The wanted interfaces in the order given, each with only the addresses that are wanted."""
        allowed = {each.name: each for each in self.allowed(interfaces) if each.is_usable}
        picked: dict[str, dict[IpInterface, None]] = {}
        for term in self.wanted:
            matches = [
                (name, address)
                for name, address in _matches(term, interfaces)
                if name in allowed and address in allowed[name].addresses
            ]
            if not matches:
                raise self.problem(
                    f"{str(term)!r} matches no interface that is up and has an address", interfaces
                )
            for name, address in matches:
                picked.setdefault(name, {})[address] = None
        return [allowed[name]._replace(addresses=tuple(addresses)) for name, addresses in picked.items()]

    def problem(self, what: str, interfaces: Sequence[Interface]) -> ValueError:
        shown = [each for each in interfaces if each.addresses or each.name in self.wanted]
        return ValueError(f"interface={self.text!r:.80}: {what}; this host has {', '.join(map(str, shown))}")


def _terms(part: str, text: str, argument: str) -> tuple[str | IpNetwork, ...]:
    terms: list[str | IpNetwork] = []
    for word in re.findall(r"[^\s,;^]+", part):
        try:
            terms.append(ipaddress.ip_network(re.sub(r"[\[\]]", "", word), strict=False))
        except ValueError:
            if not _NAME.fullmatch(word) or re.fullmatch(r"[\d.]+", word):
                raise ValueError(
                    f"{argument}={text!r:.80}: {word!r:.80} is neither an interface's name nor a subnet; "
                    "write 'eth0', 'eth0,eth1', '10.1.0.0/16' or '^docker0'"
                ) from None
            terms.append(word)
    return tuple(terms)


def _matches(term: str | IpNetwork, interfaces: Sequence[Interface]) -> list[tuple[str, IpInterface]]:
    """A name is a prefix only if no interface has it, so that eth1 is not also eth10."""
    if not isinstance(term, str):
        return [(each.name, a) for each in interfaces for a in each.addresses if a.ip in term]
    pattern = term.removeprefix("=").lower()
    named = [each for each in interfaces if fnmatch.fnmatchcase(each.name.lower(), pattern)]
    if not named and not term.startswith("="):
        named = [each for each in interfaces if each.name.lower().startswith(pattern)]
    return [(each.name, address) for each in named for address in each.addresses]
