"""One context's plans and their sizes, by the keys that `entry` makes of a call's arguments."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy

from aiocoll._engine.arrays cimport MOST_AXES
from aiocoll_transports.devices.span cimport Span

cnp.import_array()

cdef enum:
    PLANS_KEPT = 1024
    SIZES_KEPT = 2048
    RECENT_BITS = 6


@cython.final
cdef class CachedPlan:
    """A plan, and what else its first call has settled."""


@cython.final
@cython.no_gc
cdef class CachedSize:
    """A cached plan for given shapes."""


@cython.final
cdef class Cache:
    def __init__(self):
        self.plans, self.sizes, self.recent = {}, {}, [None] * (1 << RECENT_BITS)

    cdef CachedPlan find_plan(self, const Arguments* given):
        cdef CachedPlan cached = self.last_plan
        if cached is None or not serves(cached, given):
            cached = <CachedPlan>self.plans.get(given.options.hash)
            while cached is not None and not serves(cached, given):
                cached = cached.for_other_lengths
            self.last_plan = cached
        return cached

    cdef int add_plan(self, CachedPlan cached) except -1:
        if len(self.plans) >= PLANS_KEPT:
            self.plans.clear()
        cached.for_other_lengths = self.plans.get(cached.key.hash)
        self.plans[cached.key.hash] = cached
        return 0

    cdef CachedSize find_size(self, const Arguments* given):
        cdef CachedSize size = <CachedSize>self.recent[slot_of(given)]
        if fits(size, given):
            return size
        size = <CachedSize>self.sizes.get(hash_of(given))
        if not fits(size, given):
            return None
        self.recent[slot_of(given)] = size
        return size

    cdef CachedSize add_size(self, CachedPlan cached, const Arguments* given, Sized sized):
        cdef CachedSize size = CachedSize.__new__(CachedSize)
        size.cached, size.sized, size.key = cached, sized, given.shapes
        self.recent[slot_of(given)] = size
        return size

    cdef Sized scale(self, Executor executor, CachedPlan cached, const Arguments* given):
        """None unless an earlier recording will do. This is too cheap to keep for longer than in `recent`."""
        cdef Plan plan = cached.plan
        if plan.fit is not None or not plan.scales(given.arrays[0].nbytes) or not shapes_match(cached, given):
            return None
        cdef Sized sized = executor.size_quickly(plan, sign(plan, &given.arrays[0]), given.arrays[0].nbytes)
        return self.add_size(cached, given, sized).sized

    cdef Sized record(self, Executor executor, CachedPlan cached, const Arguments* given):
        """None if the shapes do not go together."""
        cdef Plan plan = cached.plan
        cdef list spans = [] if not cached.operands else [blank_span(plan.dtype, given.arrays[0].count)]
        cdef Py_ssize_t count = 1
        result_shape, args = None if not cached.operands else shape_of(&given.arrays[0]), ()
        if plan.fit is not None:
            fitted = plan.fit(result_shape, shape_of(&given.arrays[1]) if has_out(cached) else None)
            if fitted is None:
                return None
            result_shape, args = fitted
        elif not shapes_match(cached, given):
            return None
        if cached.operands == 2:
            for length in result_shape:
                count *= length
            spans.append(blank_span(plan.dtype, count))
        signature = sign(plan, &given.arrays[0]) if cached.operands else plan.signature
        cdef Sized sized = executor.size(plan, signature, spans, args)
        sized.result_shape = result_shape
        if len(self.sizes) >= SIZES_KEPT:
            self.sizes.clear()
        self.sizes[hash_of(given)] = self.add_size(cached, given, sized)
        return sized


cdef inline bint keys_equal(const Key* a, const Key* b) noexcept:
    cdef size_t index
    if a.hash != b.hash or a.length != b.length:
        return False
    for index in range(a.length):  # too few for `memcmp` to pay
        if a.words[index] != b.words[index]:
            return False
    return True


cdef inline uint64_t hash_of(const Arguments* given) noexcept:
    return given.options.hash ^ given.shapes.hash


cdef inline Py_ssize_t slot_of(const Arguments* given) noexcept:
    return hash_of(given) >> 64 - RECENT_BITS


cdef inline bint serves(CachedPlan cached, const Arguments* given) noexcept:
    return (
        keys_equal(&cached.key, &given.options)
        and cached.plan.least <= given.arrays[0].count <= cached.plan.most
    )


cdef inline bint fits(CachedSize size, const Arguments* given) noexcept:
    return (
        size is not None
        and keys_equal(&size.key, &given.shapes)
        and keys_equal(&size.cached.key, &given.options)
    )


cdef inline bint has_out(CachedPlan cached) noexcept:
    return cached.operands == 2 and cached.returns != NEW_ARRAY


cdef bint shapes_match(CachedPlan cached, const Arguments* given) noexcept:
    cdef const Plain* buf = &given.arrays[0]
    cdef const Plain* out = &given.arrays[1]
    return not has_out(cached) or (
        buf.ndim == out.ndim and not memcmp(buf.shape, out.shape, buf.ndim * sizeof(int64_t))
    )


cdef tuple shape_of(const Plain* plain):
    return tuple([plain.shape[axis] for axis in range(plain.ndim)])


cdef bytes sign(Plan plan, const Plain* plain):
    """The signature of `plan` for an array of this shape."""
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
    cdef size_t before = len(plan.before), digits = sizeof(text) - start
    cdef bytes signature = PyBytes_FromStringAndSize(NULL, before + digits + len(plan.after))
    memcpy(<char*>signature, <char*>plan.before, before)
    memcpy(<char*>signature + before, text + start, digits)
    memcpy(<char*>signature + before + digits, <char*>plan.after, len(plan.after))
    return signature


cdef Span blank_span(cnp.dtype dtype, Py_ssize_t count):
    """One that has a type and a length, but no memory."""
    cdef Span span = Span.__new__(Span)
    span.dtype, span.itemsize, span.count, span.nbytes = dtype, dtype.itemsize, count, count * dtype.itemsize
    span.writable = True
    return span
