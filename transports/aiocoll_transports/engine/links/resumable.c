#include "resumable.h"

#include "call.h"

enum {
    /* An ACK is due after frames of this weight, which is about 500 small ones. */
    ACK_AFTER = 32 << 10,
    FRAME_WEIGHT = 64,
    /* No frame is taken while the journal holds this much. Few payloads are kept, so they weigh little: just
     * enough that an ACK comes before they could fill it. */
    JOURNAL_LIMIT = 16 << 20,
    PAYLOAD_DISCOUNT = JOURNAL_LIMIT / 2 / ACK_AFTER,
};

typedef struct {
    list_t queued;
    transfer_t *loan;
} unsent_t;

static resumable_link_t *whole_of(link_t *link) { return container_of(link, resumable_link_t, link); }

static resumable_link_t *reader_of(sink_t *sink) { return container_of(sink, resumable_link_t, sink); }

static bool is_connected(const resumable_link_t *whole) {
    return whole->state != IS_BROKEN && !whole->link.has_ended;
}

/* Gives back the unsent loans of `only`, or else all. */
static void give_back(resumable_link_t *whole, const transfer_t *only, bool sent) {
    list_for_each(unsent, &whole->unsent, unsent_t, queued) {
        transfer_t *loan = unsent->loan;
        if (only && loan != only) continue;
        list_remove(&unsent->queued);
        engine_free(whole->link.engine, unsent, sizeof *unsent);
        whole->link.sink->ops->returned(whole->link.sink, loan, sent);
    }
}

/* Writing */

static bool write_own(resumable_link_t *whole, const header_t *head, const char *payload) {
    link_t *connection = whole->connection;
    if (!connection->ops->has_room(connection, head_length(head) + head->length, true)) return false;
    if (is_connected(whole)) connection->ops->write(connection, head, payload, NULL);
    return is_connected(whole);
}

static bool resend_next(resumable_link_t *whole) {
    size_t next = whole->resent;
    const record_t *record = journal_read(&whole->journal, &next);
    const char *head = (const char *)&record->header;
    bool written = record_is_whole(record)
                       ? write_own(whole, &record->header, head + head_length(&record->header))
                       : write_own(whole, &(header_t){.kind = LOST, .length = record->size}, head);
    if (written) whole->resent = next;
    return written;
}

static void catch_up(job_t *job) {
    resumable_link_t *whole = container_of(job, resumable_link_t, catch_up);
    if (!is_connected(whole)) return;
    if (whole->link.needs_gil && !whole->link.engine->has_gil)
        return engine_leave_to_python(whole->link.engine, job);
    if (whole->ack_is_due) {
        if (!write_own(whole, &(header_t){.kind = ACK, .sequence = whole->received}, NULL)) return;
        whole->ack_is_due = false;
        whole->unacknowledged = 0;
    }
    if (whole->state != RESENDS) return;
    while (whole->resent < whole->journal.end) {
        if (!resend_next(whole)) return;
    }
    whole->state = FLOWS;
    whole->link.sink->ops->resume(whole->link.sink);
}

static bool has_room(link_t *link, size_t size, bool urgent) {
    resumable_link_t *whole = whole_of(link);
    if (whole->state != FLOWS || link->has_ended || journal_size(&whole->journal) >= JOURNAL_LIMIT)
        return false;
    return whole->connection->ops->has_room(whole->connection, size, urgent) && is_connected(whole);
}

static bool write_frame(link_t *link, const header_t *head, const char *payload, transfer_t *loan) {
    resumable_link_t *whole = whole_of(link);
    bool is_for_user = loan && loan->call->accountant;
    if (!journal_append(&whole->journal, link->engine, head, is_for_user ? NULL : payload))
        return link_out_of_memory(link);
    return whole->connection->ops->write(whole->connection, head, payload, loan);
}

/* Reading */

static bool take_ack(resumable_link_t *whole, uint64_t count) {
    journal_t *journal = &whole->journal;
    bool was_full = journal_size(journal) >= JOURNAL_LIMIT;
    if (count < journal->forgotten || count > journal->appended)
        return link_blame_peer(&whole->link, "a count of frames that cannot be");
    journal_forget(journal, count);
    if (whole->state == AWAITS_ACK) {
        whole->state = RESENDS;
        whole->resent = journal->start;
        engine_schedule(whole->link.engine, &whole->catch_up);
    } else if (whole->state == RESENDS && whole->resent < journal->start) {
        return link_blame_peer(&whole->link, "a count of frames that cannot be");
    } else if (was_full) {
        whole->link.sink->ops->resume(whole->link.sink);
    }
    return true;
}

static bool enter_frame(resumable_link_t *whole, const header_t *header, const char *envelope) {
    sink_t *next = whole->link.sink;
    if (whole->in_frame)
        return header->length == whole->length || link_blame_peer(&whole->link, "another frame than before");
    whole->in_frame = true;
    whole->length = header->length;
    whole->passed = 0;
    whole->unacknowledged += FRAME_WEIGHT + header->envelope_length;
    whole->unacknowledged += header->kind == NOTE ? header->length : header->length / PAYLOAD_DISCOUNT;
    bool goes_on = next->ops->begin(next, header, envelope);
    whole->connection->is_bulk = whole->link.is_bulk;
    return goes_on;
}

static void take_lost(resumable_link_t *whole, const char *head, size_t size) {
    header_t header;
    if (size >= sizeof header) memcpy(&header, head, sizeof header);
    if (size < sizeof header || header_fault(&header) || size != head_length(&header) ||
        (header.kind != EAGER && header.kind != DATA) || !header.length) {
        link_blame_peer(&whole->link, "the loss of a frame that cannot be lost");
    } else if (enter_frame(whole, &header, head + sizeof header)) {
        whole->link.sink->ops->lose(whole->link.sink, whole->length - whole->passed);
    }
}

