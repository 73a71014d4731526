"""Links as Python holds them, and the base of those that are written in Python. `link.h` has the contract."""

import os

cimport cython
from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.string cimport memcpy, memset

from aiocoll_transports.engine.core cimport *

from aiocoll_transports.errors import TransportError


cdef extern from "links/deframer.h":
    ctypedef struct deframer_t:
        pass
    void deframer_feed(deframer_t* deframer, link_t* link, const char* bytes, size_t size)
    void deframer_clear(deframer_t* deframer)


cdef int check_header(const header_t* header) except -1:
    cdef const char* fault = header_fault(header)
    if fault != NULL:
        raise TransportError(fault.decode())
    return 0


cdef class Link:
    """It owns what the engine's link uses: its memory, its sockets, and the channel that it leads to."""

    @property
    def frame_size(self):
        return self.raw.frame_size

    @property
    def window(self):
        return self.raw.window

    @window.setter
    def window(self, size_t nbytes):
        self.raw.window = nbytes

    cdef int prepare(self, Reactor reactor, object channel) except -1:
        """Before the engine opens it."""
        if self.has_descriptors:
            reactor.use_descriptors()
        self.reactor, self.channel, self.raw.owner = reactor, channel, <void*>self
        reactor.gil_links += self.raw.needs_gil
        return 0

    def start(self):
        """Begin to watch for frames; the sink is there now."""

    cdef int check_started(self) except -1:
        if self.raw.sink == NULL:
            raise RuntimeError("a link can deliver frames only once its `start` has been called")
        return 0

    def close(self):
        """Stop at once, and give back every loan, now or later. The sink is not told."""
        if self.closed:
            return
        self.closed = True
        if self.reactor is None:
            link_stop(self.raw)
            return
        self.reactor.lock()
        link_stop(self.raw)
        self.reactor.unlock()
        self.reactor.gil_links -= self.raw.needs_gil
        if self.has_descriptors:
            self.reactor.drop_descriptors()

    def disown(self):
        """In a forked child: never touch what is the parent's."""
        self.closed = True

    cdef int stop_for(self, object reason) except -1:
        cdef ending_t ending
        if self.reactor is None or self.closed:
            self.close()
            return 0
        memset(&ending, 0, sizeof(ending))
        ending.cause = ENDED_BY_PYTHON
        if self.reason is None:
            self.reason = reason
        self.reactor.lock()
        link_end(self.raw, ending)
        return self.reactor.unlock()

    cpdef end(self, object reason):
        """`reason` says how the peer was lost, or is an exception.

        A TransportError is a fault in what the peer sent. For any other, the peer is not to blame.
        """
        self.stop_for(reason)
        if self.reactor is not None:
            self.reactor.catch_up()

    def drain(self):
        """Deliver what has arrived so far, before the peer is given up."""
        self.check_started()
        if not self.closed:
            self.reactor.lock()
            link_drain(self.raw)
            self.reactor.unlock()
            self.reactor.catch_up()


cdef object explain(ending_t ending):
    """How the peer was lost, or the exception with which this process broke the link."""
    if ending.cause == PEER_GONE:
        return ending.text.decode()
    if ending.cause == PEER_UNREACHABLE:
        return f"its host stopped answering ({os.strerror(ending.error)})"
    if ending.cause == SOCKET_FAILED:
        return (<Link>ending.link.owner).reason or os.strerror(ending.error)
    if ending.cause == OUT_OF_MEMORY:
        return OSError(ending.error, os.strerror(ending.error)) if ending.error else MemoryError()
    reason = (
        TransportError(ending.text.decode())
        if ending.cause == PEER_AT_FAULT
        else (<Link>ending.link.owner).reason
    )
    return f"it broke the protocol by sending {reason}" if isinstance(reason, TransportError) else reason


@cython.final
cdef class Loan:
    """Stands for a transfer whose memory a link has borrowed, perhaps several times."""


