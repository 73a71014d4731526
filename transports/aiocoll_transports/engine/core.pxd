# The C engine as Cython sees it. The headers say what all this means, and what needs the lock.

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from posix.uio cimport iovec


cdef extern from "list.h" nogil:
    ctypedef struct list_t:
        list_t* next
    bint list_is_empty(list_t* head)


cdef extern from "table.h" nogil:
    ctypedef struct entry_t:
        uint64_t key
    ctypedef struct table_t:
        pass
    uint64_t mix(uint64_t bits)
    void table_add(table_t* table, entry_t* entry, uint64_t key)
    void table_remove(table_t* table, entry_t* entry)


cdef extern from "reserve.h" nogil:
    enum: RESERVE_PIECES, RESERVE_PIECE_BYTES
    ctypedef struct reserve_t:
        pass
    void reserve_balance(reserve_t* reserve)
    size_t reserve_held(reserve_t* reserve)


cdef extern from "pool.h" nogil:
    ctypedef struct pool_t:
        size_t carved
    void pool_init(pool_t* pool, char* arena, size_t capacity)
    char* pool_take(pool_t* pool, size_t size)
    void pool_give_back(pool_t* pool, char* block, size_t size)


cdef extern from "pace.h" nogil:
    enum: US, MS, USUAL_SPIN_NS
    ctypedef struct pace_t:
        bint never_spins, crowded, rationed
    ctypedef struct spinner_t:
        pass
    int64_t now_ns()
    void spinner_progressed(spinner_t* spinner, int64_t now)
    bint spinner_goes_on(spinner_t* spinner, pace_t pace, int64_t now, bint patient)
    int64_t spinner_idle_ns(spinner_t* spinner, int64_t now)
    void spinner_restart(spinner_t* spinner)


cdef extern from "frames.h" nogil:
    enum: EAGER, OFFER, GRANT, DATA, CANCEL, CREDIT, NOTE
    enum: MAX_TAG, MAX_SIGNATURE, MAX_PAYLOAD, MAX_NOTE, PAYLOAD_UNIT, WINDOW, MAX_WINDOW, MAX_EAGER
    enum: TAG_OF_MESSAGE, TAG_OF_UPKEEP
    ctypedef struct header_t:
        uint8_t kind
        uint16_t envelope_length
        uint32_t length, message, credit
        uint64_t strand
    ctypedef struct envelope_t:
        uint64_t context
        uint16_t tag_length, signature_length
    size_t head_length(const header_t* header)
    const char* header_fault(const header_t* header)
    envelope_t* envelope_new(uint64_t context, const char* tag, size_t, const char* signature, size_t)
    envelope_t* envelope_retain(envelope_t* envelope)
    void envelope_release(envelope_t* envelope)
    const char* envelope_tag(const envelope_t* envelope)
    const char* envelope_signature(const envelope_t* envelope)
    bint envelopes_equal(const envelope_t* a, const envelope_t* b)


cdef extern from "events.h" nogil:
    ctypedef enum event_kind:
        CALL_ENDED, CALL_IN_TROUBLE, CALL_STARVED, MESSAGE_CLAIMED, STEP_DONE
        NOTE_ARRIVED, MESSAGE_STRAYED, LINK_WANTED, LINK_BROKEN, LINK_ENDED, ALLOWANCE_SPENT
    ctypedef struct event_t:
        event_kind kind
        void* owner


