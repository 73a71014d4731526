/* One rank's engine, and what router.pyx, call.pyx and channel.pyx do about its events. */
#include <stdlib.h>

#include "harness.h"
#include "links/resumable.h"
#include "links/stripes.h"

enum { STEPS = 8, STRETCH = 64, MAX_UNMATCHED = 4, LARGEST_CLAIM = 2 * MAX_EAGER, MOST_TURNS = 1000 };

typedef struct {
    latch_t latch;
    event_t done;
    char *src, *dst;
    piece_t halves[2];
    pieces_t pieces;
} work_t;

typedef struct {
    call_t *call; /* null while this place is free */
    bool has_coroutine, has_fetched;
    int steps;
    work_t work[STEPS];
} operation_t;

static struct {
    engine_t engine;
    router_t router;
    pool_t pool; /* empty, so that all scratch comes from malloc */
    ledger_t ledgers[CONTEXTS];
    channel_t channels[PEERS];
    port_t ports[PORTS];
    striped_link_t stripes;
    resumable_link_t resumable;
    operation_t operations[CALLS];
    size_t bytes_fed, bytes_received;
    int allocations_left; /* negative if none is to fail */
} rank;

static bool is_widened(void) { return rank.stripes.count > 2; }

port_t *rank_port(int index) {
    return &rank.ports[index == LATE_STRIPE && !is_widened() ? SECOND_STRIPE : index];
}

channel_t *rank_channel(int peer) { return &rank.channels[peer]; }

ledger_t *rank_ledger(int context) { return &rank.ledgers[context]; }

void fail_allocation_after(int successes) { rank.allocations_left = successes; }

/* The linker puts this in the place of `reserve_realloc`, whose work depends on the clock. */
void *__wrap_reserve_realloc(reserve_t *reserve, void *memory, size_t size) {
    bool is_journal = memory && memory == rank.resumable.journal.storage;
    assert(is_journal || size <= 2 * MAX_PAYLOAD); /* no peer can make us ask for more */
    return rank.allocations_left-- ? realloc(memory, size ? size : 1) : NULL;
}

/* Calls */

static bool may_post(const operation_t *operation) { return operation->call && operation->has_coroutine; }

static envelope_t *make_envelope(int context, const char *tag, const char *signature) {
    return envelope_new(context, tag, strlen(tag), signature, strlen(signature));
}

void rank_open(int index, int context, const char *tag, const char *signature) {
    operation_t *operation = &rank.operations[index];
    if (operation->call || rank.ledgers[context].is_closed) return;
    envelope_t *envelope = make_envelope(context, tag, signature);
    *operation = (operation_t){ledger_open(&rank.ledgers[context], envelope, &rank.pool, operation), true};
    if (operation->call && *tag == TAG_OF_MESSAGE && *signature)
        operation->call->expected = envelope_retain(envelope);
    envelope_release(envelope);
}

/* The message is the second half of `src`, and then the first. A send gathers its frames into `dst`. */
static void scatter(work_t *work, step_t *step) {
    size_t size = step->src_size, half = size / 2;
    work->halves[0] = (piece_t){work->src + half, size - half, size - half};
    work->halves[1] = (piece_t){work->src, size, half};
    work->pieces = (pieces_t){work->halves, !!size + !!half};
    step->pieces = &work->pieces;
    step->src = work->dst;
    step->dst = NULL;
}

void rank_post(int index, step_t step, uint64_t strand, bool in_place, bool is_scattered) {
    operation_t *operation = &rank.operations[index];
    if (!may_post(operation) || operation->steps == STEPS) return;
    /* A call has one receipt, and so a `recv` one receive, of plain bytes. */
    if (operation->call->lane->is_for_messages && (operation->steps || step.kernel)) return;
    work_t *work = &operation->work[operation->steps++];
    bool is_fetched = step.is_indirect && step.src_size > MAX_EAGER;
    if (step.kind != STEP_CLAIM) step.operand = step.dst = work->dst = malloc(step.dst_size);
    if (!is_fetched) step.src = in_place ? work->dst : (work->src = malloc(step.src_size));
    if (is_scattered) scatter(work, &step);
    work->done.owner = work;
    step_post(operation->call, &step, strand, &work->latch);
    if (work->latch.pending) work->latch.event = &work->done;
}

