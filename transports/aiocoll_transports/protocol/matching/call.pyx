"""A call as Python sees it. `call.h` has its states, and `matching.h` says how messages find it.

The engine only reports what it sees. Whatever goes wrong is decided by the call's owner.
"""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_DECREF
from libc.stdlib cimport free, malloc

from aiocoll_transports.engine.core cimport *
from aiocoll_transports.engine.reactor cimport Job
from aiocoll_transports.protocol.wire.channel cimport channel_of

from aiocoll_transports.errors import InternalError
from aiocoll_transports.extents import Extent

cnp.import_array()


cdef envelope_t* make_envelope(uint64_t context, bytes tag, bytes signature) except NULL:
    if not 0 < len(tag) <= MAX_TAG or len(signature) > MAX_SIGNATURE:
        raise InternalError("an envelope does not fit a frame")
    cdef envelope_t* envelope = envelope_new(context, tag, len(tag), signature, len(signature))
    if envelope == NULL:
        raise MemoryError
    return envelope


cdef bytes tag_of(const envelope_t* envelope):
    return envelope_tag(envelope)[:envelope.tag_length]


cdef bytes signature_of(const envelope_t* envelope):
    return envelope_signature(envelope)[:envelope.signature_length]


cdef list copy_pointers(
    Reactor reactor, size_t (*gather)(void* subject, void** into) noexcept, void* subject
):
    """What `gather` finds under the lock, as ints. It is first called with no place, to count.

    No Python object is made meanwhile, for that could run a finalizer. A forked child finds nothing.
    """
    if reactor.forked:
        return []
    reactor.lock()
    cdef size_t count = gather(subject, NULL), index
    cdef void** pointers = <void**>malloc(count * sizeof(void*) + 1)
    if pointers != NULL:
        gather(subject, pointers)
    reactor.release()
    if pointers == NULL:
        raise MemoryError
    try:
        return [<size_t>pointers[index] for index in range(count)]
    finally:
        free(pointers)


@cython.final
cdef class Tally:
    """Running totals, of payload only."""


cdef class CallOwner:
    """What calls need of their context. Each of these methods handles one thing that can befall a call."""

    cpdef failed_here(self, Call call, error):
        """It was cancelled, or its own code raised."""
        raise NotImplementedError

    cpdef mismatched(self, Call call, Channel channel, bytes theirs):
        raise NotImplementedError

    cpdef misfit(self, Call call, Channel channel, uint32_t number, ours, theirs):
        """A message is not of the signature, or else the size, of the receive that it met."""
        raise NotImplementedError

    cpdef withdrawn(self, Call call, Channel channel):
        """The sender gave up a message that had met its receive."""
        raise NotImplementedError

    cpdef data_lost(self, Call call, Channel channel):
        """A message that has met its receive lost bytes when a connection broke."""
        raise NotImplementedError

    cpdef abandoned(self, Call call, Channel channel):
        """The messages of its tag with this peer have been ended."""
        raise NotImplementedError

    cpdef stranded(self, Call call, Channel channel):
        """It needs a member that is gone; with no channel, it receives from anyone and some are."""
        raise NotImplementedError

    cpdef waits_on(self, Call call, Channel channel):
        """It has stalled before, and now waits for this peer."""
        raise NotImplementedError

    cpdef fetch(self, Claim claim):
        """A receive into plain memory has met a message that only says where its bytes lie."""
        raise NotImplementedError

    cpdef watch(self, Call call):
        """It has had to wait."""
        raise NotImplementedError

    cpdef cannot_put_back(self):
        """There is no memory to keep the message of a cancelled `recv`."""
        raise NotImplementedError

    cdef dict rank_table(self):
        raise NotImplementedError

    cdef int retired(self, Call call) except -1:
        raise NotImplementedError


@cython.no_gc
cdef class Step(Waitable):
    """Work that a coroutine has posted.

    It keeps up to three things alive for as long as the engine uses them.
    """

    cdef int on_event(self, event_t* event) except -1:
        return self.end()

    cdef int end(self) except -1:
        if self.earlier is not None:
            self.earlier.later = self.later
        if self.later is not None:
            self.later.earlier = self.earlier
        else:
            self.call.last_step = self.earlier
        self.earlier = self.later = self.first = self.second = self.third = None
        return self.settle() if self.pending else 0


