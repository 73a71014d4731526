"""A link that outlives its connection. `resumable.h` says how no frame is skipped or delivered twice."""

cimport cython

from aiocoll_transports.engine.core cimport ENDED_BY_PYTHON, ending_t, link_t
from aiocoll_transports.engine.reactor cimport Reactor
from aiocoll_transports.protocol.wire.link cimport Link, explain


cdef extern from "links/resumable.h":
    ctypedef struct resumable_link_t:
        link_t link
        void* listener
        ending_t ending
    void resumable_init(resumable_link_t* whole, link_t* connection)
    void resumable_destroy(resumable_link_t* whole)
    void resumable_resume(resumable_link_t* whole, link_t* connection)


@cython.final
cdef class ResumableLink(Link):
    cdef resumable_link_t whole
    cdef readonly Link connection

    def __init__(self, Link connection not None):
        resumable_init(&self.whole, connection.raw)
        self.raw, self.connection = &self.whole.link, connection
        # The engine keeps its poller and its thread while there is no connection.
        self.transport, self.has_descriptors = connection.transport, connection.has_descriptors

    def __dealloc__(self):
        resumable_destroy(&self.whole)

    cdef int prepare(self, Reactor reactor, object channel) except -1:
        self.whole.listener = <void*>channel
        self.connection.prepare(reactor, channel)
        return Link.prepare(self, reactor, channel)

    def start(self):
        self.connection.start()

    def explain_break(self):
        """Why the connection has ended. None if the link has ended with it, by a fault of one of its ends."""
        cdef ending_t ending = self.whole.ending
        if ending.cause == ENDED_BY_PYTHON and not isinstance((<Link>ending.link.owner).reason, str):
            self.stop_for((<Link>ending.link.owner).reason)
            return None
        return explain(ending)

    def resume(self, Link connection not None):
        """Go on over `connection`. The last one must have been closed."""
        connection.prepare(self.reactor, self.channel)
        broken, self.connection = self.connection, connection
        self.reactor.lock()
        resumable_resume(&self.whole, connection.raw)
        self.reactor.unlock()
        del broken  # the engine knew it until now
        connection.start()

    def close(self):
        Link.close(self)
        self.connection.close()

    def disown(self):
        self.closed = True
        self.connection.disown()
