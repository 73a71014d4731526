"""A link through shared memory. `shm.h` says how it works."""

cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer

from aiocoll_transports.engine.core cimport link_t
from aiocoll_transports.protocol.wire.link cimport Link


cdef extern from "links/shm.h":
    enum: SHM_SEGMENT_SIZE
    ctypedef struct shm_link_t:
        link_t link
    void shm_init(shm_link_t* shm, int fd, void* segment, bint created_here)


SEGMENT_SIZE = SHM_SEGMENT_SIZE


@cython.final
cdef class ShmLink(Link):
    cdef shm_link_t shm
    cdef object socket
    cdef object segment

    def __init__(self, socket, segment):
        cdef Py_buffer memory
        PyObject_GetBuffer(segment.memory, &memory, PyBUF_WRITABLE)
        shm_init(&self.shm, socket.fileno(), memory.buf, segment.created_here)
        PyBuffer_Release(&memory)  # or the segment could not be closed
        self.raw, self.transport, self.has_descriptors = &self.shm.link, "shm", True
        self.socket, self.segment = socket, segment
        segment.release_descriptor()

    def close(self):
        if not self.closed:
            Link.close(self)
            self.socket.close()
            self.segment.close()