@cython.final
@cython.no_gc
cdef class Claim(Step):
    """A receive that has met its message, and waits for Python to say where the bytes go.

    It is done once the message is known. Then `accept`, `reject` or `settle_fetched` must follow.
    """

    cdef int learn(self, transfer_t* receive) except -1:
        cdef arrival_t arrival
        cdef bint is_withdrawn
        self.call.reactor.lock()
        is_withdrawn = receive.arrival == NULL
        if not is_withdrawn:
            arrival = receive.arrival[0]
            envelope_retain(arrival.envelope)
        self.call.reactor.release()
        if is_withdrawn:
            return False
        try:
            self.receive, self.channel = receive, channel_of(arrival.channel)
            self.signature, self.nbytes = signature_of(arrival.envelope), arrival.size
            self.number = arrival.number
            self.is_offer, self.is_indirect = arrival.awaits_grant, arrival.is_indirect
            if self.is_indirect and not self.is_offer:  # it is complete, so nobody else touches it
                self.descriptor = arrival.stash[:arrival.size]
        finally:
            envelope_release(arrival.envelope)
        return True

    @property
    def claimant(self):
        return self.call

    def accept(self, Span span not None):
        """Receive the message into `span`. Await the result."""
        if self.call.failed:
            return self
        self.first = self.call.receipt_memory = span
        self.pending = 1
        self.call.reactor.lock()
        receive_accept(self.receive, span.data, span.nbytes)
        cdef bint is_done = not self.latch.pending
        if is_done:
            engine_withdraw(&self.call.reactor.engine, &self.event)
        self.call.reactor.unlock()
        if is_done:
            self.end()
        return self

    def reject(self):
        """Drop the message. The call must then be failed."""
        if not self.call.failed:
            self.call.reactor.lock()
            receive_reject(self.receive)
            self.call.reactor.unlock()

    def settle_fetched(self, read_back=None):
        """The bytes have come another way.

        Should a `recv` be cancelled now, `read_back()` returns their span.
        """
        if not self.call.failed:
            self.call.read_back = read_back
            self.call.reactor.lock()
            receive_settle(self.receive)
            self.call.reactor.unlock()


