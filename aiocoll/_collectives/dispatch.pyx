"""The long way from a method of `Context` to its executor, for a call that has no cached plan.

Calls on objects and on uneven pieces always come this way, so its frames are compiled.
"""

from functools import update_wrapper
from traceback import clear_frames

cimport cython
from cpython.ref cimport PyObject

from aiocoll._engine.method cimport (
    Method, PyObject_Vectorcall, PyVectorcall_NARGS, enable_vectorcall, unpack,
)
from aiocoll._engine.executor cimport Executor
from aiocoll_transports.protocol.matching.ledger cimport encode_tag

from aiocoll._collectives.arguments import check_timeout
from aiocoll._gpu.buffers import following


@cython.final
cdef class Guard(Method):
    """Checks that the context is usable, and passes any error of `method` to `refused` before raising it."""

    def __init__(self, method, refused):
        self.function, self.vectorcall = method, enter
        update_wrapper(self, method)
        self._refused = refused


enable_vectorcall(Guard, Guard.__new__(Guard))


cdef object enter(object guard, PyObject* const* args, size_t flagged_count, PyObject* names):
    cdef Py_ssize_t count = PyVectorcall_NARGS(flagged_count)
    if not count:
        raise TypeError(f"{guard.__qualname__}() needs a context: call it as ctx.{guard.__name__}(...)")
    ctx = <object>args[0]
    try:
        (<Executor?>ctx._executor).check_usable()
        return PyObject_Vectorcall((<Guard>guard).function, args, count, names)
    except BaseException as error:
        guard._refused(ctx, *unpack(args + 1, count - 1, None if names == NULL else <tuple>names), error)
        raise


@cython.final
cdef class Dispatcher:
    """Plans and starts one context's collectives, or its messages."""

    cdef object planner
    cdef Executor executor
    cdef bytes space

    def __init__(self, planner, bytes space not None):
        self.planner, self.executor, self.space = planner, planner.executor, space

    def start(self, plan_call, tag, timeout, *args, stream=None):
        """`plan_call(planner, *args)` checks the arguments, and returns an `Invocation`."""
        self.executor.check_usable()
        cdef bytes encoded = encode_tag(self.space, tag)
        seconds = None if timeout is None else check_timeout(timeout)
        try:
            if stream is None:
                invocation = plan_call(self.planner, *args)
            else:
                with following(stream):
                    invocation = plan_call(self.planner, *args)
        except BaseException as error:
            clear_frames(error.__traceback__)  # their views would keep the buffers from being resized
            raise
        return self.executor.start(encoded, seconds, invocation)
