/* The work of an algorithm, one step at a time. A coroutine and its schedule post the very same steps. */
#pragma once

#include "call.h"

typedef enum {
    STEP_SEND,     /* `src` to `to` */
    STEP_RECEIVE,  /* from `from` into `dst`; with a kernel, dst = kernel(what comes, operand) */
    STEP_EXCHANGE, /* both. No byte of `dst` is overwritten before it has been sent */
    STEP_CLAIM,    /* a receive that has no `dst` until Python has seen the message */
    STEP_COPY,     /* `src` to `dst`, which may overlap */
    STEP_REDUCE,   /* dst = kernel(src, operand) */
    STEP_CONVERT,  /* dst = kernel(src, divisor): scaling, or a cast to elements of another size */
    STEP_CODE,     /* dst = kernel(src, operand) on `count` values, in one go: to or from compressed blocks */
} step_kind;

typedef struct {
    step_kind kind;
    bool incoming_first; /* the order of the kernel's operands: the lower rank's comes first */
    bool is_indirect;    /* see frames.h. With no `src`, only `src_size` is offered */
    bool is_multicast, begins_multicast; /* sends of the same bytes, one straight after the other */
    channel_t *to, *from;
    char *src, *dst, *operand;
    size_t src_size, dst_size;
    const pieces_t *pieces; /* of a plain send or receive: see `transfer_t` */
    kernel_t kernel;
    uint32_t src_itemsize, dst_itemsize;
    union {
        double divisor;
        size_t count;
    };
} step_t;

/* Starts `step`. Whatever is not done on return is pending in `latch`. */
void step_post(call_t *call, const step_t *step, uint64_t strand, latch_t *latch);

/* A strand's top bits count the forks that lead to it, so small numbers are free for other uses. */
enum { NESTING_SHIFT = 60 };

static inline uint64_t nesting_of(uint64_t strand) { return strand >> NESTING_SHIFT; }

/* The strand of a pipeline's item. It depends on the item's number alone, not on how many run at a time. */
static inline uint64_t strand_of_item(uint64_t parent, uint64_t item) {
    return (nesting_of(parent) + 1) << NESTING_SHIFT | mix(mix(parent) + item + 1) >> (64 - NESTING_SHIFT);
}
