"""The order of one context's calls, which `ledger.h` keeps, and the record of those that have ended."""

from operator import index

cimport cython
from cpython.bytearray cimport PyByteArray_Resize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject, Py_XDECREF, Py_XINCREF
from libc.string cimport memcpy

from aiocoll_transports.engine.core cimport *
from aiocoll_transports.protocol.matching.call cimport copy_pointers, make_envelope, tag_of

# The first byte of a tag keeps these kinds of call apart.
COLLECTIVE, MESSAGE, AGREEMENT, UPKEEP = b"c", b"m", b"a", b"u"

DEFAULT_TAG, DEFAULT_MESSAGE_TAG = b"c#0", b"m#0"
OWN_MESSAGE = b"m!"  # how an `OwnTag` begins
# What a `recv` of any tag gives as its tag, and how that is encoded.
WILDCARD, WILDCARD_TAG = object(), b"m*"
GENERATION = CALLS_PER_GENERATION
cdef bytes default_tag = DEFAULT_TAG, default_message_tag = DEFAULT_MESSAGE_TAG


cdef extern from *:
    """
    #define prefetch_to_write(address) __builtin_prefetch(address, 1)
    """
    void prefetch_to_write(const void* address)


cdef enum:
    HISTORY = 1024
    RECORDS_PER_GROWTH = 32
    CALLS_PER_SWEEP = 1024
    LINE_START_BYTES = 80
    TRACE_BATCH_BYTES = 32 << 10
    TAG_TEXT_LIMIT = 256


@cython.final
cdef class OwnTag:
    """A tag of the library's own messages. It equals none of a user's, and a `recv` of any tag passes it by."""

    cdef readonly str name

    def __init__(self, str name not None):
        self.name = name


cpdef bytes encode_tag(bytes space, tag):
    """A user's tag as it travels: by value, and 1 apart from "1"."""
    cdef bytes text
    if type(tag) is int and not tag and (space is COLLECTIVE or space is MESSAGE):
        return default_tag if space is COLLECTIVE else default_message_tag
    if isinstance(tag, str):
        text = b"$" + tag.encode("utf-8", "surrogatepass")
    elif tag is WILDCARD:
        return WILDCARD_TAG
    elif type(tag) is OwnTag:
        text = b"!" + (<OwnTag>tag).name.encode("utf-8", "surrogatepass")
    else:
        try:
            text = b"#%d" % index(tag)
        except TypeError:
            raise TypeError(f"tag must be an int or a str, not {tag!r}") from None
    if len(text) - 1 > TAG_TEXT_LIMIT:
        raise ValueError(
            f"tag takes {len(text) - 1} bytes and the limit is {TAG_TEXT_LIMIT}; use a shorter one"
        )
    text = space + text
    return (
        default_tag if text == default_tag else default_message_tag if text == default_message_tag else text
    )


cpdef decode_tag(bytes tag):
    if tag == WILDCARD_TAG:
        return "*"
    return int(tag[2:]) if tag[1:2] == b"#" else tag[2:].decode("utf-8", "surrogatepass")


def rebase(uint64_t sequence, uint64_t base):
    """A number after its tag's calls have been renumbered from `base`, or None if it lies before that."""
    return None if sequence < base else rebased(sequence, base)


