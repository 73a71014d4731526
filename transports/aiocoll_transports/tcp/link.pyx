"""Frames travel over a non-blocking socket, straight from and to the callers' buffers.

A second connection stays idle, with keepalive on. The peer's kernel answers for it whatever the
peer's process is doing, so a timeout there means that the host is out of reach.
"""

import os
import socket
import ssl

cimport cython
from cpython.buffer cimport PyBUF_READ, PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.errno cimport EAGAIN, ECONNRESET, EINTR, EPIPE, errno
from libc.string cimport memcpy, memset
from posix.ioctl cimport ioctl
from posix.uio cimport iovec

from aiocoll_transports cimport reserve
from aiocoll_transports.protocol.wire.deframer cimport Deframer
from aiocoll_transports.protocol.wire.frames cimport Header, envelope_length
from aiocoll_transports.protocol.wire.link cimport Link


cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_DONTWAIT, MSG_NOSIGNAL
    struct msghdr:
        iovec* msg_iov
        size_t msg_iovlen
    ssize_t sendmsg(int fd, const msghdr* message, int flags)
    ssize_t recvmsg(int fd, msghdr* message, int flags)
    ssize_t recv(int fd, void* data, size_t length, int flags)


cdef extern from "<linux/sockios.h>":
    enum: SIOCOUTQ


cdef enum:
    FRAME_SIZE = 256 * 1024
    FRAMES_PER_POLL = 16
    TLS_RECORD = 16 * 1024
    # What a stream returns in place of a count.
    NOT_NOW = -1
    BROKEN = -2


cdef class Stream:
    """Reads and writes on a plain socket."""

    cdef object socket
    cdef int fd
    cdef str fault

    def __init__(self, socket):
        self.socket, self.fd = socket, socket.fileno()

    cdef ssize_t write(self, iovec* parts, int count) except -3:
        cdef msghdr message = message_of(parts, count)
        return self.checked(sendmsg(self.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL))

    cdef ssize_t read(self, iovec* parts, int count) except -3:
        cdef msghdr message = message_of(parts, count)
        return self.checked(recvmsg(self.fd, &message, MSG_DONTWAIT))

    cdef bint holds_input(self) except -1:
        return False

    cdef ssize_t checked(self, ssize_t result) except -3:
        if result > 0:
            return result
        if result < 0 and (errno == EAGAIN or errno == EINTR):
            return NOT_NOW
        if result < 0 and errno != ECONNRESET and errno != EPIPE:
            self.fault = os.strerror(errno)
        return BROKEN


cdef inline msghdr message_of(iovec* parts, int count) noexcept:
    cdef msghdr message
    memset(&message, 0, sizeof(message))
    message.msg_iov, message.msg_iovlen = parts, count
    return message


@cython.final
cdef class TlsStream(Stream):
    cdef ssize_t write(self, iovec* parts, int count) except -3:
        # OpenSSL wants a refused write repeated with the same bytes, which a prefix of the frame is.
        data = PyMemoryView_FromMemory(<char*>parts[0].iov_base, parts[0].iov_len, PyBUF_READ)
        if count > 1 and parts[0].iov_len < TLS_RECORD:
            data = bytes(data) + (<char*>parts[1].iov_base)[:min(parts[1].iov_len, TLS_RECORD - parts[0].iov_len)]
        return self.attempt(self.socket.send, data[:TLS_RECORD])

    cdef ssize_t read(self, iovec* parts, int count) except -3:
        space = PyMemoryView_FromMemory(<char*>parts[0].iov_base, parts[0].iov_len, PyBUF_WRITE)
        return self.attempt(self.socket.recv_into, space)

    cdef bint holds_input(self) except -1:
        return self.socket.pending() > 0

    cdef ssize_t attempt(self, method, buffer) except -3:
        try:
            return method(buffer) or BROKEN
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError):
            return NOT_NOW
        except (ConnectionError, ssl.SSLEOFError):
            return BROKEN
        except OSError as error:
            self.fault = str(error)
            return BROKEN


