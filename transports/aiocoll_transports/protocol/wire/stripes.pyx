"""One link made of several. `stripes.h` says how it keeps frames in order."""

cimport cython
from libc.stdint cimport uint64_t

from aiocoll_transports.engine.core cimport link_t
from aiocoll_transports.engine.reactor cimport Reactor
from aiocoll_transports.protocol.wire.link cimport Link


cdef extern from "links/stripes.h":
    enum: MAX_STRIPES
    ctypedef struct striped_link_t:
        link_t link
        int most_in_use
    void stripes_init(striped_link_t* whole)
    void stripes_add(striped_link_t* whole, link_t* link, uint64_t speed, uint64_t top_speed)
    void stripes_destroy(striped_link_t* whole)
    void stripes_widen(striped_link_t* whole)


LANE_LIMIT = MAX_STRIPES


@cython.final
cdef class StripedLink(Link):
    """Spreads frames over `links` in proportion to `speeds`, and ends when any of them does.

    The two ends must give their links in the same order, and the same speeds. A `frame_size` below the
    links' own spreads smaller messages.
    """

    cdef striped_link_t whole
    cdef readonly list links
    cdef uint64_t top_speed

    def __cinit__(self):
        stripes_init(&self.whole)
        self.raw = &self.whole.link

    def __init__(self, links, speeds=None, frame_size=None):
        self.links = list(links)
        speeds = [1] * len(self.links) if speeds is None else list(speeds)
        if not 0 < len(self.links) <= MAX_STRIPES or len(speeds) != len(self.links) or min(speeds) <= 0:
            raise ValueError(f"give 1 to {MAX_STRIPES} links and a positive speed for each, not {speeds}")
        self.transport, self.top_speed = self.links[0].transport, max(speeds)
        self.has_descriptors = (<Link?>self.links[0]).has_descriptors
        for link, speed in zip(self.links, speeds):
            stripes_add(&self.whole, (<Link?>link).raw, speed, self.top_speed)
        self.raw.frame_size = min(self.raw.frame_size, frame_size or self.raw.frame_size)

    def __dealloc__(self):
        stripes_destroy(&self.whole)

    cdef int prepare(self, Reactor reactor, object channel) except -1:
        for link in self.links:
            (<Link>link).raw.needs_gil = self.raw.needs_gil  # any one may lead to the others
            (<Link>link).prepare(reactor, channel)
        return Link.prepare(self, reactor, channel)

    def start(self):
        for link in self.links:
            link.start()

    def widen(self, list links, list speeds):
        """Add links like the first ones, while frames flow. The peer must add their other ends."""
        cdef Link link
        cdef uint64_t speed
        if len(self.links) + len(links) > MAX_STRIPES:
            raise ValueError(f"a link has at most {MAX_STRIPES} stripes")
        self.links += links
        for link, speed in zip(links, speeds):
            link.prepare(self.reactor, self.channel)
            self.reactor.lock()
            stripes_add(&self.whole, link.raw, speed, self.top_speed)
            stripes_widen(&self.whole)
            self.reactor.unlock()
            link.start()

    def send_over(self, int most):
        """Send over only the first so many links from now on. The peer decides that for itself."""
        if not 0 < most <= MAX_STRIPES:
            raise ValueError(f"a link uses 1 to {MAX_STRIPES} stripes, not {most}")
        self.reactor.lock()
        self.whole.most_in_use = most
        self.reactor.release()

    def close(self):
        Link.close(self)
        for link in self.links:
            link.close()

    def disown(self):
        self.closed = True
        for link in self.links:
            link.disown()
