"""A link over TCP. `tcp.h` says how it works. With TLS, the bytes go by way of Python's `ssl`."""

import ssl

cimport cython
from cpython.buffer cimport PyBUF_READ, PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.errno cimport EIO
from posix.uio cimport iovec

from aiocoll_transports.engine.core cimport link_t
from aiocoll_transports.protocol.wire.link cimport Link


cdef extern from "links/tcp.h":
    enum: NOT_NOW, BROKEN
    ctypedef struct tcp_link_t:
        link_t link
        ssize_t (*read)(tcp_link_t*, iovec* parts, int count) noexcept
        ssize_t (*write)(tcp_link_t*, iovec* parts, int count) noexcept
        int error
    void tcp_init(tcp_link_t* tcp, int data_fd, int side_fd)
    void tcp_destroy(tcp_link_t* tcp)


cdef enum:
    TLS_RECORD = 16 * 1024


@cython.final
cdef class TcpLink(Link):
    cdef tcp_link_t tcp
    cdef object data
    cdef object side

    def __init__(self, data, side):
        tcp_init(&self.tcp, data.fileno(), -1 if side is None else side.fileno())
        self.raw, self.transport, self.has_descriptors = &self.tcp.link, "tcp", True
        self.data, self.side = data, side
        if isinstance(data, ssl.SSLSocket):
            self.tcp.read, self.tcp.write, self.raw.needs_gil = read_tls, write_tls, True

    def __dealloc__(self):
        tcp_destroy(&self.tcp)

    def close(self):
        if not self.closed:
            Link.close(self)
            tcp_destroy(&self.tcp)
            self.data.close()
            if self.side is not None:
                self.side.close()

    cdef ssize_t attempt(self, bint writes, iovec* parts, int count) noexcept:
        try:
            if not writes:
                return self.data.recv_into(view_of(parts, PyBUF_WRITE)) or BROKEN
            # OpenSSL wants a refused write repeated with the same bytes, which a prefix of the frame is.
            record = view_of(parts, PyBUF_READ)[:TLS_RECORD]
            if count > 1 and len(record) < TLS_RECORD:
                record = bytes(record) + view_of(parts + 1, PyBUF_READ)[: TLS_RECORD - len(record)]
            return self.data.send(record) or BROKEN
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError):
            return NOT_NOW
        except (ConnectionError, ssl.SSLEOFError):
            return BROKEN
        except OSError as error:
            self.tcp.error, self.reason = EIO, str(error)
            return BROKEN
        except BaseException as error:
            self.stop_for(error)
            return NOT_NOW


cdef object view_of(iovec* part, int flags):
    return PyMemoryView_FromMemory(<char*>part.iov_base, part.iov_len, flags)


cdef ssize_t read_tls(tcp_link_t* tcp, iovec* parts, int count) noexcept:
    return (<TcpLink>tcp.link.owner).attempt(False, parts, count)


cdef ssize_t write_tls(tcp_link_t* tcp, iovec* parts, int count) noexcept:
    return (<TcpLink>tcp.link.owner).attempt(True, parts, count)
