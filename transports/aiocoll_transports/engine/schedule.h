/* A schedule is the recording of an algorithm's coroutine: what it posted and awaited, in that order.
 *
 * Addresses are recorded as places in numbered buffers. A *routine* is the recording of one coroutine. It
 * sees the buffers of the routine that forked it, then its own parameters, then its own scratch. The items of
 * a pipeline that differ only in where they lie share one routine, so a schedule for a gigabyte is a few
 * routines and a table of places. Buffer 0 is no memory, for empty spans.
 *
 * A *strand* runs a routine. Python owns the schedule, which never changes, while a call runs it.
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
} instruction_t;

struct routine {
    const instruction_t *code;
    size_t length;
    size_t inherited, parameters; /* buffers */
    size_t scratch_size, latches;
};

/* Runs `main` as strand `number`, up to its first wait. Its parameters are `operands`. Until it ends it is
 * pending in `latch`, which is null for the schedule of a whole call. */
void schedule_start(call_t *call, const routine_t *main, char *const *operands, uint64_t number,
                    latch_t *latch);
