/* The kernels of compression for one instruction set. kernels_variant.h includes this, and lends its macros.
 *
 * float32 values are encoded in blocks of QUANTISED_BLOCK, the last one padded with zeros. Within a block the
 * codes are interleaved: a 32-bit word holds one from each half or quarter. So packing takes only shifts, and
 * the bytes are the same for every width of vector.
 *
 *   bfloat16   64 words. Word i has value i in its upper half, and value 64 + i in its lower.
 *   int8       a float32 scale, and 32 words. Byte k of word i, times the scale, is value 32 k + i.
 */

#define LANES (WIDTH / 4)
#define EACH_VECTOR(i, count) _Pragma("GCC unroll 16") for (size_t i = 0; i < (count); i += LANES)

INLINE f32s VARIANT(load)(const char *words, size_t index) {
    f32s vector;
    memcpy(&vector, words + 4 * index, sizeof vector);
    return vector;
}

INLINE void VARIANT(store)(char *words, size_t index, f32s vector) {
    memcpy(words + 4 * index, &vector, sizeof vector);
}

/* As integers these are ordered as the absolute values are, with infinity and NaN on top. */
INLINE i32s VARIANT(magnitudes)(f32s x) { return (i32s)x & 0x7fffffff; }

/* A finite value that would round to infinity becomes the largest finite one. */
INLINE u32s VARIANT(bfloat16_codes)(f32s x) {
    i32s magnitude = VARIANT(magnitudes)(x);
    i32s overflows = (magnitude >= 0x7f7f8000) & (magnitude < INFINITY32);
    return ROUND_OFF((u32s)VARIANT(canonical32)(x), 16) + (u32s)overflows;
}

INLINE void VARIANT(encode_block_bfloat16)(char *block, const char *values) {
    EACH_VECTOR(i, 64) {
        u32s upper = VARIANT(bfloat16_codes)(VARIANT(load)(values, i));
        u32s lower = VARIANT(bfloat16_codes)(VARIANT(load)(values, 64 + i));
        VARIANT(store)(block, i, (f32s)(upper << 16 | lower));
    }
}

INLINE f32s VARIANT(decoded_bfloat16)(const char *block, size_t i) {
    u32s words = (u32s)VARIANT(load)(block, i % 64);
    return i < 64 ? UPPER(words) : LOWER(words);
}

INLINE int32_t VARIANT(largest_magnitude)(const char *values) {
    i32s lanes = {0};
    EACH_VECTOR(i, QUANTISED_BLOCK) {
        i32s next = VARIANT(magnitudes)(VARIANT(load)(values, i));
#if WIDTH == 32
        lanes = (i32s)_mm256_max_epi32((__m256i)lanes, (__m256i)next);
#else
        lanes = SELECT(lanes < next, next, lanes);
#endif
    }
    int32_t largest = 0;
    for (size_t lane = 0; lane < LANES; lane++) largest = largest < lanes[lane] ? lanes[lane] : largest;
    return largest;
}

INLINE void VARIANT(encode_block_int8)(char *block, const char *values) {
    union { int32_t bits; float value; } largest = {VARIANT(largest_magnitude)(values)}, scale = {NAN32};
    if (largest.bits >= INFINITY32) { /* the whole block becomes NaN */
        memcpy(block, &scale, 4);
        memset(block + 4, 0, QUANTISED_BLOCK);
        return;
    }
    /* Just under 1/127: with a true division, the largest float would decode to infinity. */
    scale.value = largest.value * 0x1.020408p-7f;
    /* A subnormal scale would be imprecise, and its inverse might overflow. */
    if (scale.value < 0x1p-126f) scale.value = 0x1p-126f;
    const float inverse = 1 / scale.value;
    memcpy(block, &scale, 4);
    EACH_VECTOR(i, 32) {
        u32s words = {0};
        _Pragma("GCC unroll 4") for (unsigned k = 0; k < 4; k++) {
            /* Floats of this size lie 1 apart, so the sum's low byte is the nearest integer. */
            f32s rounded = VARIANT(load)(values, 32 * k + i) * inverse + 0x1.8p23f;
            words |= ((u32s)rounded & 0xff) << 8 * k;
        }
        VARIANT(store)(block + 4, i, (f32s)words);
    }
}

