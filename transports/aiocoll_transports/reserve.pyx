"""Address space that is set aside, so that links can be read while the process is at its memory limit.

A link is always drained, and what arrives early must be held somewhere. The reserve is never touched, so
it takes no memory, but it counts against `ulimit -v` and strict overcommit, under which allocations fail.
It is given up piece by piece to keep some headroom for us and for the event loop, and taken back later.
"""

from cpython.bytearray cimport PyByteArray_Resize
from libc.stdint cimport int64_t
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap

from aiocoll_transports.reactor cimport now_ns


cdef enum:
    PIECES = 16
    PIECE_BYTES = 2 << 20
    # Python and malloc each grow by a MiB at a time.
    HEADROOM = 4 << 20
    BYTES_BETWEEN_CHECKS = 1 << 20
    NS_BETWEEN_CHECKS = 1_000_000
    # The objects that come with a held message.
    OVERHEAD = 1024

RESERVE_BYTES = PIECES * PIECE_BYTES

cdef void* pieces[PIECES]
cdef int count = 0
cdef size_t unchecked_bytes = 0
cdef int64_t next_check = 0


cdef void* map_untouched(size_t nbytes) noexcept:
    return mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)


cdef bint has_room(size_t nbytes) noexcept:
    cdef void* trial = map_untouched(nbytes)
    return trial != MAP_FAILED and munmap(trial, nbytes) == 0


cdef bint release_piece() noexcept:
    global count
    if not count:
        return False
    count -= 1
    munmap(pieces[count], PIECE_BYTES)
    return True


cpdef balance():
    """Give up as much of the reserve as the headroom needs, or take back what can be spared."""
    global count, unchecked_bytes, next_check
    unchecked_bytes, next_check = 0, now_ns() + NS_BETWEEN_CHECKS
    while not has_room(HEADROOM) and release_piece():
        pass
    while count < PIECES and has_room(HEADROOM + PIECE_BYTES):
        pieces[count] = map_untouched(PIECE_BYTES)
        if pieces[count] == MAP_FAILED:
            break
        count += 1


def held():
    return count * PIECE_BYTES


cdef bytearray allocate(size_t nbytes):
    cdef bytearray memory = bytearray()
    resize(memory, nbytes)
    return memory


cdef int resize(bytearray memory, size_t nbytes) except -1:
    global unchecked_bytes
    unchecked_bytes += nbytes + OVERHEAD
    if unchecked_bytes > BYTES_BETWEEN_CHECKS or now_ns() > next_check:
        balance()
    while True:
        try:
            return PyByteArray_Resize(memory, nbytes)
        except MemoryError:
            if not release_piece():
                raise
