"""The address, type and shape of a plain array: a contiguous NumPy array or torch tensor in host memory.

This only recognises them. `aiocoll._buffers` understands all buffers, and says what is wrong with one.
"""

import sys

cimport numpy as cnp
from cpython.exc cimport PyErr_Clear
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t

cnp.import_array()


# The parts of DLPack's exchange API, version 1, that are needed to look at a tensor.
cdef struct DLTensor:
    char* data
    int32_t device_type, device_id, ndim
    uint8_t type_code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


cdef struct ExchangeAPI:
    uint32_t major, minor
    void* earlier_api
    void* allocate
    void* export_managed
    void* import_managed
    int (*describe)(void* tensor, DLTensor* out) noexcept


cdef enum:
    DL_CPU = 1
    DL_UINT = 1
    DL_COMPLEX = 5

cdef object tensor_type = None, parameter_type = None
cdef ExchangeAPI* exchange = NULL


cdef bint see_plainly(object array, Plain* plain) except -1:
    if type(array) is cnp.ndarray:
        return see_ndarray(<cnp.ndarray>array, plain)
    if tensor_type is None:
        find_torch()
    return (
        exchange != NULL
        and (type(array) is tensor_type or type(array) is parameter_type)
        and see_tensor(array, plain)
    )


cdef bint see_ndarray(cnp.ndarray array, Plain* plain) noexcept:
    cdef int axis
    plain.ndim = cnp.PyArray_NDIM(array)
    if plain.ndim > MOST_AXES or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        return False
    if cnp.PyDataType_HASFIELDS(array.descr):  # their names can change in place
        return False
    plain.count = 1
    for axis in range(plain.ndim):
        plain.shape[axis] = cnp.PyArray_DIM(array, axis)
        plain.count *= plain.shape[axis]
    plain.data, plain.nbytes = cnp.PyArray_BYTES(array), plain.count * cnp.PyArray_ITEMSIZE(array)
    # Addresses are even.
    plain.type = <uint64_t>cnp.PyArray_DESCR(array) | (not cnp.PyArray_ISWRITEABLE(array))
    plain.is_tensor = False
    return True


cdef int find_torch() except -1:
    global tensor_type, parameter_type, exchange
    torch = sys.modules.get("torch")
    if not hasattr(torch, "nn"):
        return 0
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(capsule, b"dlpack_exchange_api"):
        exchange = <ExchangeAPI*>PyCapsule_GetPointer(capsule, b"dlpack_exchange_api")
        if exchange.major != 1 or exchange.describe == NULL:
            exchange = NULL
    tensor_type, parameter_type = torch.Tensor, torch.nn.Parameter
    return 0


cdef bint see_tensor(object tensor, Plain* plain) except -1:
    cdef DLTensor seen
    cdef int axis
    if exchange.describe(<void*>tensor, &seen):
        PyErr_Clear()
        return False
    if seen.device_type != DL_CPU or seen.ndim > MOST_AXES or seen.data == NULL or seen.bits * seen.lanes % 8:
        return False
    plain.ndim, plain.count = seen.ndim, 1
    for axis in range(seen.ndim - 1, -1, -1):
        if seen.shape[axis] != 1 and seen.strides != NULL and seen.strides[axis] != plain.count:
            return False
        plain.shape[axis] = seen.shape[axis]
        plain.count *= seen.shape[axis]
    plain.data, plain.nbytes = seen.data + seen.byte_offset, plain.count * (seen.bits * seen.lanes // 8)
    plain.type = 2 | seen.type_code << 8 | seen.bits << 16 | <uint64_t>seen.lanes << 24
    if seen.bits == 8 and seen.type_code <= DL_UINT:  # DLPack shows uint4 and its like as whole bytes
        dtype = tensor.dtype
        plain.type = <uint64_t><void*>dtype
    plain.is_tensor = True
    # DLPack says nothing of lazy views, nor of a storage that has been made too small for its tensor.
    if tensor.is_neg() or (seen.type_code == DL_COMPLEX and tensor.is_conj()):
        return False
    storage = tensor.untyped_storage()
    return <size_t>plain.data + plain.nbytes <= <size_t>storage.data_ptr() + <size_t>storage.nbytes()
