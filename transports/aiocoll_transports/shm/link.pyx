"""Frames travel through a ring in shared memory, and are used straight out of it.

The Unix socket beside it carries no data. A byte on it wakes a sleeping peer, and its end tells of
the peer's death.
"""

cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from aiocoll_transports.protocol.wire.frames cimport Header, envelope_length
from aiocoll_transports.protocol.wire.link cimport Link, check_header

from aiocoll_transports.errors import TransportError


cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_DONTWAIT, MSG_NOSIGNAL
    ssize_t send(int fd, const void* data, size_t length, int flags)
    ssize_t recv(int fd, void* data, size_t length, int flags)


cdef extern from "ring.h" nogil:
    enum: RING_CAPACITY, RING_LINE, RING_WORD
    ctypedef struct ring_t:
        pass
    ctypedef struct cursor_t:
        ring_t* ring
        uint64_t position
    bint ring_has_room(cursor_t* writer, size_t nbytes, size_t spare)
    char* ring_reserve(cursor_t* writer)
    bint ring_publish(cursor_t* writer, size_t nbytes)
    ptrdiff_t ring_peek(cursor_t* reader)
    const char* ring_record(cursor_t* reader)
    bint ring_consume(cursor_t* reader, size_t room)
    void ring_set_asleep(cursor_t* reader, cursor_t* writer, bint for_data, bint for_room)


cdef enum:
    FRAME_SIZE = 64 * 1024
    # Kept free of data, so that a farewell can be written while the peer is not reading.
    URGENT_RESERVE = 8 * 1024
    FRAMES_PER_POLL = 4
    ALIGNED_FROM = 512

SEGMENT_SIZE = 2 * sizeof(ring_t)


cdef inline size_t payload_offset(const Header* header) noexcept:
    """Payloads start on a cache line, unless they are small enough to share the header's."""
    cdef size_t offset = sizeof(Header) + envelope_length(header)
    if header.length < ALIGNED_FROM:
        return offset
    return (RING_WORD + offset + RING_LINE - 1) // RING_LINE * RING_LINE - RING_WORD


@cython.final
cdef class ShmLink(Link):
    cdef object socket
    cdef object segment
    cdef int fd
    cdef cursor_t reader
    cdef cursor_t writer
    cdef size_t room_wanted
    cdef size_t spare_wanted
    cdef bint hung_up
    cdef uint64_t hung_up_at

    def __init__(self, socket, segment):
        cdef Py_buffer memory
        PyObject_GetBuffer(segment.memory, &memory, PyBUF_WRITABLE)
        cdef ring_t* rings = <ring_t*>memory.buf
        PyBuffer_Release(&memory)  # or the segment could not be closed
        self.transport = "shm"
        self.frame_size = FRAME_SIZE
        self.socket, self.fd, self.segment = socket, socket.fileno(), segment
        self.writer.ring = &rings[<bint>segment.created_here]
        self.reader.ring = &rings[not segment.created_here]
        segment.release_descriptor()

    def start(self):
        self.reactor.loop.add_reader(self.fd, self._on_signal)

    def close(self):
        if not self.closed:
            self.closed = True
            if self.reactor is not None:
                self.reactor.loop.remove_reader(self.fd)
            self.socket.close()
            self.segment.close()

    def _on_signal(self):
        cdef char signals[64]
        cdef ssize_t count = recv(self.fd, signals, sizeof(signals), MSG_DONTWAIT)
        if not self.hung_up and (count == 0 or (count < 0 and errno != EAGAIN and errno != EINTR)):
            self.hung_up, self.hung_up_at = True, self.reader.position
        self.reactor.signal(self)

    cdef void wake_peer(self) noexcept:
        # If the socket is full the peer has signals enough, and if it is broken we shall read so.
        send(self.fd, b"!", 1, MSG_DONTWAIT | MSG_NOSIGNAL)

    cdef int has_room(self, size_t nbytes, bint urgent) except -1:
        if self.closed:
            return False
        nbytes += RING_LINE
        self.spare_wanted = 0 if urgent else URGENT_RESERVE
        self.room_wanted = 0 if ring_has_room(&self.writer, nbytes, self.spare_wanted) else nbytes
        return not self.room_wanted

    cdef int write(self, const Header* head, const char* payload, object loan) except -1:
        cdef size_t offset = payload_offset(head)
        cdef char* record = ring_reserve(&self.writer)
        memcpy(record + offset, payload, head.length)
        memcpy(record, head, sizeof(Header) + envelope_length(head))
        if ring_publish(&self.writer, offset + head.length):
            self.wake_peer()
        return False

    cdef int pump(self) except -1:
        cdef Header header
        cdef const char* record
        cdef ptrdiff_t room
        cdef int frames = 0
        while frames < FRAMES_PER_POLL:
            room = ring_peek(&self.reader)
            if not room:
                if self.hung_up:
                    self.end("its process ended")
                    return True
                break
            if self.hung_up and self.reader.position - self.hung_up_at >= RING_CAPACITY:
                raise TransportError("records that lead round the ring for ever")
            if room < <ptrdiff_t>sizeof(Header):
                raise TransportError("a record that does not fit the ring")
            record = ring_record(&self.reader)
            memcpy(&header, record, sizeof(Header))
            check_header(&header)
            if payload_offset(&header) + header.length > <size_t>room:
                raise TransportError("a frame that does not fit its record")
            self.hand_over(&header, record + sizeof(Header), record + payload_offset(&header))
            if self.closed:
                return True
            if ring_consume(&self.reader, room):
                self.wake_peer()
            frames += 1
            if self.reactor.first_job is not None:
                break  # whoever is due may post the receive for the next frame, which saves a copy
        if self.room_wanted and ring_has_room(&self.writer, self.room_wanted, self.spare_wanted):
            self.room_wanted = 0
            self.sink.schedule()
        return frames > 0

    cdef int arm(self) except -1:
        if self.closed:
            return True
        ring_set_asleep(&self.reader, &self.writer, True, self.room_wanted > 0)
        if self.room_wanted and ring_has_room(&self.writer, self.room_wanted, self.spare_wanted):
            return False
        return not ring_peek(&self.reader) and not self.hung_up

    cdef void disarm(self) noexcept:
        if not self.closed:
            ring_set_asleep(&self.reader, &self.writer, False, False)
