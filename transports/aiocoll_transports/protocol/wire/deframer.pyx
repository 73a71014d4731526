"""Cuts a byte stream into frames, and says where to read next so that payloads land in place."""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from libc.string cimport memcpy, memmove

from aiocoll_transports cimport reserve
from aiocoll_transports.protocol.wire.frames cimport Header, envelope_length
from aiocoll_transports.protocol.wire.link cimport check_header


cdef enum:
    # Reading blind, take enough for a small message in one call; after a large payload, which
    # another is likely to follow, take little more than its header.
    BLIND_READ = 36 * 1024
    READ_AHEAD = 512


@cython.final
cdef class Deframer:
    def __cinit__(self):
        self.storage = bytearray()

    cdef int parse(self, Link link) except -1:
        """Deliver the next frame if all of it is here. Returns whether it was."""
        cdef Sink sink = link.sink
        cdef Header header
        cdef char* buffer = PyByteArray_AS_STRING(self.storage)
        cdef size_t available = self.end - self.start
        cdef size_t head_length
        if not self.in_frame:
            if available < sizeof(Header):
                return False
            memcpy(&header, buffer + self.start, sizeof(Header))
            check_header(&header)
            head_length = sizeof(Header) + envelope_length(&header)
            if available < head_length:
                return False
            sink.begin(&header, buffer + self.start + sizeof(Header))
            self.start += head_length
            available -= head_length
            self.in_frame, self.remaining = True, header.length
        if available < self.remaining and sink.landing() == NULL:
            return False
        available = min(available, self.remaining)
        self.start += available
        self.remaining -= available
        sink.absorb(buffer + self.start - available, available)
        if self.remaining:
            return False
        self.in_frame = False
        sink.finish()
        return True

    cdef int spaces(self, Sink sink, iovec* spaces) except -1:
        """After `parse` has said no: fill in the one or two places for the next bytes."""
        cdef size_t held = self.end - self.start
        cdef char* landing = sink.landing() if self.in_frame and not held else NULL
        cdef size_t wanted = BLIND_READ
        cdef char* buffer = PyByteArray_AS_STRING(self.storage)
        self.direct = 0
        if landing != NULL:
            spaces.iov_base = landing
            spaces.iov_len = self.direct = self.remaining
            spaces += 1
            wanted = READ_AHEAD
        elif self.in_frame:
            wanted = self.remaining - held + READ_AHEAD
        if self.start:
            memmove(buffer, buffer + self.start, held)
            self.start, self.end = 0, held
        if held + wanted > <size_t>len(self.storage):
            reserve.resize(self.storage, held + wanted)
        spaces.iov_base = PyByteArray_AS_STRING(self.storage) + held
        spaces.iov_len = wanted
        return 1 + (landing != NULL)

    cdef int filled(self, Sink sink, size_t nbytes) except -1:
        cdef size_t direct = min(nbytes, self.direct)
        if direct:
            self.remaining -= direct
            sink.landed(direct)
        self.end += nbytes - direct
        return 0

    def feed(self, Link link not None, bytes data not None):
        """Take the stream's next bytes from memory rather than from a socket."""
        cdef iovec spaces[2]
        cdef size_t fed = 0, nbytes
        link.check_started()
        try:
            while not link.closed:
                if self.parse(link):
                    continue
                if fed == <size_t>len(data):
                    break
                self.spaces(link.sink, spaces)
                nbytes = min(spaces[0].iov_len, len(data) - fed)
                memcpy(spaces[0].iov_base, <const char*>data + fed, nbytes)
                self.filled(link.sink, nbytes)
                fed += nbytes
        except BaseException as error:
            link.broke(error)
