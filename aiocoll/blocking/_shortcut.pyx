"""A blocking call whose plan is cached and whose peers are not very late, from start to end with no Python.

Python runs signal handlers only between its own statements, so none needs to be put off here.
"""

from functools import update_wrapper

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t

from aiocoll._engine.entry cimport Entry, take_custody
from aiocoll._engine.executor cimport Executor
from aiocoll._engine.method cimport Method, PyObject_Vectorcall, PyVectorcall_NARGS, enable_vectorcall
from aiocoll._engine.operation cimport Operation
from aiocoll.blocking._baton cimport Baton
from aiocoll_transports.engine.reactor cimport Reactor


cdef enum:
    # For so long the call keeps the GIL. Then it waits without.
    LONGEST_NS = 300_000
    # Meanwhile the call gets no timers, and a signal's handler may have to wait.
    LONGEST_QUIET_WAIT_NS = 8_000_000

cdef object WAIT = "wait"


@cython.final
cdef class Shortcut(Method):
    """Stands before `function`, the blocking form of `entry`."""

    cdef Entry entry

    def __init__(self, function, Entry entry not None):
        self.function, self.vectorcall, self.entry = function, enter, entry
        update_wrapper(self, function)


enable_vectorcall(Shortcut, Shortcut.__new__(Shortcut))


cdef object enter(object callable, PyObject* const* args, size_t flagged_count, PyObject* raw_names):
    cdef Shortcut shortcut = <Shortcut>callable
    cdef Py_ssize_t count = PyVectorcall_NARGS(flagged_count)
    cdef tuple names = None if raw_names == NULL else <tuple>raw_names
    cdef Operation operation = None
    if count and (names is None or WAIT not in names or <object>args[count + names.index(WAIT)] is True):
        operation = run_briefly(shortcut.entry, <object>args[0], args + 1, count - 1, names)
    if operation is None:
        return PyObject_Vectorcall(shortcut.function, args, count, raw_names)
    pending = None if operation.finished else hand_over(<object>args[0], operation)
    return operation.take_result() if pending is None else pending.wait()


cdef Operation run_briefly(Entry entry, proxy, PyObject* const* args, Py_ssize_t count, tuple names):
    """None if the call has not been started."""
    cdef Executor executor = proxy._inner._executor
    cdef Reactor reactor = executor.comm.reactor
    cdef Operation operation = None
    cdef Baton baton = proxy._portal.baton
    if not borrow(reactor, baton):
        return None
    try:
        operation = entry.start_cached(executor, args, count, names, True)
        if operation is not None:
            operation.heeded = True
            if not operation.finished:
                reactor.spin_until_event(LONGEST_NS)
                operation.finish_quietly()
    finally:
        give_back(reactor, baton, operation is None or operation.finished)
    return operation


cdef object hand_over(proxy, Operation operation):
    """For a call that `run_briefly` has not seen succeed: None if it soon does, and else its `Pending`."""
    try:
        take_custody(operation)
        return None if succeeds_soon(operation, proxy._portal.baton) else proxy._see_through(operation)
    except BaseException:
        # A signal came before anyone was seeing to it.
        if operation.on_done is None and not operation.finished:
            proxy._see_through(operation).cancel()
        raise


cdef bint succeeds_soon(Operation operation, Baton baton) except -1:
    """Wait without the GIL, and retire the call if that runs no Python.

    While another thread has the baton, it may be in the middle of finishing the call.
    """
    cdef Reactor reactor = operation.reactor
    cdef uint64_t retired = reactor.engine.calls_retired
    if baton.is_held or operation.finished or not reactor.wait(retired, LONGEST_QUIET_WAIT_NS / 1e9):
        return False
    if borrow(reactor, baton):
        try:
            operation.finish_quietly()
        finally:
            give_back(reactor, baton, operation.finished)
    return not baton.is_held and operation.finished and operation.error is None


cdef inline bint borrow(Reactor reactor, Baton baton) except -1:
    if reactor.forked or not reactor.descriptor_users or len(baton.deferred) or not baton.try_to_take():
        return False
    reactor.begin_loan()
    return True


cdef inline int give_back(Reactor reactor, Baton baton, bint is_done) except -1:
    """Unless the caller `is_done`, it is about to borrow again."""
    try:
        if is_done:
            reactor.end_loan_quietly()
        else:
            reactor.suspend_loan()
    finally:
        baton.lay_down()
    return 0
