"""Several arrays, or some rows of each, as the memory of one message. `pieces.h` moves their bytes."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport calloc, free, malloc, qsort
from libc.string cimport memcmp

from aiocoll_transports.devices.span cimport Span
from aiocoll_transports.engine.core cimport piece_t, pieces_scatter

cnp.import_array()

cdef enum:
    # NumPy copies shorter runs faster than `memcpy` does, one at a time.
    SHORTEST_RUN = 32


cdef struct Extent:
    size_t low, high


@cython.final
cdef class Pieces:
    """`rows`, if given, are contiguous int64s. `name(index)` is what errors call an array."""

    def __init__(self, list arrays not None, cnp.ndarray rows, name):
        cdef cnp.ndarray array
        cdef piece_t piece
        cdef Py_ssize_t count = 1 if rows is None else len(rows), index = 0, row
        cdef const int64_t* indices = NULL if rows is None else <int64_t*>rows.data
        self.arrays, self.is_direct, self.step.pieces = arrays, True, &self.raw
        self.raw.parts = <piece_t*>malloc(len(arrays) * count * sizeof(piece_t) + 1)
        if self.raw.parts == NULL:
            raise MemoryError
        for array in arrays:
            if rows is not None:
                check_in_range(indices, count, array, name, index)
            self.is_direct &= lay_out(&piece, array, 0 if rows is None else 1)
            for row in range(count if piece.end else 0):
                if rows is not None:
                    piece.address = array.data + indices[row] * array.strides[0]
                self.raw.parts[self.raw.count] = piece
                self.raw.parts[self.raw.count].end = self.nbytes = self.nbytes + piece.end
                self.raw.count += 1
            index += 1

    def __dealloc__(self):
        free(self.raw.parts)

    cdef list runs(self):
        """Each stretch of arrays that have one type and shape: its first array, and their number."""
        cdef list runs = []
        cdef cnp.ndarray array, first = None
        cdef Py_ssize_t count = 0
        for array in self.arrays:
            if first is not None and not are_alike(first, array):
                runs.append((first, count))
                first = None
            if first is None:
                first, count = array, 0
            count += 1
        return runs if first is None else runs + [(first, count)]

    cdef bint are_surely_apart(self) except -1:
        """A quick way to accept contiguous arrays that share no memory."""
        cdef Extent* extents = <Extent*>malloc(len(self.arrays) * sizeof(Extent) + 1)
        cdef cnp.ndarray array
        cdef Py_ssize_t count = 0, index
        cdef bint are_apart = extents != NULL
        for array in self.arrays:
            are_apart = are_apart and cnp.PyArray_IS_C_CONTIGUOUS(array)
            if are_apart:
                extents[count] = Extent(<size_t>array.data, <size_t>array.data + cnp.PyArray_NBYTES(array))
                count += 1
        if are_apart:
            qsort(extents, count, sizeof(Extent), by_address)
        for index in range(1, count):
            are_apart = are_apart and extents[index - 1].high <= extents[index].low
        free(extents)
        return are_apart

    def fill(self, Py_ssize_t offset, Span part not None):
        """Store bytes of the message that have come some other way."""
        if not self.is_direct or offset < 0 or offset + part.nbytes > self.nbytes:
            raise ValueError("the bytes lie outside the message")
        pieces_scatter(&self.raw, offset, part.data, part.nbytes)


cdef int by_address(const void* a, const void* b) noexcept nogil:
    return ((<Extent*>a).low > (<Extent*>b).low) - ((<Extent*>a).low < (<Extent*>b).low)


cdef object first_repeated(cnp.ndarray rows):
    """The first index that comes a second time, or None. `Pieces` has found them to be in range."""
    cdef const int64_t* indices = <int64_t*>rows.data
    cdef Py_ssize_t count = len(rows), place
    cdef int64_t largest = 0, row
    for place in range(count):
        largest = max(largest, indices[place])
    cdef uint8_t* seen = <uint8_t*>calloc(largest // 8 + 1, 1)
    if seen == NULL:
        raise MemoryError
    try:
        for row in indices[:count]:
            if seen[row // 8] >> row % 8 & 1:
                return row
            seen[row // 8] |= 1 << row % 8
        return None
    finally:
        free(seen)


cdef int check_in_range(const int64_t* rows, Py_ssize_t count, cnp.ndarray array, name, index) except -1:
    cdef int64_t row
    if not array.ndim:
        raise ValueError(f"{name(index)} is 0-d, so it has no rows; leave rows out")
    for row in rows[:count]:
        if not 0 <= row < array.shape[0]:
            raise IndexError(f"rows has {row}, but {name(index)} has {array.shape[0]} rows, counted from 0")
    return 0


cdef bint lay_out(piece_t* piece, cnp.ndarray array, int first_axis) noexcept:
    """Describe the axes from `first_axis` on, with `end` as their bytes. False if one piece cannot."""
    cdef Py_ssize_t count = 1, length
    cdef bint fits = type(array) is cnp.ndarray
    cdef int axis
    piece.address, piece.run, piece.stride = array.data, cnp.PyArray_ITEMSIZE(array), 0
    for axis in range(array.ndim - 1, first_axis - 1, -1):
        length = array.shape[axis]
        if length == 1 or (count == 1 and array.strides[axis] == <Py_ssize_t>piece.run):
            piece.run *= length
            continue
        if count == 1:
            piece.stride = array.strides[axis]
        fits &= array.strides[axis] == count * piece.stride
        count *= length
    piece.end = count * piece.run
    return not piece.end or (fits and (count == 1 or piece.run >= SHORTEST_RUN))


cdef bint are_alike(cnp.ndarray a, cnp.ndarray b) except -1:
    if a.ndim != b.ndim or (a.ndim and memcmp(a.shape, b.shape, a.ndim * sizeof(cnp.npy_intp))):
        return False
    return a.descr is b.descr or a.descr == b.descr
