#include "call.h"

#include <stdio.h>
#include <stdlib.h>

#include "channel.h"
#include "matching.h"

typedef enum { OPEN, LAST_HOLD_GONE, ABANDON, RETIRE, INPUTS } call_input;

/* No state leads to CALL_EARLY, which is zero, so the gaps are what cannot happen. */
static const call_state TRANSITIONS[CALL_FREED][INPUTS] = {
    [CALL_EARLY] = {[OPEN] = CALL_RUNNING, [RETIRE] = CALL_FREED},
    [CALL_RUNNING] = {[LAST_HOLD_GONE] = CALL_DONE, [ABANDON] = CALL_FAILING},
    [CALL_FAILING] = {[LAST_HOLD_GONE] = CALL_FAILED},
    [CALL_DONE] = {[ABANDON] = CALL_FAILED, [RETIRE] = CALL_FREED},
    [CALL_FAILED] = {[RETIRE] = CALL_FREED},
};

static void step_state(call_t *call, call_input input) {
    call_state next = TRANSITIONS[call->state][input];
    if (!next) { /* going on could write to memory that its owner has freed */
        fprintf(stderr, "aiocoll: a bug: input %d to a call in state %d\n", input, call->state);
        abort();
    }
    call->state = next;
}

static void note_oldest_unwatched(engine_t *engine) {
    call_t *oldest = list_first(&engine->unwatched, call_t, unwatched);
    atomic_store_explicit(&engine->oldest_unwatched, oldest ? oldest->serial : 0, memory_order_relaxed);
}

void call_mark_watched(call_t *call) {
    list_remove(&call->unwatched);
    note_oldest_unwatched(call->engine);
}

call_t *call_next_unwatched(engine_t *engine) {
    call_t *call = list_first(&engine->unwatched, call_t, unwatched);
    if (call) call_mark_watched(call);
    return call;
}

call_t *call_new(ledger_t *ledger, lane_t *lane) {
    engine_t *engine = ledger->router->engine;
    call_t *call = engine_allocate_zeroed(engine, sizeof *call);
    if (!call) return NULL;
    call->engine = engine;
    call->ledger = ledger;
    call->lane = lane;
    call->mailbox = lane->is_for_messages ? &lane->mailbox : &call->own_mailbox;
    mailbox_init(&call->own_mailbox);
    list_init(&call->transfers);
    list_init(&call->activities);
    list_append(&lane->calls, &call->in_lane);
    return call;
}

void call_open(call_t *call, envelope_t *envelope, pool_t *pool, void *owner) {
    engine_t *engine = call->engine;
    step_state(call, OPEN);
    call->holds = 1;
    call->envelope = envelope_retain(envelope);
    call->epoch = call->ledger->epoch;
    call->pool = pool;
    call->owner = owner;
    call->accountant = *envelope_tag(envelope) == TAG_OF_UPKEEP ? NULL : call;
    call->serial = ++engine->calls_begun;
    engine->calls++;
    engine->is_stirred = true;
    list_append(&engine->unwatched, &call->unwatched);
    note_oldest_unwatched(engine);
}

void call_release(call_t *call) {
    if (--call->holds) return;
    step_state(call, LAST_HOLD_GONE);
    call->engine->calls--;
    call_mark_watched(call);
    engine_raise(call->engine, &call->ended, CALL_ENDED, call->owner);
}

static transfer_t *first_unfinished(call_t *call) {
    list_for_each(transfer, &call->transfers, transfer_t, in_call) {
        if (transfer->state != TRANSFER_OVER) return transfer;
    }
    return NULL;
}

bool call_is_sending(call_t *call) {
    list_for_each(transfer, &call->transfers, transfer_t, in_call) {
        if (transfer_is_send(transfer)) return true;
    }
    return false;
}

void call_abandon(call_t *call) {
    step_state(call, ABANDON);
    if (call->state == CALL_FAILED) return;
    call_hold(call);
    if (call->starved.owner) call_release(call);
    engine_withdraw(call->engine, &call->starved);
    list_for_each(activity, &call->activities, activity_t, in_call) {
        list_remove(&activity->job.queued);
        call_release(call);
    }
    list_for_each(transfer, &call->transfers, transfer_t, in_call) transfer->latch = NULL;
    /* One recall may bring back the loans of several transfers, so the list is walked anew each time. */
    for (transfer_t *transfer; (transfer = first_unfinished(call));) {
        channel_t *lender = transfer->loans ? transfer->lender : NULL;
        list_remove(&transfer->in_call);
        list_append(&call->transfers, &transfer->in_call);
        transfer->loans++;
        transfer_is_send(transfer) ? channel_drop(transfer) : receive_cancel(transfer);
        if (lender && lender->link->ops->recall) lender->link->ops->recall(lender->link, transfer);
        transfer_returned(transfer, true);
    }
    call_release(call);
}

static void free_activity(activity_t *activity) {
    call_t *call = activity->call;
    list_remove(&activity->in_call);
    if (pool_holds(call->pool, activity->scratch)) {
        pool_give_back(call->pool, activity->scratch, activity->scratch_size);
    } else {
        free(activity->scratch);
    }
    engine_free(call->engine, activity, activity->size);
}

