"""The addresses that a listener publishes, and which of them another process should dial. No I/O."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, TypeAlias

from msgspec import Meta

from aiocoll_transports.net.interfaces import MAX_SPEED
from aiocoll_transports.net.record import Record
from aiocoll_transports.net.sockets import TcpAddress
from aiocoll_transports.protocol.wire.stripes import LANE_LIMIT

MAX_ADDRESSES = 2 * LANE_LIMIT


class PublishedAddress(Record, frozen=True):
    host: str
    port: Annotated[int, Meta(ge=1, le=65535)]
    inner: str
    """The address that is bound. Behind a NAT it is not `host`, and serves the same machine only."""
    subnet: str = ""
    lane: Annotated[int, Meta(ge=0, lt=LANE_LIMIT)] = 0
    """Addresses of one lane are alternatives. Traffic is striped over different lanes."""
    speed: Annotated[int, Meta(ge=0, le=MAX_SPEED)] = 0
    """In Mbit/s, or 0 if unknown."""

    @property
    def tcp(self) -> TcpAddress:
        return TcpAddress(self.host, self.port)

    def adjoins(self, other: "PublishedAddress") -> bool:
        return bool(self.subnet) and self.subnet == other.subnet


PublishedAddresses: TypeAlias = Annotated[
    tuple[PublishedAddress, ...], Meta(min_length=1, max_length=MAX_ADDRESSES)
]


class Path(NamedTuple):
    """One connection's way from this process to another."""

    target: TcpAddress
    source: str | None = None
    """The local address to dial from, where the routing table alone might put two lanes on one interface."""
    speed: int = 1


def best_address(
    own: Sequence[PublishedAddress], theirs: Sequence[PublishedAddress], same_machine: bool
) -> TcpAddress:
    """The first that is on one of our subnets, or else of one of our families, or else the first."""
    if same_machine:
        return TcpAddress(theirs[0].inner, theirs[0].port)
    return _best_pair(own, theirs)[1].tcp


def paths(
    own: Sequence[PublishedAddress], theirs: Sequence[PublishedAddress], same_machine: bool
) -> list[Path]:
    """One for each pair of lanes: those that share a subnet, or if none do, in the order given.

    The acceptor calls this with the dialler's arguments, and so agrees with it on the number and speeds.
    """
    ours, free = _lanes(own), _lanes(theirs)
    in_order = [_best_pair(near, far) for near, far in zip(ours, free, strict=False)]
    adjoining = []
    for lane in ours:
        for other in free:
            near, far = _best_pair(lane, other)
            if near.adjoins(far):
                adjoining.append((near, far))
                free.remove(other)
                break
    pairs = adjoining or [(near, far) for near, far in in_order if _is_ipv6(near) == _is_ipv6(far)]
    if len(pairs) < 2:
        return [Path(best_address(own, theirs, same_machine))]
    speeds = [min(near.speed, far.speed) for near, far in pairs]
    return [
        Path(far.tcp, near.inner, speed if all(speeds) else 1)
        for (near, far), speed in zip(pairs, speeds, strict=True)
    ]


def advice(reason: str) -> str:
    """For whoever cannot reach a listener on another host."""
    return (
        f"that address comes from {reason}. If the process is running, set interface= or advertise= on its "
        "host, or ports= if there is a firewall"
    )


def _lanes(addresses: Sequence[PublishedAddress]) -> list[list[PublishedAddress]]:
    lanes: dict[int, list[PublishedAddress]] = {}
    for address in addresses:
        lanes.setdefault(address.lane, []).append(address)
    return list(lanes.values())


def _best_pair(
    own: Sequence[PublishedAddress], theirs: Sequence[PublishedAddress]
) -> tuple[PublishedAddress, PublishedAddress]:
    return min(
        ((near, far) for far in theirs for near in own),
        key=lambda pair: (not pair[0].adjoins(pair[1]), _is_ipv6(pair[0]) != _is_ipv6(pair[1])),
    )


def _is_ipv6(address: PublishedAddress) -> bool:
    return ":" in address.inner
