#include "step.h"

#include "copy.h"
#include "matching.h"

enum { LOCAL_PART_BYTES = 256 << 10 };

/* A copy or reduction that is too long to do at once, or that must wait for its `inputs`. */
typedef struct {
    activity_t activity;
    step_t step;
    size_t done_bytes; /* of `dst` */
    latch_t inputs, *latch;
} task_t;

static bool overlap(const char *a, size_t a_size, const char *b, size_t b_size) {
    return (uintptr_t)a < (uintptr_t)b + b_size && (uintptr_t)b < (uintptr_t)a + a_size;
}

/* Does the next part of a local step, of which `done` bytes of `dst` are. Returns the new count. */
static size_t work(engine_t *engine, const step_t *step, size_t done) {
    if (step->kind == STEP_CODE) {
        engine->effort += step->count * sizeof(float) + EFFORT_PER_STEP;
        step->kernel(step->dst, step->src, step->operand, step->count);
        return step->dst_size;
    }
    size_t size = step->dst_size - done < LOCAL_PART_BYTES ? step->dst_size - done : LOCAL_PART_BYTES;
    engine->effort += size + EFFORT_PER_STEP;
    if (step->kind == STEP_COPY && !overlap(step->dst, step->dst_size, step->src, step->dst_size)) {
        copy_part(step->dst + done, step->src + done, size, step->dst_size);
    } else if (step->kind == STEP_COPY) {
        /* A copy to higher addresses runs backwards, so that it comes out right. */
        size_t offset = step->dst > step->src ? step->dst_size - done - size : done;
        memmove(step->dst + offset, step->src + offset, size);
    } else {
        const void *second =
            step->kind == STEP_REDUCE ? (const void *)(step->operand + done) : &step->divisor;
        const char *first = step->src + done / step->dst_itemsize * step->src_itemsize;
        step->kernel(step->dst + done, first, second, size / step->dst_itemsize);
    }
    return done + size;
}

static void run_task(job_t *job) {
    task_t *task = container_of(job, task_t, activity.job);
    engine_t *engine = task->activity.call->engine;
    while (task->done_bytes < task->step.dst_size) {
        if (engine_is_spent(engine)) return engine_schedule(engine, job);
        task->done_bytes = work(engine, &task->step, task->done_bytes);
    }
    latch_release(engine, task->latch);
    activity_finish(&task->activity);
}

static task_t *new_task(call_t *call, const step_t *step, size_t scratch_size, latch_t *latch) {
    latch->pending++;
    task_t *task = activity_new(call, sizeof *task, scratch_size, run_task);
    if (task) {
        task->step = *step;
        task->latch = latch;
    }
    return task;
}

static void post_local(call_t *call, const step_t *step, latch_t *latch) {
    if (!step->dst_size || (step->kind == STEP_COPY && step->src == step->dst)) return;
    if (step->dst_size <= LOCAL_PART_BYTES && !engine_is_spent(call->engine)) {
        work(call->engine, step, 0);
        return;
    }
    task_t *task = new_task(call, step, 0, latch);
    if (task) run_task(&task->activity.job);
}

/* Returns the send, unless it is over already. */
static transfer_t *post_send(call_t *call, const step_t *step, lending_t lending, uint64_t strand,
                             latch_t *latch) {
    transfer_t *send = transfer_new(call, step->to, step->src, step->src_size, strand, latch);
    if (!send) return NULL;
    if (step->begins_multicast) call->multicast = ++call->engine->multicasts_begun;
    if (step->is_multicast) send->multicast = call->multicast;
    send->is_indirect = step->is_indirect;
    send->pieces = step->pieces;
    send->lending = step->pieces ? LEND_NOTHING : lending;
    if (ledger_has_abandoned(call->ledger, step->to, call->envelope)) {
        call_report(call, (trouble_t){.kind = ABANDONED, .channel = step->to});
        return send;
    }
    if (ledger_has_lost(call->ledger, step->to)) {
        call_report(call, (trouble_t){.kind = STRANDED, .channel = step->to});
        return send;
    }
    send->loans++; /* so that it is still there to be looked at */
    send->lender = step->to;
    send->is_being_posted = true;
    channel_submit(send);
    send->is_being_posted = false;
    bool is_over = send->state == SEND_WRITTEN && send->loans == 1;
    transfer_returned(send, true);
    if (is_over) return NULL;
    if (call->is_probed) call_report(call, (trouble_t){.kind = WAITING, .channel = step->to});
    return send;
}

static void post_receive(call_t *call, const step_t *step, uint64_t strand, latch_t *latch) {
    transfer_t *receive = transfer_new(call, step->from, step->dst, step->dst_size, strand, latch);
    if (!receive) return;
    receive->claims = step->kind == STEP_CLAIM;
    receive->pieces = step->pieces;
    receive->kernel = step->kernel;
    receive->operand = step->operand;
    receive->itemsize = step->dst_itemsize;
    receive->incoming_first = step->incoming_first;
    receive_post(receive);
}

/* `dst` is still being sent, so what comes goes by way of scratch. */
static void receive_after(call_t *call, const step_t *step, transfer_t *send, uint64_t strand,
                          latch_t *latch) {
    task_t *task = new_task(call, step, step->dst_size, latch);
    if (!task) return;
    char *incoming = task->activity.scratch;
    task->step.kind = step->kernel ? STEP_REDUCE : STEP_COPY;
    task->step.src_itemsize = step->dst_itemsize;
    task->step.src = step->incoming_first || !step->kernel ? incoming : step->operand;
    task->step.operand = step->incoming_first ? step->operand : incoming;
    task->inputs = (latch_t){.pending = 1, .waiter = &task->activity.job};
    if (send->latch) {
        send->latch->pending--;
        send->latch = &task->inputs;
    }
    step_t landing = {STEP_RECEIVE, .from = step->from, .dst = incoming, .dst_size = step->dst_size};
    post_receive(call, &landing, strand, &task->inputs);
}

static void post_exchange(call_t *call, const step_t *step, uint64_t strand, latch_t *latch) {
    bool overwrites = overlap(step->src, step->src_size, step->dst, step->dst_size);
    lending_t lending = overwrites ? LEND_NOTHING : step->kernel ? LEND_SOME : LEND_ALL;
    transfer_t *send = post_send(call, step, lending, strand, latch);
    if (send && overwrites) {
        receive_after(call, step, send, strand, latch);
    } else {
        post_receive(call, step, strand, latch);
    }
}

void step_post(call_t *call, const step_t *step, uint64_t strand, latch_t *latch) {
    switch (step->kind) {
    case STEP_SEND: post_send(call, step, LEND_SOME, strand, latch); break;
    case STEP_RECEIVE:
    case STEP_CLAIM: post_receive(call, step, strand, latch); break;
    case STEP_EXCHANGE: post_exchange(call, step, strand, latch); break;
    default: post_local(call, step, latch);
    }
}
