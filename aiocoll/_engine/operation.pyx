"""`Operation`, and how a call's plan becomes one."""

import warnings
from asyncio import CancelledError
from contextlib import suppress
from types import GenericAlias

cimport cython
from cpython.ref cimport Py_INCREF, PyObject

from aiocoll._engine.group cimport Devices, unwind
from aiocoll_transports.devices.span cimport Pool

from aiocoll._engine.finalizers import defer_if_unsafe
from aiocoll_transports.errors import ClosedError


cdef extern from "Python.h":
    ctypedef enum PySendResult:
        PYGEN_RETURN, PYGEN_ERROR, PYGEN_NEXT
    ctypedef struct PyAsyncMethods:
        PySendResult (*am_send)(PyObject*, PyObject*, PyObject**) except PYGEN_ERROR
    ctypedef struct TypeObject "PyTypeObject":
        PyAsyncMethods* tp_as_async


cdef object READY = object()


@cython.final
cdef class Operation(Job):
    """A call under way. It advances whenever the loop runs, and owns its buffers until it ends.

    It is a coroutine to asyncio: await it, or pass it to `create_task`, `gather` or `wait_for`.
    Cancelling the task that awaits it cancels the call, and the buffers are free when the
    `CancelledError` comes out.
    """

    def __init__(self):
        raise TypeError("an Operation comes from a call on a context, such as ctx.allreduce(buf)")

    def __class_getitem__(cls, item):
        return GenericAlias(cls, item)

    def done(self):
        """Whether the call has ended, for better or worse, and its buffers are free."""
        if not self.call.pending:
            self.run()
            self.seen_done = True
        return self.finished

    def cancel(self):
        """Cancel the call; its peers get `AbortedError`. Returns false if it had ended already."""
        self.heeded = True
        if self.call.over:
            return False
        if not defer_if_unsafe(self.reactor, self._cancel):
            self._cancel()
        return True

    def _cancel(self):
        if not self.call.over:
            self.interrupt(CancelledError())

    def __await__(self):
        return self

    def __iter__(self):
        return self

    def __next__(self):
        step = self.advance()
        if step is not READY:
            return step
        raise StopIteration(self.result)

    def send(self, value):
        return next(self)

    def throw(self, kind, value=None, traceback=None):
        if isinstance(kind, BaseException):
            value = kind
        elif not isinstance(value, BaseException):
            value = kind() if value is None else kind(value)
        self.heeded = True
        self.interrupt(value)
        self.give_up_result(value)
        if self.finished:
            raise value
        self.error = value  # a link still holds a buffer: raise once it has let go
        return self.wait()

    def close(self):
        self.heeded = True
        if not defer_if_unsafe(self.reactor, self._close):
            self._close()

    def _close(self):
        # A caller who saw a `recv` done has had its message, which must not be put back.
        if not self.seen_done and not self.reactor.loop.is_closed():
            self.interrupt(CancelledError())
            self.give_up_result(CancelledError())

    def __repr__(self):
        state = "running" if not self.finished else "done" if self.error is None else "failed"
        return f"<Operation {self.call.roster.name_of(self.call)}, {state}>"

    @property
    def __name__(self):
        return self.call.roster.name_of(self.call)

    def __del__(self):
        if not self.heeded and self.call is not None:
            outcome = "" if self.error is None else f", and it failed with {self.error!r}"
            warnings.warn(f"{self.__name__} was never awaited{outcome}", RuntimeWarning)

    cdef object advance(self):
        """What to yield to the task, or READY if the result is there for it to take."""
        cdef bint just_driven = False
        self.heeded = True
        if not self.finished:
            if not self.reactor.on_own_loop():
                raise RuntimeError("an Operation must be awaited on the loop of its context")
            if (<Ledger>self.call.roster).closed and self.call.roster.endpoint.forked:
                raise ClosedError(self.call.roster.why_closed)
            if self.call.pending:
                self.reactor.drive(self.call)
                if self.call.pending:
                    return self.wait()
                just_driven = True  # so the clock was read a moment ago, within the slice
            self.run()
        if not (just_driven or self.yielded) and self.reactor.awake and self.reactor.slice_is_over():
            self.yielded = True
            return None  # a run of calls that never wait must not starve the loop
        if self.error is not None:
            raise self.error
        self.call.receipt = self.discard = None
        return READY

    cdef object wait(self):
        future = self.reactor.loop.create_future()
        future._asyncio_future_blocking = True
        if self.waiters is None:
            self.waiters = []
        self.waiters.append(future)
        self.yielded = True
        return future

    cdef int interrupt(self, error) except -1:
        if not self.call.over:
            self.call.roster.failed_here(self.call, error)
        elif self.call.receipt is not None:
            self.call.put_back()
            self.error = error
        if not self.call.pending:
            self.run()
        return 0

    cdef int give_up_result(self, error) except -1:
        """Release a result that its caller will never see."""
        discard, self.discard = self.discard, None
        if discard is not None:
            if self.error is None:
                self.error = error
            discard()
        return 0

    cdef int run(self) except -1:
        cdef Call call = self.call
        if self.finished:
            return 0
        self.finished = True
        if self.error is None:
            self.error = call.error
        if self.result is None and self.main is not None:
            self.result = self.main.result
        self.main = None
        (<Ledger>call.roster)._retire(call)
        self.reactor.untrack(call)
        if call.failed:
            unwind(call)
            self.give_up_result(self.error)
            call.roster.endpoint.flush()  # tell the peers now: the caller may block the loop next
        if self.waiters is not None:
            for future in self.waiters:
                if not future.done():
                    future.set_result(None)
                    self.reactor.woke_task = True
            self.waiters = None
        return 0


