"""Frames go straight from the sender's buffer to the receiver's, as function calls."""

cimport cython

from aiocoll_transports.protocol.wire.frames cimport Header
from aiocoll_transports.protocol.wire.link cimport Link


@cython.final
cdef class InprocLink(Link):
    cdef InprocLink peer

    def __cinit__(self):
        self.transport = "inproc"
        self.frame_size = 256 * 1024

    @staticmethod
    def pair():
        cdef InprocLink near = InprocLink(), far = InprocLink()
        near.peer, far.peer = far, near
        return near, far

    @staticmethod
    def loopback():
        """The link of a rank to itself."""
        cdef InprocLink link = InprocLink()
        link.peer = link
        return link

    def start(self):
        if self.peer.sink is not None:
            self.peer.sink.schedule()

    cdef int has_room(self, size_t nbytes, bint urgent) except -1:
        return not self.closed and self.peer.sink is not None and not self.peer.closed

    cdef int write(self, const Header* head, const char* payload, object loan) except -1:
        try:
            self.peer.hand_over(head, <const char*>head + sizeof(Header), payload)
        except BaseException as error:
            self.peer.broke(error)
        return False

    cdef int pump(self) except -1:
        if self.peer.closed:
            self.end("its link was cut")
        return self.closed

    cdef bint expecting(self) noexcept:
        return False  # the peer is on this loop, so spinning would only keep it from running

    cdef int arm(self) except -1:
        return self.closed or not self.peer.closed

    def close(self):
        if not self.closed:
            self.closed = True
            if self.peer.sink is not None and not self.peer.closed:
                self.peer.reactor.attend(self.peer)