cdef class HostedLink(Link):
    """A link that is written in Python or Cython. It works only while its loop turns.

    The engine calls `has_room`, `can_send`, `write`, `expose`, `recall`, `pump`, `arm` and `flushed` under
    its lock. If one of them raises, the link ends.
    """

    def __cinit__(self):
        self.raw, self.loans = &self.storage, {}
        self.raw.ops, self.raw.window, self.raw.needs_gil = &HOSTED, WINDOW, True

    cdef int has_room(self, size_t nbytes, bint urgent) except -1:
        raise NotImplementedError

    cdef int can_send(self, const header_t* head, const transfer_t* send) except -1:
        """`has_room` for the next frame of a message."""
        return self.has_room(head_length(head) + head.length, False)

    cdef int write(self, const header_t* head, const char* payload, object loan) except -1:
        raise NotImplementedError

    cdef uint32_t expose(self, uint32_t message, char* memory, size_t nbytes, object loan) except? 0:
        return 0

    def recall(self, loan):
        pass

    cdef int pump(self) except -1:
        """Move some bytes. Returns whether any moved."""
        return False

    cdef int arm(self) except -1:
        return True

    def flushed(self):
        return True

    # For subclasses to call. Those that deliver need the lock, which `pump` has.

    cdef int attend(self) except -1:
        self.reactor.lock()
        engine_attend(self.raw.engine, self.raw)
        return self.reactor.unlock()

    cdef int signal(self) except -1:
        """From a descriptor's callback: be polled without losing a turn of the loop."""
        self.reactor.lock()
        engine_attend(self.raw.engine, self.raw)
        self.reactor.release()
        return self.reactor.signal()

    cdef int begin(self, const header_t* header, const char* envelope) except -1:
        """Returns whether the link goes on."""
        return self.raw.sink.ops.begin(self.raw.sink, header, envelope)

    cdef int absorb(self, const char* payload, size_t nbytes) except -1:
        self.raw.sink.ops.absorb(self.raw.sink, payload, nbytes)
        return 0

    cdef int finish(self) except -1:
        self.raw.sink.ops.finish(self.raw.sink)
        return 0

    cdef int hand_over(self, const header_t* header, const char* envelope, const char* payload) except -1:
        link_hand_over(self.raw, header, envelope, payload)
        return 0

    cdef bint has_work_due(self) noexcept:
        return engine_has_work_due(self.raw.engine)

    cpdef resume(self):
        """There is room to write again."""
        if self.raw.sink != NULL and not self.closed:
            self.reactor.lock()
            self.raw.sink.ops.resume(self.raw.sink)
            self.reactor.unlock()

    cpdef give_back(self, object loan, bint sent=True):
        cdef transfer_t* transfer = self.take_back(loan)
        self.reactor.lock()
        self.raw.sink.ops.returned(self.raw.sink, transfer, sent)
        self.reactor.unlock()

    cdef object lend(self, transfer_t* transfer):
        if transfer == NULL:
            return None
        cdef Loan loan = self.loans.get(<size_t>transfer)
        if loan is None:
            loan = self.loans[<size_t>transfer] = Loan()
            loan.transfer = transfer
        loan.count += 1
        return loan

    cdef transfer_t* take_back(self, object lent) except NULL:
        cdef Loan loan = <Loan?>lent
        if not loan.count:
            raise RuntimeError("a loan can be given back only as often as it was borrowed")
        loan.count -= 1
        if not loan.count:
            del self.loans[<size_t>loan.transfer]
        return loan.transfer


cdef cbool call_has_room(link_t* raw, size_t size, cbool urgent) noexcept:
    try:
        return not raw.has_ended and (<HostedLink>raw.owner).has_room(size, urgent)
    except BaseException as error:
        return (<Link>raw.owner).stop_for(error)


cdef cbool call_fit(link_t* raw, header_t* head, const transfer_t* send) noexcept:
    try:
        return not raw.has_ended and (<HostedLink>raw.owner).can_send(head, send)
    except BaseException as error:
        return (<Link>raw.owner).stop_for(error)


cdef cbool call_write(link_t* raw, const header_t* head, const char* payload, transfer_t* transfer) noexcept:
    cdef HostedLink link = <HostedLink>raw.owner
    cdef bint borrowed = False
    loan = None
    try:
        loan = link.lend(transfer)
        borrowed = link.write(head, payload, loan)
    except BaseException as error:  # nobody knows how much of the frame went out
        link.stop_for(error)
    if loan is not None and not borrowed:
        link.take_back(loan)
    return borrowed and loan is not None


