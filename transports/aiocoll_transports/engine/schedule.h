/* A schedule is the recording of an algorithm's coroutine: what it posted and awaited, in that order.
 *
 * Addresses are recorded as places in numbered buffers. A *routine* is the recording of one coroutine. It
 * sees the buffers of the routine that forked it, then its own parameters, then its own scratch. The items of
 * a pipeline that differ only in where they lie share one routine, so a schedule for a gigabyte is a few
 * routines and a table of places. Buffer 0 is no memory, for empty spans.
 *
 * A *strand* runs a routine. Most small calls need none, because their routine is *flat*: it has no scratch,
 * forks nothing, and posts all its steps before it first waits. Python owns the schedule, which never
 * changes, while a call runs it.
 */
#pragma once

#include "step.h"

typedef struct routine routine_t;

typedef struct {
    size_t buffer, offset;
} place_t;

typedef struct {
    const routine_t *routine;
    const place_t *arguments;
} item_t;

typedef enum { POST, FORK, AWAIT } opcode;

typedef struct {
    opcode op;
    size_t latch;
    step_t step; /* of POST, but for its addresses */
    place_t src, dst, operand;
    const item_t *items; /* of FORK, which runs `depth` of them at a time */
    size_t item_count, depth;
    size_t chunk_size; /* unless zero, that depth follows the links: see `adapted_depth` */
} instruction_t;

struct routine {
    const instruction_t *code;
    size_t length;
    size_t inherited, parameters; /* buffers */
    size_t scratch_size, latches;
    bool is_flat;
};

/* What one run of a schedule works on. */
typedef struct {
    char *parameters[2];
    /* Unless zero, the size of every span that is not empty. That fits a recording to other lengths, if it
     * forks nothing and works only on the whole of its parameters. */
    size_t scale;
} operands_t;

enum { MOST_DEPTH = 256, MOST_DEEPENED_SCRATCH = 64 << 20 };

/* How many items of a pipeline fill the job's longest link, if each has a chunk in flight. */
static inline size_t adapted_depth(size_t depth, size_t in_flight, size_t chunk_size, size_t item_scratch) {
    size_t wanted = in_flight / chunk_size, most = MOST_DEEPENED_SCRATCH / (item_scratch ? item_scratch : 1);
    if (wanted > most) wanted = most;
    if (wanted > MOST_DEPTH) wanted = MOST_DEPTH;
    return wanted > depth ? wanted : depth;
}

/* Runs `main` as strand `number`, up to its first wait. Until it ends it is pending in `latch`. */
void schedule_start(call_t *call, const routine_t *main, const operands_t *operands, uint64_t number,
                    latch_t *latch);
