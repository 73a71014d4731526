"""The memory of `ctx.empty`: one sparse file for the process, which its peers on the host map read-only.

The file is mapped whole, so one subtraction tells a link whether a buffer lies in it. A block's pages are
reserved when it is allocated, since a shortage found later would be a SIGBUS, and returned when it is freed.
The list of blocks changes only in C, where no finalizer or other thread can interrupt.
"""

import mmap
import os
import resource
import weakref

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport errno
from posix.mman cimport MADV_DONTDUMP, MADV_HUGEPAGE, PROT_NONE, PROT_READ, PROT_WRITE, madvise, mprotect
from posix.unistd cimport close, getpid

from aiocoll_transports.shm.mapping cimport discard_pages

from aiocoll_transports.fork import call_in_children
from aiocoll_transports.shm import memfd

cdef size_t PAGE = mmap.PAGESIZE
cdef object current = lambda: None


def process_heap():
    """It lasts while a member or a block needs it. Raises OSError."""
    global current
    cdef Heap heap = current()
    if heap is None or heap.fd < 0:
        fresh = Heap()
        reference = weakref.ref(fresh)
        heap = current()  # another thread may have made one meanwhile, which its links already know
        if heap is None or heap.fd < 0:
            heap, current = fresh, reference
    return heap


def _size_within_limits():
    """Twice the memory, so that gaps do not matter. Under a limit on address space, a quarter of that."""
    sizes = [2 * os.sysconf("SC_PHYS_PAGES") * PAGE]
    for limit, share in (resource.RLIMIT_AS, 4), (resource.RLIMIT_FSIZE, 1):
        if (allowed := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            sizes.append(allowed // share)
    return max(1, min(sizes) // PAGE) * PAGE


@cython.final
@cython.no_gc
cdef class Heap:
    def __cinit__(self):
        self.fd, self.process = -1, getpid()
        self.extents.previous = self.extents.next = &self.extents

    def __init__(self):
        self.size = _size_within_limits()
        self.fd = memfd.create_fixed("aiocoll-heap", self.size)
        call_in_children(self._disown)

    def __dealloc__(self):
        if self.fd >= 0:
            close(self.fd)

    def _disown(self):
        """A forked child shares the blocks, but they stay its parent's to free."""
        close(self.fd)
        self.fd = -1

    def fileno(self):
        return self.fd

    cdef int map(self) except -1:
        cdef Mapping mapping = Mapping(self.fd, self.size, PROT_NONE)
        if self.mapping is None:  # or else another thread was quicker
            madvise(mapping.raw.address, self.size, MADV_DONTDUMP)  # a core dump would fill the gaps
            madvise(mapping.raw.address, self.size, MADV_HUGEPAGE)
            self.mapping, self.raw.base = mapping, mapping.raw.address
            self.raw.size = self.size
        return 0

    def allocate(self, size_t nbytes):
        """A block that starts on a page, or None if no gap is wide enough. Raises OSError."""
        cdef Block block = Block.__new__(Block)
        cdef size_t length = ((nbytes or 1) + PAGE - 1) // PAGE * PAGE
        cdef extent_t* before = &self.extents
        if self.mapping is None:
            self.map()
        while before.next != &self.extents and before.next.start - before.end < length:
            before = before.next
        if length > self.size - before.end:
            return None
        block.extent = extent_t(before, before.next, before.end, before.end + length)
        block.extent.previous.next = block.extent.next.previous = &block.extent
        block.heap = self
        if block.extent.end > self.accessible:
            if mprotect(self.raw.base, block.extent.end, PROT_READ | PROT_WRITE):
                raise OSError(errno, "the heap cannot be made writable")
            self.accessible = block.extent.end
        os.posix_fallocate(self.fd, block.extent.start, length)
        return block


@cython.final
@cython.no_gc
cdef class Block:
    cdef Heap heap
    cdef extent_t extent

    def __dealloc__(self):
        cdef extent_t* extent = &self.extent
        if self.heap is None:
            return
        if self.heap.process == getpid():  # a child frees other threads' objects before its fork handlers run
            discard_pages(self.heap.raw.base + extent.start, extent.end - extent.start)
        extent.previous.next, extent.next.previous = extent.next, extent.previous

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef char* start = <char*>self.heap.raw.base + self.extent.start
        PyBuffer_FillInfo(view, self, start, self.extent.end - self.extent.start, False, flags)