@cython.final
@cython.no_gc  # the engine keeps it alive until it is retired, which undoes its cycles
cdef class Call(Waitable):
    """One rank's part in one call, or the record of it. It is pending until it has been retired.

    Its *activities* are its coroutines and what they do in Python. They hold it until they end, or it fails.
    """

    def __dealloc__(self):
        envelope_release(self.receipt.envelope)

    @property
    def context(self):
        return self.owner.context

    @property
    def sequence(self):
        return self.last_sequence if self.raw == NULL else self.raw.sequence

    @property
    def over(self):
        """Whether the outcome is settled, though a link may yet hold a buffer."""
        return self.failed or not self.pending

    @property
    def kind(self):
        """The name of the method that made the call."""
        if self.tag[0] != TAG_OF_MESSAGE:
            return self.signature.partition(b"(")[0].decode("ascii", "replace")
        return "recv" if not self.signature else "sendrecv" if self.receives else "send"

    @property
    def probed(self):
        """The channels that have been asked about this call. None until it has stalled."""
        return self.probed_channels

    def start_probing(self):
        if self.probed_channels is None and self.raw != NULL:
            self.probed_channels = {}
            self.reactor.lock()
            self.raw.is_probed = True
            self.reactor.release()

    def held_signatures(self):
        """Who sent each message that this collective has yet to receive, and in what call."""
        found = [] if self.raw == NULL else copy_pointers(self.reactor, gather_held, <void*>self)
        try:
            return [
                (<Channel><void*><size_t>owner, signature_of(<envelope_t*><size_t>envelope))
                for owner, envelope in zip(found[::2], found[1::2])
            ]
        finally:
            for envelope in found[1::2]:
                envelope_release(<envelope_t*><size_t>envelope)

    def awaited(self, bint blocked_only=False):
        """The channels of unfinished transfers; None stands for any sender.

        With `blocked_only`, just those that cannot finish unless the peer takes a step in this call.
        """
        if self.raw == NULL:
            return []
        found = copy_pointers(self.reactor, gather_blocked if blocked_only else gather_awaited, <void*>self)
        if self.survey is not None and self.survey.awaited is not None:
            found.append(<size_t><void*>self.survey.awaited)
        return [<Channel><void*><size_t>owner if owner else None for owner in dict.fromkeys(found)]

    def count(self, Channel channel not None, int64_t sent=0, int64_t received=0):
        """Correct the context's totals, where the payload is not what the link has carried."""
        cdef channel_t* raw = channel.raw()
        if self.raw != NULL and self.raw.accountant != NULL:
            self.reactor.lock()
            ledger_count(self.raw.accountant, raw, sent, received)
            self.reactor.release()

    def notify_of_failure(self, dependant):
        """Have `dependant.give_up()` called as soon as this call fails."""
        self.on_failure = [*(self.on_failure or ()), dependant]

    def serve(self, Call principal not None, on_end):
        """Make this a side call. It counts as `principal`'s and holds it, and fails if that does.

        `on_end()` is called once this one is over, and before `principal` is let go.
        """
        principal.hold()
        principal.notify_of_failure(self)
        self.reactor.lock()
        self.raw.accountant = principal.raw.accountant
        self.reactor.release()
        self.waiter = Ending(principal, on_end)

    def finish(self):
        """For a call that runs no coroutine: end the activity with which it was opened."""
        self.leave()

    # Work

    cdef Step post(self, Step work, const step_t* step):
        self.reactor.lock()
        if self.reactor.awake and step.kind >= STEP_COPY and self.reactor.slice_is_over():
            self.reactor.engine.effort = EFFORT_PER_ROUND  # so that a run of local steps lets the loop turn
        step_post(self.raw, step, self.strand, &work.latch)
        self.track(work)
        self.reactor.unlock()
        return work

    cdef Step post_schedule(self, Step work, const routine_t* routine, const operands_t* operands):
        self.reactor.lock()
        schedule_start(self.raw, routine, operands, self.strand, &work.latch)
        self.track(work)
        self.reactor.unlock()
        return work

    cdef void track(self, Step work) noexcept:
        """With the lock: list work that has just been posted, unless it is done already."""
        work.call, work.event.owner = self, <void*>work
        if work.latch.pending:
            work.latch.event, work.pending = &work.event, 1
            work.earlier, self.last_step = self.last_step, work
            if work.earlier is not None:
                work.earlier.later = work

    cdef object extent_around(self, size_t address, size_t nbytes, bint of_steps):
        """The whole buffer of which a transfer moves these bytes, or None. It ends with the call.

        That is one of the caller's, or with `of_steps` any array that a coroutine's step works on.
        """
        cdef Step step = self.last_step if of_steps else None
        if self.extents is None:
            self.extents = [Extent(*buffer) for buffer in getattr(self.waiter, "_buffers", ())]
        for extent in self.extents:
            if extent.covers(address, nbytes):
                return extent
        while step is not None:
            for span in step.first, step.second:
                array = (<Span>span).owner if type(span) is Span else None
                if isinstance(array, cnp.ndarray) and cnp.PyArray_IS_C_CONTIGUOUS(array):
                    start = <size_t>cnp.PyArray_DATA(array)
                    if start <= address and address + nbytes <= start + array.nbytes:
                        self.extents = [extent for extent in self.extents if extent.nbytes]
                        self.extents.append(Extent(start, array.nbytes, array))
                        return self.extents[-1]
            step = step.earlier
        return None

    cdef int hold(self) except -1:
        """Keep the call from ending, even if it fails, until `let_go`."""
        self.reactor.lock()
        call_hold(self.raw)
        self.reactor.release()
        return 0

    cdef int let_go(self) except -1:
        self.reactor.lock()
        call_release(self.raw)
        return self.reactor.unlock()

    cdef int enter(self) except -1:
        self.activities += 1
        if self.activities == 1 and not self.failed:
            self.reactor.coroutines += 1
            self.hold()
        return 0

    cdef int leave(self) except -1:
        self.activities -= 1
        if not self.activities and not self.failed:
            self.reactor.coroutines -= 1
            self.let_go()
        return 0

    cdef int linger(self) except -1:
        if not self.failed:
            self.owner.watch(self)
        return 0

    # Events

    cdef int on_event(self, event_t* event) except -1:
        if event.kind == CALL_ENDED:
            return self.retire()
        if event.kind == MESSAGE_CLAIMED:
            return self.on_claim(claimant_of(event))
        if event.kind == CALL_STARVED:
            self.owner.failed_here(self, MemoryError())
            return 0
        try:
            return 0 if self.failed else self.on_trouble(trouble_of(event))
        finally:
            self.reactor.lock()
            trouble_dismiss(trouble_of(event))
            self.reactor.unlock()

    cdef int on_trouble(self, trouble_t* trouble) except -1:
        cdef Channel channel = channel_of(trouble.channel)
        if trouble.theirs != NULL and self.tag[0] == TAG_OF_MESSAGE:
            self.tag = tag_of(trouble.theirs)  # so that a `recv` of any tag says which has failed
        if trouble.kind == MISMATCHED:
            self.owner.mismatched(self, channel, signature_of(trouble.theirs))
        elif trouble.kind == MISFIT_TYPE:
            ours, theirs = signature_of(self.raw.expected), signature_of(trouble.theirs)
            self.owner.misfit(self, channel, trouble.number, ours, theirs)
        elif trouble.kind == MISFIT_SIZE:
            self.owner.misfit(self, channel, trouble.number, trouble.our_size, trouble.their_size)
        elif trouble.kind == WITHDRAWN:
            self.owner.withdrawn(self, channel)
        elif trouble.kind == DATA_LOST:
            self.on_data_lost(channel)
        elif trouble.kind == ABANDONED:
            self.owner.abandoned(self, channel)
        elif trouble.kind == STRANDED:
            self.owner.stranded(self, channel)
        else:
            self.owner.waits_on(self, channel)
        return 0

    cdef int on_data_lost(self, Channel channel) except -1:
        """The error stands for the message, so only a caller who never sees it puts the loss back.

        A `sendrecv` first finishes its send, which would otherwise vanish.
        """
        self.reactor.lock()
        cdef receipt_t receipt = self.raw.receipt
        cdef bint must_wait = receipt.is_lost and call_is_sending(self.raw)
        if not must_wait:
            self.raw.receipt.envelope = NULL
        self.reactor.release()
        if not must_wait:
            self.owner.data_lost(self, channel)
            self.receipt = receipt
        return 0

    cdef int on_claim(self, transfer_t* receive) except -1:
        cdef Claim claim = <Claim>receive.latch.event.owner if receive.claims else Claim.__new__(Claim)
        claim.call = self
        if not claim.learn(receive):
            return 0  # a trouble follows
        if receive.claims:
            return claim.settle()
        self.owner.fetch(claim)
        return 0

    # Ending

    cpdef abandon(self, error):
        """Fail with `error`: send and receive no more."""
        cdef Step step = self.last_step
        if self.failed:
            return
        self.failed, self.error = True, error
        if self.raw == NULL:
            self.pending = 0
            return
        self.reactor.lock()
        call_abandon(self.raw)
        while step is not None:
            engine_withdraw(&self.reactor.engine, &step.event)
            step = step.earlier
        if self.activities:
            self.reactor.coroutines -= 1
            call_release(self.raw)
        self.receipt, self.raw.receipt.envelope = self.raw.receipt, NULL
        self.reactor.unlock()
        self.put_back()
        for dependant in self.on_failure or ():
            dependant.give_up()
        step = self.last_step
        while step is not None:  # they stay listed, and keep their memory, until no link has it on loan
            if step.pending:
                step.pending = 1
                step.settle()
            step = step.earlier

    def give_up(self):
        if not self.over:
            self.owner.failed_here(self, InterruptedError("the call that it served has failed"))

    cdef int conclude(self) except -1:
        """Retire the call now if it has ended, rather than when its event's turn comes."""
        cdef bint has_ended
        if self.raw == NULL or engine_is_held_here(&self.reactor.engine):
            return 0
        self.reactor.lock()
        has_ended = self.raw.state >= CALL_DONE
        self.reactor.release()
        return self.retire() if has_ended else 0

    cdef void strike_off(self) noexcept:
        """With the lock: part from the engine's call, which has ended."""
        cdef Step step = self.last_step
        while step is not None:
            engine_withdraw(&self.reactor.engine, &step.event)
            step = step.earlier
        self.last_sequence = self.raw.sequence
        self.bytes_sent, self.bytes_received = self.raw.bytes_sent, self.raw.bytes_received
        if self.raw.receipt.envelope != NULL:
            self.receipt = self.raw.receipt
        call_retire(self.raw)
        self.raw = NULL

    cdef int retire(self) except -1:
        cdef Job waiter = self.waiter
        cdef Step step
        if self.raw != NULL:
            self.reactor.lock()
            self.strike_off()
            self.reactor.unlock()
        self.pending, self.waiter, self.on_failure = 0, None, None
        Py_DECREF(self)  # the engine's reference. Every caller has one of its own
        while self.last_step is not None:
            step = self.last_step
            step.end()
        try:
            self.owner.retired(self)
            while self.extents:
                self.extents.pop().end()
        finally:
            if waiter is not None:
                waiter.run()
            self.error = None
        return 0

    cdef Channel source(self):
        """Whose message a `recv` got."""
        return channel_of(self.receipt.channel if self.raw == NULL else self.raw.receipt.channel)

    cdef bytes received_tag(self):
        """Of a `recv` that has ended."""
        return self.tag if self.receipt.envelope == NULL else tag_of(self.receipt.envelope)

    cdef int keep_message(self) except -1:
        """The `recv` has had its message, even if it fails now."""
        self.reactor.lock()
        envelope_release(self.raw.receipt.envelope)
        self.raw.receipt.envelope = NULL
        self.reactor.release()
        return 0

    cdef int put_back(self) except -1:
        """Return the message of a `recv` whose caller will never see it."""
        cdef Span span
        cdef bint has_room
        try:
            if self.receipt.envelope == NULL:
                return 0
            if self.read_back is not None:
                span = self.read_back()
                if span is None:
                    return 0
                self.receipt.data, self.receipt.pieces = span.data, NULL
            self.reactor.lock()
            has_room = receipt_put_back(&self.receipt, &self.owner.raw)
            self.reactor.unlock()
            if not has_room:
                self.owner.cannot_put_back()
        finally:
            self.forget_receipt()
        return 0

    cdef void forget_receipt(self) noexcept:
        envelope_release(self.receipt.envelope)
        self.receipt.envelope = NULL
        self.receipt_memory = self.read_back = None


