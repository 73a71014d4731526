"""What the fused calls do once for each array, which in Python would cost more than sending it."""

import numpy as np

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from aiocoll_transports.devices.span cimport Span

cnp.import_array()


cdef inline Py_ssize_t size_of(cnp.ndarray array) noexcept:
    cdef Py_ssize_t size = 1
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        size *= cnp.PyArray_DIM(array, axis)
    return size


cdef inline Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t alignment) noexcept:
    """To a power of two."""
    return (size + alignment - 1) & -alignment


def views(list buffers, bint writable, check):
    """`buffers` as arrays. `check(index)` gives the view of each that is not plainly fit."""
    cdef int flags = cnp.NPY_ARRAY_C_CONTIGUOUS | (cnp.NPY_ARRAY_WRITEABLE if writable else 0)
    cdef list arrays = list(buffers)
    cdef Py_ssize_t index
    for index in range(len(arrays)):
        array = arrays[index]
        if not (
            type(array) is cnp.ndarray
            and cnp.PyArray_CHKFLAGS(array, flags)
            and cnp.PyArray_ISNUMBER(array)
        ):
            arrays[index] = check(index)
    return arrays


cdef class Layout:
    """The types and shapes of some arrays, and the buckets that follow from those alone.

    A bucket is (dtype, count, arrays): arrays of one type that together have at most `bucket_bytes`,
    or one array of at least half as much. Those of several are padded to multiples of `alignment` elements.
    """

    cdef readonly list types
    """In order of first appearance."""
    cdef readonly bytes shapes
    """For each array, as 64-bit words: its type's index, its number of axes, their lengths."""
    cdef readonly list buckets

    def __init__(self, list arrays, Py_ssize_t bucket_bytes, Py_ssize_t alignment):
        cdef cnp.ndarray array
        cdef Py_ssize_t words = 0, size, axis
        cdef Filling filling = None
        cdef dict fillings = {}
        for array in arrays:
            words += 2 + cnp.PyArray_NDIM(array)
        self.shapes = PyBytes_FromStringAndSize(NULL, words * sizeof(int64_t))
        self.buckets = []
        cdef int64_t* word = <int64_t*>PyBytes_AS_STRING(self.shapes)
        for array in arrays:
            dtype = <object>cnp.PyArray_DESCR(array)
            if filling is None or filling.dtype is not dtype:
                filling = fillings.get(dtype)
                if filling is None:
                    filling = fillings[dtype] = Filling(dtype, len(fillings))
            word[0], word[1] = filling.index, cnp.PyArray_NDIM(array)
            for axis in range(word[1]):
                word[2 + axis] = cnp.PyArray_DIM(array, axis)
            word += 2 + word[1]

            size = size_of(array)
            if 2 * size * cnp.PyArray_ITEMSIZE(array) >= bucket_bytes:
                self.buckets.append((dtype, size, [array]))
                continue
            size = round_up(size, alignment)
            if (filling.count + size) * cnp.PyArray_ITEMSIZE(array) > bucket_bytes:
                filling.pour(self.buckets)
            filling.arrays.append(array)
            filling.count += size
        for filling in fillings.values():
            filling.pour(self.buckets)
        self.types = list(fillings)


cdef class Filling:
    """The bucket that is being filled with arrays of one type."""

    cdef object dtype
    cdef Py_ssize_t index, count
    cdef list arrays

    def __init__(self, dtype, index):
        self.dtype, self.index, self.arrays = dtype, index, []

    cdef int pour(self, list buckets) except -1:
        if self.arrays:
            buckets.append((self.dtype, self.count, self.arrays))
            self.count, self.arrays = 0, []
        return 0


def pack(Span bucket not None, list arrays, Py_ssize_t alignment):
    """Copy the elements of `arrays` into `bucket`, each padded with zeros to a multiple of `alignment`."""
    move(bucket, arrays, alignment, True)


def unpack(Span bucket not None, list arrays, Py_ssize_t alignment):
    move(bucket, arrays, alignment, False)


cdef int move(Span bucket, list arrays, Py_ssize_t alignment, bint inwards) except -1:
    cdef cnp.ndarray array
    cdef Py_ssize_t start = 0, size, padded
    cdef char* slot
    for array in arrays:
        size = size_of(array)
        padded = round_up(size, alignment)
        if cnp.PyArray_ITEMSIZE(array) != bucket.itemsize or padded > bucket.count - start:
            raise ValueError("an array changed its size or type while the call owned it")
        slot = bucket.data + start * bucket.itemsize
        if not cnp.PyArray_IS_C_CONTIGUOUS(array):
            packed = bucket[start : start + size]._elements.reshape((<object>array).shape)
            np.copyto(*((packed, array) if inwards else (array, packed)))
        elif inwards:
            memcpy(slot, cnp.PyArray_DATA(array), size * bucket.itemsize)
        else:
            memcpy(cnp.PyArray_DATA(array), slot, size * bucket.itemsize)
        if inwards and padded > size:
            memset(slot + size * bucket.itemsize, 0, (padded - size) * bucket.itemsize)
        start += padded
    return 0


cpdef (Py_ssize_t, Py_ssize_t) bounds(cnp.ndarray array) noexcept:
    """The address of the lowest byte of `array`, and the one after its highest."""
    cdef Py_ssize_t low = <Py_ssize_t>cnp.PyArray_DATA(array), high = low, reach
    cdef int axis
    if not size_of(array):
        return low, low
    for axis in range(cnp.PyArray_NDIM(array)):
        reach = (cnp.PyArray_DIM(array, axis) - 1) * cnp.PyArray_STRIDE(array, axis)
        low += min(reach, 0)
        high += max(reach, 0)
    return low, high + cnp.PyArray_ITEMSIZE(array)


def clusters(list arrays):
    """Lists of indices: each of several arrays whose bounds intersect in a chain, by address."""
    cdef Py_ssize_t count = len(arrays), index, end = 0
    cdef cnp.ndarray table = np.empty((3, count), np.intp)
    cdef Py_ssize_t* lows = <Py_ssize_t*>table.data
    cdef Py_ssize_t* highs = lows + count
    cdef Py_ssize_t* order = highs + count
    cdef list found = [], chain = []
    for index in range(count):
        lows[index], highs[index] = bounds(arrays[index])
    table[2] = np.argsort(table[0])
    for index in order[:count]:
        if lows[index] == highs[index]:
            continue
        if lows[index] >= end:
            if len(chain) > 1:
                found.append(chain)
            chain = []
        chain.append(index)
        end = max(end, highs[index])
    return [*found, chain] if len(chain) > 1 else found


def footprints(list arrays, Py_ssize_t period):
    """Each array's lowest address and extent, leaving out the axes that step by whole periods."""
    cdef Py_ssize_t count = len(arrays), index, stride, reach
    cdef cnp.ndarray array, table = np.empty((2, count), np.intp)
    cdef Py_ssize_t* starts = <Py_ssize_t*>table.data
    cdef Py_ssize_t* lengths = starts + count
    cdef int axis
    for index in range(count):
        array = arrays[index]
        starts[index], lengths[index] = <Py_ssize_t>cnp.PyArray_DATA(array), cnp.PyArray_ITEMSIZE(array)
        for axis in range(cnp.PyArray_NDIM(array)):
            stride = cnp.PyArray_STRIDE(array, axis)
            if not period or stride % period:
                reach = (cnp.PyArray_DIM(array, axis) - 1) * stride
                starts[index] += min(reach, 0)
                lengths[index] += abs(reach)
    return table
