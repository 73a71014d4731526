/* Element-wise arithmetic on host memory, compiled once for each instruction set.
 *
 * Every rank must get the same bits, so a result depends on its operands alone: not on its position, the
 * alignment, the instruction set or the thread's floating-point mode. Processors disagree on which NaN an
 * operation gives, so every NaN that a kernel writes is the positive quiet one with no payload.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __FAST_MATH__
#error "the kernels need IEEE arithmetic: build without -ffast-math"
#endif

/* out[i] = op(a[i], b[i]). For a division, b points to one double; a conversion ignores it. */
typedef void (*kernel_t)(void *out, const void *a, const void *b, size_t count);

/* A table of these ends with a null function. */
typedef struct {
    const char *type;
    const char *op;
    kernel_t function;
} kernel_entry;

enum { QUANTISED_BLOCK = 128 };

/* One format of compression. Its kernels count float32 values. A table of these ends with a null name. */
typedef struct {
    const char *name;
    size_t block_bytes;
    kernel_t encode; /* out = the blocks of the values a */
    kernel_t decode; /* out = the values of the blocks a */
    kernel_t add;    /* out = b + the values of a */
    kernel_t error;  /* out = b - the values of a, or 0 where that is not finite */
} quantiser_entry;

/* A library built with -ffast-math, or torch.set_flush_denormal, makes a thread flush tiny numbers to zero.
 * Kernels run in the default mode, and then put the caller's back. */
#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

typedef unsigned float_mode;
enum { MXCSR_DEFAULT = 0x1f80, MXCSR_CONTROL_BITS = 0xffc0 };

static inline void enter_default_mode(float_mode *saved) {
    *saved = _mm_getcsr();
    if ((*saved & MXCSR_CONTROL_BITS) != MXCSR_DEFAULT) _mm_setcsr(MXCSR_DEFAULT);
    __asm__ volatile("" ::: "memory");
}

static inline void restore_mode(const float_mode *saved) {
    __asm__ volatile("" ::: "memory");
    if ((*saved & MXCSR_CONTROL_BITS) != MXCSR_DEFAULT) _mm_setcsr(*saved);
}
#else
#include <fenv.h>

typedef fenv_t float_mode;

static inline void enter_default_mode(float_mode *saved) {
    fegetenv(saved);
    fesetenv(FE_DFL_ENV);
}

static inline void restore_mode(const float_mode *saved) { fesetenv(saved); }
#endif

/* Copies less than 64 bytes. Pieces of fixed size cost much less than a call to memcpy. */
static inline __attribute__((always_inline)) void copy_tail(void *to, const void *from, size_t size) {
    size_t done = 0;
#pragma GCC unroll 6
    for (size_t piece = 32; piece; piece /= 2) {
        if (size & piece) {
            memcpy((char *)to + done, (const char *)from + done, piece);
            done += piece;
        }
    }
}

#define WIDTH 16
#define TARGET
#define VARIANT(name) name##_portable
#include "kernels_variant.h"

#ifdef __x86_64__
#define WIDTH 32
#define TARGET __attribute__((target("avx2,f16c")))
#define VARIANT(name) name##_avx2
#include "kernels_variant.h"

/* Only for 16-bit floats, which are bound by arithmetic. The other types already keep up with the cache. */
#define WIDTH 64
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq")))
#define VARIANT(name) name##_avx512
#include "kernels_variant.h"

/* These give null where the processor or the operating system cannot run the kernels. */
static const kernel_entry *usable_avx2_kernels(void) {
    unsigned eax, ebx, ecx, edx;
    int has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") ? kernels_avx2 : NULL;
}

static const kernel_entry *usable_avx512_kernels(void) {
    /* VBMI2 is not used. It rules out the first generations, which lower their clock for wide vectors. */
    if (!__builtin_cpu_supports("avx512vbmi2")) return NULL;
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") ? kernels_avx512 : NULL;
}
#else
static const quantiser_entry *const quantisers_avx2 = NULL;
static const kernel_entry *usable_avx2_kernels(void) { return NULL; }
static const kernel_entry *usable_avx512_kernels(void) { return NULL; }
#endif
