// Element-wise work on a GPU, giving the bits that ../kernels.h gives on the host.
//
// So every NaN that is written is the positive quiet one with no payload, -0 is below +0, and 16-bit floats
// are computed in float32. kernels.py appends the kernels that it wants, and compiles without contracting
// a multiply and an add or flushing subnormals. No header is needed, so neither is CUDA's toolkit.

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;

struct boolean { uint8 byte; };
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };
template <class Real> struct complex { Real re, im; };
typedef complex<float32> complex64;
typedef complex<float64> complex128;

#define INLINE __device__ __forceinline__

template <class To, class From> INLINE To bit_cast(From from) {
    union { From from; To to; } both = {from};
    return both.to;
}

// Booleans: any byte but 0 is true, and a result is 0 or 1.

INLINE boolean op_bor(boolean a, boolean b) { return {a.byte || b.byte}; }
INLINE boolean op_band(boolean a, boolean b) { return {a.byte && b.byte}; }
INLINE boolean op_bxor(boolean a, boolean b) { return {!a.byte != !b.byte}; }
INLINE boolean op_sum(boolean a, boolean b) { return op_bor(a, b); }
INLINE boolean op_max(boolean a, boolean b) { return op_bor(a, b); }
INLINE boolean op_prod(boolean a, boolean b) { return op_band(a, b); }
INLINE boolean op_min(boolean a, boolean b) { return op_band(a, b); }

// Integers. Unsigned arithmetic wraps, and gives the right bits for signed types too.