@cython.final
cdef class Ending(Job):
    """What follows the end of a side call."""

    cdef Call principal
    cdef object on_end

    def __init__(self, Call principal, on_end):
        self.principal, self.on_end = principal, on_end

    cdef int run(self) except -1:
        try:
            self.on_end()
        finally:
            self.principal.let_go()
        return 0


cdef size_t gather_held(void* call, void** into) noexcept:
    """The channel and a reference to the envelope, for each."""
    cdef list_t* head = &(<Call>call).raw.own_mailbox.held
    cdef list_t* node = head.next
    cdef size_t count = 0
    while node != head:
        if into != NULL:
            into[count] = held_at(node).channel.owner
            into[count + 1] = envelope_retain(held_at(node).envelope)
        node, count = node.next, count + 2
    return count


cdef size_t gather_channels(call_t* call, void** into, bint blocked_only) noexcept:
    cdef list_t* node = NULL if call == NULL else call.transfers.next
    cdef transfer_t* transfer
    cdef channel_t* channel
    cdef size_t count = 0
    cdef bint is_awaited
    while call != NULL and node != &call.transfers:
        transfer, node = transfer_at(node), node.next
        channel = transfer.channel
        if transfer.state == SEND_WRITTEN:
            is_awaited = not blocked_only and channel.link != NULL and channel.link.peer_reads_loans
        elif transfer.state < SEND_WRITTEN:
            is_awaited = transfer.state == SEND_OFFERED or not blocked_only
        elif transfer.state == TRANSFER_OVER:
            is_awaited = False
        elif transfer.arrival == NULL:
            is_awaited = True
        else:
            is_awaited = not (blocked_only or arrival_is_complete(transfer.arrival))
            channel = transfer.arrival.channel
        if is_awaited and into != NULL:
            into[count] = NULL if channel == NULL else channel.owner
        count += is_awaited
    return count


cdef size_t gather_awaited(void* call, void** into) noexcept:
    return gather_channels((<Call>call).raw, into, False)


cdef size_t gather_blocked(void* call, void** into) noexcept:
    return gather_channels((<Call>call).raw, into, True)
