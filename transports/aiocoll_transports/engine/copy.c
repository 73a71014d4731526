#include "copy.h"

#include "clock.h"

#ifdef __SSE2__
#include <emmintrin.h>

enum { LINE = 64, VECTORS_PER_LINE = LINE / sizeof(__m128i) };

static inline void copy_lines(char *to, const char *from, size_t size, bool streams) {
    size_t head = -(uintptr_t)to % LINE, done = head < size ? head : size;
    memcpy(to, from, done);
    for (; size - done >= LINE; done += LINE) {
        __m128i line[VECTORS_PER_LINE], *target = (__m128i *)(to + done);
#pragma GCC unroll 4
        for (int index = 0; index < VECTORS_PER_LINE; index++)
            line[index] = _mm_loadu_si128((const __m128i *)(from + done) + index);
#pragma GCC unroll 4
        for (int index = 0; index < VECTORS_PER_LINE; index++) {
            if (streams) {
                _mm_stream_si128(target + index, line[index]);
            } else {
                _mm_store_si128(target + index, line[index]);
            }
        }
    }
    memcpy(to + done, from + done, size - done);
}

void copy_by_vectors(char *to, const char *from, size_t size) { copy_lines(to, from, size, false); }

/* Streaming stores are in no order with other stores, and C's fences do not cover them. */
void copy_past_caches(char *to, const char *from, size_t size) {
    _mm_sfence();
    copy_lines(to, from, size, true);
    _mm_sfence();
}
#else
void copy_by_vectors(char *to, const char *from, size_t size) { memcpy(to, from, size); }

void copy_past_caches(char *to, const char *from, size_t size) { memcpy(to, from, size); }
#endif

enum { TIMED_FROM = 16 << 10, COPIES_PER_TRIAL = 32 };

/* A page fault or an interrupt says nothing about the way, so the estimate is slow to rise. */
static int64_t revised(int64_t estimate, int64_t sample) {
    if (!estimate) return sample;
    if (sample < estimate) return (estimate + sample) / 2;
    return estimate + (sample < 2 * estimate ? sample - estimate : estimate) / 4;
}

void copier_publish(copier_t *copier, char *to, const char *from, size_t size) {
    if (size < TIMED_FROM) return copy_bytes(to, from, size);
    bool skips_caches = ++copier->copies % COPIES_PER_TRIAL ? copier->skips_caches : !copier->skips_caches;
    int64_t began = now_ns(), *cost = skips_caches ? &copier->past_caches : &copier->through_caches;
    (skips_caches ? copy_past_caches : copy_bytes)(to, from, size);
    *cost = revised(*cost, (now_ns() - began) * (1 << 20) / (int64_t)size);
    /* Memory costs the reader more too. On an EPYC the ratio is about 1 within a die, and 5 between dies. */
    copier->skips_caches = copier->past_caches && 2 * copier->through_caches > 5 * copier->past_caches;
}