cdef class Ledger(CallOwner):
    """Numbers one context's calls, and remembers the last few."""

    def __cinit__(self):
        ledger_init(&self.raw, NULL, 0)

    def __init__(self, ChannelOwner router not None, uint64_t context):
        ledger_init(&self.raw, &router.raw, context)
        self.router, self.reactor, self.context = router, router.reactor, context
        self.pool = Pool(0)
        self.channels, self.rank_by_channel, self.early_notes, self.tallies = [], {}, {}, {}
        self.history = History()
        self.keeps_history = True
        self.traced = bytearray()
        self.calls_to_next_sweep = CALLS_PER_SWEEP

    def __dealloc__(self):
        if self.closed:  # or else its reactor is garbage too, or the parent's
            ledger_destroy(&self.raw)

    # What a subclass decides

    cpdef greet(self, Call call):
        """Hold a call that has just been made against what came before it."""
        raise NotImplementedError

    cpdef sweep_due(self):
        raise NotImplementedError

    cpdef renumber(self, bytes tag, epoch, sequence):
        """A peer's number in this rank's epoch, or None for a call that is over everywhere."""
        raise NotImplementedError

    cpdef late_offer(self, Channel channel, number, bytes tag, sequence):
        """Answer the offer of a message for a call that is over here."""
        raise NotImplementedError

    cpdef bint has_lost(self, Channel channel) except -1:
        raise NotImplementedError

    # Opening

    cdef Call new_call(self, bytes tag, bytes signature):
        cdef Call call = Call.__new__(Call)
        call.owner, call.reactor, call.tag, call.signature = self, self.reactor, tag, signature
        if self.tracer is not None:
            call.started_ns = now_ns()
        return call

    cdef bint enter_call(self, Call call, envelope_t* envelope) noexcept:
        """With the lock: give a call its place in the order, and the caller its first hold.

        False without memory.
        """
        call.raw = ledger_open(&self.raw, envelope, &self.pool.raw, <void*>call)
        if call.raw != NULL:
            call.pending = 1
            Py_INCREF(call)
        return call.raw != NULL

    cdef bint must_greet(self, Call call) noexcept:
        """With the lock: whether anything that came early may be against the call."""
        cdef list_t* node = call.raw.own_mailbox.held.next
        while node != &call.raw.own_mailbox.held:
            if not envelopes_equal(held_at(node).envelope, call.raw.envelope):
                return True
            node = node.next
        return (self.broken is not None or len(self.early_notes)) and call.tag[0] != TAG_OF_MESSAGE

    cdef int count_call(self, Call call) except -1:
        cdef char space = call.tag[0]
        self.collectives_made += space == ord("c")
        if call.tag is not default_tag and space != TAG_OF_MESSAGE and space != TAG_OF_UPKEEP:
            self.calls_to_next_sweep -= 1
            if not self.calls_to_next_sweep:
                self.calls_to_next_sweep = CALLS_PER_SWEEP
                self.sweep_due()
        return 0

    def open(self, bytes tag not None, bytes signature not None):
        """Give a call its place in the order, and greet it. It has one activity."""
        cdef Call call = self.new_call(tag, signature)
        cdef envelope_t* envelope = make_envelope(self.context, tag, signature)
        cdef bint is_open = False, is_disputed = False
        try:
            self.reactor.lock()
            is_open = self.enter_call(call, envelope)
            is_disputed = is_open and self.must_greet(call)
            self.reactor.unlock()
        finally:
            envelope_release(envelope)
        if not is_open:
            raise MemoryError
        call.activities = 1
        self.reactor.coroutines += 1
        self.count_call(call)
        return call, is_disputed

    def skipped(self, bytes tag not None, uint64_t sequence):
        """A record for a call that only peers have made, and that this rank has passed by."""
        cdef Call call = self.new_call(tag, b"call")
        call.last_sequence, call.pending = sequence, 1
        return call

    def retire(self, Call call not None):
        """Strike off a call that has been failed and holds nothing."""
        if call.raw == NULL:
            self.retired(call)
        else:
            call.conclude()

    def close(self):
        """Take no more messages."""
        self.reactor.lock()
        ledger_close(&self.raw)
        self.closed = True
        self.reactor.unlock()

    def disown(self):
        """In a forked child, which must not touch the engine. Nothing of it is ever freed there."""
        Py_INCREF(self)
        self.closed = True

    # Lanes

    cdef lane_t* locked_lane(self, bytes tag, bint makes) except? NULL:
        """Takes the lock, and returns the lane, or null if there is none and it is not to be made."""
        cdef envelope_t* name = make_envelope(self.context, tag, b"")
        cdef lane_t* lane
        try:
            self.reactor.lock()
            lane = ledger_lane(&self.raw, name) if makes else ledger_find_lane(&self.raw, name)
        finally:
            envelope_release(name)
        if lane == NULL and makes:
            self.reactor.release()
            raise MemoryError
        return lane

    def next_sequence(self, bytes tag not None):
        cdef lane_t* lane = self.locked_lane(tag, False)
        cdef uint64_t sequence = 0 if lane == NULL else lane.next_sequence
        self.reactor.release()
        return sequence

    def floor(self, bytes tag not None):
        """The number below which this rank has finished all calls of the tag."""
        cdef lane_t* lane = self.locked_lane(tag, False)
        cdef uint64_t sequence = 0 if lane == NULL else lane_floor(lane)
        self.reactor.release()
        return sequence

    def find_call(self, bytes tag not None, uint64_t sequence):
        """The call if this rank has made it, while it is under way or remembered; else None."""
        cdef lane_t* lane = self.locked_lane(tag, False)
        cdef call_t* raw = NULL if lane == NULL else lane_find_call(lane, sequence)
        cdef void* owner = NULL if raw == NULL else raw.owner
        self.reactor.release()
        if owner != NULL:
            return <Call>owner
        return self.history.find(tag, sequence)

    def lanes(self):
        """The next sequence number of each tag in use, which is zero for `send` and `recv`.

        Safe from any thread.
        """
        found = copy_pointers(self.reactor, gather_lanes, &self.raw)
        try:
            return {
                tag_of(<envelope_t*><size_t>name): number for name, number in zip(found[::2], found[1::2])
            }
        finally:
            for name in found[::2]:
                envelope_release(<envelope_t*><size_t>name)

    def open_calls(self):
        """The calls made here that have not been retired. Safe from any thread."""
        calls = [<Call><void*><size_t>owner for owner in copy_pointers(self.reactor, gather_calls, &self.raw)]
        for call in calls:
            Py_DECREF(call)
        return calls

    def held_messages(self):
        """The tag, sender and length of each message that waits for its receive. Safe from any thread."""
        found = copy_pointers(self.reactor, gather_messages, &self.raw)
        try:
            return [
                (tag_of(<envelope_t*><size_t>envelope), <Channel><void*><size_t>owner, nbytes)
                for envelope, owner, nbytes in zip(found[::3], found[1::3], found[2::3])
            ]
        finally:
            for envelope in found[::3]:
                envelope_release(<envelope_t*><size_t>envelope)

    def mark_abandoned(self, Channel channel not None, bytes tag not None, bint is_abandoned):
        """While it is so, the calls of this tag with this peer are in trouble, and its messages are dropped."""
        cdef channel_t* raw = channel.raw()
        cdef envelope_t* name = make_envelope(self.context, tag, b"")
        cdef bint has_room = True
        try:
            self.reactor.lock()
            if is_abandoned:
                has_room = ledger_abandon(&self.raw, raw, name)
            else:
                ledger_forget_abandoned(&self.raw, raw, name)
            self.reactor.unlock()
        finally:
            envelope_release(name)
        if not has_room:
            raise MemoryError

    def put_off_sweep(self):
        """One has begun before this rank's calls made it due."""
        self.calls_to_next_sweep += CALLS_PER_SWEEP

    def start_generation(self, bytes tag not None):
        """Returns its first number, and those of earlier calls for which peers had sent something."""
        cdef lane_t* lane = self.locked_lane(tag, True)
        cdef uint64_t first
        try:
            early = copy_pointers(self.reactor, gather_early, lane)
            ledger_fence(lane)
            first = lane.next_sequence
        finally:
            self.reactor.unlock()
        return first, [sequence for sequence in early if sequence < first]

    @property
    def epoch(self):
        return self.raw.epoch

    def next_epoch(self, dict bases not None):
        """Count each tag's calls from its base."""
        cdef lane_t* lane
        cdef uint64_t base
        cdef Call call
        for tag, base in bases.items():
            lane = self.locked_lane(tag, False)
            if lane != NULL:
                lane.next_base = base
            self.reactor.release()
        self.reactor.lock()
        ledger_renumber(&self.raw)
        self.reactor.release()
        past, self.history = self.past_calls(), History()
        for call in past:
            if call.last_sequence >= (base := bases.get(call.tag, 0)):
                call.last_sequence = rebased(call.last_sequence, base)
                self.history.add(call)

    # Peers

    @property
    def ranks(self):
        """Each member's, by its channel."""
        return self.rank_table()

    cdef dict rank_table(self):
        if len(self.rank_by_channel) != len(self.channels):
            self.rank_by_channel = {channel: rank for rank, channel in enumerate(self.channels)}
        return self.rank_by_channel

    def mark_departed(self, Channel channel not None):
        cdef channel_t* raw = channel.raw()
        self.reactor.lock()
        cdef peer_t* peer = ledger_peer(&self.raw, raw)
        if peer != NULL and not peer.has_departed:
            peer.has_departed = True
            self.raw.departed += 1
        self.reactor.release()
        if peer == NULL:
            raise MemoryError

    def traffic(self):
        """The bytes of payload sent to and received from each channel with which there have been any."""
        found = copy_pointers(self.reactor, gather_traffic, &self.raw)
        rows = zip(found[::3], found[1::3], found[2::3])
        return {
            <Channel><void*><size_t>owner: (sent, received)
            for owner, sent, received in rows
            if sent or received
        }

    # The record

    cdef int retired(self, Call call) except -1:
        if call.watch is not None:
            call.watch.stop()
            call.watch = call.probed_channels = None
        if call.tag[0] != TAG_OF_UPKEEP:
            self.account(call)
        return self.history.add(call) if self.keeps_history else 0

    cdef Tally tally_for(self, str kind):
        return self.tallies.get(kind) or self.tallies.setdefault(kind, Tally())

    cdef int account(self, Call call) except -1:
        if call.tally is None and (call.signature is not self.last_tallied or call.tag[0] == TAG_OF_MESSAGE):
            self.last_tallied, self.last_tally = call.signature, self.tally_for(call.kind)
        cdef Tally tally = self.last_tally if call.tally is None else call.tally
        tally.calls += 1
        tally.failures += call.failed
        tally.bytes_sent += call.bytes_sent
        tally.bytes_received += call.bytes_received
        if call.started_ns:
            self.trace(call, now_ns())
        return 0

    cdef int trace(self, Call call, long long end) except -1:
        """Add a line to `traced`. Most of it is the same as for the last call, and the tracer wrote that."""
        cdef Py_ssize_t held = len(self.traced)
        if call.signature is not self.traced_signature or call.tag is not self.traced_tag or call.failed:
            self.line_ending = self.tracer.line_ending(call)
            self.traced_signature = None if call.failed or call.tag[0] == TAG_OF_MESSAGE else call.signature
            self.traced_tag = call.tag
        PyByteArray_Resize(self.traced, held + LINE_START_BYTES + len(self.line_ending))
        cdef char* lines = self.traced
        cdef char* cursor = put(lines + held, b'["call"')
        cursor = put_number(put_number(put_number(cursor, self.trace_number), call.started_ns), end)
        PyByteArray_Resize(self.traced, put(cursor, self.line_ending) - lines)
        if not held or held > TRACE_BATCH_BYTES:
            self.tracer.has_news(self)
        return 0

    def past_calls(self, size_t most=HISTORY):
        """The last calls to have ended, oldest first."""
        return self.history.last(min(most, <size_t>HISTORY))


