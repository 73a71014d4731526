from aiocoll_transports.engine.core cimport arrival_t, channel_t, event_t, router_t
from aiocoll_transports.engine.reactor cimport EventOwner, Reactor
from aiocoll_transports.protocol.wire.link cimport Link


cdef class Channel


cdef class ChannelOwner(EventOwner):
    cdef router_t raw
    cdef readonly Reactor reactor
    cdef readonly object member
    cdef list channels_in_use
    cdef bint is_cut

    cpdef dial(self, Channel channel)
    cpdef on_note(self, Channel channel, bytes note)
    cpdef on_link_broken(self, Channel channel)
    cpdef on_link_ended(self, Channel channel, str reason)
    cpdef on_link_failed(self, Channel channel, error)
    cdef int on_stray(self, Channel channel, arrival_t* stray) except -1


cdef class Channel(EventOwner):
    cdef channel_t* storage
    cdef ChannelOwner owner
    cdef readonly object member
    cdef readonly Link link
    cdef readonly bint wanted
    cdef readonly bint closed
    cdef public Py_ssize_t early_notes

    cdef channel_t* raw(self) except NULL
    cpdef want(self)
    cdef channel_t counters(self) except *


cdef inline Channel channel_of(channel_t* raw):
    return None if raw == NULL else <Channel>raw.owner