cdef extern from "drivers.h" nogil:
    enum: EFFORT_PER_ROUND
    ctypedef enum expectation:
        EXPECTS_NOTHING, EXPECTS_NETWORK, EXPECTS_MEMORY
    ctypedef struct thread_t:
        bint exists
    ctypedef struct engine_t:
        list_t events, jobs, gil_jobs
        size_t effort, event_count, calls
        bint armed, has_gil, loop_is_away
        int poller, loop_bell
        pace_t pace
        uint64_t calls_retired
        thread_t thread
    void engine_init(engine_t* engine, reserve_t* reserve)
    void engine_destroy(engine_t* engine)
    bint engine_lock(engine_t* engine, bint has_gil)
    bint engine_is_held_here(engine_t* engine)
    void engine_unlock(engine_t* engine)
    bint engine_has_work_due(engine_t* engine)
    event_t* engine_next_event(engine_t* engine)
    void engine_withdraw(engine_t* engine, event_t* event)
    void engine_harvest(engine_t* engine)
    bint engine_round(engine_t* engine, bint fair)
    expectation engine_expectation(engine_t* engine)
    bint engine_arm(engine_t* engine)
    int engine_open_descriptors(engine_t* engine)
    void engine_close_descriptors(engine_t* engine)
    void engine_ring_loop(engine_t* engine)
    void engine_answer_bell(engine_t* engine)
    void engine_count_round(engine_t* engine)
    void engine_hasten(engine_t* engine)
    void engine_wait(engine_t* engine, spinner_t* spinner, uint64_t retired, int64_t timeout_ns)
    void engine_nudge_thread(engine_t* engine)
    int engine_start_thread(engine_t* engine)
    void engine_stop_thread(engine_t* engine)


cdef extern from "link.h" nogil:
    ctypedef struct transfer_t
    ctypedef struct link_t
    ctypedef struct sink_t
    enum: PEER_GONE, PEER_UNREACHABLE, PEER_AT_FAULT, SOCKET_FAILED, OUT_OF_MEMORY, ENDED_BY_PYTHON
    ctypedef struct ending_t:
        int cause, error
        const char* text
        link_t* link
    ctypedef bint cbool "bool"
    struct sink_ops:
        cbool (*begin)(sink_t*, const header_t*, const char* envelope) noexcept nogil
        void (*absorb)(sink_t*, const char* payload, size_t size) noexcept nogil
        void (*finish)(sink_t*) noexcept nogil
        void (*resume)(sink_t*) noexcept nogil
        void (*returned)(sink_t*, transfer_t* loan, cbool sent) noexcept nogil
    ctypedef struct sink_t:
        const sink_ops* ops
    ctypedef struct link_t:
        const void* ops
        void* owner
        size_t frame_size, window, stretch, placed_frame_size
        expectation spin_awaits
        bint needs_gil, peer_reads_loans, has_ended
        engine_t* engine
        sink_t* sink
    void link_end(link_t* link, ending_t ending)
    void link_stop(link_t* link)
    void link_drain(link_t* link)
    void link_hand_over(link_t* link, const header_t* header, const char* envelope, const char* payload)
    void engine_attend(engine_t* engine, link_t* link)


# These are called with the GIL, and only so.
cdef extern from "link.h":
    struct link_ops:
        cbool (*has_room)(link_t*, size_t size, cbool urgent) noexcept
        cbool (*write)(link_t*, const header_t* head, const char* payload, transfer_t* loan) noexcept
        cbool (*poll)(link_t*) noexcept
        cbool (*arm)(link_t*) noexcept
        void (*stop)(link_t*) noexcept
        void (*recall)(link_t*, transfer_t* loan) noexcept
        cbool (*fit)(link_t*, header_t* header, const transfer_t* send) noexcept
        uint32_t (*expose)(link_t*, uint32_t message, char* memory, size_t size, transfer_t* loan) noexcept
        cbool (*flushed)(link_t*) noexcept


cdef extern from "pieces.h" nogil:
    ctypedef struct piece_t:
        char* address
        size_t end, run
        Py_ssize_t stride
    ctypedef struct pieces_t:
        piece_t* parts
        size_t count
    void pieces_scatter(const pieces_t* pieces, size_t offset, const char* source, size_t size)