@cython.final
cdef class History:
    """The last calls to have ended, packed so that a new one displaces little from the cache."""

    def __dealloc__(self):
        cdef size_t index
        for index in range(min(self.count, <size_t>HISTORY)):
            release_record(&self.records[index])
        PyMem_Free(self.records)

    cdef int add(self, Call call) except -1:
        cdef Record displaced
        cdef Record* record
        if self.count < HISTORY and self.count % RECORDS_PER_GROWTH == 0:
            record = <Record*>PyMem_Realloc(self.records, (self.count + RECORDS_PER_GROWTH) * sizeof(Record))
            if record == NULL:
                raise MemoryError
            self.records = record
        record = &self.records[self.count % HISTORY]
        displaced = record[0]
        record.tag, record.signature = new_reference(call.tag), new_reference(call.signature)
        record.failure, record.sequence = new_reference(call.failure), call.last_sequence
        record.receives = call.receives
        self.count += 1
        prefetch_to_write(record + 2)  # it has long since left the cache
        if self.count > HISTORY:
            release_record(&displaced)
        return 0

    cdef Call find(self, bytes tag, uint64_t sequence):
        cdef size_t index
        for index in range(min(self.count, <size_t>HISTORY)):
            if self.records[index].sequence == sequence and <bytes>self.records[index].tag == tag:
                return self.call(index)
        return None

    cdef list last(self, size_t most):
        cdef size_t number, count = self.count
        return [self.call(number % HISTORY) for number in range(count - min(count, most), count)]

    cdef Call call(self, size_t index):
        cdef Call call = Call.__new__(Call)
        cdef Record* record = &self.records[index]
        call.tag, call.signature = <bytes>record.tag, <bytes>record.signature
        call.failure, call.last_sequence = <object>record.failure, record.sequence
        call.receives = record.receives
        return call