cdef uint32_t call_expose(
    link_t* raw, uint32_t message, char* memory, size_t size, transfer_t* transfer
) noexcept:
    cdef HostedLink link = <HostedLink>raw.owner
    cdef uint32_t place = 0
    loan = None
    try:
        loan = link.lend(transfer)
        place = link.expose(message, memory, size, loan)
    except BaseException as error:
        link.stop_for(error)
    if loan is not None and not place:
        link.take_back(loan)
    return place


cdef void call_recall(link_t* raw, transfer_t* transfer) noexcept:
    cdef HostedLink link = <HostedLink>raw.owner
    try:
        if <size_t>transfer in link.loans:
            link.recall(link.loans[<size_t>transfer])
    except BaseException as error:
        link.stop_for(error)


cdef cbool call_poll(link_t* raw) noexcept:
    try:
        return (<HostedLink>raw.owner).pump()
    except BaseException as error:
        (<Link>raw.owner).stop_for(error)
        return True


cdef cbool call_arm(link_t* raw) noexcept:
    try:
        return (<HostedLink>raw.owner).arm()
    except BaseException as error:
        return (<Link>raw.owner).stop_for(error)


cdef cbool call_flushed(link_t* raw) noexcept:
    return bool((<object>raw.owner).flushed())


cdef void close_with_gil(link_t* raw) noexcept:
    (<object>raw.owner).close()


cdef void call_stop(link_t* raw) noexcept nogil:
    # Otherwise it is closed when Python hears of its end.
    if raw.engine != NULL and raw.engine.has_gil:
        with gil:
            close_with_gil(raw)


cdef link_ops HOSTED
HOSTED.has_room, HOSTED.fit, HOSTED.write = call_has_room, call_fit, call_write
HOSTED.expose, HOSTED.recall = call_expose, call_recall
HOSTED.poll, HOSTED.arm, HOSTED.flushed, HOSTED.stop = call_poll, call_arm, call_flushed, call_stop


cdef class FrameLink(HostedLink):
    """The base of links written in Python, which deal in whole frames.

    Their frames come from the loop's callbacks, which spinning would only delay.
    """

    cdef deframer_t deframer

    def __init__(self, str transport, size_t frame_size):
        if not 0 < frame_size <= MAX_PAYLOAD or frame_size % PAYLOAD_UNIT:
            raise ValueError(f"frame_size must be a multiple of {PAYLOAD_UNIT} up to {MAX_PAYLOAD}")
        self.transport = transport
        self.raw.frame_size = frame_size

    def __dealloc__(self):
        deframer_clear(&self.deframer)

    def writable(self):
        """Whether `transmit` may be called. After a no, call `resume` when it may again."""
        return True

    def transmit(self, head, payload, loan):
        """Send `head` and `payload` as one frame. Return true to keep `payload` until `give_back`."""
        raise NotImplementedError

    def deliver(self, bytes frame not None):
        """Hand one frame from the peer to the protocol."""
        cdef header_t header
        cdef const char* envelope = <const char*>frame + sizeof(header_t)
        if self.closed:
            return
        self.check_started()
        try:
            if <size_t>len(frame) < sizeof(header_t):
                raise TransportError("a frame shorter than a header")
            memcpy(&header, <const char*>frame, sizeof(header_t))
            check_header(&header)
            if <size_t>len(frame) != head_length(&header) + header.length:
                raise TransportError("a frame of another length than its header gives")
        except TransportError as error:
            return self.end(error)
        self.reactor.lock()
        link_hand_over(self.raw, &header, envelope, envelope + header.envelope_length)
        self.reactor.unlock()
        self.reactor.catch_up()

    def feed(self, bytes data not None):
        """As `deliver`, for any piece of a stream of frames."""
        self.check_started()
        self.reactor.lock()
        deframer_feed(&self.deframer, self.raw, data, len(data))
        self.reactor.unlock()
        self.reactor.catch_up()

    cdef int has_room(self, size_t nbytes, bint urgent) except -1:
        return bool(self.writable())

    cdef int write(self, const header_t* head, const char* payload, object loan) except -1:
        view = PyMemoryView_FromMemory(
            <char*>payload if head.length else <char*>head, head.length, PyBUF_READ
        )
        return bool(self.transmit((<const char*>head)[:head_length(head)], view, loan))
