/* The writing side of a shared-memory link: it chooses where each payload goes, and keeps the loans. */
#include "call.h"
#include "shm.h"

enum {
    /* Kept free of data, so that a farewell can be written while the peer is not reading. */
    URGENT_RESERVE = 8 << 10,
    /* What one reader may hold, so that a stopped one leaves cells for the others. */
    MOST_BYTES_HELD = 1 << 20,
    MOST_CELLS_HELD = CELL_COUNT / 2,
    RING_BYTES_KEPT = 2 * RING_SHORTEST_LAP,
    CELLS_FROM = 2049,
    HEAP_LOANS_FROM = 8 << 10,
    /* Below this the two copies through a cell stay in cache, and are quicker than the kernel's one. */
    PROCESS_LOANS_FROM = 4 << 20,
    /* A rank that only sends has time to fill cells, and the reader copies faster from those than from
     * memory. But filling takes longer still, so the reader fetches one part in so many itself. */
    PARTS_PER_LOAN = 3,
};

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static loan_t *loan_at(shm_writer_t *writer, unsigned number) { return &writer->loans[number % MOST_LOANS]; }

static void wake_reader(shm_link_t *shm) {
    if (ring_must_wake(&shm->writer.cursor.ring->reader_asleep)) shm_wake_peer(shm);
}

/* Finding room */

static bool block(shm_writer_t *writer, bool lacks_cell) {
    writer->is_blocked = true;
    writer->lacks_cell = lacks_cell;
    writer->blocked_at = writer->cursor.consumed;
    return false;
}

bool shm_has_room(link_t *link, size_t size, bool urgent) {
    shm_writer_t *writer = &shm_of(link)->writer;
    if (link->has_ended) return false;
    writer->where = IN_RING;
    size += RING_LINE + sizeof(locator_t);
    return ring_has_room(&writer->cursor, size, urgent ? 0 : URGENT_RESERVE) || block(writer, false);
}

static bool may_hold_more(shm_link_t *shm) {
    holder_t *holder = &shm->writer.holder;
    return __builtin_popcountll(holder->held) < MOST_CELLS_HELD &&
           cells_bytes_held(&shm->own->cells, holder) < MOST_BYTES_HELD;
}

static int find_cells(shm_link_t *shm, size_t length) {
    cells_reclaim(&shm->own->cells, &shm->writer.holder);
    return may_hold_more(shm) ? cells_find_room(&shm->own->cells, length) : -1;
}

static bool reader_reads_process(shm_link_t *shm) {
    ring_t *ring = shm->writer.cursor.ring;
    if (!shm->own->reads_processes) return false;
    if (!atomic_load_explicit(&ring->member_address, memory_order_relaxed))
        atomic_store_explicit(&ring->member_address, (uintptr_t)&shm->own->member, memory_order_relaxed);
    return atomic_load_explicit(&ring->reads_process, memory_order_relaxed);
}

/* A small send is lent only if it can be taken back into a cell, should the reader be late. */
static bool could_take_back(const shm_writer_t *writer) {
    unsigned loans = writer->next_loan - writer->oldest_loan;
    return __builtin_popcountll(writer->holder.held) + loans < MOST_CELLS_HELD;
}

static where_t best_place(shm_link_t *shm, const transfer_t *send) {
    const bool *has_refused = shm->writer.has_refused;
    if (send->lending == LEND_NOTHING || send->size < HEAP_LOANS_FROM) return IN_CELLS;
    if (send->size <= MAX_EAGER && !could_take_back(&shm->writer)) return IN_CELLS;
    if (heap_holds(shm->own->heap, send->data, send->size)) return has_refused[IN_HEAP] ? IN_CELLS : IN_HEAP;
    if (send->size < PROCESS_LOANS_FROM || has_refused[IN_PROCESS] || !reader_reads_process(shm))
        return IN_CELLS;
    bool is_its_turn = send->lending == LEND_ALL || send->written / LONGEST_LOAN % PARTS_PER_LOAN == 0;
    return is_its_turn ? IN_PROCESS : IN_CELLS;
}