void rank_leave(int index) {
    operation_t *operation = &rank.operations[index];
    if (!may_post(operation)) return;
    operation->has_coroutine = false;
    call_release(operation->call);
}

static void withdraw_steps(operation_t *operation) {
    for (int step = 0; step < operation->steps; step++)
        engine_withdraw(&rank.engine, &operation->work[step].done);
}

static void fail(operation_t *operation) {
    call_t *call = operation->call;
    if (!call || (call->state != CALL_RUNNING && call->state != CALL_DONE)) return;
    call_abandon(call);
    withdraw_steps(operation);
    rank_leave(operation - rank.operations);
    if (call->receipt.envelope && !operation->has_fetched) receipt_put_back(&call->receipt, call->ledger);
}

void rank_cancel(int index) { fail(&rank.operations[index]); }

static void retire(operation_t *operation) {
    call_t *call = operation->call;
    if (call->state == CALL_DONE) rank.bytes_received += call->bytes_received;
    assert(rank.bytes_received <= rank.bytes_fed); /* or a receive has succeeded without its bytes */
    withdraw_steps(operation);
    envelope_release(call->receipt.envelope);
    call_retire(call);
    for (int step = 0; step < operation->steps; step++) {
        free(operation->work[step].src);
        free(operation->work[step].dst);
    }
    operation->call = NULL;
}

/* Events */

static void on_trouble(trouble_t *trouble) {
    if (trouble->theirs) check_readable(trouble->theirs->bytes, trouble->theirs->length);
    if (trouble->kind != WAITING) fail(trouble->call->owner);
    trouble_dismiss(trouble);
}

static void on_claim(transfer_t *receive) {
    operation_t *operation = receive->call->owner;
    arrival_t *arrival = receive->arrival;
    if (!arrival) return; /* a trouble follows */
    if (arrival->is_indirect) {
        if (!arrival->awaits_grant) check_readable(arrival->stash, arrival->size);
        operation->has_fetched = true;
        receive_settle(receive);
    } else if (arrival->size <= LARGEST_CLAIM) {
        work_t *work = receive->latch->event->owner;
        receive_accept(receive, work->dst = malloc(arrival->size), arrival->size);
    } else {
        receive_reject(receive);
        fail(operation);
    }
}

static void on_note(channel_t *channel, note_t *note) {
    assert(note->filled == note->length);
    channel_send_note(channel, note->bytes, note->length);
    note_free(&rank.engine, note);
}

static void on_stray(arrival_t *stray) {
    uint64_t context = stray->envelope->context;
    ledger_t *ledger = context < CONTEXTS ? &rank.ledgers[context] : NULL;
    bool is_welcome = ledger && !ledger->is_closed && !ledger_has_lost(ledger, stray->channel);
    if (!is_welcome || stray_admit(stray, ledger, stray->sequence) != ADMITTED) stray_discard(stray);
}

static bool needs(call_t *call, channel_t *channel) {
    list_for_each(transfer, &call->transfers, transfer_t, in_call) {
        if (transfer->channel == channel || !transfer->channel) return true;
    }
    return false;
}

static void lose(channel_t *channel) {
    for (ledger_t *ledger = rank.ledgers; ledger < rank.ledgers + CONTEXTS; ledger++) {
        peer_t *peer = ledger_peer(ledger, channel);
        ledger->departed += !peer->has_departed;
        peer->has_departed = true;
    }
    channel_close(channel);
    for (operation_t *operation = rank.operations; operation < rank.operations + CALLS; operation++) {
        if (operation->call && needs(operation->call, channel)) fail(operation);
    }
}

static void handle(event_t *event) {
    switch (event->kind) {
    case CALL_ENDED: return retire(event->owner);
    case CALL_IN_TROUBLE: return on_trouble(container_of(event, trouble_t, event));
    case CALL_STARVED: return fail(event->owner);
    case MESSAGE_CLAIMED: return on_claim(container_of(event, transfer_t, claim));
    case STEP_DONE: return assert(!((work_t *)event->owner)->latch.pending);
    case NOTE_ARRIVED: return on_note(event->owner, container_of(event, note_t, event));
    case MESSAGE_STRAYED: return on_stray(container_of(event, arrival_t, strayed));
    case LINK_BROKEN: return; /* the script may redial */
    case LINK_ENDED: return lose(event->owner);
    default: assert(!"an event that nothing here can cause");
    }
}

