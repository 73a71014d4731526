"""Makes a call again without checking or planning it, where only its arrays' memory and its tag differ.

A call's arguments are boiled down to a key. The first call with a key goes the long way. If its plan has
a `routine`, later ones start that at once, and run no Python before the algorithm.
"""

from functools import wraps

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport PyObject
from libc.string cimport memcpy

from aiocoll._engine.operation cimport Operation, Plan, Starter
from aiocoll_transports.devices.span cimport Span, span_of
from aiocoll_transports.protocol.matching.ledger cimport encode_tag

from aiocoll_transports.protocol.matching import ledger


cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)
    void* PyUnicode_DATA(object text)


cnp.import_array()

cdef enum:
    PRECEDENTS_KEPT = 1024
    LONGEST_KEY = 256

cdef enum Gives:
    NOTHING, LAST_ARRAY, NEW_ARRAY

cdef object NO_TAG = object()
cdef bytes COLLECTIVE = ledger.COLLECTIVE, DEFAULT_TAG = ledger.DEFAULT_TAG


cdef struct Key:
    size_t length
    char[LONGEST_KEY] data


@cython.final
cdef class Precedent:
    cdef Plan routine
    cdef object timeout
    cdef Gives gives
    cdef object result_shape
    cdef object dtypes  # the key holds their addresses, which must not be reused


def repeatable(method):
    """Decorates a collective of `Context` whose arrays are its first argument and `out`, if any."""

    @wraps(method)
    def call(ctx, /, *args, **kwargs):
        cdef Starter starter = <Starter?>ctx._starter
        cdef Precedent precedent
        cdef Key key
        buf = args[0] if args else None
        out = kwargs.get("out") if kwargs else None
        if "buf" in kwargs or not write_key(&key, method, buf, out, args, kwargs):
            return method(ctx, *args, **kwargs)
        text = key.data[:key.length]
        precedent = <Precedent>starter.precedents.get(text)
        if precedent is not None and starter.is_ready():
            operation = repeat(starter, precedent, buf, out, kwargs.get("tag", NO_TAG) if kwargs else NO_TAG)
            if operation is not None:
                return operation
        operation = method(ctx, *args, **kwargs)
        remember(starter.precedents, text, <Operation?>operation, buf, out)
        return operation

    return call


cdef Operation repeat(Starter starter, Precedent precedent, buf, out, tag):
    """None if the call must go the long way after all, to be refused there."""
    encoded = DEFAULT_TAG
    if tag is not NO_TAG or precedent.gives == NEW_ARRAY:
        try:
            if tag is not NO_TAG:
                encoded = encode_tag(COLLECTIVE, tag)
            if precedent.gives == NEW_ARRAY:
                out = np.empty(precedent.result_shape, (<cnp.ndarray>buf).dtype)
        except Exception:
            return None
    cdef Span first = None if buf is None else span_of(<cnp.ndarray>buf)
    cdef Span second = None if out is None else span_of(<cnp.ndarray>out)
    result = None if precedent.gives == NOTHING else buf if out is None else out
    return starter.launch(encoded, precedent.timeout, precedent.routine, first, second, result)


cdef int remember(dict precedents, bytes key, Operation operation, buf, out) except -1:
    if operation.routine is None:
        return 0
    cdef Precedent precedent = Precedent.__new__(Precedent)
    precedent.routine, precedent.timeout = operation.routine, operation.call.timeout
    precedent.dtypes = [array.dtype for array in (buf, out) if array is not None]
    if operation.result is None:
        precedent.gives = NOTHING
    elif operation.result is buf or operation.result is out:
        precedent.gives = LAST_ARRAY
    else:
        precedent.gives, precedent.result_shape = NEW_ARRAY, operation.result.shape
    if len(precedents) >= PRECEDENTS_KEPT:
        precedents.clear()
    precedents[key] = precedent
    return 0


cdef bint write_key(Key* key, method, buf, out, tuple args, dict kwargs) except -1:
    """False unless the arrays are contiguous NumPy arrays that lie apart, and all else is a plain value."""
    cdef Py_ssize_t index
    cdef PyObject* address = <PyObject*>method
    key.length = 0
    if not (put(key, b"m", &address, sizeof(address)) and put_array(key, buf) and put_array(key, out)):
        return False
    if out is not None and (buf is None or overlap(<cnp.ndarray>buf, <cnp.ndarray>out)):
        return False
    for index in range(buf is not None, len(args)):
        if not put_value(key, args[index]):
            return False
    for name, value in kwargs.items():
        if name == "tag" or (name == "out" and out is not None):
            continue
        if not (put(key, b"=", NULL, 0) and put_value(key, name) and put_value(key, value)):
            return False
    return True


cdef bint put_array(Key* key, array) noexcept:
    if array is None:
        return put(key, b"n", NULL, 0)
    if type(array) is not cnp.ndarray or not cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>array):
        return False
    cdef cnp.ndarray plain = <cnp.ndarray>array
    cdef void* dtype = cnp.PyArray_DESCR(plain)
    return put(key, b"w" if cnp.PyArray_ISWRITEABLE(plain) else b"r", &dtype, sizeof(dtype)) and put(
        key, b"d", plain.shape, plain.ndim * sizeof(cnp.npy_intp)
    )


cdef bint put_value(Key* key, value) except -1:
    cdef long long whole
    cdef double real
    cdef int overflow
    if value is None:
        return put(key, b"n", NULL, 0)
    if type(value) is str:
        return PyUnicode_IS_ASCII(value) and put(key, b"s", PyUnicode_DATA(value), len(<str>value))
    if type(value) is int:
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        return not overflow and put(key, b"i", &whole, sizeof(whole))
    if type(value) is float:
        real = PyFloat_AS_DOUBLE(value)
        return put(key, b"f", &real, sizeof(real))
    return False


cdef inline bint put(Key* key, char kind, const void* data, size_t length) noexcept:
    """With its kind and length, so that no two lists of arguments give one key."""
    if key.length + 2 + length > LONGEST_KEY:
        return False
    key.data[key.length], key.data[key.length + 1] = kind, <char>length
    if length:
        memcpy(key.data + key.length + 2, data, length)
    key.length += 2 + length
    return True


cdef inline bint overlap(cnp.ndarray a, cnp.ndarray b) noexcept:
    return a is b or (a.data < b.data + cnp.PyArray_NBYTES(b) and b.data < a.data + cnp.PyArray_NBYTES(a))
