/* Copies of payload, where `memcpy` would be slow. The spans must not overlap. No lock is needed. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { OUTGROWS_CACHES_FROM = 4 << 20 };

void copy_by_vectors(char *to, const char *from, size_t size);
/* Leaves the bytes in memory and in no cache, so that the lines need not be fetched first. */
void copy_past_caches(char *to, const char *from, size_t size);

/* `memcpy` may use `rep movsb`. On AMD's Zen 3 and 4 that is 20 times slower if the target lies a little
 * further into its page than the source does, as a large array from `malloc` does against a cell. */
static inline void copy_bytes(char *to, const char *from, size_t size) {
    if (size >= 1024 && ((uintptr_t)to - (uintptr_t)from - 1) % 4096 < 31) {
        copy_by_vectors(to, from, size);
    } else {
        memcpy(to, from, size);
    }
}

static inline void copy_part(char *to, const char *from, size_t size, size_t whole_size) {
    (whole_size < OUTGROWS_CACHES_FROM ? copy_bytes : copy_past_caches)(to, from, size);
}

/* Writes bytes that another processor will read, to a place that it has read before.
 *
 * If the two share a cache, the bytes should stay in it. If not, as on two dies or sockets, taking each line
 * from the reader and handing it back costs several times as much as going by way of memory. A guest is not
 * told which, and threads move. So both ways are timed, and the one not in use is tried now and then. */
typedef struct {
    bool skips_caches;
    unsigned copies;
    int64_t through_caches, past_caches; /* nanoseconds for a MiB, or zero */
} copier_t;

void copier_publish(copier_t *copier, char *to, const char *from, size_t size);
