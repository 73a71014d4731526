"""`Operation`: what the caller holds of a call under way."""

import warnings
from asyncio import CancelledError
from types import GenericAlias

cimport cython
from cpython.ref cimport Py_INCREF, PyObject

from aiocoll._engine.arrays cimport Plain, see_plainly
from aiocoll._engine.group cimport unwind
from aiocoll._engine.plans cimport Unmade
from aiocoll_transports.devices.span cimport Span
from aiocoll_transports.engine.core cimport event_at, list_is_empty
from aiocoll_transports.protocol.matching.ledger cimport decode_tag

from aiocoll._engine.finalizers import defer_if_unsafe, in_collector
from aiocoll_transports.errors import ClosedError
from aiocoll_transports.protocol.matching import ledger


cdef extern from "Python.h":
    ctypedef enum PySendResult:
        PYGEN_RETURN, PYGEN_ERROR, PYGEN_NEXT
    ctypedef struct PyAsyncMethods:
        PySendResult (*am_send)(PyObject*, PyObject*, PyObject**) except PYGEN_ERROR
    ctypedef struct TypeObject "PyTypeObject":
        PyAsyncMethods* tp_as_async
        object (*tp_new)(TypeObject* kind, object args, PyObject* keywords)


cdef object READY = object()
cdef bytes DEFAULT_MESSAGE_TAG = ledger.DEFAULT_MESSAGE_TAG


cdef object new_named(kind, tuple fields):
    """A named tuple's own `__new__` is Python."""
    return (<TypeObject*>tuple).tp_new(<TypeObject*>kind, (fields,), NULL)


@cython.final
cdef class Operation(Job):
    """A call that is under way. It advances by itself, and owns its buffers until it ends.

    asyncio treats it as a coroutine: await it, or pass it to `create_task`, `gather` or `wait_for`.
    `asyncio.wait` takes only tasks, so wrap it in `create_task` for that. Cancelling the task that awaits it
    cancels the call, and the buffers are free when the `CancelledError` is raised.

    A call that returns a context, such as `Context.split`, can also be entered with `async with`, which
    closes the new context at the end of the block.
    """

    def __init__(self):
        raise TypeError("an Operation comes from a call on a context, such as ctx.allreduce(buf)")

    def __class_getitem__(cls, item):
        return GenericAlias(cls, item)

    def done(self):
        """Return whether the call has ended, with a result or an error. Its buffers are then free."""
        if not self.finished and self.reactor.on_own_loop() and not in_collector():
            self.reactor.catch_up()
        self.seen_done = self.finished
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

    async def __aenter__(self):
        result = await self
        if result is not None and not hasattr(type(result), "__aexit__"):
            raise TypeError(
                f"{self.__name__} returns no context, so it is not for `async with`; write `await` instead"
            )
        return result

    async def __aexit__(self, kind, error, traceback):
        if self.result is not None:
            await self.result.__aexit__(kind, error, traceback)

    def __iter__(self):
        return self

    def __next__(self):
        step = self.advance()
        if step is not READY:
            return step
        raise StopIteration(self.result)

    def send(self, value):
        """Part of the coroutine protocol, for asyncio to call. Await the operation instead."""
        return next(self)

    def throw(self, kind, value=None, traceback=None):
        """Part of the coroutine protocol, for asyncio to call. To stop the call, use `cancel`."""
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
        """Part of the coroutine protocol, for Python to call. To stop the call, use `cancel`."""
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
        return f"<Operation {self.call.owner.name_of(self.call)}, {state}>"

    @property
    def __name__(self):
        return self.call.owner.name_of(self.call)

    def __del__(self):
        if not self.heeded and self.call is not None:
            outcome = "" if self.error is None else f", and it failed with {self.error!r}"
            advice = "write `await`, or for asyncio.wait, `asyncio.create_task(operation)`"
            warnings.warn(f"{self.__name__} was never awaited{outcome}; {advice}", RuntimeWarning)

    @property
    def _buffers(self):
        """The address and length of what a schedule works on. See `Call.extent_around`."""
        cdef Plain plain
        found = []
        for each in self.first if type(self.first) is list else (self.first, self.second):
            if type(each) is Span:
                found.append((<size_t>(<Span>each).data, (<Span>each).nbytes))
            elif each is not None and see_plainly(each, &plain):
                found.append((<size_t>plain.data, plain.nbytes))
        return found

    def _when_done(self, callback):
        """In place of awaiting: have `callback(result, error)` called as soon as the call has ended."""
        self.heeded, self.on_done = True, callback
        if self.finished:
            self._report()

    def _report(self):
        callback, self.on_done = self.on_done, None
        self.call.forget_receipt()
        result, error = None, self.error
        try:
            result = self.take_result() if error is None else None
        except Exception as unmade:
            error = unmade
        callback(result, error)

    def _drive(self):
        """For a thread that has borrowed the loop, and is about to wait for the call."""
        if not self.finished:
            self.reactor.drive_as_borrower(self.call)

    cdef object advance(self):
        """What to yield to the task, or READY if the result is there for it to take."""
        cdef bint just_driven = False
        self.heeded = True
        if not self.finished:
            if self.reactor.forked:
                raise ClosedError(self.call.owner.why_closed)
            if not self.reactor.on_own_loop():
                raise RuntimeError("an Operation must be awaited on the loop of its context")
            self.reactor.drive(self.call)
            if not self.finished:
                return self.wait()
            just_driven = not self.reactor.overtime_end  # the clock was read a moment ago, within the slice
        if not (just_driven or self.yielded) and self.reactor.awake and self.reactor.slice_is_over():
            self.yielded = self.reactor.task_stands_by = True
            return None  # a run of calls that never wait must not starve the loop
        self.take_result()
        return READY

    cdef object take_result(self):
        self.call.forget_receipt()
        if self.error is not None:
            raise self.error
        self.discard = self.first = self.custody = None
        if type(self.result) is Unmade:
            self.result = (<Unmade>self.result).make()
        return self.result

    cdef bint finish_quietly(self) except -1:
        """Retire the call if its end is the next event, and that runs no Python.

        Returns whether it has ended.
        """
        cdef Call call = self.call
        cdef bint is_next
        if self.finished or not self.reactor.engine.event_count or call.watch is not None or call.failed:
            return self.finished
        self.reactor.lock()
        events = &self.reactor.engine.events
        is_next = not list_is_empty(events) and event_at(events.next) == &call.raw.ended
        if is_next:
            call.strike_off()
        self.reactor.release()
        if is_next:
            call.retire()
        return is_next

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
            self.call.owner.failed_here(self.call, error)
        elif self.call.receipt.envelope != NULL:
            self.call.put_back()
            self.error, self.result, self.first, self.custody = error, None, None, None
        if not self.finished:
            self.call.conclude()
        if not self.finished:  # a trouble or a side call may be all that holds it
            self.reactor.catch_up()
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
        self.main = self.schedule_kept = self.second = None
        if self.message_type is None or call.failed:  # or else the message may yet have to be put back
            self.first = self.custody = None
        else:
            self.result = new_named(self.message_type, (self.result, call.owner.rank_table()[call.source()]))
        if call.receives and not call.failed and call.tag is not DEFAULT_MESSAGE_TAG:
            self.result.tag = decode_tag(call.received_tag())
        if call.failed:
            self.result = None
            unwind(call)
            self.give_up_result(self.error)
            call.owner.endpoint.flush()  # tell the peers now: the caller may block the loop next
        if self.on_done is not None:
            self._report()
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