cdef inline PyObject* new_reference(object value) noexcept:
    Py_INCREF(value)
    return <PyObject*>value


cdef inline void release_record(const Record* record) noexcept:
    Py_XDECREF(record.tag)
    Py_XDECREF(record.signature)
    Py_XDECREF(record.failure)


cdef size_t gather_lanes(void* ledger, void** into) noexcept:
    """A reference to the name, and the next number, for each."""
    cdef list_t* head = &(<ledger_t*>ledger).lanes
    cdef list_t* node = head.next
    cdef size_t count = 0
    while node != head:
        if into != NULL and lane_is_in_use(lane_at(node)):
            into[count] = envelope_retain(lane_at(node).name)
            into[count + 1] = <void*>lane_at(node).next_sequence
        node, count = node.next, count + 2 * lane_is_in_use(lane_at(node))
    return count


cdef size_t gather_calls(void* ledger, void** into) noexcept:
    """A new reference to each."""
    cdef list_t* lanes = &(<ledger_t*>ledger).lanes
    cdef list_t* lane = lanes.next
    cdef list_t* node
    cdef size_t count = 0
    while lane != lanes:
        node = lane_at(lane).calls.next
        while node != &lane_at(lane).calls:
            if call_at(node).owner != NULL and into != NULL:
                into[count] = call_at(node).owner
                Py_XINCREF(<PyObject*>into[count])
            count += call_at(node).owner != NULL
            node = node.next
        lane = lane.next
    return count


