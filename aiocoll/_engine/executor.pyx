"""Starts the calls of one context: as schedules where they can be recorded, and else as coroutines."""

from contextlib import suppress

cimport cython
cimport numpy as cnp

from aiocoll._engine.group cimport Devices, Strand
from aiocoll._engine.recording cimport Recording
from aiocoll_transports.devices.span cimport Span, span_of
from aiocoll_transports.engine.core cimport *
from aiocoll_transports.engine.reactor cimport Reactor
from aiocoll_transports.protocol.matching.call cimport Call, make_envelope

from aiocoll_transports.errors import ClosedError
from aiocoll_transports.protocol.matching import ledger

cnp.import_array()

cdef enum:
    SCHEDULES_KEPT = 256

cdef bytes DEFAULT_TAG = ledger.DEFAULT_TAG, DEFAULT_MESSAGE_TAG = ledger.DEFAULT_MESSAGE_TAG


@cython.final
cdef class Executor:
    def __init__(self, Ledger comm not None, Devices devices not None, rank, tuple hosts, chunk_size):
        self.comm = comm
        self.everyone = Group.__new__(Group)
        self.everyone.rank, self.everyone.size, self.everyone.hosts = rank, len(hosts), hosts
        self.everyone.channels, self.everyone.pool = comm.channels, comm.pool
        self.everyone.chunk_size = chunk_size
        self.everyone.devices = devices
        self.schedules, self.owed = {}, []

    cdef bint is_ready(self) noexcept:
        """Whether `check_usable` would have nothing to do, on the context's own loop."""
        return not self.comm.closed and not len(self.owed)

    cpdef check_usable(self):
        if self.comm.closed:
            raise ClosedError(self.comm.why_closed)
        if not self.comm.reactor.on_own_loop():
            raise RuntimeError(
                "a context is used from its own event loop only, and a call starts as soon as it is made. "
                "From another thread, make the call inside an `async def` and pass that function's "
                "coroutine to asyncio.run_coroutine_threadsafe, or use aiocoll.blocking"
            )
        if self.owed:
            self._do_owed()

    def before_next_call(self, duty):
        """Call `duty` on the context's loop: at once, or from another thread before any later call."""
        if self.comm.closed:
            return
        self.owed.append(duty)
        if self.comm.reactor.on_own_loop():
            self._do_owed()
        else:
            with suppress(RuntimeError):  # the loop is closed
                self.comm.reactor.loop.call_soon_threadsafe(self._do_owed)

    def _do_owed(self):
        while self.owed and not self.comm.closed:
            self.owed.pop(0)()

    cpdef start(self, bytes tag, timeout, Invocation invocation):
        cdef Plan plan = invocation.plan
        cdef Operation operation
        if invocation.step != NULL:
            return self.run_step(tag, timeout, invocation)
        if plan is None:
            return self.run_coroutine(tag, timeout, invocation)
        cdef list spans = [span_of(<cnp.ndarray?>array) for array in invocation.arrays]
        key = plan.signature, plan.variant, len(spans)
        cdef Sized sized = self.schedules.get(key)
        if sized is None:
            sized = self.size(plan, plan.signature, spans, invocation.args)
            if sized.schedule is not None:
                self.keep(key, sized)
        operation = self.run_plan(tag, timeout, sized, spans, invocation.result)
        operation.invocation = invocation  # only the methods that an `Entry` stands before have plans
        return operation

    cdef int keep(self, key, Sized sized) except -1:
        if len(self.schedules) >= SCHEDULES_KEPT:
            self.schedules.clear()
        self.schedules[key] = sized
        return 0

    def prepare_stage(self, Plan plan not None, Span src not None, Span dst not None, tuple args not None):
        """For `Group.run_stage`: a part of a call, on any spans that have the lengths of these."""
        return self.size(plan, plan.signature, [src, dst], args)

    cdef Sized size(self, Plan plan, bytes signature, list spans, tuple args):
        """`plan` for spans of these lengths. Their memory is not touched."""
        cdef size_t nbytes = (<Span>spans[0]).nbytes if spans else 0
        cdef Sized sized = self.size_quickly(plan, signature, nbytes)
        cdef Group group
        sized.args = args
        if sized.schedule is None and plan.is_recordable:
            group = self.everyone.copy()
            group.recording, group.reducer = Recording.__new__(Recording), plan.reducer
            sized.schedule = group.recording.finish(plan.body(group, *group.recording.begin(spans), *args))
            if 0 < nbytes <= <size_t>plan.scales_to:
                plan.model = sized.schedule
        return sized

    cdef Sized size_quickly(self, Plan plan, bytes signature, size_t nbytes):
        """All of `size` that runs no Python. It has a schedule only if an earlier one scales to `nbytes`."""
        cdef Sized sized = Sized.__new__(Sized)
        sized.plan, sized.signature, sized.args = plan, signature, ()
        if plan.message_type is not None:
            sized.expected = make_envelope(self.comm.context, DEFAULT_MESSAGE_TAG, signature)
            sized.signature = b""
        if plan.scales(nbytes):
            sized.schedule, sized.scale = plan.model, nbytes
        return sized

    cdef Operation run_plan(self, bytes tag, timeout, Sized sized, list spans, result):
        cdef char* operands[2]
        cdef Invocation invocation
        cdef Operation operation
        cdef Py_ssize_t index
        # A send that has had to wait for its copy keeps later ones behind it, which only a group knows.
        if sized.schedule is not None and not (self.everyone.devices.deferred and tag[0] == TAG_OF_MESSAGE):
            operands[0] = operands[1] = NULL
            for index in range(len(spans)):
                operands[index] = (<Span>spans[index]).data
            return self.run_schedule(tag, timeout, sized, operands, spans, None, result)
        invocation = Invocation.__new__(Invocation)
        invocation.signature, invocation.body = sized.signature, sized.plan.body
        invocation.args = (*spans, *sized.args)
        invocation.reducer, invocation.result, invocation.sized = sized.plan.reducer, result, sized
        return self.run_coroutine(tag, timeout, invocation)

    cdef Operation new_operation(self, bytes tag, timeout, bytes signature):
        cdef Operation operation = Operation.__new__(Operation)
        if self.comm.unplaced is not None and tag[0] == ord("c"):
            signature += self.comm.unplaced.mark(tag)
        operation.reactor, operation.call = self.comm.reactor, self.comm.new_call(tag, signature)
        operation.call.timeout, operation.heeded = timeout, True
        return operation

    cdef int open(
        self, Operation operation, envelope_t* envelope, envelope_t* expected, Sized sized, char** operands,
        const step_t* step,
    ) except -1:
        """Give the call its place, and start its schedule or step if it has one. It may be over on return."""
        cdef Ledger comm = self.comm
        cdef Reactor reactor = comm.reactor
        cdef Call call = operation.call
        cdef operands_t bound
        reactor.lock()
        if not comm.enter_call(call, envelope):
            reactor.release()
            raise MemoryError
        call.waiter, call.activities = operation, 1
        reactor.coroutines += 1
        if expected != NULL:
            call.raw.expected = envelope_retain(expected)
        if comm.must_greet(call):
            reactor.unlock()
            comm.greet(call)
            reactor.lock()
        if sized is not None and not call.failed:
            if step == NULL:
                bound.parameters[0], bound.parameters[1], bound.scale = operands[0], operands[1], sized.scale
                schedule_start(call.raw, &sized.schedule.raw, &bound, 0, &call.raw.unawaited)
            else:
                step_post(call.raw, step, 0, &call.raw.unawaited)
            call.activities, reactor.coroutines = 0, reactor.coroutines - 1
            call_release(call.raw)
            if not reactor.gil_links:
                engine_hasten(&reactor.engine)
            if call.raw.state == CALL_DONE and reactor.engine.event_count == 1:  # no news comes before it
                call.strike_off()
                if not reactor.engine.calls:  # it needed no round, and the thread would think us gone
                    engine_count_round(&reactor.engine)
        reactor.release()
        reactor.wake()  # even if it is over, so that a run of such calls is cut into slices
        return comm.count_call(call)

    cdef Operation run_schedule(
        self, bytes tag, timeout, Sized sized, char** operands, first, second, result
    ):
        cdef Operation operation = self.new_operation(tag, timeout, sized.signature)
        operation.first, operation.second, operation.result = first, second, result
        return self.launch(operation, sized, operands, NULL)

    cdef Operation run_step(self, bytes tag, timeout, Invocation invocation):
        cdef Operation operation = self.new_operation(tag, timeout, invocation.sized.signature)
        operation.first, operation.result = invocation.step_memory, invocation.result
        if invocation.sized.expected != NULL:
            operation.call.receipt_memory = invocation.step_memory
        return self.launch(operation, invocation.sized, NULL, invocation.step)

    cdef Operation launch(self, Operation operation, Sized sized, char** operands, const step_t* step):
        cdef Call call = operation.call
        cdef bytes tag = call.tag
        cdef bint is_usual = (
            (tag is DEFAULT_TAG or tag is DEFAULT_MESSAGE_TAG) and call.signature is sized.signature
        )
        cdef envelope_t* envelope = sized.envelope
        if envelope == NULL or not is_usual:
            envelope = make_envelope(self.comm.context, tag, call.signature)
        operation.schedule_kept, operation.message_type = sized, sized.plan.message_type
        call.receives = sized.expected != NULL
        if sized.plan.tally is None:
            sized.plan.tally = self.comm.tally_for(call.kind)
        call.tally = sized.plan.tally
        try:
            self.open(operation, envelope, sized.expected, sized, operands, step)
            if call.raw == NULL:
                call.retire()
            elif call.failed:
                call.conclude()
        except BaseException as error:
            fail_started(operation, error)
            raise
        finally:
            if is_usual:
                sized.envelope = envelope
            else:
                envelope_release(envelope)
        operation.heeded = False
        return operation

    cdef Operation run_coroutine(self, bytes tag, timeout, Invocation invocation):
        cdef Operation operation = self.new_operation(tag, timeout, invocation.signature)
        cdef Call call = operation.call
        cdef Sized sized = invocation.sized
        cdef Group group = self.everyone.copy()
        cdef Strand main = Strand.__new__(Strand)
        cdef envelope_t* envelope = NULL
        cdef envelope_t* expected = NULL
        operation.result, operation.discard = invocation.result, invocation.discard
        call.receives, call.survey = invocation.receives, invocation.survey
        if sized is not None and sized.expected != NULL:
            expected, call.receives = envelope_retain(sized.expected), True
            operation.message_type, operation.first = sized.plan.message_type, invocation.args
        elif invocation.expects is not None:
            expected = make_envelope(self.comm.context, tag, invocation.expects)
        try:
            envelope = make_envelope(self.comm.context, tag, call.signature)
            self.open(operation, envelope, expected, None, NULL, NULL)
            if not call.failed:
                group.call, group.reducer = call, invocation.reducer
                group.is_collective = tag[0] != TAG_OF_MESSAGE
                main.reactor, main.call, operation.main = operation.reactor, call, main
                main.coroutine = invocation.body(group, *invocation.args)
                main.run()
            if call.failed or not call.activities:
                call.conclude()
        except BaseException as error:
            fail_started(operation, error)
            raise
        finally:
            envelope_release(envelope)
            envelope_release(expected)
        operation.heeded = False
        return operation


cdef int fail_started(Operation operation, error) except -1:
    if operation.call.pending or operation.finished:
        error._took_its_place = True
        operation.interrupt(error)
    return 0