cdef extern from "matching.h" nogil:
    ctypedef struct call_t
    ctypedef struct arrival_t
    ctypedef void (*kernel_t)(void* out, const void* a, const void* b, size_t count) noexcept nogil

    ctypedef struct router_t:
        engine_t* engine
        void* owner
        table_t ledgers
        size_t max_unmatched, in_flight
        bint is_shut
        int64_t allowance
        event_t spent

    ctypedef struct note_t:
        size_t length
        char* bytes
    ctypedef struct channel_t:
        void* owner
        link_t* link
        bint is_wanted
        size_t expected, unmatched, backlog, credit, owed, wanted_window
        ending_t ending
    void channel_init(channel_t* channel, router_t* router, void* owner, bint is_loopback)
    void channel_attach(channel_t* channel, link_t* link)
    void channel_unwant(channel_t* channel)
    void channel_close(channel_t* channel)
    bint channel_flushed(channel_t* channel)
    void channel_flush(channel_t* channel)
    bint channel_send_note(channel_t* channel, const char* bytes, size_t length)
    transfer_t* channel_find_send(channel_t* channel, uint32_t number)
    void channel_enlarge_window(channel_t* channel, size_t window)
    const char* channel_expose_offer(transfer_t* send)
    void channel_settle_offer(transfer_t* send)
    void note_free(engine_t* engine, note_t* note)

    ctypedef struct mailbox_t:
        list_t held
    ctypedef struct lane_t:
        list_t in_ledger, calls
        envelope_t* name
        bint is_for_messages
        uint64_t next_sequence, next_base
        mailbox_t mailbox
    ctypedef struct peer_t:
        channel_t* channel
        bint has_departed
        uint64_t bytes_sent, bytes_received
    ctypedef struct ledger_t:
        entry_t in_router
        router_t* router
        uint8_t epoch
        list_t lanes, peers
        size_t departed
    const uint64_t CALLS_PER_GENERATION
    void ledger_init(ledger_t* ledger, router_t* router, uint64_t context)
    void ledger_destroy(ledger_t* ledger)
    lane_t* ledger_find_lane(ledger_t* ledger, const envelope_t* name)
    lane_t* ledger_lane(ledger_t* ledger, envelope_t* name)
    peer_t* ledger_peer(ledger_t* ledger, channel_t* channel)
    call_t* ledger_open(ledger_t* ledger, envelope_t* envelope, pool_t* pool, void* owner)
    bint ledger_abandon(ledger_t* ledger, channel_t* channel, envelope_t* name)
    void ledger_forget_abandoned(ledger_t* ledger, channel_t* channel, const envelope_t* name)
    void ledger_fence(lane_t* lane)
    void ledger_close(ledger_t* ledger)
    void ledger_renumber(ledger_t* ledger)
    void ledger_count(call_t* call, channel_t* channel, int64_t sent, int64_t received)
    call_t* lane_find_call(lane_t* lane, uint64_t sequence)
    bint lane_is_in_use(const lane_t* lane)
    uint64_t lane_floor(lane_t* lane)
    uint64_t rebased(uint64_t sequence, uint64_t base)

    ctypedef enum call_state:
        CALL_EARLY, CALL_RUNNING, CALL_FAILING, CALL_DONE, CALL_FAILED
    ctypedef struct latch_t:
        size_t pending
        event_t* event
    ctypedef struct receipt_t:
        channel_t* channel
        envelope_t* envelope
        const char* data
        const pieces_t* pieces
        bint is_lost
    ctypedef struct call_t:
        call_state state
        uint64_t sequence, bytes_sent, bytes_received
        envelope_t* envelope
        envelope_t* expected
        mailbox_t own_mailbox
        list_t transfers
        latch_t unawaited
        call_t* accountant
        receipt_t receipt
        bint is_probed
        void* owner
        event_t ended
    ctypedef enum trouble_kind:
        MISMATCHED, MISFIT_TYPE, MISFIT_SIZE, WITHDRAWN, DATA_LOST, ABANDONED, STRANDED, WAITING
    ctypedef struct trouble_t:
        trouble_kind kind
        channel_t* channel
        envelope_t* theirs
        uint32_t number
        size_t our_size, their_size
    void call_hold(call_t* call)
    void call_release(call_t* call)
    bint call_is_sending(call_t* call)
    void call_abandon(call_t* call)
    void call_retire(call_t* call)
    call_t* call_next_unwatched(engine_t* engine)
    void trouble_dismiss(trouble_t* trouble)

    enum: SEND_QUEUED, SEND_OFFERED, SEND_STREAMING, SEND_WRITTEN, RECEIVE_POSTED, TRANSFER_OVER
    ctypedef struct transfer_t:
        call_t* call
        channel_t* channel
        latch_t* latch
        char* data
        size_t size
        const pieces_t* pieces
        int state
        arrival_t* arrival
        bint claims, incoming_first
        kernel_t kernel
        const char* operand
    size_t send_next_offset(const transfer_t* send)
    ctypedef struct arrival_t:
        channel_t* channel
        envelope_t* envelope
        uint64_t sequence
        uint8_t epoch
        uint32_t number
        size_t size
        bint is_indirect, awaits_grant, is_withdrawn
        char* stash
    ctypedef enum admission:
        ADMITTED, TOO_LATE, TOO_MANY, NO_MEMORY
    admission stray_admit(arrival_t* stray, ledger_t* ledger, uint64_t sequence)
    void stray_discard(arrival_t* stray)
    bint arrival_is_complete(const arrival_t* arrival)
    void receive_accept(transfer_t* receive, char* data, size_t size)
    void receive_settle(transfer_t* receive)
    void receive_reject(transfer_t* receive)
    bint receipt_put_back(const receipt_t* receipt, ledger_t* ledger)


