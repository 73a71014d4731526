"""What `Context.stats` returns."""

from collections import Counter
from dataclasses import dataclass

from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.wire.channel import Channel


@dataclass(frozen=True, slots=True, kw_only=True)
class Traffic:
    """The bytes of payload that went over one transport, or to and from one peer.

    A message counts when it has ended.

    Attributes:
        bytes_sent: The bytes that this rank sent.
        bytes_received: The bytes that it received.
    """

    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True, slots=True, kw_only=True)
class CallStats(Traffic):
    """The totals of the calls of one method that have ended.

    Attributes:
        calls: How many calls there were.
        failures: How many of them failed.
        bytes_sent: The bytes of payload that they sent.
        bytes_received: The bytes of payload that they received.
    """

    calls: int
    failures: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats(CallStats):
    """One context's totals at one moment, as `Context.stats` returns them.

    Attributes:
        calls: How many calls were made, including those under way.
        failures: How many of them failed.
        bytes_sent: The bytes of payload that this rank sent.
        bytes_received: The bytes of payload that it received.
        collectives: A dict of `CallStats` by the name of the method, including "send" and "recv".
        peers: A dict of `Traffic` by rank, for the peers with which there has been any.
        transports: A dict of `Traffic` by the name of the transport.
        gpu_routes: For each peer, the bytes that went to it from this rank's GPUs, by their route: "staged",
            "mapped" or "gpudirect".
    """

    collectives: dict[str, CallStats]
    peers: dict[int, Traffic]
    transports: dict[str, Traffic]
    gpu_routes: dict[int, dict[str, int]]


def take_stats(comm: Communicator, gpu_routes: dict[Channel, Counter[str]]) -> Stats:
    collectives = {
        kind: CallStats(
            calls=tally.calls,
            failures=tally.failures,
            bytes_sent=tally.bytes_sent,
            bytes_received=tally.bytes_received,
        )
        for kind, tally in comm.tallies.items()
        if tally.calls
    }
    peers = {}
    sent, received = Counter[str](), Counter[str]()
    for channel, (bytes_sent, bytes_received) in comm.traffic().items():
        peers[comm.ranks[channel]] = Traffic(bytes_sent=bytes_sent, bytes_received=bytes_received)
        transport = comm.endpoint.transport_to(channel.member)
        sent[transport] += bytes_sent
        received[transport] += bytes_received
    return Stats(
        calls=sum(stats.calls for stats in collectives.values()) + len(comm.unretired_calls()),
        failures=sum(stats.failures for stats in collectives.values()),
        bytes_sent=sent.total(),
        bytes_received=received.total(),
        collectives=collectives,
        peers=dict(sorted(peers.items())),
        transports={name: Traffic(bytes_sent=sent[name], bytes_received=received[name]) for name in sent},
        gpu_routes={comm.ranks[channel]: dict(routes) for channel, routes in gpu_routes.items()},
    )