void rank_turn(void) {
    engine_round(&rank.engine, true);
    for (event_t *event; (event = engine_next_event(&rank.engine));) handle(event);
}

void rank_feed(int index, const char *bytes, size_t size) {
    port_t *port = rank_port(index);
    rank.bytes_fed += size;
    deframer_feed(&port->deframer, &port->link, bytes, size);
    for (channel_t *channel = rank.channels; channel < rank.channels + PEERS; channel++) {
        assert(channel->charged <= channel->window && channel->owed <= channel->charged);
        assert(channel->credit <= channel->peer_window || channel->link->has_ended);
        assert(channel->window <= MAX_WINDOW && channel->peer_window <= MAX_WINDOW);
    }
}

void rank_redial(void) {
    port_t *port = &rank.ports[RESUMABLE_PORT];
    if (rank.resumable.state != IS_BROKEN || rank.resumable.link.has_ended) return;
    deframer_clear(&port->deframer);
    port_init(port, 0);
    resumable_resume(&rank.resumable, &port->link);
}

void rank_widen(void) {
    if (rank.stripes.link.has_ended) return;
    if (is_widened()) return (void)(rank.stripes.most_in_use = rank.stripes.most_in_use % 3 + 1);
    stripes_add(&rank.stripes, &rank.ports[LATE_STRIPE].link, 1, 1);
    stripes_widen(&rank.stripes);
}

/* Beginning and end */

void rank_begin(void) {
    memset(&rank, 0, sizeof rank);
    rank.allocations_left = -1;
    engine_init(&rank.engine, NULL);
    engine_lock(&rank.engine, true);
    pool_init(&rank.pool, NULL, 0);
    rank.router = (router_t){&rank.engine, .max_unmatched = MAX_UNMATCHED, .allowance = -1};
    for (int context = 0; context < CONTEXTS; context++) {
        ledger_init(&rank.ledgers[context], &rank.router, context);
        table_add(&rank.router.ledgers, &rank.ledgers[context].in_router, context);
    }
    for (int index = 0; index < PORTS; index++)
        port_init(&rank.ports[index], index == STRETCHED_PORT ? STRETCH : 0);
    stripes_init(&rank.stripes);
    stripes_add(&rank.stripes, &rank.ports[STRIPED_PORT].link, 1, 1);
    stripes_add(&rank.stripes, &rank.ports[SECOND_STRIPE].link, 1, 1);
    resumable_init(&rank.resumable, &rank.ports[RESUMABLE_PORT].link);
    link_t *links[PEERS] = {&rank.ports[PLAIN_PORT].link, &rank.ports[STRETCHED_PORT].link, &rank.stripes.link,
                            &rank.resumable.link};
    for (int peer = 0; peer < PEERS; peer++) {
        channel_init(&rank.channels[peer], &rank.router, &rank.channels[peer], false);
        channel_attach(&rank.channels[peer], links[peer]);
    }
}

void rank_end(void) {
    for (int peer = 0; peer < PEERS; peer++)
        link_end(rank.channels[peer].link, (ending_t){PEER_GONE, "it is over"});
    for (int index = 0; index < CALLS; index++) rank_leave(index);
    for (int turns = 0; rank.engine.calls || rank.engine.event_count; turns++) {
        assert(turns < MOST_TURNS); /* or a call hangs */
        rank_turn();
    }
    for (ledger_t *ledger = rank.ledgers; ledger < rank.ledgers + CONTEXTS; ledger++) {
        ledger_close(ledger);
        ledger_destroy(ledger);
    }
    for (channel_t *channel = rank.channels; channel < rank.channels + PEERS; channel++) {
        assert(!channel->expected && !channel->unmatched && !channel->strays && !channel->backlog);
        assert(channel->owed == channel->charged);
    }
    table_take_all(&rank.router.ledgers);
    stripes_destroy(&rank.stripes);
    resumable_destroy(&rank.resumable);
    for (int index = 0; index < PORTS; index++) deframer_clear(&rank.ports[index].deframer);
    engine_unlock(&rank.engine);
    engine_destroy(&rank.engine);
    memset(&rank, 0, sizeof rank); /* or what has leaked could still be reached from here */
}
