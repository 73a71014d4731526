"""Starts a call on plain arrays from its cached plan, with no checking or planning in Python.

The arguments are boiled down to two keys. All but the arrays' shapes and the tag find the plan, which the
first such call left behind when it went the long way. The shapes find its schedule. A new shape costs a
signature, and a recording unless an earlier one scales to it. Whatever is unusual, or would be refused,
goes the long way.
"""

from functools import update_wrapper

cimport cython
cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_TYPE
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from aiocoll._engine.arrays cimport MOST_AXES, Plain, see_plainly
from aiocoll._engine.cache cimport (
    KEY_WORDS, LAST_ARRAY, NEW_ARRAY, NOTHING, Arguments, Cache, CachedPlan, CachedSize, Key, shape_of,
)
from aiocoll._engine.method cimport (
    PyObject_Vectorcall, PyVectorcall_NARGS, all_objects, enable_vectorcall, unpack,
)
from aiocoll._engine.plans cimport Invocation, Sized
from aiocoll_transports.devices.span cimport Span
from aiocoll_transports.protocol.matching.ledger cimport encode_tag

from aiocoll._engine.storages import hold
from aiocoll_transports.protocol.matching import ledger


cdef extern from "numpy/arrayobject.h":
    object PyArray_Empty(int ndim, cnp.npy_intp* shape, cnp.dtype dtype, int is_fortran)


cdef extern from "Python.h":
    """
    #define is_interned(text) (PyUnicode_CHECK_INTERNED(text) != 0)
    """
    bint is_interned(object text)


cnp.import_array()

cdef enum:
    # Keeping torch from resizing a tensor takes several microseconds, which a call about to end saves.
    SPIN_BEFORE_CUSTODY_NS = 5_000

cdef object TAG = "tag", OUT = "out", WAIT = "wait", BUF = "buf"


@cython.final
cdef class Entry(Method):
    def __init__(self, function, bytes space):
        self.function, self.vectorcall, self.space = function, enter, space
        self.default_tag = ledger.DEFAULT_TAG if space == ledger.COLLECTIVE else ledger.DEFAULT_MESSAGE_TAG
        update_wrapper(self, function)

    cdef Entry flattening(self):
        """A twin with the same plans, whose `start_cached` takes any array as the row of its elements."""
        cdef Entry twin = Entry(self.function, self.space)
        twin.sees_flat = True
        return twin

    cdef Operation start_cached(
        self, Executor executor, PyObject* const* args, Py_ssize_t count, tuple names, bint is_blocking
    ):
        """None if the call must go the long way.

        With `is_blocking`, that is also if Python would have to run.
        """
        cdef Arguments given
        cdef char* operands[2]
        if not executor.is_ready() or not read_arguments(&given, self, args, count, names, is_blocking):
            return None
        cdef Cache cache = <Cache>executor.cache
        if cache is None or (is_blocking and runs_python(executor)):
            return None
        cdef CachedSize size = cache.find_size(&given)
        cdef CachedPlan cached = cache.find_plan(&given) if size is None else size.cached
        if cached is None:
            return None
        cdef Sized sized = cache.scale(executor, cached, &given) if size is None else size.sized
        cdef bytes tag = self.default_tag
        first, second = as_object(given.objects[0]), as_object(given.objects[1])
        if is_blocking and (sized is None or sized.schedule is None):
            return None
        if sized is None or given.tag != NULL or cached.returns == NEW_ARRAY:
            try:
                sized = sized or cache.record(executor, cached, &given)
                if sized is None:
                    return None
                if given.tag != NULL:
                    tag = encode_tag(self.space, <object>given.tag)
                if cached.returns == NEW_ARRAY:
                    shape = shape_of(&given.arrays[0]) if sized.result_shape is None else sized.result_shape
                    second = new_like(first, given.arrays[0].is_tensor, shape)
                    if not see_plainly(second, &given.arrays[1]):
                        return None
            except (TypeError, ValueError, OverflowError, MemoryError, RuntimeError):
                return None
        result = None if cached.returns == NOTHING else first if second is None else second
        if sized.schedule is None or executor.everyone.devices.deferred:
            if given.arrays[0].is_tensor or given.arrays[1].is_tensor:
                return None
            spans = [Span.of(array) for array in (first, second)[: cached.operands]]
            return executor.run_plan(tag, cached.timeout, sized, spans, result)
        operands[0], operands[1] = given.arrays[0].data, given.arrays[1].data
        cdef Operation operation = executor.run_schedule(
            tag, cached.timeout, sized, operands, first, second, result
        )
        operation.has_tensors = given.arrays[0].is_tensor or given.arrays[1].is_tensor
        return operation

    cdef int remember(
        self, Executor executor, PyObject* const* args, Py_ssize_t count, tuple names, Operation operation
    ) except -1:
        cdef Invocation invocation = operation.invocation
        cdef Arguments given
        operation.invocation = None  # it refers to the buffers
        if invocation is None or not read_arguments(&given, self, args, count, names, False):
            return 0
        first, second = as_object(given.objects[0]), as_object(given.objects[1])
        if executor.cache is None:
            executor.cache = Cache()
        cdef Cache cache = <Cache>executor.cache
        if (first is not None and invocation.plan.before is None) or cache.find_plan(&given) is not None:
            return 0
        cdef CachedPlan cached = CachedPlan.__new__(CachedPlan)
        cached.key, cached.plan = given.options, invocation.plan
        cached.timeout = operation.call.timeout
        cached.key_objects = [
            names, *[getattr(each, "dtype", each) for each in all_objects(args, count, names)]
        ]
        cached.operands = len(invocation.arrays)
        if invocation.result is None:
            cached.returns = NOTHING
        else:
            cached.returns = (
                LAST_ARRAY if invocation.result is first or invocation.result is second else NEW_ARRAY
            )
        return cache.add_plan(cached)


