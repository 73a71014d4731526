/* One rank's part in one call. All that changes its state is in call.c, and goes by this table:
 *
 *   state      means                                    OPEN      LAST_HOLD_GONE   ABANDON    RETIRE
 *   EARLY      only peers have made it                  RUNNING                               (freed)
 *   RUNNING    it sends, receives and reduces                     DONE             FAILING
 *   FAILING    links still hold some of its buffers               FAILED
 *   DONE       it has succeeded, unless Python objects                             FAILED     (freed)
 *   FAILED     its buffers are free                                                           (freed)
 *
 * A *hold* keeps a call from ending: each transfer has one, and so has each activity, each trouble that
 * Python has yet to hear of, and each coroutine. DONE and FAILED are announced by CALL_ENDED. Only Python
 * opens, abandons and retires, so whatever happens on another thread, a call that Python knows is still
 * there.
 */
#pragma once

#include "engine.h"
#include "frames.h"
#include "pieces.h"
#include "pool.h"
#include "table.h"

typedef struct arrival arrival_t;
typedef struct call call_t;
typedef struct channel channel_t;
typedef struct lane lane_t;
typedef struct ledger ledger_t;
typedef struct transfer transfer_t;

typedef enum { CALL_EARLY, CALL_RUNNING, CALL_FAILING, CALL_DONE, CALL_FAILED, CALL_FREED } call_state;

/* Counts unfinished work. At zero it schedules its `waiter` or else raises its `event`, if it has either. */
typedef struct {
    size_t pending;
    job_t *waiter;
    event_t *event;
} latch_t;

/* Within a mailbox, messages of one peer and strand meet receives in order. */
typedef struct {
    list_t posted; /* receives */
    list_t held;   /* arrivals */
} mailbox_t;

/* out[i] = op(a[i], b[i]), as in kernels.h. */
typedef void (*kernel_t)(void *out, const void *a, const void *b, size_t count);

enum { MOST_STRETCHES = 4 };

/* How much of a large ordinary buffer a peer on this host should read where it lies: all if the sender is
 * busy receiving, unless the bytes are to be reduced, which the kernel cannot do. */
typedef enum { LEND_SOME, LEND_NOTHING, LEND_ALL } lending_t;

/* One send or receive that a call has posted. */
struct transfer {
    list_t in_call;
    list_t queued; /* a send in its channel, or a receive in its mailbox */
    call_t *call;
    channel_t *channel; /* null for a receive from anyone */
    latch_t *latch;
    char *data;
    size_t size;
    /* If not null, where the bytes lie. A send gathers each frame into `data`; a receive has no `data`. */
    const pieces_t *pieces;
    uint64_t strand;
    enum {
        SEND_QUEUED,    /* until its first frame is written */
        SEND_OFFERED,   /* until the grant comes */
        SEND_STREAMING, /* until its last frame is written */
        SEND_WRITTEN,   /* until the link has given back all that it borrowed */
        RECEIVE_POSTED,
        RECEIVE_CLAIMED, /* it has met its message, and Python says where the bytes go */
        RECEIVE_LANDING,
        TRANSFER_OVER, /* but for its loans */
    } state;
    int loans;
    union {
        struct { /* of a send */
            entry_t numbered;
            size_t written, granted, gathered;
            uint64_t multicast; /* the same for sends of the same bytes, or zero */
            lending_t lending;
            bool is_indirect;
            bool is_being_posted; /* which counts as a loan */
            int stretch_count;
            struct {
                size_t end;
                uint32_t place;
            } stretches[MOST_STRETCHES];
        };
        struct { /* of a receive */
            arrival_t *arrival;
            bool claims; /* it has no `data` until it knows the message */
            bool incoming_first;
            kernel_t kernel; /* data = kernel(what comes, operand), in the order that `incoming_first` says */
            const char *operand;
            size_t itemsize;
            event_t claim;
        };
    };
    channel_t *lender; /* whose link has the loans */
};

/* Local work or a strand of a schedule. It is kept until its call is retired, if that was abandoned. */
typedef struct {
    list_t in_call;
    job_t job;
    call_t *call;
    size_t size; /* of the whole allocation */
    char *scratch;
    size_t scratch_size;
} activity_t;

