# distutils: depends = transports/aiocoll_transports/devices/kernels_variant.h transports/aiocoll_transports/devices/kernels_quantise.h
"""Reductions, division, casts and quantisation on host arrays, in the widest instructions that run here.

The bits of a result depend on its operands alone; `kernels.h` says how.
"""

cimport cython
cimport numpy as cnp

import numpy as np

from aiocoll_transports.devices.dtypes import type_name

cnp.import_array()

cdef extern from "kernels.h":
    ctypedef struct kernel_entry:
        const char* type
        const char* op
        kernel_t function

    ctypedef struct quantiser_entry:
        const char* name
        size_t block_bytes
        kernel_t encode, decode, add, error

    enum: BLOCK "QUANTISED_BLOCK"

    const quantiser_entry* quantisers_portable
    const quantiser_entry* quantisers_avx2
    const kernel_entry* kernels_portable
    const kernel_entry* usable_avx2_kernels()
    const kernel_entry* usable_avx512_kernels()

OPS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor")
QUANTISED_BLOCK = BLOCK

cdef object FLOAT32 = np.dtype(np.float32)
cdef dict by_function = {}


cdef Kernel kernel_at(kernel_t function):
    """The kernel whose function the engine was given."""
    return by_function[<size_t>function]


@cython.final
cdef class Kernel:
    """One operation on one type. `find` makes them."""

    def __init__(self):
        raise TypeError("a Kernel cannot be made directly; call find(dtype, op)")

    def __call__(self, cnp.ndarray out not None, cnp.ndarray a not None, cnp.ndarray b not None):
        """Sets `out[i] = op(a[i], b[i])`. The arrays are contiguous, and `out` may be `a` or `b`."""
        check_output(out, "out", self.dtype)
        check_input(a, "a", self.dtype, out)
        check_input(b, "b", self.dtype, out)
        run(self, out, a, cnp.PyArray_DATA(b))


@cython.final
cdef class Quantiser:
    """The kernels of one format of compression, which a `Group` applies. See `kernels_quantise.h`."""

    def __init__(self):
        raise TypeError("a Quantiser cannot be made directly; take one from quantisers")

    cpdef Py_ssize_t encoded_bytes(self, Py_ssize_t count):
        return (count + BLOCK - 1) // BLOCK * self.block_bytes


@cython.final
cdef class Variant:
    """The kernels of one instruction set, and of a `narrower` one for the types that its table lacks."""

    cdef const kernel_entry* table
    cdef Variant narrower
    cdef dict found
    cdef readonly dict quantisers

    def __init__(self):
        raise TypeError("a Variant cannot be made directly")

    def find(self, dtype, op):
        """The kernel that reduces `dtype` by `op`. For `avg` that is the sum, which `divide` finishes."""
        if not isinstance(dtype, cnp.dtype):
            dtype = np.dtype(dtype)
        if not isinstance(op, str) or op not in OPS:
            raise (ValueError if isinstance(op, str) else TypeError)(
                f"op={op!r:.80} is not a reduction; choose from {', '.join(OPS)}, "
                "or give a function op(a, b, out=…)"
            )
        kernel = self.reduction(dtype, op)
        if kernel is None:
            raise TypeError(self.refusal(dtype, op))
        return kernel

    def find_division(self, dtype):
        kernel = self.lookup(dtype, "divide")
        if kernel is None:
            raise TypeError(self.refusal(dtype, "avg"))
        return kernel

    def find_cast(self, to, source):
        kernel = self.lookup(source, "to_float32") if to == FLOAT32 else None
        kernel = self.lookup(to, "from_float32") if source == FLOAT32 else kernel
        if kernel is None:
            raise TypeError(f"cannot convert {source} to {to}; cast between float32 and another float")
        return kernel

    def divide(self, cnp.ndarray array not None, n):
        """Divides a contiguous array of floats or complex numbers by `n`, in place."""
        cdef double divisor = n
        cdef Kernel kernel = self.find_division(array.dtype)
        if not divisor > 0:
            raise ValueError(f"n={n!r} must be more than 0")
        check_output(array, "array", kernel.dtype)
        run(kernel, array, array, &divisor)

    def convert(self, cnp.ndarray dst not None, cnp.ndarray src not None):
        """Copies another type of float to float32, or back, rounding to nearest with ties to even."""
        kernel = self.find_cast(dst.dtype, src.dtype)
        check_output(dst, "dst", dst.dtype)
        check_input(src, "src", src.dtype, dst)
        run(kernel, dst, src, NULL)

    cdef Kernel reduction(self, dtype, op):
        if op == "avg":
            return None if self.lookup(dtype, "divide") is None else self.lookup(dtype, "sum")
        return self.lookup(dtype, op)

    cdef Kernel lookup(self, dtype, op):
        cdef Kernel kernel = self.found.get((dtype, op))
        if kernel is not None or not dtype.isnative:
            return kernel
        cdef bytes name = type_name(dtype).encode(), op_name = op.encode()
        cdef const kernel_entry* entry = self.table
        while entry.function != NULL:
            if name == <bytes>entry.type and op_name == <bytes>entry.op:
                kernel = Kernel.__new__(Kernel)
                kernel.function = entry.function
                kernel.itemsize = dtype.itemsize
                kernel.dtype = dtype
                by_function[<size_t>entry.function] = kernel
                break
            entry += 1
        if kernel is None and self.narrower is not None:
            kernel = self.narrower.lookup(dtype, op)
        if kernel is not None:
            self.found[dtype, op] = kernel
        return kernel

    cdef str refusal(self, dtype, op):
        if not dtype.isnative:
            return (
                f"op={op!r} cannot reduce {dtype.name} in foreign byte order ({dtype.str}); "
                "convert it with array.astype(array.dtype.newbyteorder('='))"
            )
        shown = dtype if type_name(dtype) == dtype.name else type_name(dtype)
        usable = []
        for other in OPS:
            if self.reduction(dtype, other) is not None:
                usable.append(other)
        if not usable:
            return (
                f"op={op!r} cannot reduce {shown}; convert it to bool, an integer type, float16, bfloat16, "
                "float32, float64, complex64 or complex128"
            )
        fix = "convert it to a float type, or " if op == "avg" else ""
        return f"op={op!r} is not defined for {shown}; {fix}choose from {', '.join(usable)}"


