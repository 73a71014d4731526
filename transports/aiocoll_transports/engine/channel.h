/* All traffic with one peer: flow control, and many messages at once as bounded frames. No I/O.
 *
 * A message goes at once if it is small and there is credit for it, since the peer may have to hold it; the
 * credit comes back when the peer has used or discarded it. Any other message is offered, and its bytes wait
 * for a grant. So the peer can always drain the link, and what it holds is bounded.
 *
 * First frames keep the order of posting, which is the order of matching. They alternate with the frames of
 * messages under way, and those take turns, so a small message overtakes a large one. Grants, credit and
 * notes are urgent: they need no credit, and go first.
 */
#pragma once

#include "call.h"
#include "link.h"

typedef struct router router_t;

/* The payload of a NOTE, on its way to Python. */
typedef struct {
    event_t event;
    size_t length, filled;
    char bytes[];
} note_t;

struct channel {
    sink_t sink;
    engine_t *engine;
    router_t *router;
    void *owner;
    link_t *link;
    bool is_loopback, is_wanted, is_closed;
    size_t expected;  /* unfinished transfers, for the sake of which the link is polled */
    size_t receives;  /* among those */
    size_t unmatched; /* offers that are held */
    size_t strays;    /* while any waits for Python, later messages must not overtake it */
    event_t wanted, ended;
    ending_t ending;

    /* Outgoing */
    job_t flush;
    list_t urgent, fresh, streaming;
    size_t backlog; /* in those three */
    bool stream_next, is_flushing;
    table_t sending; /* by number */
    uint32_t last_number;
    size_t credit, peer_window;
    envelope_t *told[ENVELOPE_SLOTS];

    /* Incoming */
    table_t receiving;
    size_t charged, owed;
    size_t window, wanted_window;
    arrival_t *arriving; /* what the frame under way belongs to */
    uint32_t arriving_number;
    note_t *note;
    envelope_t *heard[ENVELOPE_SLOTS];
};

/* Needs no lock. */
void channel_init(channel_t *channel, router_t *router, void *owner, bool is_loopback);
void channel_attach(channel_t *channel, link_t *link);
/* No link has come and no transfer waits: drops the notes. */
void channel_unwant(channel_t *channel);
/* Stops for good. Python must then fail the calls that have transfers here. */
void channel_close(channel_t *channel);
/* Whether all that was queued would arrive even if the channel were closed now. */
bool channel_flushed(channel_t *channel);
void channel_flush(channel_t *channel);
/* Returns false without memory. */
bool channel_send_note(channel_t *channel, const char *bytes, size_t length);
void note_free(engine_t *engine, note_t *note);

void channel_expect(channel_t *channel);
void channel_submit(transfer_t *send);
/* Sends no more of `send`, which is then over. */
void channel_drop(transfer_t *send);
/* The unfinished send that has this number, or null. */
transfer_t *channel_find_send(channel_t *channel, uint32_t number);
/* Where the bytes of an offer can be read, in one run. */
const char *channel_expose_offer(transfer_t *send);
/* The peer has fetched the bytes of an offer in some other way. */
void channel_settle_offer(transfer_t *send);

/* Lets the peer send this many bytes ahead of their receives, up to MAX_WINDOW. A window never shrinks. */
void channel_enlarge_window(channel_t *channel, size_t window);
void channel_grant(arrival_t *arrival);
/* Returns an arrival's credit to its sender. */
void channel_refund(arrival_t *arrival);
/* No further frame of this message is expected. */
void channel_forget(arrival_t *arrival);
