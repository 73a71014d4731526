"""A link between two ranks of one event loop."""

cimport cython

from aiocoll_transports.engine.core cimport link_t
from aiocoll_transports.protocol.wire.link cimport Link


cdef extern from "links/inproc.h":
    ctypedef struct inproc_link_t:
        link_t link
    void inproc_init(inproc_link_t* inproc, inproc_link_t* peer)


@cython.final
cdef class InprocLink(Link):
    cdef inproc_link_t inproc
    cdef InprocLink peer

    cdef InprocLink lead_to(self, InprocLink peer):
        inproc_init(&self.inproc, &peer.inproc)
        self.raw, self.transport, self.peer = &self.inproc.link, "inproc", peer
        return self

    @staticmethod
    def pair():
        cdef InprocLink near = InprocLink(), far = InprocLink()
        return near.lead_to(far), far.lead_to(near)

    @staticmethod
    def loopback():
        """The link of a rank to itself."""
        cdef InprocLink link = InprocLink()
        return link.lead_to(link)