void call_retire(call_t *call) {
    engine_t *engine = call->engine;
    step_state(call, RETIRE);
    engine_withdraw(engine, &call->ended);
    list_for_each(activity, &call->activities, activity_t, in_call) free_activity(activity);
    ledger_remove(call);
    envelope_release(call->envelope);
    envelope_release(call->expected);
    if (call->owner) {
        uint64_t retired = atomic_load_explicit(&engine->calls_retired, memory_order_relaxed);
        atomic_store_explicit(&engine->calls_retired, retired + 1, memory_order_relaxed);
        engine->is_stirred |= engine->callers;
    }
    engine_free(engine, call, sizeof *call);
}

/* Troubles */

void call_starve(call_t *call) {
    if (!call_is_running(call) || call->starved.owner) return;
    call_hold(call);
    engine_raise(call->engine, &call->starved, CALL_STARVED, call->owner);
}

void call_report(call_t *call, trouble_t details) {
    if (!call_is_running(call)) return;
    trouble_t *trouble = engine_allocate(call->engine, sizeof *trouble);
    if (!trouble) return call_starve(call);
    *trouble = details;
    trouble->call = call;
    if (trouble->theirs) envelope_retain(trouble->theirs);
    call_hold(call);
    engine_raise(call->engine, &trouble->event, CALL_IN_TROUBLE, call->owner);
}

void trouble_dismiss(trouble_t *trouble) {
    call_t *call = trouble->call;
    envelope_release(trouble->theirs);
    engine_free(call->engine, trouble, sizeof *trouble);
    call_release(call);
}

/* What holds a call */

void latch_release(engine_t *engine, latch_t *latch) {
    if (!latch || --latch->pending) return;
    if (latch->waiter) {
        engine_schedule(engine, latch->waiter);
        latch->waiter = NULL;
    } else if (latch->event) {
        engine_raise(engine, latch->event, STEP_DONE, latch->event->owner);
    }
}

transfer_t *transfer_new(call_t *call, channel_t *channel, char *data, size_t size, uint64_t strand,
                         latch_t *latch) {
    latch->pending++;
    transfer_t *transfer = engine_allocate_zeroed(call->engine, sizeof *transfer);
    if (!transfer) return call_starve(call), NULL;
    transfer->call = call;
    transfer->channel = channel;
    transfer->latch = latch;
    transfer->data = data;
    transfer->size = size;
    transfer->strand = strand;
    list_append(&call->transfers, &transfer->in_call);
    call_hold(call);
    if (channel) channel_expect(channel);
    return transfer;
}

static void free_transfer(transfer_t *transfer) {
    call_t *call = transfer->call;
    list_remove(&transfer->in_call);
    engine_free(call->engine, transfer, sizeof *transfer);
    call_release(call);
}

void transfer_finish(transfer_t *transfer, channel_t *peer, size_t size) {
    call_t *call = transfer->call;
    bool is_send = transfer_is_send(transfer);
    if (size && call->accountant)
        ledger_count(call->accountant, peer, is_send ? size : 0, is_send ? 0 : size);
    if (transfer->channel) {
        transfer->channel->expected--;
        transfer->channel->receives -= !is_send;
    }
    transfer->state = TRANSFER_OVER;
    if (is_send && call->receipt.is_lost) /* Python has waited for this: see `on_data_lost` */
        call_report(call, (trouble_t){.kind = DATA_LOST, .channel = call->receipt.channel});
    latch_release(call->engine, transfer->latch);
    if (!transfer->loans) free_transfer(transfer);
}

void transfer_returned(transfer_t *transfer, bool sent) {
    if (!sent && transfer_is_send(transfer)) {
        call_report(transfer->call, (trouble_t){.kind = STRANDED, .channel = transfer->channel});
        transfer->latch = NULL; /* nothing may follow as if it had been sent */
    }
    if (--transfer->loans) return;
    if (transfer->state == SEND_WRITTEN) {
        transfer_finish(transfer, transfer->channel, transfer->written);
    } else if (transfer->state == TRANSFER_OVER) {
        free_transfer(transfer);
    }
}

void *activity_new(call_t *call, size_t size, size_t scratch_size, void (*run)(job_t *)) {
    engine_t *engine = call->engine;
    activity_t *activity = engine_allocate_zeroed(engine, size);
    if (!activity) return call_starve(call), NULL;
    *activity = (activity_t){.job.run = run, .call = call, .size = size, .scratch_size = scratch_size};
    list_append(&call->activities, &activity->in_call);
    if (scratch_size && !(activity->scratch = pool_take(call->pool, scratch_size)) &&
        !(activity->scratch = malloc(scratch_size))) {
        free_activity(activity);
        return call_starve(call), NULL;
    }
    call_hold(call);
    return activity;
}

void activity_finish(activity_t *activity) {
    call_t *call = activity->call;
    free_activity(activity);
    call_release(call);
}
