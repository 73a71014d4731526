/* The reading side of a shared-memory link. The peer may change what it shares while we read it, so whatever
 * is checked is copied first. */
#include "shm.h"

/* A payload so long is in the ring only because it found no cell. Its pages are not kept. */
enum { OVERFLOW_FROM = 8 << 10 };
enum { PATIENT_POLLS = 256 };

typedef enum { WHOLE, SPOILT, NOT_YET } outcome;

static outcome blame(shm_link_t *shm, fault_t fault) { return link_blame_peer(&shm->link, fault), NOT_YET; }

static void absorb(shm_link_t *shm, const char *payload) {
    shm->link.sink->ops->absorb(shm->link.sink, payload, shm->reader.length);
}

static outcome skip(shm_link_t *shm) {
    shm->link.sink->ops->landed(shm->link.sink, shm->reader.length);
    return SPOILT;
}

static outcome absorb_and_discard(shm_link_t *shm, char *payload) {
    absorb(shm, payload);
    if (shm->reader.length >= OVERFLOW_FROM) discard_pages(payload, shm->reader.length);
    return WHOLE;
}

/* The kernel is asked only once the writer has had something to lend. */
static void try_process(shm_link_t *shm) {
    ring_t *ring = shm->reader.cursor.ring;
    process_t *process = &shm->peer.process;
    if (shm->reader.has_tried_process || !shm->own->reads_processes) return;
    process->member_address = atomic_load_explicit(&ring->member_address, memory_order_relaxed);
    if (!(shm->reader.has_tried_process = process->member_address)) return;
    atomic_store_explicit(&ring->reads_process, process_read(process, 0, NULL, 0), memory_order_relaxed);
}

static outcome read_cells(shm_link_t *shm, uint64_t ticket) {
    const char *payload = ticket_bytes(shm->peer.cells, ticket, shm->reader.length);
    if (!payload) return blame(shm, "a ticket for cells that there are not");
    try_process(shm);
    absorb(shm, payload);
    return ticket_still_stands(shm->peer.cells, ticket, shm->reader.length) ? WHOLE : SPOILT;
}

static bool read_heap(shm_link_t *shm, size_t offset) {
    const char *payload = mapping_reach(shm->peer.heap, offset, shm->reader.length);
    if (payload) absorb(shm, payload);
    return payload;
}

static bool read_process(shm_link_t *shm, uint64_t address) {
    sink_t *sink = shm->link.sink;
    char *landing = sink->ops->landing(sink), *into = landing ? landing : shm->own->bounce;
    if (!shm->reader.has_tried_process) return false;
    if (!process_read(&shm->peer.process, address, into, shm->reader.length)) return false;
    landing ? sink->ops->landed(sink, shm->reader.length) : absorb(shm, into);
    return true;
}

static outcome read_loan(shm_link_t *shm, _Atomic locator_t *locator, locator_t lent) {
    uint64_t place = locator_detail(lent);
    bool in_heap = locator_where(lent) == IN_HEAP;
    if (shm->reader.length > LONGEST_LOAN || (in_heap && place + shm->reader.length > shm->peer.heap->limit))
        return blame(shm, "a loan of memory that it has not");
    if (in_heap ? read_heap(shm, place) : read_process(shm, place))
        return loan_still_stands(locator) ? WHOLE : SPOILT;
    if (!atomic_compare_exchange_strong(locator, &(locator_t){locator_of(TAKEN, 0)}, locator_of(REFUSED, 0)))
        return skip(shm);
    if (ring_must_wake(&shm->reader.cursor.ring->writer_asleep)) shm_wake_peer(shm);
    return NOT_YET;
}

static outcome read_payload(shm_link_t *shm) {
    shm_reader_t *reader = &shm->reader;
    _Atomic locator_t *locator = locator_before(reader->payload);
    locator_t seen = atomic_load_explicit(locator, memory_order_acquire);
    if (is_loan(locator_where(seen)) && atomic_compare_exchange_strong(locator, &seen, locator_of(TAKEN, 0)))
        return read_loan(shm, locator, seen);
    size_t room = ring_record(&reader->cursor) + reader->room - reader->payload;
    switch (locator_where(seen)) {
    case IN_RING:
        if (reader->length > room) return blame(shm, "a frame that does not fit its record");
        return absorb_and_discard(shm, reader->payload);
    case IN_SPILL:
        if (reader->length > LONGEST_LOAN) return blame(shm, "a loan of memory that it has not");
        return absorb_and_discard(shm, spill_of(&reader->cursor));
    case IN_CELLS: return read_cells(shm, locator_detail(seen));
    case REFUSED: return reader->is_hung_up ? skip(shm) : NOT_YET;
    case REVOKED: return skip(shm);
    default: return blame(shm, "a frame whose payload is nowhere");
    }
}

static bool consume(shm_link_t *shm, size_t room) {
    if (shm->link.has_ended) return false;
    if (ring_consume(&shm->reader.cursor, room)) shm_wake_peer(shm);
    return true;
}

static bool finish_frame(shm_link_t *shm) {
    sink_t *sink = shm->link.sink;
    if (!sink->ops->can_wait(sink)) {
        shm->reader.patience = PATIENT_POLLS;
    } else if (shm->reader.patience && !shm->reader.is_hung_up) {
        shm->reader.patience--;
        return false;
    }
    outcome read = read_payload(shm);
    if (read == NOT_YET) return false;
    shm->reader.payload = NULL;
    if (read == SPOILT && !sink->ops->spoil(sink)) return false;
    sink->ops->finish(sink);
    return consume(shm, shm->reader.room);
}

bool shm_read(shm_link_t *shm) {
    link_t *link = &shm->link;
    shm_reader_t *reader = &shm->reader;
    header_t header;
    if (reader->payload) return finish_frame(shm);
    ptrdiff_t room = ring_peek(&reader->cursor);
    if (!room) {
        if (reader->is_hung_up) link_end(link, (ending_t){PEER_GONE, .text = "its process ended"});
        return false;
    }
    if (reader->is_hung_up && reader->cursor.position - reader->hung_up_at >= RING_CAPACITY)
        return link_blame_peer(link, "records that lead round the ring for ever");
    if (room < (ptrdiff_t)sizeof header) return link_blame_peer(link, "a record that does not fit the ring");
    char *record = ring_record(&reader->cursor);
    memcpy(&header, record, sizeof header);
    __asm__ volatile("" : "+m"(header)); /* or the compiler may read the record again in place of the copy */
    if (!link_checks_header(link, &header)) return false;
    if (payload_offset(&header) + (has_locator(&header) ? 0 : header.length) > (size_t)room)
        return link_blame_peer(link, "a frame that does not fit its record");
    if (!has_locator(&header)) {
        link_hand_over(link, &header, record + sizeof header, record + payload_offset(&header));
        return consume(shm, room);
    }
    if (!link->sink->ops->begin(link->sink, &header, record + sizeof header)) return false;
    reader->payload = record + payload_offset(&header);
    reader->length = header.length;
    reader->room = room;
    return finish_frame(shm);
}

bool shm_can_read(shm_link_t *shm) {
    shm_reader_t *reader = &shm->reader;
    if (reader->is_hung_up) return true;
    if (reader->payload) return locator_where(*locator_before(reader->payload)) != REFUSED;
    return ring_peek(&reader->cursor);
}