enable_vectorcall(Entry, Entry.__new__(Entry))


def cached_collective(method):
    """Decorates a collective of `Context` whose arrays are its first argument and `out`, if any."""
    return Entry(method, ledger.COLLECTIVE)


def cached_message(method):
    return Entry(method, ledger.MESSAGE)


cdef object enter(object callable, PyObject* const* args, size_t flagged_count, PyObject* raw_names):
    cdef Entry entry = <Entry>callable
    cdef Py_ssize_t count = PyVectorcall_NARGS(flagged_count)
    cdef tuple names = None if raw_names == NULL else <tuple>raw_names
    cdef Executor executor = None if not count else getattr(<object>args[0], "_executor", None)
    cdef Operation operation = None
    if executor is not None and executor.comm.reactor.on_own_loop():
        try:
            operation = entry.start_cached(executor, args + 1, count - 1, names, False)
        except BaseException as error:  # from a signal's handler, while a new length was being recorded
            if refused := getattr(entry.function, "_refused", None):  # messages have no place to take
                refused(<object>args[0], *unpack(args + 1, count - 1, names), error)
            raise
    if operation is None:
        operation = PyObject_Vectorcall(entry.function, args, count, raw_names)
        entry.remember(executor, args + 1, count - 1, names, operation)
    elif operation.has_tensors:
        # A `recv` may have to put its message back until its result is taken.
        if operation.message_type is None and not operation.finished:
            operation.reactor.spin_until_event(SPIN_BEFORE_CUSTODY_NS)
            operation.finish_quietly()
        take_custody(operation)
    return operation


cdef int take_custody(Operation operation) except -1:
    """Before the program runs again: keep the tensors that the call still uses from being resized."""
    if operation.has_tensors and (operation.first is not None or operation.second is not None):
        operation.has_tensors = False
        try:
            arrays = operation.first, operation.second
            operation.custody = [
                hold(each.untyped_storage())
                for each in arrays
                if each is not None and type(each) is not cnp.ndarray
            ]
        except BaseException as error:
            operation.heeded = True
            operation.interrupt(error)
            raise
    return 0


cdef inline object as_object(PyObject* pointer):
    return None if pointer == NULL else <object>pointer