template <class T> INLINE T op_sum(T a, T b) { return T(uint64(a) + uint64(b)); }
template <class T> INLINE T op_prod(T a, T b) { return T(uint64(a) * uint64(b)); }
template <class T> INLINE T op_min(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T op_max(T a, T b) { return a < b ? b : a; }
template <class T> INLINE T op_band(T a, T b) { return a & b; }
template <class T> INLINE T op_bor(T a, T b) { return a | b; }
template <class T> INLINE T op_bxor(T a, T b) { return a ^ b; }

// Floats. Where neither operand of min or max is less, merging their bits settles the sign of a zero.

#define FLOAT_OPS(T, Bits, nan)                                                                              \
    INLINE T canonical(T x) { return bit_cast<T>(x != x ? Bits(nan) : bit_cast<Bits>(x)); }                  \
    INLINE T op_sum(T a, T b) { return canonical(a + b); }                                                   \
    INLINE T op_prod(T a, T b) { return canonical(a * b); }                                                  \
    INLINE T op_divide(T a, double n) { return canonical(a / T(n)); }                                        \
    INLINE T op_min(T a, T b) {                                                                              \
        if (a != a || b != b) return bit_cast<T>(Bits(nan));                                                 \
        return a < b ? a : b < a ? b : bit_cast<T>(bit_cast<Bits>(a) | bit_cast<Bits>(b));                   \
    }                                                                                                        \
    INLINE T op_max(T a, T b) {                                                                              \
        if (a != a || b != b) return bit_cast<T>(Bits(nan));                                                 \
        return a < b ? b : b < a ? a : bit_cast<T>(bit_cast<Bits>(a) & bit_cast<Bits>(b));                   \
    }                                                                                                        \
    INLINE complex<T> op_sum(complex<T> a, complex<T> b) { return {op_sum(a.re, b.re), op_sum(a.im, b.im)}; } \
    INLINE complex<T> op_prod(complex<T> a, complex<T> b) {                                                  \
        return {canonical(a.re * b.re - a.im * b.im), canonical(a.re * b.im + a.im * b.re)};                 \
    }                                                                                                        \
    INLINE complex<T> op_divide(complex<T> a, double n) { return {op_divide(a.re, n), op_divide(a.im, n)}; }

FLOAT_OPS(float32, uint32, 0x7fc00000)
FLOAT_OPS(float64, uint64, 0x7ff8000000000000)

// 16-bit floats, rounded to nearest with ties to even.

#ifdef __CUDA_ARCH__
INLINE float32 from_half(uint16 bits) {
    float32 x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
INLINE uint16 to_half(float32 x) {
    uint16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#else
INLINE float32 from_half(uint16 bits) { return bit_cast<_Float16>(bits); }
INLINE uint16 to_half(float32 x) { return bit_cast<uint16>(_Float16(x)); }
#endif

INLINE float32 widen(float16 x) { return canonical(from_half(x.bits)); }
INLINE float32 widen(bfloat16 x) { return canonical(bit_cast<float32>(uint32(x.bits) << 16)); }

template <class T> INLINE T narrow(float32 x);
template <> INLINE float16 narrow(float32 x) { return {x != x ? uint16(0x7e00) : to_half(x)}; }
template <> INLINE bfloat16 narrow(float32 x) {
    uint32 bits = bit_cast<uint32>(canonical(x));
    return {uint16((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

#define HALF_OPS(T)                                                                                          \
    INLINE T op_sum(T a, T b) { return narrow<T>(widen(a) + widen(b)); }                                     \
    INLINE T op_prod(T a, T b) { return narrow<T>(widen(a) * widen(b)); }                                    \
    INLINE T op_min(T a, T b) { return narrow<T>(op_min(widen(a), widen(b))); }                              \
    INLINE T op_max(T a, T b) { return narrow<T>(op_max(widen(a), widen(b))); }                              \
    INLINE T op_divide(T a, double n) { return narrow<T>(widen(a) / float32(n)); }

HALF_OPS(float16)
HALF_OPS(bfloat16)

// Loops

#define FOR_EACH(i, count) \
    for (uint64 i = uint64(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); i += uint64(gridDim.x) * blockDim.x)

template <class T> struct alignas(16) Wide { T lanes[16 / sizeof(T)]; };

// out[i] = f(a[i], b[i]), and the same to `mirror` unless that is null. `out` may be `a` or `b`.
// Where all lie equally far past a multiple of 16 bytes, each thread moves 16 bytes at a time.
template <class T, class F> INLINE void combine(T *out, T *mirror, const T *a, const T *b, uint64 count, F f) {
    const uint64 lanes = 16 / sizeof(T), phase = uint64(out) % 16;
    const bool in_step = phase % sizeof(T) == 0 && uint64(a) % 16 == phase && uint64(b) % 16 == phase &&
                         (!mirror || uint64(mirror) % 16 == phase);
    const uint64 to_boundary = (16 - phase) % 16 / sizeof(T);
    const uint64 head = in_step && to_boundary < count ? to_boundary : count;
    const uint64 wides = (count - head) / lanes;
    FOR_EACH(i, wides) {
        Wide<T> x = ((const Wide<T> *)(a + head))[i], y = ((const Wide<T> *)(b + head))[i];
#pragma unroll
        for (uint32 lane = 0; lane < lanes; lane++) x.lanes[lane] = f(x.lanes[lane], y.lanes[lane]);
        ((Wide<T> *)(out + head))[i] = x;
        if (mirror) ((Wide<T> *)(mirror + head))[i] = x;
    }
    FOR_EACH(rest, count - wides * lanes) {
        const uint64 i = rest < head ? rest : rest + wides * lanes;
        const T result = f(a[i], b[i]);
        out[i] = result;
        if (mirror) mirror[i] = result;
    }
}

#define REDUCTION(T, op)                                                                                     \
    extern "C" __global__ void reduce_##op(T *out, T *mirror, const T *a, const T *b, uint64 count) {        \
        combine(out, mirror, a, b, count, [](T x, T y) { return op_##op(x, y); });                           \
    }

#define DIVISION(T)                                                                                          \
    extern "C" __global__ void divide(T *array, double n, uint64 count) {                                    \
        combine<T>(array, nullptr, array, array, count, [n](T x, T) { return op_divide(x, n); });            \
    }

#define WIDENING(T)                                                                                          \
    extern "C" __global__ void to_float32(float32 *out, const T *in, uint64 count) {                         \
        FOR_EACH(i, count) out[i] = widen(in[i]);                                                            \
    }

#define NARROWING(T)                                                                                         \
    extern "C" __global__ void from_float32(T *out, const float32 *in, uint64 count) {                       \
        FOR_EACH(i, count) out[i] = narrow<T>(in[i]);                                                        \
    }

// Axes of a strided copy, the fastest first. Strides are in words, and unused axes have length 1.
struct Axes { int64 lengths[8], out_strides[8], in_strides[8]; };

#define STRIDED_COPY(bytes, Word)                                                                            \
    extern "C" __global__ void copy_##bytes(Word *out, const Word *in, Axes axes, uint64 count) {            \
        FOR_EACH(i, count) {                                                                                 \
            int64 rest = i, to = 0, from = 0;                                                                \
            for (int axis = 0; rest; rest /= axes.lengths[axis++]) {                                         \
                to += rest % axes.lengths[axis] * axes.out_strides[axis];                                    \
                from += rest % axes.lengths[axis] * axes.in_strides[axis];                                   \
            }                                                                                                \
            out[to] = in[from];                                                                              \
        }                                                                                                    \
    }