static bool begin(sink_t *sink, const header_t *header, const char *envelope) {
    resumable_link_t *whole = reader_of(sink);
    if (!is_connected(whole)) return false;
    if (header->kind == ACK) return whole->reading = TAKES_ACK, take_ack(whole, header->sequence);
    if (header->kind == LOST) return whole->reading = TAKES_LOST, true;
    whole->reading = whole->in_frame ? TAKES_REPEAT : PASSES_ON;
    return enter_frame(whole, header, envelope);
}

static char *landing(sink_t *sink) {
    resumable_link_t *whole = reader_of(sink);
    return whole->reading == PASSES_ON ? whole->link.sink->ops->landing(whole->link.sink) : NULL;
}

static void landed(sink_t *sink, size_t size) {
    resumable_link_t *whole = reader_of(sink);
    whole->passed += size;
    whole->link.sink->ops->landed(whole->link.sink, size);
}

static void absorb(sink_t *sink, const char *payload, size_t size) {
    resumable_link_t *whole = reader_of(sink);
    if (whole->reading == TAKES_LOST) return take_lost(whole, payload, size);
    if (whole->reading == TAKES_ACK) return;
    size_t skipped = whole->reading == TAKES_REPEAT ? whole->passed : 0;
    whole->passed += size - skipped;
    whole->link.sink->ops->absorb(whole->link.sink, payload + skipped, size - skipped);
}

static void finish(sink_t *sink) {
    resumable_link_t *whole = reader_of(sink);
    if (whole->reading == TAKES_ACK || whole->link.has_ended) return;
    whole->in_frame = false;
    whole->received++;
    if (whole->unacknowledged >= ACK_AFTER && !whole->ack_is_due) {
        whole->ack_is_due = true;
        engine_schedule(whole->link.engine, &whole->catch_up);
    }
    whole->link.sink->ops->finish(whole->link.sink);
}

static void resume(sink_t *sink) {
    resumable_link_t *whole = reader_of(sink);
    if (!is_connected(whole)) return;
    if (whole->ack_is_due || whole->state == RESENDS) engine_schedule(whole->link.engine, &whole->catch_up);
    whole->link.sink->ops->resume(whole->link.sink);
}

/* Whether such a send fails depends on whether its peer is still there, which the next dial will show. */
static void returned(sink_t *sink, transfer_t *loan, bool sent) {
    resumable_link_t *whole = reader_of(sink);
    bool must_wait = !sent && !whole->link.has_ended && transfer_is_send(loan);
    unsent_t *unsent = must_wait ? engine_allocate_zeroed(whole->link.engine, sizeof *unsent) : NULL;
    if (!unsent) return whole->link.sink->ops->returned(whole->link.sink, loan, sent);
    unsent->loan = loan;
    list_append(&whole->unsent, &unsent->queued);
}

static void ended(sink_t *sink, ending_t ending) {
    resumable_link_t *whole = reader_of(sink);
    if (whole->link.has_ended) return;
    if (ending.cause == PEER_AT_FAULT || ending.cause == OUT_OF_MEMORY) return link_end(&whole->link, ending);
    whole->state = IS_BROKEN;
    whole->ending = ending;
    engine_raise(whole->link.engine, &whole->broken, LINK_BROKEN, whole->listener);
}

static const struct sink_ops READER = {begin, landing, landed, absorb, finish, resume, returned, ended};

/* The whole. The engine polls the connection itself. */

void resumable_resume(resumable_link_t *whole, link_t *connection) {
    whole->connection = connection;
    whole->state = journal_size(&whole->journal) ? AWAITS_ACK : RESENDS;
    whole->resent = whole->journal.start;
    whole->ack_is_due = true;
    link_open(connection, whole->link.engine, &whole->sink, whole->link.expected);
    catch_up(&whole->catch_up);
    give_back(whole, NULL, true);
}

static int start(link_t *link) { return resumable_resume(whole_of(link), whole_of(link)->connection), 0; }

static void stop(link_t *link) {
    resumable_link_t *whole = whole_of(link);
    link_stop(whole->connection);
    if (!link->engine) return;
    list_remove(&whole->catch_up.queued);
    engine_withdraw(link->engine, &whole->broken);
    give_back(whole, NULL, false);
}

static void attend(link_t *link) { engine_attend(link->engine, whole_of(link)->connection); }

static void drain(link_t *link) { link_drain(whole_of(link)->connection); }

static void recall(link_t *link, transfer_t *loan) {
    link_t *connection = whole_of(link)->connection;
    if (!connection->has_ended && connection->ops->recall) connection->ops->recall(connection, loan);
    give_back(whole_of(link), loan, true);
}

static bool flushed(link_t *link) {
    return whole_of(link)->state == FLOWS && link_flushed(whole_of(link)->connection);
}

static const struct link_ops RESUMABLE = {has_room, write_frame, .start = start, .stop = stop, .recall = recall,
                                          .flushed = flushed, .attend = attend, .drain = drain};

void resumable_init(resumable_link_t *whole, link_t *connection) {
    *whole = (resumable_link_t){
        .link = {&RESUMABLE, .frame_size = connection->frame_size, .window = connection->window,
                 .needs_gil = connection->needs_gil},
        .sink = {&READER},
        .connection = connection,
        .catch_up.run = catch_up,
    };
    list_init(&whole->unsent);
}

void resumable_destroy(resumable_link_t *whole) { journal_clear(&whole->journal); }
