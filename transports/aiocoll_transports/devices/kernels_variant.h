/* The kernels for one instruction set, in the vector extensions of GCC and Clang.
 *
 * kernels.h includes this once for each, having defined WIDTH (the bytes in a vector), TARGET (the attribute
 * that allows the instructions) and VARIANT(name) (which keeps the names apart). It undefines them again.
 */

#define VECTOR(type) __typeof__(type __attribute__((vector_size(WIDTH))))
#define i8s VECTOR(int8_t)
#define i16s VECTOR(int16_t)
#define i32s VECTOR(int32_t)
#define i64s VECTOR(int64_t)
#define u8s VECTOR(uint8_t)
#define u16s VECTOR(uint16_t)
#define u32s VECTOR(uint32_t)
#define u64s VECTOR(uint64_t)
#define f32s VECTOR(float)
#define f64s VECTOR(double)
/* As many 16-bit floats as f32s has lanes. */
#define halves __typeof__(uint16_t __attribute__((vector_size(WIDTH / 2))))
/* As many float32s as f64s has lanes. */
#define singles __typeof__(float __attribute__((vector_size(WIDTH / 2))))

#define INFINITY32 0x7f800000
#define NAN32 0x7fc00000
#define NAN64 0x7ff8000000000000

#define INLINE TARGET static inline __attribute__((always_inline))
/* A comparison gives lanes of all ones or all zeros. */
#define SELECT(mask, yes, no) (((mask) & (yes)) | (~(mask) & (no)))

/* Defines a kernel that stores `result`, an expression of the vectors a and b (of type `in`) and of
 * `divisor`. `operands` says how many arrays it reads. The last few elements go through the same expression,
 * padded with zeros, so that no second, scalar, version has to agree with it. */