cdef extern from "schedule.h" nogil:
    ctypedef enum step_kind:
        STEP_SEND, STEP_RECEIVE, STEP_EXCHANGE, STEP_CLAIM, STEP_COPY, STEP_REDUCE, STEP_CONVERT, STEP_CODE
    ctypedef struct step_t:
        step_kind kind
        bint incoming_first, is_indirect, is_multicast, begins_multicast
        channel_t* to
        channel_t* source "from"
        char* src
        char* dst
        char* operand
        size_t src_size, dst_size
        const pieces_t* pieces
        kernel_t kernel
        uint32_t src_itemsize, dst_itemsize
        double divisor
        size_t count
    void step_post(call_t* call, const step_t* step, uint64_t strand, latch_t* latch)
    uint64_t nesting_of(uint64_t strand)
    uint64_t strand_of_item(uint64_t parent, uint64_t item)

    ctypedef struct routine_t
    ctypedef struct place_t:
        size_t buffer, offset
    ctypedef struct item_t:
        const routine_t* routine
        const place_t* arguments
    ctypedef enum opcode:
        POST, FORK, AWAIT
    ctypedef struct instruction_t:
        opcode op
        size_t latch
        step_t step
        place_t src, dst, operand
        const item_t* items
        size_t item_count, depth, chunk_size
    ctypedef struct routine_t:
        const instruction_t* code
        size_t length, inherited, parameters, scratch_size, latches
        bint is_flat
    ctypedef struct operands_t:
        char* parameters[2]
        size_t scale
    size_t adapted_depth(size_t depth, size_t in_flight, size_t chunk_size, size_t item_scratch)
    void schedule_start(call_t* call, const routine_t* main, const operands_t*, uint64_t number, latch_t*)


# From a node or an event to what it lies in, which Cython cannot spell.
cdef extern from * nogil:
    """
    #define lane_at(node) container_of(node, lane_t, in_ledger)
    #define peer_at(node) container_of(node, peer_t, in_ledger)
    #define call_at(node) container_of(node, call_t, in_lane)
    #define transfer_at(node) container_of(node, transfer_t, in_call)
    #define held_at(node) container_of(node, arrival_t, held)
    #define event_at(node) container_of(node, event_t, queued)
    #define note_of(raised) container_of(raised, note_t, event)
    #define trouble_of(raised) container_of(raised, trouble_t, event)
    #define stray_of(raised) container_of(raised, arrival_t, strayed)
    #define claimant_of(raised) container_of(raised, transfer_t, claim)
    """
    lane_t* lane_at(list_t* node)
    peer_t* peer_at(list_t* node)
    call_t* call_at(list_t* node)
    transfer_t* transfer_at(list_t* node)
    arrival_t* held_at(list_t* node)
    event_t* event_at(list_t* node)
    note_t* note_of(event_t* raised)
    trouble_t* trouble_of(event_t* raised)
    arrival_t* stray_of(event_t* raised)
    transfer_t* claimant_of(event_t* raised)