bool shm_fit(link_t *link, header_t *header, const transfer_t *send) {
    shm_link_t *shm = shm_of(link);
    shm_writer_t *writer = &shm->writer;
    if (header->length < CELLS_FROM || link->has_ended)
        return shm_has_room(link, head_length(header) + header->length, false);
    where_t where = best_place(shm, send);
    if (is_loan(where)) {
        if (writer->next_loan - writer->oldest_loan >= MOST_LOANS) return block(writer, false);
        header->length = smaller(send->size - send->written, LONGEST_LOAN);
    } else {
        header->length = smaller(header->length, CELL_SIZE);
        int room = find_cells(shm, header->length);
        const char *payload = send->data + send->written;
        int copy = cells_find_copy(&shm->own->cells, send->multicast, payload, header->length);
        writer->cell_is_filled = copy >= 0 && may_hold_more(shm);
        writer->cell = writer->cell_is_filled ? copy : room;
        if (writer->cell < 0 && !writer->overflows) return block(writer, true);
        if ((writer->overflows = writer->cell < 0))
            return shm_has_room(link, head_length(header) + header->length, false);
    }
    /* An injected fault may yet shorten the payload to one that goes into the record. */
    if (!shm_has_room(link, head_length(header) + LOCATED_FROM, false)) return false;
    writer->where = where;
    return true;
}

/* Writing */

/* A frame is written once its send has counted it. */
static void gather(const transfer_t *send, char *to, size_t length) {
    pieces_gather(send->pieces, send->written - length, to, length);
}

static locator_t place_in_cells(shm_link_t *shm, const char *payload, size_t length, transfer_t *send,
                                uint64_t until) {
    shm_writer_t *writer = &shm->writer;
    cells_t *cells = &shm->own->cells;
    if (send->pieces) {
        gather(send, cells_begin_filling(cells, writer->cell, length), length);
    } else if (!writer->cell_is_filled) {
        cells_fill(cells, writer->cell, send->multicast, payload, length);
    }
    return locator_of(IN_CELLS, cells_hold(cells, &writer->holder, writer->cell, until));
}

static locator_t lend(shm_link_t *shm, loan_t loan) {
    shm_writer_t *writer = &shm->writer;
    uintptr_t origin = writer->where == IN_HEAP ? (uintptr_t)shm->own->heap->base : 0;
    loan.lent = locator_of(writer->where, locator_detail((uintptr_t)loan.bytes - origin));
    *loan_at(writer, writer->next_loan++) = loan;
    return loan.lent;
}

bool shm_write(link_t *link, const header_t *head, const char *payload, transfer_t *send) {
    shm_link_t *shm = shm_of(link);
    cursor_t *cursor = &shm->writer.cursor;
    where_t where = has_locator(head) ? shm->writer.where : IN_RING;
    size_t offset = payload_offset(head), size = offset + (where == IN_RING ? head->length : 0);
    char *record = ring_reserve(cursor, size);
    shm->writer.has_spread |= cursor->placement % RING_CAPACITY > RING_BYTES_KEPT;
    if (where == IN_RING && head->length)
        payload ? (void)memcpy(record + offset, payload, head->length)
                : gather(send, record + offset, head->length);
    if (has_locator(head)) {
        _Atomic locator_t *place = locator_before(record + offset);
        uint64_t until = cursor->placement + ring_footprint(size);
        locator_t locator = locator_of(IN_RING, 0);
        if (where == IN_CELLS) locator = place_in_cells(shm, payload, head->length, send, until);
        if (is_loan(where)) locator = lend(shm, (loan_t){send, payload, head->length, place, .until = until});
        atomic_store_explicit(place, locator, memory_order_relaxed);
    }
    memcpy(record, head, head_length(head));
    if (ring_publish(cursor, size)) shm_wake_peer(shm);
    return is_loan(where);
}

void shm_trim_ring(shm_link_t *shm) {
    cursor_t *cursor = &shm->writer.cursor;
    if (!shm->writer.has_spread) return;
    ring_see_reader(cursor);
    if (cursor->consumed != cursor->position) return;
    /* The reader looks at one word only, which is zero, as a discarded page is. */
    discard_pages(cursor->ring->records + RING_BYTES_KEPT, RING_CAPACITY - RING_BYTES_KEPT);
    shm->writer.has_spread = false;
}

