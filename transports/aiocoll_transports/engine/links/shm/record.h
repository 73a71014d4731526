/* A frame as a record of a ring, and the word that says where its payload is.
 *
 * A small payload follows the head. For any other, the head is followed by a *locator*. A locator that names
 * the writer's heap or process is a *loan*: the bytes are still in the sender's buffer. Both sides change it:
 *
 *   from                 to         by       because
 *   IN_HEAP, IN_PROCESS  TAKEN      reader   it begins to read
 *   IN_HEAP, IN_PROCESS  IN_CELLS   writer   the reader is late, and a small send does not wait for that
 *   TAKEN                REFUSED    reader   it cannot reach that memory
 *   REFUSED              IN_SPILL   writer   it has copied the bytes to the link's own memory
 *   any of these         REVOKED    writer   the send was cancelled, or the link has stopped
 *
 * The writer never waits for a reader that may be stopped, so after a revocation the buffer can change while
 * it is being read. Why no such bytes are ever used, on any processor:
 *
 * 1. The writer stores REVOKED and then fences. Whatever overwrites or frees the buffer comes after that.
 * 2. The reader reads the bytes, fences, and loads the locator. If one of its reads saw a later write, the
 *    two fences synchronise (C11 7.17.4), so it loads REVOKED. It then spoils the message, before anything
 *    that waits for the frame has been told of it, and a spoilt message is never complete.
 * 3. Taking and taking back are exchanges on one word, so exactly one of them succeeds.
 * 4. A loan is given back only once `consumed`, which is released after the reads, has passed its record.
 *
 * Cells that a link held when it stopped are guarded in the same way by their stamps: see cells.h.
 */
#pragma once

#include "frames.h"
#include "ring.h"

enum { LOCATED_FROM = 512, LONGEST_LOAN = 256 << 10, WHERE_SHIFT = 60 };

typedef enum { IN_RING, IN_CELLS, IN_HEAP, IN_PROCESS, TAKEN, REFUSED, IN_SPILL, REVOKED } where_t;

/* `where`, and a detail: a cell's ticket, an offset in the heap, or an address. */
typedef uint64_t locator_t;

/* What two processes share for one direction of their link. Only the pages in use take memory. */
typedef struct {
    ring_t ring;
    char spill[LONGEST_LOAN];
} lane_memory_t;

static inline locator_t locator_of(where_t where, uint64_t detail) {
    return (uint64_t)where << WHERE_SHIFT | detail;
}

static inline where_t locator_where(locator_t locator) { return locator >> WHERE_SHIFT; }

static inline uint64_t locator_detail(locator_t locator) { return locator & ((1ull << WHERE_SHIFT) - 1); }

static inline bool is_loan(where_t where) { return where == IN_HEAP || where == IN_PROCESS; }

static inline bool has_locator(const header_t *header) { return header->length >= LOCATED_FROM; }

/* A payload with a locator starts on a cache line, and the locator is the word before it. */
static inline size_t payload_offset(const header_t *header) {
    if (!has_locator(header)) return head_length(header);
    return ring_footprint(head_length(header) + sizeof(locator_t)) - RING_WORD;
}

static inline _Atomic locator_t *locator_before(char *payload) { return (_Atomic locator_t *)payload - 1; }

/* Points 1 and 2 above. */
static inline void loan_revoke(_Atomic locator_t *locator) {
    atomic_store_explicit(locator, locator_of(REVOKED, 0), memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}

static inline bool loan_still_stands(_Atomic locator_t *locator) {
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(locator, memory_order_relaxed) == locator_of(TAKEN, 0);
}
