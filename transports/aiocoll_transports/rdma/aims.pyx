"""The peer's targets as the sender sees them, and the registered memory from which it writes to each."""

cimport cython
from libc.stdint cimport uintptr_t

from aiocoll_transports.engine.core cimport send_next_offset, transfer_t
from aiocoll_transports.protocol.matching.call cimport Call

from aiocoll_transports.extents import find_lasting

# These never write to a buffer that they begin by sending from. It may map a file, which is best left clean.
cdef tuple READ_ONLY_CALLS = ("send", "broadcast")


@cython.final
cdef class Aim:
    """`missing` bytes are yet to go to `address`. They are read from `source`, unless that `is_refused`."""

    cdef int find_source(self, const transfer_t* send, size_t nbytes) except -1:
        """Returns whether it is settled how the next frame of `send` goes."""
        cdef size_t offset = send_next_offset(send), address = <uintptr_t>send.data + offset
        cdef size_t rest = max(nbytes, min(self.missing, send.size - offset))
        cdef object source = self.source
        if self.is_refused:
            return True
        if source is None or not source.address <= address <= source.address + source.nbytes - nbytes:
            self.drop_source()
            source = take_block(self.domain, send, address, rest) or self.domain.take_source(address, rest)
            self.source = source
        if source is not None and not source.attempt.done():
            return False
        if source is None or source.error is not None:
            self.is_refused = True
            self.drop_source()
        return True

    cdef int drop_source(self) except -1:
        source, self.source = self.source, None
        if source is not None:
            self.domain.release(source)
        return 0


cdef object extent_around(domain, const transfer_t* transfer, size_t address, size_t nbytes):
    """The longest-lived that `domain` may keep registered, or None."""
    extent = find_lasting(address, nbytes)
    if extent is not None and (extent.shared or domain.keeps_private_memory):
        return extent
    return (<Call>transfer.call.owner).extent_around(address, nbytes, domain.keeps_private_memory)


cdef int register_early(domain, const transfer_t* send) except -1:
    """Begin with its first block while it is being offered, so that both ends register at the same time."""
    block = take_block(domain, send, <uintptr_t>send.data, 1)
    if block is not None:
        domain.release(block)
    return 0


cdef object take_block(domain, const transfer_t* send, size_t address, size_t nbytes):
    extent = extent_around(domain, send, address, nbytes)
    if extent is None:
        return None
    may_be_written = extent.lasting or (<Call>send.call.owner).kind not in READ_ONLY_CALLS
    return domain.take_block(extent, address, writable=False, prefer_writable=may_be_written)