cdef PySendResult send_operation(PyObject* operation, PyObject* value, PyObject** result) except PYGEN_ERROR:
    """`Operation.send` for the interpreter and for tasks, which need no StopIteration made for them."""
    result[0] = NULL
    step = (<Operation>operation).advance()
    outcome = (<Operation>operation).result if step is READY else step
    Py_INCREF(outcome)
    result[0] = <PyObject*>outcome
    return PYGEN_RETURN if step is READY else PYGEN_NEXT


(<TypeObject*>Operation).tp_as_async.am_send = send_operation


@cython.final
cdef class Plan:
    """What ranks must agree on for a call, and the coroutine function that carries it out.

    `body` is called with the call's group and `args`. `discard` is called if the call fails, or is
    cancelled before its caller has the result. `routine` is a body that does the same for any contiguous
    NumPy arrays like this call's: it takes the group, and spans of `buf` and of `out` or a new result.
    """

    def __init__(self, str signature, body, *args, Reducer reducer=None, result=None, discard=None, routine=None):
        self.signature = signature.encode("utf-8", "backslashreplace")
        self.body, self.args, self.reducer, self.result = body, args, reducer, result
        self.discard = discard
        if routine is not None:
            self.routine = Plan(signature, routine, reducer=reducer)


@cython.final
cdef class Starter:
    """Starts the operations of one context."""

    def __init__(self, Ledger scope not None, Pool pool not None, Devices devices not None, rank, tuple hosts, chunk_size):
        self.scope = scope
        self.everyone = Group.__new__(Group)
        self.everyone.rank, self.everyone.size, self.everyone.hosts = rank, len(hosts), hosts
        self.everyone.channels, self.everyone.pool, self.everyone.chunk_size = scope.channels, pool, chunk_size
        self.everyone.devices = devices
        self.precedents = {}
        self.owed = []

    cdef bint is_ready(self) except -1:
        """Whether `check_usable` would have nothing to do."""
        return not self.scope.closed and not self.owed and self.scope.reactor.on_own_loop()

    def check_usable(self):
        if self.scope.closed:
            raise ClosedError(self.scope.why_closed)
        if not self.scope.reactor.on_own_loop():
            raise RuntimeError(
                "a context is used from its own event loop only, and a call starts as soon as it is made. "
                "From another thread, make the call inside an `async def` and pass that function's "
                "coroutine to asyncio.run_coroutine_threadsafe, or use aiocoll.blocking"
            )
        self._do_owed()

    def before_next_call(self, duty):
        """Call `duty` on the context's loop: at once, or from another thread soon and before any later call."""
        if self.scope.closed:
            return
        self.owed.append(duty)
        if self.scope.reactor.on_own_loop():
            self._do_owed()
        else:
            with suppress(RuntimeError):  # the loop is closed
                self.scope.reactor.loop.call_soon_threadsafe(self._do_owed)

    def _do_owed(self):
        while self.owed and not self.scope.closed:
            self.owed.pop(0)()

    def start(self, bytes tag, timeout, Plan plan not None):
        """Start `plan`. The operation gives `plan.result`, or else what the coroutine returns."""
        return self.launch(tag, timeout, plan, None, None, plan.result)

    cdef Operation launch(self, bytes tag, timeout, Plan plan, Span first, Span second, result):
        cdef bytes signature = plan.signature
        if self.scope.unplaced is not None and tag[0] == ord("c"):
            signature += self.scope.unplaced.mark(tag)
        cdef Call call = self.scope._open(tag, signature)
        cdef Operation operation = Operation.__new__(Operation)
        cdef Strand main
        cdef Group group
        operation.reactor, operation.call, operation.result = self.scope.reactor, call, result
        operation.discard, operation.routine = plan.discard, plan.routine
        call.timeout = timeout
        self.scope.reactor.track(call)
        try:
            if call.mailbox is not None and (
                call.mailbox.arrived or call.early_notes is not None or self.scope.broken is not None
            ):
                self.scope.greet(call)
            if not call.failed:
                group = self.everyone.copy()
                group.call, group.reducer = call, plan.reducer
                main = operation.main = Strand.__new__(Strand)
                main.reactor, main.call = operation.reactor, call
                if first is None:
                    main.coroutine = plan.body(group, *plan.args)
                elif second is None:
                    main.coroutine = plan.body(group, first)
                else:
                    main.coroutine = plan.body(group, first, second)
                main.run()
        except BaseException as error:
            operation.heeded = True
            call.waiter = operation
            operation.interrupt(error)
            error._took_its_place = True
            raise
        if call.pending:
            call.waiter = operation
        else:
            operation.run()
        return operation
