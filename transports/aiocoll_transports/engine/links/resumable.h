/* A link that outlives its connection. When that breaks, the link only stops taking frames, and Python dials
 * another.
 *
 * Each end counts the frames that it has read whole, and tells the other that count in an ACK: now and then,
 * and first of all on each connection. Until a frame is acknowledged, its sender keeps it in a journal. On a
 * new connection it sends again all that the peer's first ACK does not cover. So every frame is delivered
 * once and in order, and credit, envelopes and message numbers need no repair.
 *
 * Users' payloads are not kept, for that would copy every byte. In place of such a frame goes a LOST, and the
 * sink hears of a frame whose payload is missing. Notes and the library's own upkeep are kept whole.
 *
 * If a connection breaks in the middle of a frame, the sink stays in that frame until it comes again.
 */
#pragma once

#include "journal.h"
#include "link.h"

typedef struct {
    link_t link;
    sink_t sink; /* of the connection */
    link_t *connection;
    event_t broken;
    void *listener; /* the owner of that event */
    ending_t ending;

    /* Outgoing */
    enum { IS_BROKEN, AWAITS_ACK, RESENDS, FLOWS } state;
    journal_t journal;
    size_t resent; /* an offset in the journal */
    list_t unsent; /* loans that a broken connection has given back */
    job_t catch_up;
    bool ack_is_due;

    /* Incoming */
    uint64_t received;
    size_t unacknowledged; /* the weight of those since the last ACK */
    enum { PASSES_ON, TAKES_ACK, TAKES_LOST, TAKES_REPEAT } reading;
    bool in_frame;
    size_t length, passed; /* of that frame's payload */
} resumable_link_t;

/* These two need no lock. The link takes its limits from its first connection. */
void resumable_init(resumable_link_t *whole, link_t *connection);
void resumable_destroy(resumable_link_t *whole);
/* The last connection must have ended, and given back its loans. */
void resumable_resume(resumable_link_t *whole, link_t *connection);
