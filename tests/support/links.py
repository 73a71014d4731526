"""Every kind of link, and a harness that runs a test on each. To test a new link, add it to `LINKS`."""

import asyncio
import atexit
import contextlib
import functools
import inspect
import shutil
import socket
import tempfile
from collections import deque
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from aiocoll import local_group
from aiocoll._buffers import shared
from aiocoll._connect import closing_all, link_locally, local_settings
from aiocoll_transports.inproc.connector import Hub
from aiocoll_transports.protocol.matching.ledger import MESSAGE
from aiocoll_transports.protocol.wire.link import FrameLink
from aiocoll_transports.protocol.wire.stripes import StripedLink
from aiocoll_transports.rdma.memory import registrations
from aiocoll_transports.tcp.link import TcpLink
from support.net import interface, make_tls, on_both_loops, until, with_interfaces
from support.rdma import ON_VERBS, PATIENCE, two_adapters

KiB, MiB = 1 << 10, 1 << 20
WINDOW, MAX_EAGER, RING_CAPACITY = 4 * MiB, MiB, MiB
POISON = 255
_empty = np.empty


class LateLink(FrameLink):
    """Like an adapter, it queues a few frames, reads each payload turns later, and ignores `recall`."""

    DEPTH = 4

    def __init__(self):
        super().__init__("late", 16 * KiB)
        self.queue = deque()
        self.peer = None

    @classmethod
    def pair(cls, *_members):
        near, far = cls(), cls()
        near.peer, far.peer = far, near
        return near, far

    def writable(self):
        return len(self.queue) < self.DEPTH

    def transmit(self, head, payload, loan):
        if not self.queue:
            self.reactor.loop.call_soon(self._complete_one)
        self.queue.append((head, bytes(payload) if loan is None else payload, loan))
        return loan is not None

    def flushed(self):
        return not self.queue

    def close(self):
        if not self.closed:
            super().close()
            self.reactor.loop.call_soon(self.peer.end, "its link was cut")

    def _complete_one(self):
        head, payload, loan = self.queue.popleft()
        if self.queue:
            self.reactor.loop.call_soon(self._complete_one)
        if not self.closed:
            self.peer.deliver(head + payload)
        if loan is not None:
            self.give_back(loan, not self.closed)
        self.resume()


@contextlib.asynccontextmanager
async def linked_by(pair, **options):
    contexts = await link_locally(Hub(pair=pair), ["here"] * 2, local_settings(2, options))
    async with closing_all(contexts):
        yield contexts


@functools.cache
def _certificates():
    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory)
    return make_tls(Path(directory))


def _tls(**options):
    return local_group(2, transport="tcp", tls=_certificates(), **options)


@contextlib.asynccontextmanager
async def _tiny_buffers(**options):
    """The kernel takes only a part of any large frame."""
    make_socket = socket.socket.__init__

    def cramped(sock, *args, **kwargs):
        make_socket(sock, *args, **kwargs)
        if sock.family == socket.AF_INET:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 * KiB)
            # Were there room for only one segment, each would wait for a delayed acknowledgement.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1001)

    with mock.patch.object(socket.socket, "__init__", cramped):
        async with local_group(2, transport="tcp", **options) as contexts:
            yield contexts


@contextlib.asynccontextmanager
async def _striped(**options):
    with with_interfaces(*(interface(f"lane{n}", f"127.0.{n}.1/24", speed=n * 1000) for n in (1, 2, 3))):
        async with local_group(2, transport="tcp", interface="lane", **options) as contexts:
            assert stripes_of(contexts[0]) == 3
            yield contexts


@contextlib.asynccontextmanager
async def _streams(**options):
    async with local_group(2, transport="tcp", tcp_streams=3, **options) as contexts:
        await until(lambda: [stripes_of(ctx) for ctx in contexts] == [3, 3])
        yield contexts


@contextlib.asynccontextmanager
async def _lending(**options):
    """Every `pattern` lies in memory that the peer reads in place."""
    async with local_group(2, transport="shm", **options) as contexts:
        with mock.patch(f"{__name__}._empty", functools.partial(shared.empty, like=None)):
            yield contexts


