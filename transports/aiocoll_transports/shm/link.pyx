"""A link through shared memory. `shm.h` says how it works."""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc

from aiocoll_transports.engine.core cimport link_t
from aiocoll_transports.protocol.wire.link cimport Link
from aiocoll_transports.shm.heap cimport Heap
from aiocoll_transports.shm.mapping cimport Mapping, heap_t, mapping_t, process_t


cdef extern from "links/shm/shm.h":
    enum: SHM_RINGS_SIZE, SHM_CELLS_SIZE
    ctypedef struct cells_t:
        pass
    ctypedef struct segment_t:
        cells_t cells
        heap_t* heap
        uint64_t member
        bint reads_processes
    ctypedef struct peer_segment_t:
        process_t process
        const void* cells
        mapping_t* heap
    ctypedef struct shm_link_t:
        link_t link
    void cells_init(cells_t* cells, void* memory)
    void shm_init(shm_link_t* shm, int fd, void* rings, bint created_here, segment_t*, peer_segment_t)


RINGS_SIZE = SHM_RINGS_SIZE
CELLS_SIZE = SHM_CELLS_SIZE


@cython.final
@cython.no_gc
cdef class Cells:
    """The engine's books of a member's segment, which all its links share."""

    cdef segment_t* raw
    cdef Mapping memory
    cdef Heap heap

    def __init__(self, Mapping memory not None, Heap heap not None, uint64_t member, bint single_copy):
        self.raw = <segment_t*>malloc(sizeof(segment_t))
        if self.raw == NULL:
            raise MemoryError
        cells_init(&self.raw.cells, <void*>memory.raw.address)
        self.raw.heap, self.raw.member, self.raw.reads_processes = &heap.raw, member, single_copy
        self.memory, self.heap = memory, heap

    def __dealloc__(self):
        free(self.raw)


@cython.final
cdef class ShmLink(Link):
    cdef shm_link_t shm
    cdef object socket, rings, peer
    cdef Cells cells

    def __init__(self, socket, rings, Cells cells not None, peer):
        cdef peer_segment_t theirs
        cdef Mapping shared = rings.memory, their_cells = peer.cells, their_heap = peer.heap
        theirs.process.pid, theirs.process.member = peer.pid, peer.member
        theirs.cells, theirs.heap = <void*>their_cells.raw.address, &their_heap.raw
        shm_init(&self.shm, socket.fileno(), shared.raw.address, rings.created_here, cells.raw, theirs)
        self.raw, self.transport, self.has_descriptors = &self.shm.link, "shm", True
        self.socket, self.rings, self.cells, self.peer = socket, rings, cells, peer

    def close(self):
        if not self.closed:
            Link.close(self)
            self.socket.close()
            self.rings.close()
            self.peer.close()
            self.cells = None
