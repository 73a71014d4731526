#include "stripes.h"

#include <stdlib.h>

enum {
    /* A stripe keeps its turn for this many bytes, so that a run of small frames stays on one. */
    TURN = 32 << 10,
    /* What a byte costs on the fastest stripe, and at most on the slowest. */
    LEAST_COST = 64,
    MOST_COST = 1 << 20,
    MAX_EARLY = 256 << 20,
};

typedef struct early_frame {
    list_t queued;
    header_t header;
    size_t filled;
    char bytes[]; /* the envelope and the payload */
} early_frame_t;

static striped_link_t *whole_of(link_t *link) { return container_of(link, striped_link_t, link); }

static stripe_t *stripe_of(sink_t *sink) { return container_of(sink, stripe_t, sink); }

static stripe_t *due(striped_link_t *whole) { return &whole->stripes[whole->incoming.stripe]; }

static size_t frame_length(const header_t *header) { return head_length(header) + header->length; }

#define for_each_link(each, whole)                                                                           \
    for (stripe_t *stripe = (whole)->stripes; stripe < (whole)->stripes + (whole)->count; stripe++)          \
        for (link_t *each = stripe->link; each; each = NULL)

/* Counts a frame. Once a turn is over, the next goes to the stripe that would be idle first. */
static void deal(striped_link_t *whole, rota_t *rota, const header_t *header) {
    if ((rota->dealt += frame_length(header)) < TURN) return;
    rota->load[rota->stripe] += rota->dealt * whole->stripes[rota->stripe].cost;
    rota->dealt = rota->stripe = 0;
    for (int index = 0; index < rota->width; index++) {
        if (rota->load[index] < rota->load[rota->stripe]) rota->stripe = index;
    }
    uint64_t least = rota->load[rota->stripe];
    for (int index = 0; index < rota->width; index++) rota->load[index] -= least;
}

static void hold(link_t *link, bool held) {
    if (link->ops->hold && !link->has_ended) link->ops->hold(link, held);
}

static void count_received(striped_link_t *whole, const header_t *header) {
    stripe_t *before = due(whole);
    deal(whole, &whole->incoming, header);
    if (due(whole) == before) return;
    hold(before->link, true);
    hold(due(whole)->link, false);
}

static void take_width(striped_link_t *whole, const header_t *header) {
    if (!header->size || header->size > MAX_STRIPES || header->sequence > (uint64_t)whole->announced_count ||
        !header->sequence) {
        link_blame_peer(&whole->link, "a number of stripes that cannot be");
        return;
    }
    whole->peer_count = header->size;
    whole->incoming.width = header->sequence;
}

static void deliver_early(striped_link_t *whole) {
    for (early_frame_t *frame;
         !whole->link.has_ended && (frame = list_first(&due(whole)->early, early_frame_t, queued));) {
        list_remove(&frame->queued);
        whole->early_bytes -= frame_length(&frame->header);
        if (frame->header.kind == WIDTH) {
            take_width(whole, &frame->header);
        } else {
            link_hand_over(&whole->link, &frame->header, frame->bytes,
                           frame->bytes + frame->header.envelope_length);
        }
        count_received(whole, &frame->header);
        free(frame);
    }
}

/* The sink of each link */

static bool begin(sink_t *sink, const header_t *header, const char *envelope) {
    stripe_t *stripe = stripe_of(sink);
    striped_link_t *whole = stripe->whole;
    stripe->header = *header;
    if (stripe == due(whole) && header->kind != WIDTH) {
        bool goes_on = whole->link.sink->ops->begin(whole->link.sink, header, envelope);
        stripe->link->is_bulk = whole->link.is_bulk;
        return goes_on;
    }
    if ((whole->early_bytes += frame_length(header)) > MAX_EARLY)
        return link_blame_peer(&whole->link, "too many frames out of turn");
    early_frame_t *frame =
        reserve_realloc(whole->link.engine->reserve, NULL, sizeof *frame + frame_length(header));
    if (!frame) return link_out_of_memory(&whole->link);
    *frame = (early_frame_t){.header = *header, .filled = header->envelope_length};
    if (frame->filled) memcpy(frame->bytes, envelope, frame->filled);
    stripe->keeping = frame;
    return true;
}

static char *landing(sink_t *sink) {
    early_frame_t *frame = stripe_of(sink)->keeping;
    sink_t *next = stripe_of(sink)->whole->link.sink;
    return frame ? frame->bytes + frame->filled : next->ops->landing(next);
}

static void landed(sink_t *sink, size_t size) {
    early_frame_t *frame = stripe_of(sink)->keeping;
    sink_t *next = stripe_of(sink)->whole->link.sink;
    frame ? (void)(frame->filled += size) : next->ops->landed(next, size);
}

static void absorb(sink_t *sink, const char *payload, size_t size) {
    sink_t *next = stripe_of(sink)->whole->link.sink;
    if (!stripe_of(sink)->keeping) return next->ops->absorb(next, payload, size);
    if (size) memcpy(landing(sink), payload, size);
    landed(sink, size);
}