#define LOOP(name, operands, in, itemsize, out, result)                                                      \
    INLINE out VARIANT(name##_step)(in a, in b, double divisor) {                                            \
        (void)b, (void)divisor;                                                                              \
        return (out)(result);                                                                                \
    }                                                                                                        \
    INLINE void VARIANT(name##_loop)(char *to, const char *left, const char *right, size_t count) {          \
        const size_t lanes = sizeof(in) / (itemsize), out_itemsize = sizeof(out) / lanes;                    \
        const double divisor = operands == 1 && right ? *(const double *)right : 1;                          \
        size_t i = 0;                                                                                        \
        for (; i < count - count % lanes; i += lanes) {                                                      \
            in a, b = {0};                                                                                   \
            memcpy(&a, left + i * (itemsize), sizeof a);                                                     \
            if (operands == 2) memcpy(&b, right + i * (itemsize), sizeof b);                                 \
            out value = VARIANT(name##_step)(a, b, divisor);                                                 \
            memcpy(to + i * out_itemsize, &value, sizeof value);                                             \
        }                                                                                                    \
        if (count % lanes) {                                                                                 \
            in a = {0}, b = {0};                                                                             \
            copy_tail(&a, left + i * (itemsize), count % lanes * (itemsize));                                \
            if (operands == 2) copy_tail(&b, right + i * (itemsize), count % lanes * (itemsize));            \
            out value = VARIANT(name##_step)(a, b, divisor);                                                 \
            copy_tail(to + i * out_itemsize, &value, count % lanes * out_itemsize);                          \
        }                                                                                                    \
    }

#define INTEGER_KERNEL(name, vector, itemsize, result)                                                       \
    LOOP(name, 2, vector, itemsize, vector, result)                                                          \
    TARGET static void VARIANT(name)(void *out, const void *a, const void *b, size_t count) {                \
        VARIANT(name##_loop)(out, a, b, count);                                                              \
    }

#define FLOAT_KERNEL(name, ...)                                                                              \
    LOOP(name, __VA_ARGS__)                                                                                  \
    TARGET static void VARIANT(name)(void *out, const void *a, const void *b, size_t count) {                \
        float_mode saved;                                                                                    \
        enter_default_mode(&saved);                                                                          \
        VARIANT(name##_loop)(out, a, b, count);                                                              \
        restore_mode(&saved);                                                                                \
    }

INLINE f32s VARIANT(canonical32)(f32s x) { return (f32s)SELECT(x != x, NAN32, (i32s)x); }
INLINE f64s VARIANT(canonical64)(f64s x) { return (f64s)SELECT(x != x, NAN64, (i64s)x); }

#if WIDTH < 64

/* Booleans: any byte but 0 is true, and a result is 0 or 1. */

INTEGER_KERNEL(or_bool, u8s, 1, ((a | b) != 0) & 1)
INTEGER_KERNEL(and_bool, u8s, 1, (a != 0) & (b != 0) & 1)
INTEGER_KERNEL(xor_bool, u8s, 1, ((a == 0) ^ (b == 0)) & 1)

/* Integers. Unsigned arithmetic wraps, and gives the right bits for signed types too. */

#define INTEGER_KERNELS(bits)                                                                                \
    INTEGER_KERNEL(sum_##bits, u##bits##s, bits / 8, a + b)                                                  \
    INTEGER_KERNEL(prod_##bits, u##bits##s, bits / 8, a * b)                                                 \
    INTEGER_KERNEL(band_##bits, u##bits##s, bits / 8, a & b)                                                 \
    INTEGER_KERNEL(bor_##bits, u##bits##s, bits / 8, a | b)                                                  \
    INTEGER_KERNEL(bxor_##bits, u##bits##s, bits / 8, a ^ b)                                                 \
    INTEGER_KERNEL(min_int##bits, i##bits##s, bits / 8, SELECT((i##bits##s)(a < b), a, b))                   \
    INTEGER_KERNEL(max_int##bits, i##bits##s, bits / 8, SELECT((i##bits##s)(a < b), b, a))                   \
    INTEGER_KERNEL(min_uint##bits, u##bits##s, bits / 8, SELECT((u##bits##s)(a < b), a, b))                  \
    INTEGER_KERNEL(max_uint##bits, u##bits##s, bits / 8, SELECT((u##bits##s)(a < b), b, a))

INTEGER_KERNELS(8)
INTEGER_KERNELS(16)
INTEGER_KERNELS(32)
INTEGER_KERNELS(64)

/* float32 and float64, and the complex numbers made of them. In min and max a NaN wins, and -0 is below +0:
 * where neither operand is less, the bits of both are merged, which changes only the sign of a zero. */

#define FLOAT_KERNELS(bits, pair_bits, real, floats, ints, nan)                                              \
    INLINE floats VARIANT(complex_product##bits)(floats a, floats b) {                                       \
        floats reals, imaginaries, crossed, signs;                                                           \
        _Pragma("GCC unroll 8") for (size_t i = 0; i < WIDTH / sizeof(real); i++) {                          \
            reals[i] = a[i & ~1], imaginaries[i] = a[i | 1], crossed[i] = b[i ^ 1];                          \
            signs[i] = i % 2 ? 1 : -1;                                                                       \
        }                                                                                                    \
        return VARIANT(canonical##bits)(reals * b + signs * imaginaries * crossed);                          \
    }                                                                                                        \
    FLOAT_KERNEL(sum_float##bits, 2, floats, bits / 8, floats, VARIANT(canonical##bits)(a + b))              \
    FLOAT_KERNEL(prod_float##bits, 2, floats, bits / 8, floats, VARIANT(canonical##bits)(a * b))             \
    FLOAT_KERNEL(min_float##bits, 2, floats, bits / 8, floats,                                               \
                 SELECT((a != a) | (b != b), nan, ((ints)a & ~(b < a)) | ((ints)b & ~(a < b))))              \
    FLOAT_KERNEL(max_float##bits, 2, floats, bits / 8, floats,                                               \
                 SELECT((a != a) | (b != b), nan, ((ints)a | (a < b)) & ((ints)b | (b < a))))                \
    FLOAT_KERNEL(divide_float##bits, 1, floats, bits / 8, floats,                                            \
                 VARIANT(canonical##bits)(a / (real)divisor))                                                \
    FLOAT_KERNEL(prod_complex##pair_bits, 2, floats, bits / 4, floats,                                       \
                 VARIANT(complex_product##bits)(a, b))                                                       \
    static void VARIANT(sum_complex##pair_bits)(void *out, const void *a, const void *b, size_t count) {     \
        VARIANT(sum_float##bits)(out, a, b, 2 * count);                                                      \
    }                                                                                                        \
    static void VARIANT(divide_complex##pair_bits)(void *out, const void *a, const void *b, size_t count) {  \
        VARIANT(divide_float##bits)(out, a, b, 2 * count);                                                   \
    }

FLOAT_KERNELS(32, 64, float, f32s, i32s, NAN32)
FLOAT_KERNELS(64, 128, double, f64s, i64s, NAN64)
FLOAT_KERNEL(from_float64, 1, f64s, 8, singles, __builtin_convertvector(VARIANT(canonical64)(a), singles))
FLOAT_KERNEL(to_float64, 1, singles, 4, f64s, VARIANT(canonical64)(__builtin_convertvector(a, f64s)))

#endif

/* 16-bit floats are computed in float32 and rounded to nearest, ties to even. */

/* Rounds away the low `bits` of a lane. A carry rightly runs on into the exponent. */
#define ROUND_OFF(x, bits) (((x) + ((1u << (bits - 1)) - 1) + ((x) >> bits & 1)) >> bits)

#if WIDTH == 64
INLINE f32s VARIANT(widen_float16)(halves x) { return (f32s)_mm512_cvtph_ps((__m256i)x); }

INLINE halves VARIANT(narrow_float16)(f32s x) {
    return (halves)_mm512_cvtps_ph((__m512)VARIANT(canonical32)(x), _MM_FROUND_TO_NEAREST_INT);
}
#elif WIDTH == 32
INLINE f32s VARIANT(widen_float16)(halves x) { return (f32s)_mm256_cvtph_ps((__m128i)x); }

INLINE halves VARIANT(narrow_float16)(f32s x) {
    return (halves)_mm256_cvtps_ph((__m256)VARIANT(canonical32)(x), _MM_FROUND_TO_NEAREST_INT);
}
#else
enum { EXPONENT_ONE = 1 << 23, BIAS_GAP = (127 - 15) * EXPONENT_ONE, FRACTION_GAP = 23 - 10 };

INLINE f32s VARIANT(widen_float16)(halves x) {
    u32s bits = __builtin_convertvector(x, u32s);
    i32s magnitude = (i32s)bits & 0x7fff;
    i32s normal = ((magnitude << FRACTION_GAP) + BIAS_GAP) | ((magnitude >= 0x7c00) & 0x7f800000);
    i32s subnormal = (i32s)(__builtin_convertvector(magnitude, f32s) * 0x1p-24f);
    return (f32s)((u32s)SELECT(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16);
}

INLINE halves VARIANT(narrow_float16)(f32s x) {
    f32s magnitude = (f32s)((i32s)x & 0x7fffffff);
    i32s normal = (i32s)ROUND_OFF((u32s)magnitude - (uint32_t)BIAS_GAP, FRACTION_GAP);
    /* Floats just above one half lie as far apart as subnormal float16s, so this addition rounds to those. */
    i32s subnormal = (i32s)(magnitude + 0.5f) & 0x7ff;
    i32s bits = SELECT(magnitude < 0x1p-14f, subnormal, SELECT(magnitude < 0x1p16f, normal, 0x7c00));
    return __builtin_convertvector(SELECT(x != x, 0x7e00, bits | ((i32s)x >> 16 & 0x8000)), halves);
}
#endif

INLINE f32s VARIANT(widen_bfloat16)(halves x) { return (f32s)(__builtin_convertvector(x, u32s) << 16); }

INLINE halves VARIANT(narrow_bfloat16)(f32s x) {
    return __builtin_convertvector(ROUND_OFF((u32s)VARIANT(canonical32)(x), 16), halves);
}

/* A bfloat16 is the top half of a float32, so arithmetic can widen the two in each lane where they lie. */
#define UPPER(x) ((f32s)((x) & 0xffff0000))
#define LOWER(x) ((f32s)((x) << 16))

INLINE u16s VARIANT(interleave)(u32s upper, u32s lower) {
#if WIDTH == 64
    return (u16s)_mm512_mask_blend_epi16(0x55555555, (__m512i)upper, (__m512i)lower);
#elif WIDTH == 32
    return (u16s)_mm256_blend_epi16((__m256i)upper, (__m256i)lower, 0x55);
#else
    return (u16s)((upper & 0xffff0000) | (lower & 0xffff));
#endif
}

/* Rounds both halves at once. The operands were bfloat16, so a NaN has nothing in the dropped bits. */
INLINE i16s VARIANT(pack_bfloat16)(f32s upper, f32s lower) {
    u16s kept = VARIANT(interleave)((u32s)upper, (u32s)lower >> 16);
    u16s dropped = VARIANT(interleave)((u32s)upper << 16, (u32s)lower);
    i16s round_up = (i16s)((dropped | (kept & 1)) ^ 0x8000) > 0;
    return SELECT((i16s)(kept & 0x7fff) > 0x7f80, 0x7fc0, (i16s)(kept - (u16s)round_up));
}

/* Floats are ordered as their bits are as integers, in reverse when both are negative. */
#define LESS16(a, b) ((a < b) ^ ((a & b) >> 15))
#define ANY_NAN16(a, b, infinity) (((a & 0x7fff) > infinity) | ((b & 0x7fff) > infinity))

#define FLOAT16_KERNELS(type, infinity, nan)                                                                 \
    INTEGER_KERNEL(min_##type, i16s, 2, SELECT(ANY_NAN16(a, b, infinity), nan, SELECT(LESS16(a, b), a, b)))  \
    INTEGER_KERNEL(max_##type, i16s, 2, SELECT(ANY_NAN16(a, b, infinity), nan, SELECT(LESS16(a, b), b, a)))  \
    FLOAT_KERNEL(divide_##type, 1, halves, 2, halves,                                                        \
                 VARIANT(narrow_##type)(VARIANT(widen_##type)(a) / (float)divisor))                          \
    FLOAT_KERNEL(from_##type, 1, halves, 2, f32s, VARIANT(canonical32)(VARIANT(widen_##type)(a)))            \
    FLOAT_KERNEL(to_##type, 1, f32s, 4, halves, VARIANT(narrow_##type)(a))

FLOAT16_KERNELS(float16, 0x7c00, 0x7e00)
FLOAT16_KERNELS(bfloat16, 0x7f80, 0x7fc0)

#define ARITHMETIC16_KERNELS(name, op)                                                                       \
    FLOAT_KERNEL(name##_float16, 2, halves, 2, halves,                                                       \
                 VARIANT(narrow_float16)(VARIANT(widen_float16)(a) op VARIANT(widen_float16)(b)))            \
    FLOAT_KERNEL(name##_bfloat16, 2, u32s, 2, u32s,                                                          \
                 VARIANT(pack_bfloat16)(UPPER(a) op UPPER(b), LOWER(a) op LOWER(b)))

ARITHMETIC16_KERNELS(sum, +)
ARITHMETIC16_KERNELS(prod, *)

#if WIDTH < 64
#include "kernels_quantise.h"
#endif

#define ENTRY(type, op, function) {#type, #op, VARIANT(function)}
#define OWN_ENTRY(type, op) ENTRY(type, op, op##_##type)
#define INTEGER_ENTRIES(type, bits)                                                                          \
    ENTRY(type, sum, sum_##bits), ENTRY(type, prod, prod_##bits), ENTRY(type, band, band_##bits),            \
    ENTRY(type, bor, bor_##bits), ENTRY(type, bxor, bxor_##bits), OWN_ENTRY(type, min), OWN_ENTRY(type, max)
#define COMPLEX_ENTRIES(type) OWN_ENTRY(type, sum), OWN_ENTRY(type, prod), OWN_ENTRY(type, divide)
#define FLOAT_ENTRIES(type) COMPLEX_ENTRIES(type), OWN_ENTRY(type, min), OWN_ENTRY(type, max)
#define CAST_ENTRIES(type) ENTRY(type, to_float32, from_##type), ENTRY(type, from_float32, to_##type)

static const kernel_entry VARIANT(kernels)[] = {
    FLOAT_ENTRIES(float16), CAST_ENTRIES(float16), FLOAT_ENTRIES(bfloat16), CAST_ENTRIES(bfloat16),
#if WIDTH < 64
    ENTRY(bool, sum, or_bool), ENTRY(bool, max, or_bool), ENTRY(bool, bor, or_bool),
    ENTRY(bool, prod, and_bool), ENTRY(bool, min, and_bool), ENTRY(bool, band, and_bool),
    ENTRY(bool, bxor, xor_bool),
    INTEGER_ENTRIES(int8, 8), INTEGER_ENTRIES(uint8, 8),
    INTEGER_ENTRIES(int16, 16), INTEGER_ENTRIES(uint16, 16),
    INTEGER_ENTRIES(int32, 32), INTEGER_ENTRIES(uint32, 32),
    INTEGER_ENTRIES(int64, 64), INTEGER_ENTRIES(uint64, 64),
    FLOAT_ENTRIES(float32), FLOAT_ENTRIES(float64), CAST_ENTRIES(float64),
    COMPLEX_ENTRIES(complex64), COMPLEX_ENTRIES(complex128),
#endif
    {NULL, NULL, NULL},
};

#undef WIDTH
#undef TARGET
#undef VARIANT