@cython.final
cdef class TcpLink(Link):
    cdef Stream stream
    cdef object side
    cdef Deframer deframer
    cdef bint readable
    cdef bint unwritable
    cdef bint watching_room
    cdef bint held
    cdef bint deaf
    # The rest of a frame that the kernel took only in part: bytes of ours, then borrowed ones.
    cdef iovec rest[2]
    cdef bytearray kept
    cdef object loan

    def __init__(self, data, side):
        self.transport = "tcp"
        self.frame_size = FRAME_SIZE
        self.stream = TlsStream(data) if isinstance(data, ssl.SSLSocket) else Stream(data)
        self.side = side
        self.deframer = Deframer()
        self.readable = True

    def start(self):
        self.reactor.loop.add_reader(self.stream.fd, self._on_readable)
        self.reactor.loop.add_reader(self.side.fileno(), self._on_side_event)

    def hold(self, bint held):
        self.held = held and not self.unwritable  # a broken link is read to its end, in turn or not
        if not self.held and not self.closed:
            if self.deaf:
                self.deaf = False
                self.reactor.loop.add_reader(self.stream.fd, self._on_readable)
            self.readable = True
            self.reactor.attend(self)

    def flushed(self):
        # Closing may reset the connection, which loses whatever the peer's kernel has not taken.
        cdef int unacknowledged = 0
        if self.closed or self.unwritable:
            return True
        ioctl(self.stream.fd, SIOCOUTQ, &unacknowledged)
        return self.kept is None and not unacknowledged

    def close(self):
        if self.closed:
            return
        self.closed = True
        if self.reactor is not None:
            self.reactor.loop.remove_reader(self.stream.fd)
            self.reactor.loop.remove_reader(self.side.fileno())
            self.watch_room(False)
        self.stream.socket.close()
        self.side.close()
        self.deframer = self.kept = None
        self.give_back(False)

    def drain(self):
        self.readable = True
        Link.drain(self)

    def _on_readable(self):
        if self.held:  # the loop would call again and again
            self.deaf = True
            self.reactor.loop.remove_reader(self.stream.fd)
            return
        self.readable = True
        self.reactor.signal(self)

    def _on_writable(self):
        self.watch_room(False)
        self.reactor.signal(self)

    def _on_side_event(self):
        cdef char ignored[256]
        cdef ssize_t count = recv(self.side.fileno(), ignored, sizeof(ignored), MSG_DONTWAIT)
        cdef int code = errno if count < 0 else 0
        if count > 0 or code == EAGAIN or code == EINTR:
            return
        if code and code != ECONNRESET:
            self.drain()
            self.end(f"its host stopped answering ({os.strerror(code)})")
            return
        # The peer has closed. Its last bytes and its close are on their way over the data
        # connection, which must now notice for itself if they never come.
        self.reactor.loop.remove_reader(self.side.fileno())
        for option, value in (socket.TCP_KEEPIDLE, 1), (socket.TCP_KEEPINTVL, 1), (socket.TCP_KEEPCNT, 5):
            self.stream.socket.setsockopt(socket.IPPROTO_TCP, option, value)
        self.stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    cdef int watch_room(self, bint watch) except -1:
        if watch and not self.watching_room:
            self.reactor.loop.add_writer(self.stream.fd, self._on_writable)
        elif self.watching_room and not watch:
            self.reactor.loop.remove_writer(self.stream.fd)
        self.watching_room = watch
        return 0

    cdef int has_room(self, size_t nbytes, bint urgent) except -1:
        return self.kept is None and not self.closed

    cdef int write(self, const Header* head, const char* payload, object loan) except -1:
        self.rest[0].iov_base, self.rest[0].iov_len = <void*>head, sizeof(Header) + envelope_length(head)
        self.rest[1].iov_base, self.rest[1].iov_len = <void*>payload, head.length
        if self.write_rest():
            return False
        self.keep(with_payload=loan is None)
        self.loan = loan
        self.reactor.attend(self)
        return loan is not None

    cpdef recall(self, object loan):
        if loan is self.loan:
            self.keep(with_payload=True)
            self.give_back(True)

    cdef int keep(self, bint with_payload) except -1:
        cdef size_t ours = self.rest[0].iov_len, borrowed = self.rest[1].iov_len if with_payload else 0
        cdef bytearray kept = reserve.allocate(ours + borrowed)
        memcpy(<char*>kept, self.rest[0].iov_base, ours)
        if borrowed:
            memcpy(<char*>kept + ours, self.rest[1].iov_base, borrowed)
            self.rest[1].iov_len = 0
        self.kept = kept
        self.rest[0].iov_base, self.rest[0].iov_len = <char*>self.kept, len(self.kept)
        return 0

    cdef int give_back(self, bint sent) except -1:
        loan, self.loan = self.loan, None
        if loan is not None:
            self.sink.returned(loan, sent)
        return 0

    cdef int write_rest(self) except -1:
        """Write what the kernel takes. Returns whether that was all."""
        cdef ssize_t written
        cdef size_t step
        cdef int first, part
        while self.rest[0].iov_len or self.rest[1].iov_len:
            if self.unwritable:
                return False
            first = not self.rest[0].iov_len
            written = self.stream.write(self.rest + first, 1 + (not first and self.rest[1].iov_len > 0))
            if written == BROKEN:
                # What the peer sent before it went says why, so the link ends by reading.
                self.unwritable = True
                self.hold(False)
            if written < 0:
                return False
            for part in range(2):
                step = min(<size_t>written, self.rest[part].iov_len)
                self.rest[part].iov_base = <char*>self.rest[part].iov_base + step
                self.rest[part].iov_len -= step
                written -= step
        return True

    cdef int pump(self) except -1:
        cdef size_t unsent = self.rest[0].iov_len + self.rest[1].iov_len
        cdef bint progressed = False
        cdef iovec spaces[2]
        cdef ssize_t nbytes
        cdef int frames = 0
        cdef bint has_read = False
        cdef Deframer deframer = self.deframer  # a frame may close the link, which lets go of it
        if self.kept is not None:
            if self.write_rest():
                self.kept = None
                self.give_back(True)
                self.sink.schedule()
            progressed = self.rest[0].iov_len + self.rest[1].iov_len < unsent
        while frames < FRAMES_PER_POLL and not self.closed and not self.held:
            if deframer.parse(self):
                progressed = True
                frames += 1
                if self.reactor.first_job is not None:
                    break  # whoever is due may post the receive for the next frame, which saves a copy
                continue
            if has_read or not (self.readable or self.sink.expected):
                break
            nbytes = self.stream.read(spaces, deframer.spaces(self.sink, spaces))
            if nbytes == NOT_NOW:
                self.readable = False
                break
            if nbytes == BROKEN:
                self.end(self.stream.fault or "its connection closed")
                return True
            deframer.filled(self.sink, nbytes)
            progressed = has_read = True
        return progressed

    cdef int arm(self) except -1:
        if self.closed:
            return True
        if self.stream.holds_input():
            self.readable = True
        self.watch_room(self.kept is not None and not self.unwritable)
        return not self.poll()
