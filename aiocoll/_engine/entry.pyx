"""Starts a call on plain arrays from its cached plan, with no checking or planning in Python.

The arguments are boiled down to two keys. All but the arrays' shapes and the tag find the plan, which the
first such call left behind when it went the long way. The shapes find its schedule. A new shape costs a
signature and a recording. Whatever is unusual, or would be refused, goes the long way.
"""

from functools import update_wrapper
from types import MethodType

cimport cython
cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_TYPE, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from aiocoll._engine.arrays cimport MOST_AXES, Plain, hold_tensor, see_plainly
from aiocoll._engine.plans cimport Invocation, Plan, Sized
from aiocoll_transports.devices.span cimport Span
from aiocoll_transports.protocol.matching.ledger cimport encode_tag

from aiocoll_transports.protocol.matching import ledger


cdef extern from "numpy/arrayobject.h":
    object PyArray_Empty(int ndim, cnp.npy_intp* shape, cnp.dtype dtype, int is_fortran)


cdef extern from "Python.h":
    """
    #define set_vectorcall(kind, offset) \\
        ((kind)->tp_vectorcall_offset = (offset), (kind)->tp_call = PyVectorcall_Call, \\
        (kind)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR, PyType_Modified(kind))
    #define is_interned(text) (PyUnicode_CHECK_INTERNED(text) != 0)
    """
    void set_vectorcall(PyTypeObject* kind, Py_ssize_t offset)
    bint is_interned(object text)
    Py_ssize_t PyVectorcall_NARGS(size_t count)
    object PyObject_Vectorcall(object function, PyObject* const* args, size_t count, PyObject* names)


cnp.import_array()

cdef enum:
    KEY_WORDS = 32
    SIZES_KEPT = 2048
    # Keeping torch from resizing a tensor takes several microseconds, which a call about to end saves.
    SPIN_BEFORE_CUSTODY_NS = 5_000

cdef enum Returns:
    NOTHING, LAST_ARRAY, NEW_ARRAY

cdef object NO_TAG = object(), TAG = "tag", OUT = "out", WAIT = "wait", BUF = "buf"


cdef struct Key:
    uint64_t hash
    size_t length
    uint64_t words[KEY_WORDS]


cdef struct Arguments:
    Key options, shapes
    Plain arrays[2]
    PyObject* objects[2]  # `buf` and `out`; null where there is none
    PyObject* tag


@cython.final
cdef class CachedPlan:
    cdef Key key
    cdef list key_objects  # the key holds their addresses, which must not be reused
    cdef CachedPlan for_other_lengths
    cdef Plan plan
    cdef object timeout
    cdef Py_ssize_t operands
    cdef Returns returns
    cdef dict sizes
    cdef CachedSize last_size


@cython.final
@cython.no_gc
cdef class CachedSize:
    cdef Key key
    cdef Sized sized


cdef class Method:
    """A method that is compiled, and looks like the `function` that it stands before."""

    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self):
        return self.__qualname__


cdef int enable_vectorcall(type kind, Method example) except -1:
    """Cython cannot declare this, and it saves making a bound method, a tuple and a dict for each call."""
    set_vectorcall(<PyTypeObject*>kind, <char*>&example.vectorcall - <char*><PyObject*>example)
    return 0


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
        cdef CachedPlan cached = find_plan(executor, &given)
        if cached is None:
            return None
        cdef Sized sized = find_size(cached, &given.shapes)
        cdef bytes tag = self.default_tag
        first, second = as_object(given.objects[0]), as_object(given.objects[1])
        if is_blocking and (sized is None or sized.schedule is None or runs_python(executor)):
            return None
        if sized is None or given.tag != NULL or cached.returns == NEW_ARRAY:
            try:
                sized = sized or add_size(executor, cached, &given)
                if sized is None:
                    return None
                if given.tag != NULL:
                    tag = encode_tag(self.space, <object>given.tag)
                if cached.returns == NEW_ARRAY:
                    second = new_like(first, given.arrays[0].is_tensor, sized.result_shape)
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
        if (first is not None and invocation.plan.before is None) or find_plan(executor, &given) is not None:
            return 0
        cdef CachedPlan cached = CachedPlan.__new__(CachedPlan)
        cached.key, cached.plan = given.options, invocation.plan
        cached.timeout, cached.sizes = operation.call.timeout, {}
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
        count_size(executor)
        cached.for_other_lengths = executor.cached_plans.get(cached.key.hash)
        executor.cached_plans[cached.key.hash] = cached
        return 0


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
                values = all_objects(args + 1, count - 1, names)
                keywords = dict(zip(names or (), values[count - 1 :]))
                refused(<object>args[0], tuple(values[: count - 1]), keywords, error)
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
                hold_tensor(each) for each in arrays if each is not None and type(each) is not cnp.ndarray
            ]
        except BaseException as error:
            operation.heeded = True
            operation.interrupt(error)
            raise
    return 0