cdef int check_layout(cnp.ndarray array, str argument, dtype) except -1:
    if array.descr is not dtype and array.descr != dtype:
        raise TypeError(f"{argument} holds {array.dtype}, not {dtype}")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise ValueError(f"{argument} is not contiguous")
    return 0


cdef int check_output(cnp.ndarray array, str argument, dtype) except -1:
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError(f"{argument} is read-only")
    return check_layout(array, argument, dtype)


cdef int check_input(cnp.ndarray array, str argument, dtype, cnp.ndarray out) except -1:
    check_layout(array, argument, dtype)
    if cnp.PyArray_SIZE(array) != cnp.PyArray_SIZE(out):
        raise ValueError(f"{argument} has {array.size} elements, but the output has {out.size}")
    cdef char* start = cnp.PyArray_BYTES(array)
    cdef char* end = start + cnp.PyArray_NBYTES(array)
    cdef char* out_start = cnp.PyArray_BYTES(out)
    cdef char* out_end = out_start + cnp.PyArray_NBYTES(out)
    if start < out_end and out_start < end and (start != out_start or end != out_end):
        raise ValueError(f"{argument} partly overlaps the output")
    return 0


cdef void run(Kernel kernel, cnp.ndarray out, cnp.ndarray a, const void* b) noexcept:
    kernel.function(cnp.PyArray_DATA(out), cnp.PyArray_DATA(a), b, cnp.PyArray_SIZE(out))


cdef Variant variant(const kernel_entry* table, const quantiser_entry* formats, Variant narrower=None):
    cdef Quantiser quantiser
    cdef Variant made = Variant.__new__(Variant)
    made.table = table
    made.narrower = narrower
    made.found = {}
    made.quantisers = {}
    while formats.name != NULL:
        quantiser = Quantiser.__new__(Quantiser)
        quantiser.name, quantiser.block_bytes = formats.name.decode(), formats.block_bytes
        quantiser.encode, quantiser.decode = formats.encode, formats.decode
        quantiser.add, quantiser.error = formats.add, formats.error
        made.quantisers[quantiser.name] = quantiser
        formats += 1
    return made


# Those that this processor can run, the best last.
_variants = {"portable": variant(kernels_portable, quantisers_portable)}
if usable_avx2_kernels() != NULL:
    _variants["avx2"] = variant(usable_avx2_kernels(), quantisers_avx2)
    if usable_avx512_kernels() != NULL:
        _variants["avx512"] = variant(usable_avx512_kernels(), quantisers_avx2, _variants["avx2"])


def instruction_set():
    """Which kernels are in use: `portable`, `avx2` (with F16C), or `avx512` (for 16-bit floats only)."""
    return list(_variants)[-1]


find = _variants[instruction_set()].find
find_division = _variants[instruction_set()].find_division
find_cast = _variants[instruction_set()].find_cast
quantisers = _variants[instruction_set()].quantisers
divide = _variants[instruction_set()].divide
convert = _variants[instruction_set()].convert
