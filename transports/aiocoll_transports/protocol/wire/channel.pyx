"""All traffic with one peer, as Python sees it. `channel.h` says how it works."""

cimport cython
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from aiocoll_transports.engine.core cimport *
from aiocoll_transports.protocol.wire.link cimport explain

from aiocoll_transports.errors import InternalError, TransportError

SIGNATURE_LIMIT = MAX_SIGNATURE
LARGEST_EAGER = MAX_EAGER
FIRST_WINDOW, LARGEST_WINDOW = WINDOW, MAX_WINDOW


cdef class ChannelOwner(EventOwner):
    """What channels need of their endpoint. Each of these methods handles one of their events."""

    cpdef dial(self, Channel channel):
        raise NotImplementedError

    cpdef on_note(self, Channel channel, bytes note):
        """A TransportError means that the peer broke the protocol."""
        raise NotImplementedError

    cpdef on_link_broken(self, Channel channel):
        """A resumable link has lost its connection."""
        raise NotImplementedError

    cpdef on_link_ended(self, Channel channel, str reason):
        raise NotImplementedError

    cpdef on_link_failed(self, Channel channel, error):
        """As `on_link_ended`, but by a fault of this process, for which the peer is not to blame."""
        raise NotImplementedError

    cdef int on_stray(self, Channel channel, arrival_t* stray) except -1:
        raise NotImplementedError


@cython.final
cdef class Channel(EventOwner):
    def __init__(self, ChannelOwner owner not None, member):
        self.owner, self.member = owner, member

    def __dealloc__(self):
        free(self.storage)

    cdef channel_t* raw(self) except NULL:
        """It is made on first use, for most ranks of a large job never talk to each other."""
        if self.storage == NULL:
            self.storage = <channel_t*>malloc(sizeof(channel_t))
            if self.storage == NULL:
                raise MemoryError
            channel_init(self.storage, &self.owner.raw, <void*>self, self.member == self.owner.member)
            self.owner.channels_in_use.append(self)
            if self.closed or self.owner.is_cut:
                self.closed = False
                self.close()
        return self.storage

    cpdef want(self):
        """Have a link made, if there is none."""
        cdef channel_t* raw
        if self.wanted or self.closed:
            return
        raw = self.raw()
        self.owner.reactor.lock()
        raw.is_wanted = self.wanted = not self.closed
        self.owner.reactor.release()
        if self.wanted and self.link is None:
            self.owner.dial(self)

    def unwant(self):
        """No link has come, and no transfer waits for one: drop the notes, and dial anew when next wanted."""
        self.wanted = False
        if self.storage != NULL:
            self.owner.reactor.lock()
            channel_unwant(self.storage)
            self.owner.reactor.unlock()

    def attach(self, Link link not None):
        cdef Reactor reactor = self.owner.reactor
        try:
            link.prepare(reactor, self)
        except OSError as error:
            link.close()
            return self.owner.on_link_failed(self, error)
        self.link = link
        self.want()
        reactor.lock()
        channel_attach(self.storage, link.raw)
        reactor.unlock()
        link.start()

    def close(self):
        """Stop for good. Calls with transfers here must be failed."""
        if self.closed:
            return
        self.closed = True
        if self.storage != NULL:
            self.owner.reactor.lock()
            channel_close(self.storage)
            self.owner.reactor.unlock()
        if self.link is not None:
            self.link.close()

    def send_note(self, bytes note not None):
        cdef bint queued
        if len(note) > MAX_NOTE:
            raise InternalError(f"a note of {len(note)} bytes does not fit a frame")
        self.want()
        if self.closed:
            return
        self.owner.reactor.lock()
        queued = channel_send_note(self.storage, note, len(note))
        self.owner.reactor.unlock()
        if not queued and self.link is None:
            raise MemoryError

    def flush(self):
        """Write what is queued now, rather than when the reactor gets to it."""
        if self.storage != NULL:
            self.owner.reactor.lock()
            channel_flush(self.storage)
            self.owner.reactor.unlock()

    def flushed(self):
        """Whether all that was queued would arrive even if the channel were closed now."""
        cdef bint flushed = True
        if self.storage != NULL:
            self.owner.reactor.lock()
            flushed = channel_flushed(self.storage)
            self.owner.reactor.release()
        return flushed

    cdef channel_t counters(self) except *:
        cdef channel_t copy
        memset(&copy, 0, sizeof(copy))
        if self.storage != NULL:
            self.owner.reactor.lock()
            copy = self.storage[0]
            self.owner.reactor.release()
        return copy

    @property
    def expected(self):
        """How many transfers are unfinished."""
        return self.counters().expected

    @property
    def unmatched(self):
        """How many offers and notes wait for a receive or a call."""
        return self.counters().unmatched + self.early_notes

    @property
    def backlog(self):
        return self.counters().backlog

    @property
    def credit(self):
        return self.counters().credit

    @property
    def owed(self):
        return self.counters().owed

    @property
    def window(self):
        """How many bytes the peer may send ahead of their receives. It can only be raised."""
        return self.counters().wanted_window or WINDOW

    @window.setter
    def window(self, size_t nbytes):
        cdef channel_t* raw = self.raw()
        self.owner.reactor.lock()
        channel_enlarge_window(raw, nbytes)
        self.owner.reactor.unlock()

    cdef int on_event(self, event_t* event) except -1:
        if event.kind == LINK_WANTED:
            self.want()
        elif event.kind == LINK_BROKEN:
            self.owner.on_link_broken(self)
        elif event.kind == LINK_ENDED:
            self._on_end(explain(self.storage.ending))
        else:
            try:
                if event.kind == MESSAGE_STRAYED:
                    self.owner.on_stray(self, stray_of(event))
                else:
                    self.owner.on_note(self, take_note(self.owner.reactor, note_of(event)))
            except TransportError as error:
                # At once: nothing that the peer sent later may be heeded.
                self._on_end(f"it broke the protocol by sending {error}")
            except BaseException as error:
                self._on_end(error)
                raise
        return 0

    def _on_end(self, reason):
        try:
            if isinstance(reason, str):
                self.owner.on_link_ended(self, reason)
            else:
                self.owner.on_link_failed(self, reason)
        finally:
            self.close()
        if isinstance(reason, KeyboardInterrupt | SystemExit):
            raise reason


cdef bytes take_note(Reactor reactor, note_t* note):
    try:
        return note.bytes[:note.length]
    finally:
        reactor.lock()
        note_free(&reactor.engine, note)
        reactor.release()