static void finish(sink_t *sink) {
    stripe_t *stripe = stripe_of(sink);
    striped_link_t *whole = stripe->whole;
    if (stripe->keeping) {
        list_append(&stripe->early, &stripe->keeping->queued);
        stripe->keeping = NULL;
    } else {
        whole->link.sink->ops->finish(whole->link.sink);
        count_received(whole, &stripe->header);
    }
    deliver_early(whole);
}

static void resume(sink_t *sink) {
    sink_t *next = stripe_of(sink)->whole->link.sink;
    next->ops->resume(next);
}

static void returned(sink_t *sink, transfer_t *loan, bool sent) {
    sink_t *next = stripe_of(sink)->whole->link.sink;
    next->ops->returned(next, loan, sent);
}

static void drain(link_t *link) {
    striped_link_t *whole = whole_of(link);
    for (stripe_t *last = NULL; last != due(whole) && !due(whole)->is_over && !link->has_ended;)
        link_drain((last = due(whole))->link);
}

static void ended(sink_t *sink, ending_t ending) {
    striped_link_t *whole = stripe_of(sink)->whole;
    stripe_of(sink)->is_over = true;
    if (ending.cause != PEER_AT_FAULT && ending.cause != OUT_OF_MEMORY)
        drain(&whole->link); /* the peer's last frames may be waiting on the other stripes */
    link_end(&whole->link, ending);
}

static const struct sink_ops STRIPE = {begin, landing, landed, absorb, finish, resume, returned, ended};

/* The whole. The engine polls the links themselves. */

static link_t *next_out(striped_link_t *whole) { return whole->stripes[whole->outgoing.stripe].link; }

static bool write_frame(link_t *link, const header_t *head, const char *payload, transfer_t *loan) {
    striped_link_t *whole = whole_of(link);
    link_t *next = next_out(whole);
    deal(whole, &whole->outgoing, head);
    return next->ops->write(next, head, payload, loan);
}

static int smaller(int a, int b) { return a < b ? a : b; }

static void announce_width(striped_link_t *whole) {
    int width = smaller(smaller(whole->count, whole->peer_count), whole->most_in_use);
    if (whole->announced_count == whole->count && width == whole->outgoing.width) return;
    if (!next_out(whole)->ops->has_room(next_out(whole), sizeof(header_t), true)) return;
    whole->outgoing.width = width;
    whole->announced_count = whole->count;
    header_t header = {.kind = WIDTH, .size = whole->count, .sequence = whole->outgoing.width};
    write_frame(&whole->link, &header, NULL, NULL);
}

static bool has_room(link_t *link, size_t size, bool urgent) {
    striped_link_t *whole = whole_of(link);
    announce_width(whole);
    return next_out(whole)->ops->has_room(next_out(whole), size, urgent);
}

static void open_new_stripes(striped_link_t *whole) {
    for_each_link(each, whole) {
        if (each->sink || whole->link.has_ended) continue;
        link_open(each, whole->link.engine, &stripe->sink, whole->link.expected);
        hold(each, stripe != due(whole));
    }
}

void stripes_widen(striped_link_t *whole) {
    open_new_stripes(whole);
    if (!whole->link.has_ended) announce_width(whole);
}

static int start(link_t *link) {
    striped_link_t *whole = whole_of(link);
    whole->announced_count = whole->peer_count = whole->outgoing.width = whole->incoming.width = whole->count;
    open_new_stripes(whole);
    return 0;
}

static void stop(link_t *link) { for_each_link(each, whole_of(link)) link_stop(each); }

static void attend(link_t *link) { for_each_link(each, whole_of(link)) engine_attend(link->engine, each); }

static void recall(link_t *link, transfer_t *loan) {
    for_each_link(each, whole_of(link)) {
        if (each->ops->recall) each->ops->recall(each, loan);
    }
}

static bool flushed(link_t *link) {
    for_each_link(each, whole_of(link)) {
        if (!link_flushed(each)) return false;
    }
    return true;
}

static const struct link_ops STRIPES = {has_room, write_frame, .start = start, .stop = stop, .recall = recall,
                                        .flushed = flushed, .attend = attend, .drain = drain};

void stripes_init(striped_link_t *whole) {
    *whole = (striped_link_t){.link = {&STRIPES, .frame_size = MAX_PAYLOAD, .window = WINDOW},
                              .most_in_use = MAX_STRIPES};
}

void stripes_add(striped_link_t *whole, link_t *link, uint64_t speed, uint64_t top_speed) {
    stripe_t *stripe = &whole->stripes[whole->count++];
    uint64_t cost = top_speed * LEAST_COST / speed;
    *stripe = (stripe_t){{&STRIPE}, whole, link, .cost = cost < MOST_COST ? cost : MOST_COST};
    list_init(&stripe->early);
    if (link->frame_size < whole->link.frame_size) whole->link.frame_size = link->frame_size;
    if (link->window < whole->link.window) whole->link.window = link->window;
    whole->link.needs_gil |= link->needs_gil;
}

void stripes_destroy(striped_link_t *whole) {
    for (stripe_t *stripe = whole->stripes; stripe < whole->stripes + whole->count; stripe++) {
        list_for_each(frame, &stripe->early, early_frame_t, queued) free(frame);
        list_init(&stripe->early);
        free(stripe->keeping);
        stripe->keeping = NULL;
    }
}
