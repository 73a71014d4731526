/* The order of one context's calls: a lane for each tag, which numbers them.
 *
 * A sequence number is a generation, which `agree` raises, and a count of calls within it. numbering.py says
 * why and when the numbers are rebased.
 */
#pragma once

#include "call.h"

typedef struct router router_t;

#define CALLS_PER_GENERATION ((uint64_t)1 << 40)

/* It is in use while it has numbered or holds anything. */
struct lane {
    entry_t in_table;
    list_t in_ledger;
    envelope_t *name; /* any envelope with its tag */
    bool is_for_messages;
    bool is_open_to_any; /* a `recv` of any tag may take its messages */
    uint64_t next_sequence, next_base;
    list_t calls;        /* under way here, and those that only peers have made */
    table_t by_sequence; /* the same */
    mailbox_t mailbox;   /* of `send` and `recv` */
};

/* What a context has to do with one peer. */
typedef struct {
    entry_t in_table;
    list_t in_ledger;
    channel_t *channel;
    bool has_departed;
    uint64_t bytes_sent, bytes_received; /* of payload */
} peer_t;

struct ledger {
    entry_t in_router;
    router_t *router;
    uint64_t context;
    uint8_t epoch;
    bool is_closed;
    table_t lanes_by_tag, peers_by_channel;
    list_t lanes, peers;
    lane_t *kept_lane; /* of messages, and the last such to fall out of use: the next is likely to want it */
    lane_t *any_lane;  /* of the `recv`s of any tag, while there is one */
    list_t open_to_any; /* the held messages that those may take, oldest first */
    table_t abandoned;
    size_t departed;
};

/* These two need no lock: the ledger must not be in its router. */
void ledger_init(ledger_t *ledger, router_t *router, uint64_t context);
void ledger_destroy(ledger_t *ledger);

static inline bool lane_is_in_use(const lane_t *lane) {
    return lane->next_sequence || !list_is_empty(&lane->calls) || !list_is_empty(&lane->mailbox.held);
}

lane_t *ledger_find_lane(ledger_t *ledger, const envelope_t *name);
call_t *lane_find_call(lane_t *lane, uint64_t sequence);
/* These make what is not there yet, and return null without memory. */
lane_t *ledger_lane(ledger_t *ledger, envelope_t *name);
call_t *ledger_early_call(ledger_t *ledger, lane_t *lane, uint64_t sequence);
peer_t *ledger_peer(ledger_t *ledger, channel_t *channel);
/* Gives a call its place in the order, and opens it. */
call_t *ledger_open(ledger_t *ledger, envelope_t *envelope, pool_t *pool, void *owner);

/* For a call that is being retired. Offers that it still holds become strays. */
void ledger_remove(call_t *call);
/* Forgets a lane and its early call, if they were kept only for messages that have gone again. */
void ledger_tidy(ledger_t *ledger, lane_t *lane, call_t *early);
/* Starts the lane's next generation, and passes by the calls before it that only peers have made. */
void ledger_fence(lane_t *lane);
/* Takes no more messages. Offers that it holds become strays. */
void ledger_close(ledger_t *ledger);

/* The number below which this rank has finished all calls of the lane. */
uint64_t lane_floor(lane_t *lane);
/* A number after its lane has been rebased. It must not be below the base. */
uint64_t rebased(uint64_t sequence, uint64_t base);
/* Enters the next epoch, in which each lane counts from its `next_base`. */
void ledger_renumber(ledger_t *ledger);

/* While a tag of messages is abandoned with a peer, none is sent or kept. False without memory. */
bool ledger_abandon(ledger_t *ledger, channel_t *channel, envelope_t *name);
void ledger_forget_abandoned(ledger_t *ledger, channel_t *channel, const envelope_t *name);
entry_t *ledger_find_abandoned(ledger_t *ledger, channel_t *channel, const envelope_t *name);

static inline bool ledger_has_abandoned(ledger_t *ledger, channel_t *channel, const envelope_t *name) {
    return ledger->abandoned.count && ledger_find_abandoned(ledger, channel, name);
}

bool ledger_has_lost(ledger_t *ledger, channel_t *channel);
void ledger_count(call_t *call, channel_t *channel, int64_t sent, int64_t received);