/* Loans. Once the reader has passed one, its record's place may be another's, and is not touched. */

static bool is_unread(const shm_writer_t *writer, const loan_t *loan) {
    return loan->send && loan->until > writer->cursor.consumed;
}

static void give_back(shm_link_t *shm, loan_t *loan, bool sent) {
    transfer_t *send = loan->send;
    loan->send = NULL;
    if (send) shm->link.sink->ops->returned(shm->link.sink, send, sent);
}

static bool serve_refusal(shm_link_t *shm, loan_t *loan) {
    shm_writer_t *writer = &shm->writer;
    if (!is_unread(writer, loan) || *loan->locator != locator_of(REFUSED, 0)) return false;
    writer->has_refused[locator_where(loan->lent)] = true;
    memcpy(spill_of(&writer->cursor), loan->bytes, loan->length);
    *loan->locator = locator_of(IN_SPILL, 0);
    wake_reader(shm);
    give_back(shm, loan, true);
    return true;
}

bool shm_follow_reader(shm_link_t *shm) {
    shm_writer_t *writer = &shm->writer;
    bool has_news = false;
    ring_see_reader(&writer->cursor);
    for (; writer->oldest_loan != writer->next_loan; writer->oldest_loan++) {
        loan_t *loan = loan_at(writer, writer->oldest_loan);
        if (is_unread(writer, loan) && !serve_refusal(shm, loan)) break;
        give_back(shm, loan, true);
        has_news = true;
    }
    if (!writer->is_blocked) return has_news;
    has_news |= writer->cursor.consumed != writer->blocked_at;
    has_news |= writer->lacks_cell && find_cells(shm, CELL_SIZE) >= 0;
    if (has_news) {
        writer->is_blocked = false;
        shm->link.sink->ops->resume(shm->link.sink);
    }
    return has_news;
}

static bool take_back(shm_link_t *shm, loan_t *loan) {
    shm_writer_t *writer = &shm->writer;
    cells_t *cells = &shm->own->cells;
    if (!is_unread(writer, loan) || loan->send->size > MAX_EAGER || *loan->locator != loan->lent)
        return false;
    int first = find_cells(shm, loan->length);
    if (first < 0) return false;
    cells_fill(cells, first, 0, loan->bytes, loan->length);
    locator_t copied = locator_of(IN_CELLS, cells_hold(cells, &writer->holder, first, loan->until));
    if (!atomic_compare_exchange_strong(loan->locator, &(locator_t){loan->lent}, copied)) return false;
    give_back(shm, loan, true);
    return true;
}

bool shm_stop_waiting(shm_link_t *shm) {
    shm_writer_t *writer = &shm->writer;
    bool goes_on = false;
    for (unsigned number = writer->oldest_loan; number != writer->next_loan; number++)
        goes_on |= take_back(shm, loan_at(writer, number));
    if (writer->is_blocked && writer->lacks_cell &&
        cells_bytes_held(&shm->own->cells, &writer->holder) < MOST_BYTES_HELD) {
        writer->is_blocked = false;
        goes_on = writer->overflows = true;
        shm->link.sink->ops->resume(shm->link.sink);
    }
    return goes_on;
}

/* With no `send`, all loans. */
static void revoke_loans(shm_link_t *shm, const transfer_t *send) {
    shm_writer_t *writer = &shm->writer;
    ring_see_reader(&writer->cursor);
    for (unsigned number = writer->oldest_loan; number != writer->next_loan; number++) {
        loan_t *loan = loan_at(writer, number);
        if (send && loan->send != send) continue;
        bool was_unread = is_unread(writer, loan);
        if (was_unread) loan_revoke(loan->locator);
        give_back(shm, loan, !was_unread);
    }
    wake_reader(shm); /* it may be waiting for a spill */
}

void shm_recall(link_t *link, transfer_t *send) {
    if (!link->has_ended) revoke_loans(shm_of(link), send);
}

void shm_stop_writing(shm_link_t *shm) {
    revoke_loans(shm, NULL);
    cells_let_go(&shm->own->cells, &shm->writer.holder);
}