INLINE f32s VARIANT(decoded_int8)(const char *block, size_t i) {
    float scale;
    memcpy(&scale, block, 4);
    i32s codes = (i32s)((u32s)VARIANT(load)(block + 4, i % 32) << (24 - i / 32 * 8)) >> 24;
    return __builtin_convertvector(codes, f32s) * scale;
}

INLINE f32s VARIANT(finite_or_zero)(f32s x) {
    return (f32s)((i32s)x & (VARIANT(magnitudes)(x) < INFINITY32));
}

/* `out` becomes the blocks of the values a. */
#define ENCODER(format, block_bytes)                                                                         \
    TARGET static void VARIANT(encode_##format)(void *out, const void *a, const void *b, size_t count) {     \
        (void)b;                                                                                             \
        float_mode saved;                                                                                    \
        enter_default_mode(&saved);                                                                          \
        for (size_t i = 0; i < count; i += QUANTISED_BLOCK) {                                                \
            char padded[4 * QUANTISED_BLOCK];                                                                \
            const char *from = (const char *)a + 4 * i;                                                      \
            if (count - i < QUANTISED_BLOCK)                                                                 \
                from = memcpy(memset(padded, 0, sizeof padded), from, 4 * (count - i));                      \
            VARIANT(encode_block_##format)((char *)out + i / QUANTISED_BLOCK * (block_bytes), from);         \
        }                                                                                                    \
        restore_mode(&saved);                                                                                \
    }

/* `out` becomes `result`, an expression of the decoded vector a and, with 2 `operands`, of the values b. */
#define DECODER(name, format, block_bytes, operands, result)                                                 \
    INLINE void VARIANT(name##_block)(char *to, const char *restrict block, const char *values) {            \
        EACH_VECTOR(i, QUANTISED_BLOCK) {                                                                    \
            f32s a = VARIANT(decoded_##format)(block, i), b = operands == 2 ? VARIANT(load)(values, i) : a;  \
            (void)b;                                                                                         \
            VARIANT(store)(to, i, result);                                                                   \
        }                                                                                                    \
    }                                                                                                        \
    TARGET static void VARIANT(name)(void *out, const void *blocks, const void *values, size_t count) {      \
        float_mode saved;                                                                                    \
        enter_default_mode(&saved);                                                                          \
        for (size_t i = 0; i < count; i += QUANTISED_BLOCK) {                                                \
            char padded[4 * QUANTISED_BLOCK], *to = (char *)out + 4 * i;                                     \
            const char *from = operands == 2 ? (const char *)values + 4 * i : NULL;                          \
            const char *block = (const char *)blocks + i / QUANTISED_BLOCK * (block_bytes);                  \
            const int is_short = count - i < QUANTISED_BLOCK;                                                \
            if (is_short && operands == 2)                                                                   \
                from = memcpy(memset(padded, 0, sizeof padded), from, 4 * (count - i));                      \
            VARIANT(name##_block)(is_short ? padded : to, block, from);                                      \
            if (is_short) memcpy(to, padded, 4 * (count - i));                                               \
        }                                                                                                    \
        restore_mode(&saved);                                                                                \
    }

#define QUANTISER(format, block_bytes)                                                                       \
    ENCODER(format, block_bytes)                                                                             \
    DECODER(decode_##format, format, block_bytes, 1, VARIANT(canonical32)(a))                                \
    DECODER(add_##format, format, block_bytes, 2, VARIANT(canonical32)(a + b))                               \
    DECODER(error_##format, format, block_bytes, 2, VARIANT(finite_or_zero)(b - a))

#define QUANTISER_ENTRY(format, block_bytes)                                                                 \
    {#format, block_bytes, VARIANT(encode_##format), VARIANT(decode_##format), VARIANT(add_##format),        \
     VARIANT(error_##format)}

QUANTISER(bfloat16, 2 * QUANTISED_BLOCK)
QUANTISER(int8, 4 + QUANTISED_BLOCK)

static const quantiser_entry VARIANT(quantisers)[] = {
    QUANTISER_ENTRY(bfloat16, 2 * QUANTISED_BLOCK),
    QUANTISER_ENTRY(int8, 4 + QUANTISED_BLOCK),
    {NULL, 0, NULL, NULL, NULL, NULL},
};