def tcp_pair(data_sockets=None):
    """Two linked ends. Their data sockets are added to the list, if one is given."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        pairs = [(socket.create_connection(server.getsockname()), server.accept()[0]) for _ in range(2)]
    for sock in pairs[0]:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if data_sockets is not None:
        data_sockets += pairs[0]
    return [TcpLink(data, side) for data, side in zip(*pairs, strict=True)]


def _mixed_stripes(*_members):
    """Lanes that hold their frames and lanes that cannot, of unequal speeds."""
    ends = zip(LateLink.pair(), tcp_pair(), LateLink.pair(), strict=True)
    return [StripedLink(links, [1, 3, 2]) for links in ends]


# Each takes the options of `connect`, and is an async context manager that yields two linked contexts.
LINKS = {
    "tcp": functools.partial(local_group, 2, transport="tcp"),
    "tls": _tls,
    "tiny": _tiny_buffers,
    "shm": functools.partial(local_group, 2, transport="shm"),
    "lending": _lending,
    "inproc": functools.partial(local_group, 2, transport="inproc"),
    "late": functools.partial(linked_by, LateLink.pair),
    "striped": _striped,
    "streams": _streams,
    "mixed_stripes": functools.partial(linked_by, _mixed_stripes),
}
if ON_VERBS:
    LINKS["rdma"] = functools.partial(local_group, 2, transport="rdma")
    LINKS["rdma_striped"] = lambda **options: LINKS["rdma"](rdma_device=two_adapters(), **options)


def on_every_link(test):
    """Runs `test(a, b, ...)` on each link and loop. Afterwards the books must balance and nothing be left."""

    async def run(link, **arguments):
        before = mappings()
        async with asyncio.timeout(PATIENCE if ON_VERBS else 30), LINKS[link]() as (a, b):
            await test(a, b, **arguments)
            if not channel_of(a).closed and not channel_of(b).closed:
                await check_books(a, b)
        assert mappings() == before

    first = inspect.Parameter("link", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = inspect.Signature([first, *list(inspect.signature(test).parameters.values())[2:]])
    run.__name__ = test.__name__
    return pytest.mark.parametrize("link", LINKS)(on_both_loops(run))


def mappings():
    """Those of links. A process's own heap lasts as long as its buffers do."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return registrations() + sum(
        "memfd:aiocoll" in line and ("aiocoll-heap" not in line or " r--s " in line) for line in lines
    )


def channel_of(ctx):
    """The channel to the other of two ranks."""
    return ctx._comm.channels[1 - ctx.rank]


def stripes_of(ctx):
    """The data connections of its TCP link."""
    return len(channel_of(ctx).link.connection.links)


def streams_to(ctx, peer):
    """The data sockets of the link, which no public call shows."""
    flows = ctx._member.meeting.connector._flows.get(ctx._comm.channels[peer].member)
    return [stream.data for stream in flows._streams] if flows else []


def mailboxes(ctx):
    """The tags for which a `send` or `recv` is under way, or a message is held."""
    return [tag for tag in ctx._comm.lanes() if tag.startswith(MESSAGE)]


async def settle(a, b):
    """Wait until each side has read all that the other could send."""
    for ctx in a, b, a:
        while not channel_of(ctx).flushed():
            await ctx._comm.endpoint.ping([channel_of(ctx)])
            await asyncio.sleep(0)
        await ctx._comm.endpoint.ping([channel_of(ctx)])


async def check_books(a, b):
    await settle(a, b)
    for near, far in (a, b), (b, a):
        assert channel_of(near).credit + channel_of(far).owed == WINDOW
        assert (channel_of(near).expected, channel_of(near).unmatched) == (0, 0)
        assert not mailboxes(near)


def go_turn_by_turn(*contexts):
    """From now on, bytes move only by a single round in each turn of the loop."""
    for ctx in contexts:
        ctx._comm.reactor.slice_ns = 0
        ctx._comm.reactor.wish_for_thread(ctx._comm.endpoint, False)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@functools.cache
def _noise():
    return np.random.default_rng(0).integers(1, POISON, WINDOW + MiB, np.uint8)


def pattern(nbytes, seed=0):
    """Bytes that differ by place and seed, and are neither zero nor `POISON`."""
    noise = _noise()[seed : seed + nbytes]
    data = _empty(len(noise), np.uint8)
    data[:] = noise
    return data


def lengthy(ctx):
    """More than the link can have under way at once. An adapter runs ahead by two stretches of 4 MiB."""
    return np.tile(pattern(4 * MiB), 5 if channel_of(ctx).link.transport == "rdma" else 1)


async def check_delivery(sender, receiver, nbytes, *, recv_first=True):
    data, landing = pattern(nbytes, nbytes % 1000), np.zeros(nbytes + 2, np.uint8)
    if recv_first:
        calls = [receiver.recv(landing[1:-1], sender.rank), sender.send(data, receiver.rank)]
    else:
        calls = [sender.send(data, receiver.rank)]
        await settle(sender, receiver)
        calls.append(receiver.recv(landing[1:-1], sender.rank))
    await asyncio.gather(*calls)
    assert np.array_equal(landing[1:-1], data), nbytes
    assert landing[0] == landing[-1] == 0
