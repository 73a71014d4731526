/* Pairs the messages that arrive with the receives that calls post.
 *
 * Each collective call has a mailbox of its own, and `send` and `recv` share one for each tag. A message that
 * finds its receive posted lands in place; otherwise it is held, as a copy or as a mere offer, until the
 * receive comes. A `recv` of any tag waits in a lane of its own, and of two receives that fit, the older wins.
 *
 * Only the plain way to a mailbox is taken here. A message is a *stray* if its context is unknown or closed,
 * its sender has departed, its epoch is another, or it is an offer that must be refused. It is then held,
 * within its credit, until Python says what becomes of it.
 */
#pragma once

#include "channel.h"
#include "ledger.h"

/* The way from an envelope to its ledger, for all channels of one endpoint. */
struct router {
    engine_t *engine;
    void *owner;
    table_t ledgers;
    size_t max_unmatched;
    uint64_t arrivals;
    size_t in_flight; /* the bytes that it takes to fill the job's longest link, or zero */
    /* For injecting faults. No frame leaves while `is_shut`, which it becomes once `allowance` bytes of
     * payload have left, unless that is negative. */
    bool is_shut;
    int64_t allowance;
    event_t spent;
};

/* An incoming message. Its bytes go to its stash if it has one, else to its receive, else nowhere. */
struct arrival {
    entry_t numbered;
    list_t held, open_to_any;
    event_t strayed;
    enum { ARRIVAL_LOOSE, ARRIVAL_STRAY, ARRIVAL_HELD, ARRIVAL_BOUND } state;
    channel_t *channel;
    envelope_t *envelope;
    uint64_t sequence, strand, serial;
    uint8_t epoch;
    uint32_t number; /* zero if one frame has it all */
    size_t size, received, granted, cost;
    bool is_indirect, is_expected, awaits_grant, grant_is_queued, is_spoilt, is_withdrawn, is_lost;
    char *stash;
    transfer_t *receive;
    /* While it is held */
    ledger_t *ledger;
    lane_t *lane;
    call_t *call;
};

typedef enum { ADMITTED, TOO_LATE, TOO_MANY, NO_MEMORY } admission;

static inline void mailbox_init(mailbox_t *mailbox) {
    list_init(&mailbox->posted);
    list_init(&mailbox->held);
}

/* Drops the messages that are held from `sender`, or from all. Offers become strays, for Python to refuse. */
void mailbox_empty(mailbox_t *mailbox, channel_t *sender);

/* For the channel */
arrival_t *arrival_new(channel_t *channel, envelope_t *envelope, size_t size);
void router_route(arrival_t *arrival);
char *arrival_landing(arrival_t *arrival);
void arrival_store(arrival_t *arrival, const char *payload, size_t size);
uint32_t arrival_expose(arrival_t *arrival, size_t offset, size_t size);
/* Whether all of its frames have come, so that its sender is needed no more. */
bool arrival_is_complete(const arrival_t *arrival);
/* A frame of it is complete. */
void arrival_progress(arrival_t *arrival);
/* Its sender has given it up. */
void arrival_withdraw(arrival_t *arrival);
/* Some of its bytes will never come. It keeps its place, and fails the receive that it meets. */
void arrival_lose(arrival_t *arrival);
/* Whether a frame may be written. May shorten the payload of `header`, which is null for an urgent frame. */
bool router_lets_pass(channel_t *channel, header_t *header);

/* For Python. A stray stays one until it is admitted or discarded. `sequence` is of the ledger's epoch. */
admission stray_admit(arrival_t *stray, ledger_t *ledger, uint64_t sequence);
void stray_discard(arrival_t *stray);

/* For calls. With no channel, any sender will do. */
void receive_post(transfer_t *receive);
void receive_cancel(transfer_t *receive);
/* A claimed receive gets its memory; or is done, its bytes having been fetched; or will never take them. */
void receive_accept(transfer_t *receive, char *data, size_t size);
void receive_settle(transfer_t *receive);
void receive_reject(transfer_t *receive);
/* Returns the message of a `recv` to its mailbox, as a copy. Returns false without memory. */
bool receipt_put_back(const receipt_t *receipt, ledger_t *ledger);
