"""The order of one context's calls, and the record of those that have ended."""

from operator import index

cimport cython
from cpython.bytearray cimport PyByteArray_Resize
from libc.string cimport memcpy

from aiocoll_transports.protocol.matching.call cimport new_call
from aiocoll_transports.reactor cimport now_ns

# The first byte of a tag keeps these kinds of call apart.
COLLECTIVE, MESSAGE, AGREEMENT, UPKEEP = b"c", b"m", b"a", b"u"

DEFAULT_TAG = b"c#0"
cdef bytes default_tag = DEFAULT_TAG

cdef enum:
    HISTORY = 1024
    CALLS_PER_SWEEP = 1024
    LINE_START_BYTES = 80
    TRACE_BATCH_BYTES = 32 << 10
    TAG_TEXT_LIMIT = 256


cpdef bytes encode_tag(bytes space, tag):
    """A user's tag as it travels: by value, and 1 apart from "1"."""
    cdef bytes text
    if isinstance(tag, str):
        text = b"$" + tag.encode("utf-8", "surrogatepass")
    else:
        try:
            text = b"#%d" % index(tag)
        except TypeError:
            raise TypeError(f"tag must be an int or a str, not {tag!r}") from None
    if len(text) - 1 > TAG_TEXT_LIMIT:
        raise ValueError(f"tag takes {len(text) - 1} bytes and the limit is {TAG_TEXT_LIMIT}; use a shorter one")
    text = space + text
    return default_tag if text == default_tag else text


def decode_tag(bytes tag):
    return int(tag[2:]) if tag[1:2] == b"#" else tag[2:].decode("utf-8", "surrogatepass")


@cython.final
cdef class Lane:
    """The calls of one tag, by sequence number: those under way here, and those only peers have made."""

    def __init__(self, bytes tag):
        self.tag = tag
        self.calls = {}


cdef class Ledger(Roster):
    """Numbers one context's calls, and remembers the last few.

    Compiled callers use the underscored twins: a `cpdef` would look for an override at each call.
    """

    def __init__(self, reactor, context):
        super().__init__(reactor, context)
        self.lanes = {}
        self.messages = {}
        self.history = []
        self.keeps_history = True
        self.tallies = {}
        self.traced = bytearray()
        self.default_lane = self.lane(DEFAULT_TAG)

    def lane(self, bytes tag):
        return self._lane(tag)

    cdef Lane _lane(self, bytes tag):
        cdef Lane lane = self.lanes.get(tag)
        if lane is None:
            lane = self.lanes[tag] = Lane(tag)
        return lane

    def drop_if_unused(self, Lane lane not None):
        if not lane.next_sequence and not lane.calls and lane is not self.default_lane:
            del self.lanes[lane.tag]

    def early_call(self, Lane lane not None, uint64_t sequence):
        """The record of a call that this rank has yet to make."""
        return self._early_call(lane, sequence)

    cdef Call _early_call(self, Lane lane, uint64_t sequence):
        cdef object key = sequence
        cdef Call call = lane.calls.get(key) if lane.calls else None
        if call is None:
            call = lane.calls[key] = new_call(self, lane.tag, sequence, True)
        return call

    def open(self, bytes tag not None, bytes signature not None):
        """Give a call its place in the order."""
        return self._open(tag, signature)

    cdef Call _open(self, bytes tag, bytes signature):
        cdef Call call
        cdef Lane lane
        if tag[0] == ord("m"):
            call = new_call(self, tag, 0, False)
            self.messages[call] = None
        else:
            lane = self.default_lane if tag is default_tag else self._lane(tag)
            call = self._early_call(lane, lane.next_sequence)
            lane.next_sequence += 1
            self.collectives_made += tag[0] == ord("c")
            if lane is not self.default_lane and tag[0] != ord("u"):
                self.tagged_calls += 1
                if self.tagged_calls % CALLS_PER_SWEEP == 0:
                    self.sweep_due()
        call.signature, call.epoch, call.started = signature, self.epoch, True
        if self.tracer is not None:
            call.started_ns = now_ns()
        return call

    def skip(self, Call call not None):
        """Count as made a call that only peers have made, and that this rank has passed by."""
        call.signature, call.epoch, call.started = b"call", self.epoch, True
        return call

    def retire(self, Call call not None):
        """Strike off a call that is done."""
        self._retire(call)

    cdef int _retire(self, Call call) except -1:
        if call.watch is not None:
            call.watch.stop()
        call.error = call.watch = call.probed = call.serve = None
        if call.sides is not None:
            for side in call.sides.values():
                side.discard_held()
            call.sides = None
        if call.tag[0] != ord("u"):
            self.account(call)
        if self.keeps_history:
            self.record(call)
        if call.mailbox is None:
            del self.messages[call]
            return 0
        cdef Lane lane = self.default_lane if call.tag is self.default_lane.tag else self.lanes[call.tag]
        del lane.calls[call.sequence]
        if call.mailbox.arrived:
            for channel, number in call.mailbox.discard_all():
                self.late_offer(channel, number, call.tag, call.sequence)
        return 0

    cdef int account(self, Call call) except -1:
        if call.signature is not self.tallied_signature or call.mailbox is None:
            self.tallied_signature = call.signature
            self.tally = self.tallies.get(call.kind) or self.tallies.setdefault(call.kind, Tally())
        self.tally.calls += 1
        self.tally.failures += call.failed
        self.tally.bytes_sent += call.bytes_sent
        self.tally.bytes_received += call.bytes_received
        if call.started_ns:
            self.trace(call, now_ns())
        return 0

    cdef int trace(self, Call call, long long end) except -1:
        """Add a line to `traced`. Most of it is the same as for the last call, and the tracer wrote that."""
        cdef Py_ssize_t held = len(self.traced)
        if call.signature is not self.traced_signature or call.tag is not self.traced_tag or call.failed:
            self.line_ending = self.tracer.line_ending(call)
            self.traced_signature = None if call.failed or call.mailbox is None else call.signature
            self.traced_tag = call.tag
        PyByteArray_Resize(self.traced, held + LINE_START_BYTES + len(self.line_ending))
        cdef char* lines = self.traced
        cdef char* cursor = put(lines + held, b'["call"')
        cursor = put_number(put_number(put_number(cursor, self.trace_number), call.started_ns), end)
        PyByteArray_Resize(self.traced, put(cursor, self.line_ending) - lines)
        if not held or held > TRACE_BATCH_BYTES:
            self.tracer.has_news(self)
        return 0

    cdef int record(self, Call call) except -1:
        # Copied over the oldest record, so that the call's own memory is reused while it is in cache.
        cdef Call record
        if len(self.history) < HISTORY:
            record = Call.__new__(Call)
            record.started = True
            self.history.append(record)
        else:
            record = <Call>self.history[self.oldest]
            self.oldest = (self.oldest + 1) % HISTORY
        record.tag, record.sequence, record.epoch = call.tag, call.sequence, call.epoch
        record.signature, record.failure, record.receives = call.signature, call.failure, call.receives
        return 0

    def past_calls(self):
        """The last calls to have ended, oldest first."""
        return self.history[self.oldest:] + self.history[:self.oldest]

    def past_call(self, bytes tag, uint64_t sequence):
        cdef Call call
        for call in self.history:
            if call.sequence == sequence and call.tag == tag:
                return call
        return None

    def replace_history(self, list calls not None):
        self.history, self.oldest = calls, 0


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
