#include "inproc.h"

enum { FRAME_SIZE = 256 << 10 };

static link_t *peer_of(link_t *link) { return &container_of(link, inproc_link_t, link)->peer->link; }

static bool has_room(link_t *link, size_t size, bool urgent) {
    (void)size, (void)urgent;
    return !link->has_ended && peer_of(link)->sink && !peer_of(link)->has_ended;
}

static bool write_frame(link_t *link, const header_t *head, const char *payload, transfer_t *loan) {
    (void)loan;
    link_hand_over(peer_of(link), head, (const char *)(head + 1), payload);
    return false;
}

static bool poll_link(link_t *link) {
    if (peer_of(link)->has_ended) link_end(link, (ending_t){PEER_GONE, .text = "its link was cut"});
    return link->has_ended;
}

static bool arm(link_t *link) { return !peer_of(link)->has_ended; }

static int start(link_t *link) {
    sink_t *theirs = peer_of(link)->sink;
    if (theirs) theirs->ops->resume(theirs);
    return 0;
}

static void stop(link_t *link) {
    if (peer_of(link)->sink) engine_attend(peer_of(link)->engine, peer_of(link));
}

static const struct link_ops INPROC = {has_room, write_frame, poll_link, arm, .start = start, .stop = stop};

/* It awaits nothing by spinning, which would only keep the peer from running. */
void inproc_init(inproc_link_t *inproc, inproc_link_t *peer) {
    *inproc = (inproc_link_t){{&INPROC, .frame_size = FRAME_SIZE, .window = WINDOW}, peer};
}