cdef size_t gather_mailbox(mailbox_t* mailbox, void** into, size_t count) noexcept:
    cdef list_t* node = mailbox.held.next
    while node != &mailbox.held:
        if into != NULL:
            into[count] = envelope_retain(held_at(node).envelope)
            into[count + 1] = held_at(node).channel.owner
            into[count + 2] = <void*>held_at(node).size
        node, count = node.next, count + 3
    return count


cdef size_t gather_messages(void* ledger, void** into) noexcept:
    """A reference to the envelope, the channel and the size, for each."""
    cdef list_t* lanes = &(<ledger_t*>ledger).lanes
    cdef list_t* lane = lanes.next
    cdef list_t* node
    cdef size_t count = 0
    while lane != lanes:
        count, node = gather_mailbox(&lane_at(lane).mailbox, into, count), lane_at(lane).calls.next
        while node != &lane_at(lane).calls:
            if call_at(node).state == CALL_EARLY:
                count = gather_mailbox(&call_at(node).own_mailbox, into, count)
            node = node.next
        lane = lane.next
    return count


cdef size_t gather_early(void* lane, void** into) noexcept:
    cdef list_t* node = (<lane_t*>lane).calls.next
    cdef size_t count = 0
    while node != &(<lane_t*>lane).calls:
        if call_at(node).state == CALL_EARLY and into != NULL:
            into[count] = <void*>call_at(node).sequence
        count += call_at(node).state == CALL_EARLY
        node = node.next
    return count


cdef size_t gather_traffic(void* ledger, void** into) noexcept:
    cdef list_t* head = &(<ledger_t*>ledger).peers
    cdef list_t* node = head.next
    cdef size_t count = 0
    while node != head:
        if into != NULL:
            into[count] = peer_at(node).channel.owner
            into[count + 1] = <void*>peer_at(node).bytes_sent
            into[count + 2] = <void*>peer_at(node).bytes_received
        node, count = node.next, count + 3
    return count


cdef inline char* put(char* cursor, bytes text) noexcept:
    memcpy(cursor, <char*>text, len(text))
    return cursor + len(text)


cdef inline char* put_number(char* cursor, uint64_t number) noexcept:
    """A comma and the digits. `snprintf` is several times slower."""
    cdef char digits[21]
    cdef int first = 21
    while first == 21 or number:
        first -= 1
        digits[first] = ord("0") + number % 10
        number //= 10
    digits[first - 1] = ord(",")
    memcpy(cursor, digits + first - 1, 22 - first)
    return cursor + 22 - first
