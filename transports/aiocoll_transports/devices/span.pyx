"""Flat typed views of memory, the reductions between them, and pooled scratch space."""

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from cpython.slice cimport PySlice_AdjustIndices, PySlice_Unpack

from aiocoll_transports.engine.core cimport pool_give_back, pool_init, pool_take

from aiocoll_transports.devices.dtypes import numpy_type
from aiocoll_transports.devices.memory import DeviceArray, LazyArray, PinnedArray
from aiocoll_transports.extents import declare_lasting


cdef extern from "numpy/arrayobject.h":
    object new_array "PyArray_NewFromDescr"(
        void* subtype, cnp.dtype dtype, int ndim, cnp.npy_intp* shape, void* strides, void* data,
        int flags, void* prototype,
    )


cnp.import_array()


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class Span:
    """A flat view of typed elements, which is what algorithms send and receive.

    `len(span)` counts its elements. A slice shares its memory and keeps it alive.

    Attributes:
        dtype: The NumPy type of the elements.
        itemsize: The size of one element in bytes.
        nbytes: The size of all elements in bytes.
        writable: Whether the memory may be written.
    """

    def __init__(self):
        raise TypeError("a Span comes from Span.of(array), a slice of another, or group.scratch")

    @staticmethod
    def of(cnp.ndarray array not None):
        """Return a span of the elements of a C-contiguous NumPy array, without copying them."""
        if not cnp.PyArray_IS_C_CONTIGUOUS(array):
            raise ValueError("a Span needs a C-contiguous array; pass np.ascontiguousarray(array)")
        if array.dtype.hasobject:
            raise TypeError("a Span cannot hold Python objects")
        if type(array) is LazyArray:
            raise TypeError("a Span cannot hold elements that have yet to be conjugated or negated")
        return span_of(array)

    @property
    def array(self):
        """A one-dimensional NumPy view. A span on a GPU has none."""
        if type(self.owner) is DeviceArray:
            raise TypeError(
                f"{self!r} is on a GPU, so it has no NumPy view; use group.local to copy or reduce it"
            )
        view = view_as(self, cnp.ndarray)
        return view.view(numpy_type(self.dtype)) if cnp.PyDataType_HASFIELDS(self.dtype) else view

    @property
    def _elements(self):
        """A one-dimensional view whose type says where the memory is."""
        kind = type(self.owner)
        view = view_as(self, kind if kind is DeviceArray or kind is PinnedArray else cnp.ndarray)
        if kind is DeviceArray:
            view.origin = self.owner.origin
        return view

    def __len__(self):
        return self.count

    def __repr__(self):
        return f"<Span {self.dtype}[{self.count}]>"

    def __getitem__(self, index):
        cdef Py_ssize_t start, stop, step
        if type(index) is not slice:
            raise TypeError(f"a Span takes slices, not {index!r}; use .array for single elements")
        PySlice_Unpack(index, &start, &stop, &step)
        if step != 1:
            raise ValueError(f"a Span's slices have step 1, not {step}")
        PySlice_AdjustIndices(self.count, &start, &stop, 1)
        return self.part(start, max(start, stop))

    def split(self, Py_ssize_t parts):
        """Return a list of `parts` near-equal pieces, cut as `np.array_split` cuts."""
        if parts < 1:
            raise ValueError(f"parts must be at least 1, not {parts}")
        cdef Py_ssize_t each = self.count // parts, longer = self.count % parts, i
        return [
            self.part(i * each + min(i, longer), (i + 1) * each + min(i + 1, longer)) for i in range(parts)
        ]

    def cut(self, counts):
        """Return a list of consecutive pieces, whose numbers of elements are `counts`."""
        cdef Py_ssize_t start = 0, count
        pieces = []
        for count in counts:
            if not 0 <= count <= self.count - start:
                raise ValueError(f"a piece of {count} elements at {start} does not fit {self!r}")
            pieces.append(self.part(start, start + count))
            start += count
        return pieces

    cpdef list segments(self, Py_ssize_t max_bytes):
        """Cut the span into the fewest near-equal pieces of at most `max_bytes` each.

        An element that is larger is a piece of its own. An empty span gives one empty piece.
        """
        if self.nbytes <= max_bytes or not self.nbytes:
            return [self]
        cdef Py_ssize_t most = max(1, max_bytes // self.itemsize)
        return self.split((self.count + most - 1) // most)

    @property
    def _is_on_gpu(self):
        return type(self.owner) is DeviceArray

    def _overlaps(self, Span other not None):
        return self.overlaps(other)

    cdef Span part(self, Py_ssize_t start, Py_ssize_t stop):
        cdef Span part = self.over(self.owner, self.data + start * self.itemsize, stop - start)
        part.writable = self.writable
        return part

    cdef Span over(self, object owner, char* data, Py_ssize_t count):
        """A span of this type on other memory."""
        cdef Span span = Span.__new__(Span)
        span.owner = owner
        span.data = data
        span.count = count
        span.dtype = self.dtype
        span.itemsize = self.itemsize
        span.nbytes = count * self.itemsize
        span.writable = True
        return span

    cdef bint overlaps(self, Span other) noexcept:
        return self.data < other.data + other.nbytes and other.data < self.data + self.nbytes


cdef object view_as(Span span, kind):
    cdef cnp.npy_intp count = span.count
    cdef int flags = cnp.NPY_ARRAY_WRITEABLE if span.writable else 0
    Py_INCREF(span.dtype)  # NumPy steals the reference
    view = new_array(<void*>kind, span.dtype, 1, &count, NULL, span.data, flags, NULL)
    cnp.set_array_base(view, span)
    return view


def address_of(cnp.ndarray array not None):
    return <size_t>cnp.PyArray_DATA(array)


def array_at(type kind not None, size_t address, cnp.dtype dtype not None, tuple shape, tuple strides, owner):
    """An array of type `kind` over memory that `owner` keeps alive. `strides` may be None."""
    cdef cnp.npy_intp[2][64] layout
    cdef int axis, ndim = len(shape)
    if ndim > 64:
        raise ValueError(f"an array may have at most 64 axes, not {ndim}")
    for axis in range(ndim):
        layout[0][axis], layout[1][axis] = shape[axis], 0 if strides is None else strides[axis]
    Py_INCREF(dtype)  # NumPy steals the reference
    # It would allocate for a null address, which an empty array may have.
    array = new_array(
        <void*>kind, dtype, ndim, layout[0], NULL if strides is None else layout[1], <void*>(address or 256),
        cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    cnp.set_array_base(array, (owner,))  # in a tuple, lest NumPy look through it for the memory's owner
    return array


cdef Span span_of(cnp.ndarray array):
    cdef Span span = Span.__new__(Span)
    span.owner = array
    span.data = <char*>cnp.PyArray_DATA(array)
    span.count = cnp.PyArray_SIZE(array)
    span.dtype = <cnp.dtype>cnp.PyArray_DESCR(array)
    span.itemsize = cnp.PyArray_ITEMSIZE(array)
    span.nbytes = span.count * span.itemsize
    span.writable = cnp.PyArray_ISWRITEABLE(array)
    return span


@cython.final
cdef class Reducer:
    """A call's operation: a compiled kernel, or a user's function shaped like a ufunc."""

    def __init__(self, operation):
        if isinstance(operation, Kernel):
            self.kernel = operation
        else:
            self.function = operation

    cdef int apply(self, Span out, Span a, Span b) except -1:
        """For a function. The engine applies kernels."""
        if out.count:
            # A function of several steps would spoil an operand that is also its output.
            target = out.array
            result = np.empty(out.count, target.dtype)
            returned = self.function(a.array, b.array, out=result)
            np.copyto(target, result if returned is None else returned, casting="same_kind")
        return 0


@cython.final
@cython.no_gc
cdef class Block:
    """A piece of a pool, which goes back when the last span on it is dropped."""

    cdef Pool pool
    cdef char* data
    cdef size_t nbytes

    def __dealloc__(self):
        if self.data != NULL:
            pool_give_back(&self.pool.raw, self.data, self.nbytes)


@cython.final
@cython.no_gc
cdef class Pool:
    """Scratch memory, reserved ahead and touched only on use. Past its size, the heap serves."""

    def __init__(self, Py_ssize_t nbytes):
        self.arena = np.empty(nbytes, np.uint8)
        pool_init(&self.raw, <char*>cnp.PyArray_DATA(self.arena), nbytes)
        declare_lasting(self.arena, address_of(self.arena), nbytes, shared=False)

    @property
    def used(self):
        """How many bytes of the reserve have been cut into blocks."""
        return self.raw.carved

    cpdef Span take(self, Span like, Py_ssize_t count):
        cdef Block block = Block.__new__(Block)
        if 0 <= count <= cnp.PyArray_SIZE(self.arena) // max(1, like.itemsize):
            block.pool, block.nbytes = self, count * like.itemsize
            block.data = pool_take(&self.raw, block.nbytes)
        if block.data == NULL:
            return span_of(np.empty(count, like.dtype))
        return like.over(block, block.data, count)
