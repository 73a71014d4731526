"""What the Python of this package needs of the compiled core."""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from aiocoll._engine.group cimport Devices, Group, spawn
from aiocoll_transports.devices.kernels cimport Kernel, kernel_at
from aiocoll_transports.devices.span cimport Reducer, Span
from aiocoll_transports.engine.core cimport STEP_SEND, TAG_OF_MESSAGE, step_t
from aiocoll_transports.engine.reactor cimport Reactor, Source, Waitable
from aiocoll_transports.protocol.matching.call cimport Call, Claim
from aiocoll_transports.protocol.wire.channel cimport Channel

import numpy as np

from aiocoll_transports.devices.span import array_at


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
            self.call.let_go()


@cython.final
cdef class Bridge:
    """Posts a group's work straight to the engine, where the group would hand it to the GPU's side."""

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
    def call(self):
        return self.group.call

    @property
    def strand(self):
        return self.group.call.strand

    @property
    def is_collective(self):
        return self.group.is_collective

    @property
    def kernel(self):
        return None if self.group.reducer is None else self.group.reducer.kernel

    def channel(self, peer):
        return self.group.channel(peer)

    def order(self, peer):
        """What identifies the messages among which one sent now must keep its place."""
        cdef Call call = self.group.call
        return self.group.channel(peer), call.tag if call.tag[0] == TAG_OF_MESSAGE else call, call.strand

    def latch(self, *, bint holds):
        """With `holds`, the call cannot end before it is opened, even if it fails."""
        cdef Latch latch = Latch()
        latch.call, latch.holds = self.group.call, holds and self.group.call.raw != NULL
        if latch.holds:
            latch.call.hold()
        return latch

    def spawn(self, coroutine, number=None):
        """Start `coroutine` beside the caller.

        Its messages are those of this strand, or of strand `number`.
        """
        return self.group.checked(
            spawn(self.group.call, coroutine, self.strand if number is None else number)
        )

    def start(self, coroutine):
        """As `spawn`, from outside the call's coroutines."""
        spawn(self.group.call, coroutine, 0)

    def beside(self, Call side not None):
        """The same group in a side call."""
        cdef Group group = self.group.derive()
        group.call = side
        return group

    def with_chunk_size(self, Py_ssize_t nbytes):
        cdef Group group = self.group.derive()
        group.chunk_size = nbytes
        return group

    def send(self, peer, Span src not None):
        """Send host memory, ahead of whatever is deferred."""
        return self.group.post_send(peer, src)

    def send_indirect(self, peer, Span descriptor=None, size_t nbytes=0):
        """Send a `descriptor` of where the bytes lie, or offer so many bytes that can only be pulled."""
        cdef step_t step
        memset(&step, 0, sizeof(step))
        step.kind, step.is_indirect = STEP_SEND, True
        step.to, step.src_size = self.group.channel(peer).raw(), nbytes
        if descriptor is not None:
            step.src, step.src_size = descriptor.data, descriptor.nbytes
        return self.group.post(&step, descriptor, None, None)

    def account(self, peer, int64_t sent=0, int64_t received=0):
        """Correct the context's totals, where the payload is not what the link has carried."""
        self.group.call.count(self.group.channels[peer], sent, received)


def group_around(Call call not None, Channel channel not None, Devices devices not None):
    """A group for a call that has none at hand, as one that runs as a schedule. Its rank 0 is the peer."""
    cdef Group group = Group.__new__(Group)
    group.call, group.devices, group.channels, group.size = call, devices, [channel], 1
    group.is_collective = call.tag[0] != TAG_OF_MESSAGE
    return group


def pieces_of(Claim claim not None):
    """The scattered memory of a claimed receive, or None if it lies in one place."""
    return None if claim.receive.pieces == NULL else claim.call.receipt_memory


def unpack_claim(Claim claim not None, Devices devices not None):
    """For a claimed receive into host memory: a group around it, its array, and the array to combine with."""
    cdef Group group = group_around(claim.call, claim.channel, devices)
    cdef Kernel kernel = None if claim.receive.kernel == NULL else kernel_at(claim.receive.kernel)
    dtype = np.dtype(np.uint8) if kernel is None else kernel.dtype
    shape = (claim.receive.size // dtype.itemsize,)
    if claim.receive.pieces != NULL:
        return group, np.empty(shape, dtype), None
    dst = array_at(np.ndarray, <size_t>claim.receive.data, dtype, shape, None, claim.call)
    if kernel is None:
        return group, dst, None
    group.rank, group.reducer = claim.receive.incoming_first, Reducer(kernel)
    return group, dst, array_at(np.ndarray, <size_t>claim.receive.operand, dtype, shape, None, claim.call)


cdef class Poller(Source):
    """Has the reactor call `check()` while it is awake, and `sleep()` before it sleeps, as long as `busy`."""

    cdef public bint busy

    def __init__(self, Reactor reactor not None):
        self.reactor = reactor

    def attend(self):
        self.busy = True
        self.reactor.attend(self)

    def signal(self):
        self.reactor.attend(self)

    cdef int poll(self) except -1:
        return self.busy and self.check()

    cdef bint expecting(self) noexcept:
        return self.busy

    cdef int arm(self) except -1:
        if self.busy:
            self.sleep()
        return True
