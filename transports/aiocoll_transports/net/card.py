"""A member's card: who it is, where it runs, and how to reach it."""

import os
import secrets
import socket
from collections.abc import Collection
from typing import Annotated

from msgspec import Meta

from aiocoll_transports.net.addresses import Path, PublishedAddresses, paths
from aiocoll_transports.net.processors import Processors
from aiocoll_transports.net.record import Id, Record
from aiocoll_transports.net.sockets import TcpAddress, UnixAddress

# Process ids repeat between containers that share a network, so they alone do not tell processes apart.
_INTERPRETER = secrets.token_hex(8)


class Card(Record, frozen=True):
    id: Id
    """Random, 63 bits, and permanent: a member keeps it whatever its rank becomes."""
    host: str
    """Equal for members that count as sharing a host: `machine`, unless the `host` setting overrides it."""
    machine: str
    """Equal for processes that share a running kernel and a network namespace."""
    process: str
    addresses: PublishedAddresses
    transport: Annotated[str, Meta(pattern=r"^(auto|tcp|shm|rdma)$")]
    processors: Processors
    reason: str = "the route to the store"
    """Where the member got its addresses from, to tell whoever cannot reach them."""
    rdma: bool = False
    """Whether it has an RDMA port to use."""

    @property
    def address(self) -> str:
        return self.tcp.host

    @property
    def tcp(self) -> TcpAddress:
        return self.addresses[0].tcp

    @property
    def unix(self) -> UnixAddress:
        return UnixAddress(f"aiocoll-{self.id:016x}")

    def paths_to(self, other: "Card") -> list[Path]:
        return paths(self.addresses, other.addresses, self.machine == other.machine)

    def paths_back_to(self, dialler: "Card") -> list[Path]:
        """The dialler's paths to this member, in its order and with its speeds, but from this end."""
        ours = self.paths_to(dialler)
        by_source = {path.source: path for path in ours}
        inner = {address.tcp: address.inner for address in self.addresses}
        return [
            by_source.get(inner.get(path.target), ours[0])._replace(speed=path.speed)
            for path in dialler.paths_to(self)
        ]

    def shares_host(self, other: "Card") -> bool:
        return self.host == other.host and self.machine == other.machine

    def shares_kernel(self, other: "Card") -> bool:
        return self.machine.partition("/")[0] == other.machine.partition("/")[0]


def this_machine() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
            return f"{boot.read().strip()}/{os.stat('/proc/thread-self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()  # Without /proc. If it misleads, `auto` still falls back to TCP.


def meet_over_rdma(cards: Collection[Card]) -> bool:
    """Whether RDMA is what joins these members."""
    apart = len({(card.host, card.machine) for card in cards}) > 1
    return all(card.rdma for card in cards) and (apart or any(card.transport == "rdma" for card in cards))


def this_process() -> str:
    return f"{os.getpid()}-{_INTERPRETER}"
