/* One link made of several, over several interfaces or as streams over one. It ends when any of them does.
 *
 * Frames are dealt out to the lanes by a rule that depends only on their lengths. The receiver follows the
 * same rule, so it knows which lane has the next frame, and nothing is added to the wire. It holds the other
 * lanes, whose frames wait where they are and later land in place. Only a link that cannot hold has its early
 * frames copied.
 *
 * Lanes can be added while frames flow. Each end says in a WIDTH how many it has, and how many of those that
 * both have it uses from there on. So neither ever waits for the other to add one.
 */
#pragma once

#include "link.h"

enum { MAX_STRIPES = 16 };

typedef struct {
    int stripe, width;
    uint64_t dealt;             /* bytes in this turn */
    uint64_t load[MAX_STRIPES]; /* beyond that of the stripe with the least */
} rota_t;

typedef struct striped_link striped_link_t;

/* The sink of one of the links. It passes frames on if it is their turn, and keeps them if not. */
typedef struct {
    sink_t sink;
    striped_link_t *whole;
    link_t *link;
    uint64_t cost; /* of a byte */
    header_t header;
    list_t early;
    struct early_frame *keeping;
    bool is_over;
} stripe_t;

struct striped_link {
    link_t link;
    int count, announced_count, peer_count;
    int most_in_use; /* for sending */
    stripe_t stripes[MAX_STRIPES];
    rota_t outgoing, incoming;
    size_t early_bytes;
};

/* These need no lock. The two ends must add their links in the same order, and with the same speeds. */
void stripes_init(striped_link_t *whole);
void stripes_add(striped_link_t *whole, link_t *link, uint64_t speed, uint64_t top_speed);
void stripes_destroy(striped_link_t *whole);
/* Starts the links that have been added, under the lock, since the whole was started. */
void stripes_widen(striped_link_t *whole);