/* What a `recv` got, so that the message can be put back if its caller never sees it. */
typedef struct {
    channel_t *channel; /* null if nothing */
    envelope_t *envelope;
    uint64_t serial;
    const char *data;
    const pieces_t *pieces; /* in place of `data` */
    size_t size;
    bool is_lost;
} receipt_t;

struct call {
    entry_t in_table; /* of its lane, by sequence number */
    list_t in_lane, unwatched;
    call_state state;
    size_t holds;
    engine_t *engine;
    ledger_t *ledger;
    lane_t *lane;
    uint64_t sequence, serial;
    uint64_t multicast; /* the last that it began */
    uint8_t epoch;
    envelope_t *envelope; /* of what it sends */
    envelope_t *expected; /* has the signature that a `recv` insists on, if any */
    pool_t *pool;
    mailbox_t *mailbox, own_mailbox; /* `send` and `recv` share their lane's */
    list_t transfers, activities;
    latch_t unawaited; /* for work that only the call's end waits for */
    call_t *accountant; /* whose totals its bytes count in, if anyone's */
    uint64_t bytes_sent, bytes_received;
    receipt_t receipt;
    bool is_probed; /* it has stalled before, so each new wait is a trouble */
    void *owner;
    event_t ended, starved;
};

typedef enum {
    MISMATCHED,  /* the peer is in another call, whose envelope is `theirs` */
    MISFIT_TYPE, /* message `number` has the signature of `theirs`, not the expected one */
    MISFIT_SIZE, /* it has `their_size` bytes for a receive of `our_size` */
    WITHDRAWN,   /* the peer gave up a message that had met its receive */
    DATA_LOST,   /* a message that has met its receive lost bytes with a connection */
    ABANDONED,   /* the messages of its tag with this peer have been ended */
    STRANDED,    /* the call needs a peer that has departed; with no channel, perhaps any */
    WAITING,     /* the call now waits for this peer, and wants to probe it */
} trouble_kind;

typedef struct {
    event_t event;
    trouble_kind kind;
    call_t *call;
    channel_t *channel;
    envelope_t *theirs;
    uint32_t number;
    size_t our_size, their_size;
} trouble_t;

/* Null without memory. */
call_t *call_new(ledger_t *ledger, lane_t *lane);
/* The caller has the first hold. */
void call_open(call_t *call, envelope_t *envelope, pool_t *pool, void *owner);
static inline void call_hold(call_t *call) { call->holds++; }
void call_release(call_t *call);
bool call_is_sending(call_t *call);
/* Sends and receives no more. A `recv` puts back a message that has begun to come. */
void call_abandon(call_t *call);
/* The caller takes over the reference in `receipt`. */
void call_retire(call_t *call);
/* Takes the oldest call that has no timers off that list. */
call_t *call_next_unwatched(engine_t *engine);
void call_mark_watched(call_t *call);

static inline bool call_is_running(const call_t *call) { return call->state == CALL_RUNNING; }

void call_report(call_t *call, trouble_t trouble);
void trouble_dismiss(trouble_t *trouble);
/* The call cannot go on without memory. Its hold is released by `call_abandon`. */
void call_starve(call_t *call);

void latch_release(engine_t *engine, latch_t *latch);

/* These return null, having starved the call, if there is no memory. The rest is zeroed. */
transfer_t *transfer_new(call_t *call, channel_t *channel, char *data, size_t size, uint64_t strand,
                         latch_t *latch);
void *activity_new(call_t *call, size_t size, size_t scratch_size, void (*run)(job_t *));

/* Counts `size` bytes, if any, as sent to or received from `peer`, and releases the latch. */
void transfer_finish(transfer_t *transfer, channel_t *peer, size_t size);
/* A link has given back one loan. */
void transfer_returned(transfer_t *transfer, bool sent);
void activity_finish(activity_t *activity);

/* Where in `data` the next frame of a send begins. The same few cache lines serve to gather every frame,
 * unless the link still has an earlier one on loan. */
static inline size_t send_next_offset(const transfer_t *send) {
    return !send->pieces ? send->written : send->loans == send->is_being_posted ? 0 : send->gathered;
}

static inline bool transfer_is_send(const transfer_t *transfer) { return transfer->state <= SEND_WRITTEN; }