cdef inline object as_object(PyObject* pointer):
    return None if pointer == NULL else <object>pointer


cdef list all_objects(PyObject* const* args, Py_ssize_t count, tuple names):
    return [<object>args[index] for index in range(count + (0 if names is None else len(names)))]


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


cdef inline bint keys_equal(const Key* a, const Key* b) noexcept:
    return (
        a.hash == b.hash
        and a.length == b.length
        and not memcmp(a.words, b.words, a.length * sizeof(uint64_t))
    )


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
    given.arrays[0].count = 0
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


# The caches


cdef inline bint serves(CachedPlan cached, const Arguments* given) noexcept:
    return (
        keys_equal(&cached.key, &given.options)
        and cached.plan.least <= given.arrays[0].count <= cached.plan.most
    )


cdef CachedPlan find_plan(Executor executor, const Arguments* given):
    cdef CachedPlan cached = <CachedPlan>executor.last_cached_plan
    if cached is None or not serves(cached, given):
        cached = <CachedPlan>executor.cached_plans.get(given.options.hash)
        while cached is not None and not serves(cached, given):
            cached = cached.for_other_lengths
        executor.last_cached_plan = cached
    return cached


cdef Sized find_size(CachedPlan cached, const Key* shapes):
    if cached.last_size is None or not keys_equal(&cached.last_size.key, shapes):
        cached.last_size = <CachedSize>cached.sizes.get(shapes.hash)
    return (
        cached.last_size.sized
        if cached.last_size is not None and keys_equal(&cached.last_size.key, shapes)
        else None
    )


cdef int count_size(Executor executor) except -1:
    cdef CachedPlan cached
    executor.sizes_cached += 1
    if executor.sizes_cached > SIZES_KEPT:
        if len(executor.cached_plans) > SIZES_KEPT // 2:
            executor.cached_plans.clear()
        for cached in executor.cached_plans.values():
            while cached is not None:
                cached.sizes.clear()
                cached = cached.for_other_lengths
        executor.sizes_cached = len(executor.cached_plans)
    return 0


cdef Sized add_size(Executor executor, CachedPlan cached, const Arguments* given):
    """None if the shapes do not go together."""
    cdef Plan plan = cached.plan
    cdef CachedSize size = CachedSize.__new__(CachedSize)
    cdef bint has_out = cached.operands == 2 and cached.returns != NEW_ARRAY
    cdef list spans = [] if not cached.operands else [blank_span(plan.dtype, given.arrays[0].count)]
    cdef Py_ssize_t count = 1
    shape = result_shape = None if not cached.operands else shape_of(&given.arrays[0])
    out_shape, args = shape_of(&given.arrays[1]) if has_out else None, ()
    if plan.fit is not None:
        fitted = plan.fit(shape, out_shape)
        if fitted is None:
            return None
        result_shape, args = fitted
    elif has_out and out_shape != shape:
        return None
    if cached.operands == 2:
        for length in result_shape:
            count *= length
        spans.append(blank_span(plan.dtype, count))
    signature = (
        plan.signature if shape is None else plan.before + spell_lengths(&given.arrays[0]) + plan.after
    )
    size.key, size.sized = given.shapes, executor.size(plan, signature, spans, args)
    size.sized.result_shape = result_shape
    count_size(executor)
    cached.last_size = cached.sizes[size.key.hash] = size
    return size.sized


cdef tuple shape_of(const Plain* plain):
    return tuple([plain.shape[axis] for axis in range(plain.ndim)])


cdef bytes spell_lengths(const Plain* plain):
    cdef char text[MOST_AXES * 21]
    cdef size_t start = sizeof(text), length
    cdef int axis
    for axis in range(plain.ndim - 1, -1, -1):  # from the end, for `snprintf` is several times slower
        length = plain.shape[axis]
        while True:
            start -= 1
            text[start], length = ord("0") + length % 10, length // 10
            if not length:
                break
        if axis:
            start -= 1
            text[start] = ord(",")
    return text[start : sizeof(text)]


cdef Span blank_span(cnp.dtype dtype, Py_ssize_t count):
    """One that has a type and a length, but no memory."""
    cdef Span span = Span.__new__(Span)
    span.dtype, span.itemsize, span.count, span.nbytes = dtype, dtype.itemsize, count, count * dtype.itemsize
    span.writable = True
    return span