cdef bint runs_python(Executor executor) noexcept:
    """Whether starting or retiring a call would."""
    comm = executor.comm
    return (
        comm.tracer is not None
        or comm.unplaced is not None
        or comm.broken is not None
        or len(comm.early_notes)
        or comm.calls_to_next_sweep == 1
        or executor.everyone.devices.deferred
    )


cdef object new_like(example, bint is_tensor, tuple shape):
    cdef cnp.npy_intp lengths[MOST_AXES + 1]
    if is_tensor:
        return example.new_empty(shape)
    for axis, length in enumerate(shape):
        lengths[axis] = length
    Py_INCREF((<cnp.ndarray>example).descr)  # NumPy steals the reference
    return PyArray_Empty(len(shape), lengths, (<cnp.ndarray>example).descr, False)


# Keys


cdef inline bint put(Key* key, uint64_t word) noexcept:
    if key.length == KEY_WORDS:
        return False
    key.words[key.length] = word
    key.length += 1
    key.hash = ((key.hash << 5 | key.hash >> 59) ^ word) * 0x9E3779B97F4A7C15ULL
    return True


cdef bint put_value(Key* key, value) except -1:
    """With its type, so that no two lists of arguments make one key."""
    cdef uint64_t word = <uint64_t><PyObject*>value
    cdef double real
    cdef int overflow = 0
    if type(value) is int:
        word = PyLong_AsLongLongAndOverflow(value, &overflow)
    elif type(value) is float:
        real = PyFloat_AS_DOUBLE(value)
        memcpy(&word, &real, sizeof(word))
    elif type(value) is str:
        if not is_interned(value):  # one from a file or a command line would have another address each time
            return (
                put(key, len(<str>value))
                and all([put(key, ord(letter)) for letter in <str>value])
                and put(key, 0)
            )
    elif value is not None and type(value) is not bool:
        return False
    return not overflow and put(key, <uint64_t>Py_TYPE(value)) and put(key, word)


cdef bint put_array(Arguments* given, int index, array, bint flat) except -1:
    cdef Plain* plain = &given.arrays[index]
    cdef int axis
    if not see_plainly(array, plain):
        return False
    given.objects[index] = <PyObject*>array
    if flat:
        plain.ndim, plain.shape[0] = 1, plain.count
    put(&given.shapes, plain.ndim)
    for axis in range(plain.ndim):
        put(&given.shapes, plain.shape[axis])
    return put(&given.options, plain.type)


cdef bint read_arguments(
    Arguments* given, Entry entry, PyObject* const* args, Py_ssize_t count, tuple names, bint is_blocking
) except -1:
    """False unless the arrays are plain and lie apart, and all else is a plain value."""
    cdef Py_ssize_t index
    given.options.hash = given.options.length = given.shapes.hash = given.shapes.length = 0
    given.objects[0] = given.objects[1] = given.tag = NULL
    given.arrays[0].count = given.arrays[0].nbytes = 0
    given.arrays[0].data = given.arrays[1].data = NULL
    given.arrays[0].is_tensor = given.arrays[1].is_tensor = False
    put(&given.options, <uint64_t><PyObject*>entry.function + count)
    if count and not put_array(given, 0, <object>args[0], entry.sees_flat):
        return False
    for index in range(1, count):
        if not put_value(&given.options, <object>args[index]):
            return False
    for index in range(0 if names is None else len(names)):
        name, value = names[index], <object>args[count + index]
        if name is TAG:
            given.tag = <PyObject*>value
        elif name is WAIT and is_blocking:
            continue
        elif name is BUF or not is_interned(name) or not put(&given.options, <uint64_t><PyObject*>name):
            return False
        elif name is OUT and value is not None:
            if not (count and put_array(given, 1, value, entry.sees_flat)):
                return False
            if not lie_apart(&given.arrays[0], &given.arrays[1]):
                return False
        elif not put_value(&given.options, value):
            return False
    return True


cdef inline bint lie_apart(const Plain* a, const Plain* b) noexcept:
    return a.data != b.data and not (a.data < b.data + b.nbytes and b.data < a.data + a.nbytes)
