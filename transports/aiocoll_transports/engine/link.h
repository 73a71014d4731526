/* What a link is: a reliable, ordered carrier of frames between two processes, and no more.
 *
 * A link takes a frame whenever it has room. It may *borrow* the payload, and then gives the loan back once
 * it has let go of the memory and the bytes would arrive even if this process blocked. It hands incoming
 * frames to its sink, and tells the sink once, after the last of them, that it has ended.
 *
 * A link that sets `stretch` can have the peer write straight into this process's memory. Offered messages
 * are then granted so many bytes at a time, each stretch is `expose`d first, and its frames may have up to
 * `placed_frame_size` bytes. The receive is a loan like any other: the link gives it back once the peer can
 * write to it no more, and its call does not end until then.
 */
#pragma once

#include "engine.h"
#include "frames.h"

typedef struct transfer transfer_t;
typedef struct sink sink_t;

enum { MOST_DRAINING_POLLS = 100000 };

/* Why a link has ended. */
typedef struct {
    enum {
        PEER_GONE,         /* `text` says how */
        PEER_UNREACHABLE,  /* `error` says how */
        PEER_AT_FAULT,     /* `text` is the fault */
        SOCKET_FAILED,     /* with `error` */
        OUT_OF_MEMORY,     /* here: the peer is not to blame */
        ENDED_BY_PYTHON,   /* which has kept the reason */
    } cause;
    const char *text;
    int error;
    link_t *link; /* of several lanes, the one that ended */
} ending_t;

/* The protocol's side of a link. For each frame the link calls `begin`, passes the payload, and calls
 * `finish`. While `landing` gives an address the payload may come in any pieces; otherwise all that is left
 * of it must come in one `absorb`. */
struct sink {
    const struct sink_ops {
        /* Returns false if it has ended the link. */
        bool (*begin)(sink_t *, const header_t *, const char *envelope);
        /* Where the next bytes of payload may be put directly. Valid until the link returns. */
        char *(*landing)(sink_t *);
        void (*landed)(sink_t *, size_t size);
        void (*absorb)(sink_t *, const char *payload, size_t size);
        void (*finish)(sink_t *);
        /* There is room to write again. */
        void (*resume)(sink_t *);
        void (*returned)(sink_t *, transfer_t *loan, bool sent);
        void (*ended)(sink_t *, ending_t);
        /* Before `finish`: the payload was not what its sender meant, who has given the message up. Returns
         * false if it has ended the link. */
        bool (*spoil)(sink_t *);
        /* After `begin`: whether the payload has no receive yet, and nothing behind it is waited for. */
        bool (*can_wait)(sink_t *);
        /* Before `finish`, in a frame of a message: the last `size` bytes of its payload will never come. */
        void (*lose)(sink_t *, size_t size);
    } *ops;
};

struct link {
    /* Those up to `arm` are required, though a link that has `attend` is never polled or armed. */
    const struct link_ops {
        /* Whether a frame of `size` bytes in all can be written. Urgent frames may use a reserve. */
        bool (*has_room)(link_t *, size_t size, bool urgent);
        /* The envelope follows the header in memory. Returns whether `loan`, if any, was borrowed. */
        bool (*write)(link_t *, const header_t *head, const char *payload, transfer_t *loan);
        /* Moves a bounded number of bytes. Returns whether any moved. */
        bool (*poll)(link_t *);
        /* Arranges to signal. Returns false if there is work already. */
        bool (*arm)(link_t *);
        void (*disarm)(link_t *);
        /* Begins to watch for frames; the sink is there now. Returns 0 or an errno. */
        int (*start)(link_t *);
        /* Stops at once, and gives back every loan, now or later. */
        void (*stop)(link_t *);
        /* Gives `loan` back as soon as can be. The frames that were begun must go out whole, or be spoilt. */
        void (*recall)(link_t *, transfer_t *loan);
        /* Stands in for `has_room` for the next frame of `send`, and may give it another length. */
        bool (*fit)(link_t *, header_t *header, const transfer_t *send);
        /* Prepares for the next `size` bytes of `message`, whose GRANT is written next. They belong at
         * `memory`. Returns a number for the place, and has then borrowed `loan`; or 0. Bytes that are to be
         * reduced come with neither `memory` nor `loan`. Frames that the peer has placed are handed over as
         * usual. */
        uint32_t (*expose)(link_t *, uint32_t message, char *memory, size_t size, transfer_t *loan);
        /* While held, begins no more frames if they can wait where they are. It must not deliver anything. */
        void (*hold)(link_t *, bool held);
        /* Whether all that was written would arrive even if the link were closed now. */
        bool (*flushed)(link_t *);
        /* These stand in for `engine_attend` and for polling until nothing moves. */
        void (*attend)(link_t *);
        void (*drain)(link_t *);
    } *ops;
    void *owner;
    size_t frame_size, window, stretch, placed_frame_size;
    expectation spin_awaits;
    bool needs_gil;
    bool gathers; /* it reads a scattered send's `pieces` itself, and is given no payload for those */
    bool peer_reads_loans; /* so they come back only if the peer is at work */

    engine_t *engine;
    sink_t *sink;
    const size_t *expected; /* how many transfers wait on this link */
    list_t attended;
    bool is_armed, has_ended;
    bool is_bulk; /* its last data was part of a large transfer */
};

void link_open(link_t *link, engine_t *engine, sink_t *sink, const size_t *expected);
/* Stops the link and tells its sink. Python closes its descriptors when it hears of that. */
void link_end(link_t *link, ending_t ending);
/* Stops the link without a word. */
void link_stop(link_t *link);
/* Delivers what has arrived so far, before the peer is given up. */
void link_drain(link_t *link);
/* Passes on a whole frame. */
void link_hand_over(link_t *link, const header_t *header, const char *envelope, const char *payload);

/* Always returns false. */
static inline bool link_blame_peer(link_t *link, fault_t fault) {
    link_end(link, (ending_t){PEER_AT_FAULT, .text = fault});
    return false;
}

static inline bool link_out_of_memory(link_t *link) {
    link_end(link, (ending_t){.cause = OUT_OF_MEMORY});
    return false;
}

static inline bool link_checks_header(link_t *link, const header_t *header) {
    fault_t fault = header_fault(header);
    return !fault || link_blame_peer(link, fault);
}

static inline bool link_flushed(link_t *link) {
    return link->has_ended || !link->ops->flushed || link->ops->flushed(link);
}
