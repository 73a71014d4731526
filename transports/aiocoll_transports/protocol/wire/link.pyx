"""What a link is: a reliable, ordered carrier of frames between two processes, and no more.

A link takes a frame whenever it has room. It may *borrow* the payload, and then gives the loan back
once it has let go of the memory and the bytes would arrive even if this process blocked. It hands
incoming frames to its sink, and tells the sink once, after the last of them, that it has ended.

A link that sets `stretch` can have the peer write straight into this process's memory. Offered
messages are then granted so many bytes at a time, each stretch is `expose`d first, and its frames
may have up to `placed_frame_size` bytes. The receive is a loan like any other: the link gives it
back once the peer can write to it no more, and its call does not end until then.
"""

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.string cimport memcpy

from aiocoll_transports.protocol.wire.frames cimport MAX_PAYLOAD, PAYLOAD_UNIT, WINDOW, envelope_length, header_fault

from aiocoll_transports.errors import TransportError


cdef int check_header(const Header* header) except -1:
    cdef const char* fault = header_fault(header)
    if fault != NULL:
        raise TransportError(fault.decode())
    return 0


cdef class Sink(Job):
    """The protocol's side of a link. The link schedules it when there is room to write again.

    For each frame the link calls `begin`, passes the payload, and calls `finish`. While `landing`
    gives an address the payload may come in any pieces; otherwise all that is left of it must come
    in one `absorb`. A TransportError from any of these means that the peer broke the protocol.
    """

    cdef int begin(self, const Header* header, const char* envelope) except -1:
        raise NotImplementedError

    cdef char* landing(self) noexcept:
        """Where the next payload bytes may be put directly. Valid until the link returns."""
        return NULL

    cdef int landed(self, size_t nbytes) except -1:
        raise NotImplementedError

    cdef int absorb(self, const char* payload, size_t nbytes) except -1:
        raise NotImplementedError

    cdef int finish(self) except -1:
        raise NotImplementedError

    cdef int returned(self, object loan, bint sent) except -1:
        raise NotImplementedError

    cdef int ended(self, str reason) except -1:
        raise NotImplementedError

    cdef int failed(self, object error) except -1:
        """As `ended`, but by a fault of this process, for which the peer is not to blame."""
        raise NotImplementedError


cdef class Link(Source):
    def __cinit__(self):
        self.window = WINDOW

    cdef int open(self, Sink sink) except -1:
        self.sink = sink
        self.reactor = sink.reactor
        self.start()
        return self.reactor.attend(self)

    def start(self):
        """Begin to watch for frames; the sink is there now."""

    cdef int check_started(self) except -1:
        if self.sink is None:
            raise RuntimeError("a link can deliver frames only once its `start` has been called")
        return 0

    cdef int has_room(self, size_t nbytes, bint urgent) except -1:
        """Whether a frame of `nbytes` in all can be written. Urgent frames may use a reserve."""
        raise NotImplementedError

    cdef int write(self, const Header* head, const char* payload, object loan) except -1:
        """Send a frame; its envelope follows the header in memory. Returns whether it was borrowed.

        With no `loan` the payload must not be borrowed.
        """
        raise NotImplementedError

    cdef uint32_t expose(self, uint32_t message, char* memory, size_t nbytes, object loan) except? 0:
        """Prepare for the next `nbytes` of `message`, whose GRANT is written next. They belong at `memory`.

        Returns a number for the place, and has then borrowed `loan`; or 0. Bytes that are to be reduced
        come with neither `memory` nor `loan`. Frames that the peer has placed are handed over as usual.
        """
        return 0

    cpdef recall(self, object loan):
        """Give `loan` back as soon as can be. The frames that were begun must still go out whole."""

    cdef int pump(self) except -1:
        """Move some bytes. Returns whether any moved."""
        return False

    def hold(self, bint held):
        """While `held`, begin no more frames if they can wait where they are. Saves a striped link a copy.

        It may be called from within the sink's `finish`, and must not deliver anything itself.
        """

    def flushed(self):
        """Whether all that was written would arrive even if the link were closed now."""
        return True

    def close(self):
        """Stop at once, and give back every loan, now or later. The sink is not told."""
        self.closed = True

    def disown(self):
        """In a forked child: never touch what is the parent's."""
        self.closed = True

    cpdef end(self, str reason):
        if not self.closed:
            try:
                if self.sink is not None:
                    self.sink.ended(reason)
            finally:
                self.close()

    cdef int fail(self, object error) except -1:
        if not self.closed:
            try:
                self.sink.failed(error)
            finally:
                self.close()
        return 0

    def drain(self):
        """Deliver what has arrived so far, before the peer is given up."""
        cdef int rounds = 0
        self.check_started()
        while rounds < 100_000 and self.poll():
            rounds += 1

    cdef int poll(self) except -1:
        if self.closed:
            return False
        try:
            return self.pump()
        except BaseException as error:
            self.broke(error)
            return True

    cdef bint expecting(self) noexcept:
        return self.sink.expected > 0 and not self.closed

    cdef int hand_over(self, const Header* header, const char* envelope, const char* payload) except -1:
        self.sink.begin(header, envelope)
        if self.closed:
            return 0  # the payload may have gone with the link
        self.sink.absorb(payload, header.length)
        return self.sink.finish()

    cdef int broke(self, object error) except -1:
        """An error in mid-frame leaves the stream unreadable, whoever caused it."""
        if isinstance(error, TransportError):
            self.end(f"it broke the protocol by sending {error}")
            return 0
        self.fail(error)
        raise error


cdef class FrameLink(Link):
    """The base of links written in Python, which deal in whole frames."""

    def __init__(self, str transport, size_t frame_size):
        if not 0 < frame_size <= MAX_PAYLOAD or frame_size % PAYLOAD_UNIT:
            raise ValueError(f"frame_size must be a multiple of {PAYLOAD_UNIT} up to {MAX_PAYLOAD}")
        self.transport = transport
        self.frame_size = frame_size

    def writable(self):
        """Whether `transmit` may be called. After a no, call `resume` when it may again."""
        return True

    def transmit(self, head, payload, loan):
        """Send `head` and `payload` as one frame. Return true to keep `payload` until `give_back`."""
        raise NotImplementedError

    def resume(self):
        if self.sink is not None:
            self.sink.schedule()

    def give_back(self, loan, bint sent=True):
        self.sink.returned(loan, sent)

    def deliver(self, bytes frame not None):
        """Hand one frame from the peer to the protocol."""
        cdef Header header
        cdef const char* envelope = <const char*>frame + sizeof(Header)
        if self.closed:
            return
        self.check_started()
        try:
            if <size_t>len(frame) < sizeof(Header):
                raise TransportError("a frame shorter than a header")
            memcpy(&header, <const char*>frame, sizeof(Header))
            check_header(&header)
            if <size_t>len(frame) != sizeof(Header) + envelope_length(&header) + header.length:
                raise TransportError("a frame of another length than its header gives")
            self.hand_over(&header, envelope, envelope + envelope_length(&header))
        except BaseException as error:
            self.broke(error)

    cdef int has_room(self, size_t nbytes, bint urgent) except -1:
        return not self.closed and bool(self.writable())

    cdef int write(self, const Header* head, const char* payload, object loan) except -1:
        view = PyMemoryView_FromMemory(<char*>payload, head.length, PyBUF_READ)
        head_bytes = (<const char*>head)[:sizeof(Header) + envelope_length(head)]
        return bool(self.transmit(head_bytes, view, loan))

    cdef bint expecting(self) noexcept:
        return False  # frames come from the loop's callbacks, which spinning would only delay
