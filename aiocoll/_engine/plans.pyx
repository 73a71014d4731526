"""What planning makes of a call.

    Plan         one kind of call, for any length within limits. It holds no buffer.
    Sized        a plan for arrays of given shapes: the signature, and the schedule if it can be recorded.
    Invocation   one call, with its buffers: a plan and plain arrays, a single step, or any coroutine.
"""

cimport cython

from aiocoll_transports.engine.core cimport envelope_release

cnp.import_array()


cdef bytes encoded(str text):
    return text.encode("utf-8", "backslashreplace")


@cython.final
cdef class Plan:
    """`body(group, *spans, *args)` carries out the call on contiguous memory.

    It is the call's one definition.

    `signature` is what ranks must agree on. Where it names the first array as `operand`, the plan also serves
    arrays of that `dtype` and other shapes, if their number of elements is in the range `counts`.

    `fit(shape, out_shape)` then says whether the shapes go together: it returns None, or the shape of a new
    result and `args`. With no `fit`, both shapes must be the same.

    A plan `is_recordable` if its body depends on nothing but the lengths. If it works only on whole arrays,
    and in the same way on all of 1 to `scales_to` bytes, one recording serves all those lengths.

    Plans of one signature that differ in their bodies differ in `variant`. That of a `recv` has the signature
    of what it expects, and returns a `message_type` of the buffer and the sender.
    """

    def __init__(
        self,
        str signature not None,
        body,
        *,
        str operand="",
        dtype=None,
        counts=range(2**62),
        fit=None,
        Reducer reducer=None,
        bint is_recordable=False,
        Py_ssize_t scales_to=0,
        variant=None,
        message_type=None,
    ):
        self.signature, self.body, self.fit, self.reducer = encoded(signature), body, fit, reducer
        self.is_recordable = is_recordable and (reducer is None or reducer.kernel is not None)
        self.scales_to, self.variant, self.message_type = scales_to, variant, message_type
        self.least, self.most, self.dtype = counts.start, counts.stop - 1, dtype
        if operand and operand in signature:
            before, _, after = signature.partition(operand)
            self.before = encoded(before + operand[: operand.rindex("[") + 1])
            self.after = encoded("]" + after)

    def on(self, *arrays, result=None, args=()):
        """The call on C-contiguous arrays in host memory. Two of them are the same elements or lie apart."""
        cdef Invocation invocation = Invocation.__new__(Invocation)
        invocation.plan, invocation.arrays, invocation.args = self, list(arrays), tuple(args)
        invocation.result = result
        return invocation


@cython.final
@cython.no_gc
cdef class Sized:
    def __dealloc__(self):
        envelope_release(self.envelope)
        envelope_release(self.expected)


@cython.final
cdef class Invocation:
    """A call that Python steps as `body(group, *args)`. It returns `result`, or else what the coroutine does.

    `discard` is called if the call fails, or is cancelled before its caller has the result. A call that
    `receives` a message insists on the signature that it `expects`, if any.
    """

    def __init__(
        self,
        str signature not None,
        body,
        *args,
        Reducer reducer=None,
        result=None,
        discard=None,
        bint receives=False,
        str expects=None,
    ):
        self.signature, self.body, self.args, self.reducer = encoded(signature), body, args, reducer
        self.result, self.discard, self.receives = result, discard, receives
        self.expects = None if expects is None else encoded(expects)

    def begin_with(self, prelude, survey=None):
        """Run `prelude(group, body, *args)` instead, in a call that takes part in `survey`."""
        self.body, self.args, self.survey = prelude, (self.body, *self.args), survey


@cython.final
cdef class Unmade:
    """A result that may not share the call's memory, so `make()` is called only once that has been filled."""

    def __init__(self, make):
        self.make = make
