/* Address space that is set aside, so that links can be read while the process is at its memory limit.
 *
 * A link is always drained, and what arrives early must be held somewhere. The reserve is never touched, so
 * it takes no memory, but it counts against `ulimit -v` and strict overcommit, under which allocations fail.
 * It is given up piece by piece to keep some headroom for us and for the event loop, and taken back later.
 * There is one for the process, and any thread may use it.
 */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum { RESERVE_PIECES = 16, RESERVE_PIECE_BYTES = 2 << 20 };

typedef struct {
    _Atomic(void *) pieces[RESERVE_PIECES];
    atomic_size_t unchecked_bytes;
    _Atomic int64_t next_check;
} reserve_t;

/* Gives up as much of the reserve as the headroom needs, or takes back what can be spared. */
void reserve_balance(reserve_t *reserve);
size_t reserve_held(reserve_t *reserve);
/* As `realloc`, but it fails only once the reserve is used up. */
void *reserve_realloc(reserve_t *reserve, void *memory, size_t size);
