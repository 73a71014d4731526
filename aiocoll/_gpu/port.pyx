"""What the Python of this package needs of the compiled core."""

cimport cython
from libc.stdint cimport int64_t

from aiocoll._engine.group cimport Devices, Group, Strand
from aiocoll_transports.devices.span cimport Reducer, Span
from aiocoll_transports.protocol.wire.channel cimport Channel, Transfer
from aiocoll_transports.protocol.matching.call cimport Call, Receive
from aiocoll_transports.reactor cimport Reactor, Source, Waitable


@cython.final
cdef class Latch(Waitable):
    """Done once it has been opened, and the latch that it comes `after` is done."""

    cdef Call call
    cdef bint holds

    def __init__(self, Latch after=None):
        self.pending = 1
        if after is not None:
            self.adopt(after)

    @property
    def is_needless(self):
        """Whether its call has failed, and does not wait for it."""
        return not self.holds and self.call.failed

    def open(self):
        self.settle()
        if self.holds:
            self.call.settle()


@cython.final
cdef class Port:
    """A group without its way round by the GPU."""

    cdef readonly Group group

    def __init__(self, Group group not None):
        self.group = group
        if group.forks is None:
            group.forks = {}

    @property
    def shared(self):
        """A dict that lives as long as the call. Its int keys are taken."""
        return self.group.forks

    @property
    def strand(self):
        return self.group.call.strand

    @property
    def is_collective(self):
        cdef Call call = self.group.call.principal or self.group.call
        return call.mailbox is not None

    @property
    def kernel(self):
        return None if self.group.reducer is None else self.group.reducer.kernel

    def channel(self, peer):
        return self.group.channel(peer)

    def order(self, peer):
        """What identifies the messages among which one sent now must keep its place."""
        cdef Call call = self.group.call
        return self.group.channel(peer), call.tag if call.mailbox is None else call, call.strand

    def latch(self, *, bint holds):
        """With `holds`, the call cannot end before it is opened, even if it fails."""
        cdef Latch latch = Latch()
        latch.call, latch.holds = self.group.call, holds
        latch.call.pending += holds
        return latch

    def spawn(self, coroutine, number=None):
        """Start `coroutine` beside the caller. Its messages are those of this strand, or of strand `number`."""
        cdef Call call = self.group.call
        cdef Strand strand = Strand.__new__(Strand)
        cdef Waitable joined = Waitable.__new__(Waitable)
        joined.pending = 1
        strand.reactor, strand.call, strand.joined = call.roster.reactor, call, joined
        strand.number, strand.coroutine = call.strand if number is None else number, coroutine
        call.activities += 1
        strand.run()
        return self.group.checked(joined)

    def send(self, peer, Span src not None):
        """Send host memory, ahead of whatever is deferred."""
        return self.group.post_send(peer, src)

    def account(self, peer, int64_t sent=0, int64_t received=0):
        """Correct the context's totals, where the payload is not what the link has carried."""
        self.group.call.count(self.group.channels[peer], <size_t>sent, <size_t>received)


def group_around(Transfer transfer not None, Devices devices not None):
    """A group for the call of a transfer that has none at hand. Its rank 0 is the peer."""
    cdef Group group = Group.__new__(Group)
    group.call, group.devices, group.channels, group.size = <Call>transfer.party, devices, [transfer.channel], 1
    return group


def span_of(Transfer transfer not None):
    return transfer.span


def detour(Receive receive not None, Devices devices not None, Span ticket not None, finish):
    """Give a receive for `ticket` that takes the place of one into host memory.

    The latter ends with `finish(port, arrived, dst, combine)`. To that port the sender is rank 0.
    """
    cdef Call call = <Call>receive.party
    if call.mailbox is None:
        return receive
    cdef Group group = group_around(receive, devices)
    cdef Receive stand_in = call.receive(receive.channel, ticket)
    group.rank = receive.incoming_first
    if receive.kernel is not None:
        group.reducer = Reducer(receive.kernel)
    call.begin(stand_in)
    (<Channel>receive.channel).expect()
    port = Port(group)
    receive.adopt(port.spawn(finish(port, stand_in, receive.span, receive.operand)))
    call.transferred(receive, 0, 0)
    return stand_in


cdef class Poller(Source):
    """Has the reactor call `check()` while it is awake, and `sleep()` before it sleeps, as long as `busy`."""

    cdef public bint busy

    def __init__(self, Reactor reactor not None):
        self.reactor = reactor

    def attend(self):
        self.busy = True
        self.reactor.attend(self)

    def signal(self):
        self.reactor.signal(self)

    cdef int poll(self) except -1:
        return self.busy and self.check()

    cdef bint expecting(self) noexcept:
        return self.busy

    cdef int arm(self) except -1:
        if self.busy:
            self.sleep()
        return True
