#include "schedule.h"

#include "matching.h"

typedef struct strand {
    activity_t activity;
    const routine_t *routine;
    size_t counter; /* of the next instruction */
    uint64_t number;
    size_t scale;
    /* The fork that this strand serves, and which of its items. The main strand has none. */
    struct strand *parent;
    const instruction_t *fork;
    size_t item, stride;
    latch_t *joined; /* released at its end, unless it has a next item to do */
    latch_t *latches;
    char *buffers[];
} strand_t;

static void run_strand(job_t *job);

static char *address(char *const *buffers, place_t place) {
    return place.buffer ? buffers[place.buffer] + place.offset : NULL;
}

static strand_t *new_strand(call_t *call, const routine_t *routine) {
    size_t buffers = routine->inherited + routine->parameters + 1;
    size_t size = sizeof(strand_t) + buffers * sizeof(char *) + routine->latches * sizeof(latch_t);
    strand_t *strand = activity_new(call, size, routine->scratch_size, run_strand);
    if (!strand) return NULL;
    strand->routine = routine;
    strand->latches = (latch_t *)(strand->buffers + buffers);
    strand->buffers[buffers - 1] = strand->activity.scratch;
    return strand;
}

static strand_t *begin_item(strand_t *parent, const instruction_t *fork, size_t index, size_t stride) {
    const item_t *item = &fork->items[index];
    const routine_t *routine = item->routine;
    strand_t *strand = new_strand(parent->activity.call, routine);
    if (!strand) return NULL;
    strand->number = strand_of_item(parent->number, index);
    strand->parent = parent;
    strand->fork = fork;
    strand->item = index;
    strand->stride = stride;
    strand->joined = &parent->latches[fork->latch];
    memcpy(strand->buffers, parent->buffers, routine->inherited * sizeof(char *));
    for (size_t parameter = 0; parameter < routine->parameters; parameter++)
        strand->buffers[routine->inherited + parameter] =
            address(parent->buffers, item->arguments[parameter]);
    return strand;
}

/* In place: a step that was returned would be read back whole, and stall on the fields just written. */
static void locate(step_t *step, const instruction_t *instruction, char *const *buffers, size_t scale) {
    *step = instruction->step;
    step->src = address(buffers, instruction->src);
    step->dst = address(buffers, instruction->dst);
    step->operand = address(buffers, instruction->operand);
    if (scale && instruction->step.src_size) step->src_size = scale;
    if (scale && instruction->step.dst_size) step->dst_size = scale;
}

static void fork_items(strand_t *strand, const instruction_t *fork, latch_t *latch) {
    size_t depth = fork->depth, in_flight = strand->activity.call->ledger->router->in_flight;
    if (fork->chunk_size && fork->item_count > depth)
        depth = adapted_depth(depth, in_flight, fork->chunk_size, fork->items[0].routine->scratch_size);
    size_t count = depth < fork->item_count ? depth : fork->item_count;
    latch->pending += count;
    for (size_t index = 0; index < count; index++) {
        strand_t *child = begin_item(strand, fork, index, depth);
        if (child) run_strand(&child->activity.job);
    }
}

/* Returns whether the routine has ended. If not, the strand will be run again. */
static bool advance(strand_t *strand) {
    const routine_t *routine = strand->routine;
    engine_t *engine = strand->activity.call->engine;
    for (; strand->counter < routine->length; strand->counter++) {
        const instruction_t *instruction = &routine->code[strand->counter];
        latch_t *latch = &strand->latches[instruction->latch];
        if (instruction->op == POST) {
            step_t step;
            locate(&step, instruction, strand->buffers, strand->scale);
            step_post(strand->activity.call, &step, strand->number, latch);
        } else if (instruction->op == FORK) {
            fork_items(strand, instruction, latch);
        } else if (latch->pending) {
            latch->waiter = &strand->activity.job;
            return false;
        } else if (engine_is_spent(engine) && strand->counter + 1 < routine->length) {
            engine_schedule(engine, &strand->activity.job);
            return false;
        }
    }
    return true;
}

static void run_strand(job_t *job) {
    strand_t *strand = container_of(job, strand_t, activity.job);
    engine_t *engine = strand->activity.call->engine;
    while (advance(strand)) {
        strand_t ended = *strand;
        /* First, so that the next item gets its scratch, which is in cache. */
        activity_finish(&strand->activity);
        if (!ended.parent) return latch_release(engine, ended.joined);
        size_t next = ended.item + ended.stride;
        if (next >= ended.fork->item_count) return latch_release(engine, ended.joined);
        if (!(strand = begin_item(ended.parent, ended.fork, next, ended.stride))) return;
        engine->effort += EFFORT_PER_STEP;
        if (engine_is_spent(engine)) return engine_schedule(engine, &strand->activity.job);
    }
}

void schedule_start(call_t *call, const routine_t *main, const operands_t *operands, uint64_t number,
                    latch_t *latch) {
    char *buffers[] = {NULL, operands->parameters[0], operands->parameters[1]};
    if (main->is_flat) {
        for (size_t index = 0; index < main->length && main->code[index].op == POST; index++) {
            step_t step;
            locate(&step, &main->code[index], buffers, operands->scale);
            step_post(call, &step, number, latch);
        }
        return;
    }
    latch->pending++;
    strand_t *strand = new_strand(call, main);
    if (!strand) return;
    strand->number = number;
    strand->scale = operands->scale;
    strand->joined = latch;
    memcpy(strand->buffers, buffers, (main->inherited + main->parameters) * sizeof *buffers);
    run_strand(&strand->activity.job);
}
