/* Vectors of floats, as wide as the target's. These are GCC's and Clang's vector extensions, so
 * one source serves AVX-512, AVX2, NEON and WebAssembly, and processors with no vectors at all. */

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#elif defined(__SSE__) || defined(__ARM_NEON) || defined(__wasm_simd128__) \
    || defined(__ARM_FEATURE_MVE) || defined(__riscv_vector) || defined(__ALTIVEC__) \
    || defined(__VX__) || defined(__mips_msa) || defined(__loongarch_sx) || defined(NEEDS_VECTORS)
#define LANES 4
#else
#define LANES 1
#endif
#endif

/* The most lanes on any target. Memory is laid out for it, so that layouts suit all targets. */
#define PANEL 16

/* An INLINE function is a template: its constant arguments choose the code that is made. */
#define INLINE static inline __attribute__((always_inline, unused))
#define KERNEL static __attribute__((noinline, unused))

/* Arrays of vectors stay in registers only if every loop over them is unrolled. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#if __has_feature(undefined_behavior_sanitizer)
#define UNROLLED /* With checks for overflow in these loops, Clang takes minutes to unroll them. */
#else
#define UNROLLED _Pragma("clang loop unroll(full)")
#endif
#define ROLLED _Pragma("clang loop unroll(disable)")
#else
#define UNROLLED _Pragma("GCC unroll 24")
#define ROLLED
#endif

typedef ptrdiff_t isize;
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
#if LANES == 1
/* Plain numbers, since GCC keeps in memory a vector for which the processor has no register. */
typedef float floats, unaligned_floats;
typedef int truths;
#define LANE(value, index) (value)
#else
typedef float floats __attribute__((vector_size(4 * LANES)));
typedef float unaligned_floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t truths __attribute__((vector_size(4 * LANES)));
#define LANE(value, index) (value)[index]
#endif

INLINE isize least(isize a, isize b) { return a < b ? a : b; }
INLINE isize most(isize a, isize b) { return a > b ? a : b; }
INLINE isize parts_of(isize count, isize size) { return (count + size - 1) / size; }
INLINE isize round_up(isize count, isize size) { return parts_of(count, size) * size; }

INLINE void clear_floats(float *to, isize count) { memset(to, 0, (size_t)count * sizeof *to); }

INLINE void copy_floats(float *to, const float *from, isize count)
{
    memcpy(to, from, (size_t)count * sizeof *to);
}

INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats load(const float *from) { return *(const unaligned_floats *)from; }
INLINE void store(float *to, floats value) { *(unaligned_floats *)to = value; }

/* Fewer floats than a vector, in pieces of constant size, which need no call. */
INLINE void copy_few(float *to, const float *from, isize count)
{
    UNROLLED for (int piece = LANES / 2; piece; piece /= 2) {
        if (count & piece) {
            copy_floats(to, from, piece);
            to += piece, from += piece;
        }
    }
}

/* A vector, of which only the `available` floats are read from memory. */
INLINE floats load_some(const float *from, isize available)
{
    if (__builtin_expect(available >= LANES, 1)) return load(from);
    float lanes[LANES] = {0};
    copy_few(lanes, from, available);
    return load(lanes);
}

INLINE void store_some(float *to, floats value, isize room)
{
    if (room >= LANES) {
        store(to, value);
    } else {
        float lanes[LANES];
        store(lanes, value);
        copy_few(to, lanes, room);
    }
}

#if LANES == 1
INLINE floats choose(truths first, floats a, floats b) { return first ? a : b; }
INLINE floats rectified(floats value) { return value < 0 ? 0 : value; }
INLINE float sum_of_lanes(floats value) { return value; }
#else
INLINE floats choose(truths first, floats a, floats b)
{
    return (floats)(((truths)a & first) | ((truths)b & ~first));
}

INLINE floats rectified(floats value) { return (floats)((truths)value & ~(value < splat(0))); }

INLINE float sum_of_lanes(floats value)
{
    quad quads[LANES / 4], total = {0};
    memcpy(quads, &value, sizeof value);
    UNROLLED for (int i = 0; i < LANES / 4; i++) total += quads[i];
    return (total[0] + total[2]) + (total[1] + total[3]);
}
#endif

/* These and `rectified` let NaN through, as NumPy's `maximum` and `clip` do. */
INLINE floats larger(floats a, floats b) { return choose((b > a) | (b != b), b, a); }
INLINE floats at_least(floats value, floats low) { return choose(value < low, low, value); }
INLINE floats at_most(floats value, floats high) { return choose(value > high, high, value); }

typedef struct {
    enum { KEEP, RECTIFY, CLIP } kind;
    float low, high; /* The limits of CLIP. */
} activation;

INLINE floats activate(const activation *then, floats value)
{
    if (then->kind == KEEP) return value;
    if (then->kind == RECTIFY) return rectified(value);
    return at_most(at_least(value, splat(then->low)), splat(then->high));
}

/* What is done to a result on its way out of the registers, in this order. */
typedef struct {
    const float *bias;   /* One for each channel, readable up to a whole PANEL; or NULL. */
    const float *addend; /* Laid out as the result is; or NULL. */
    activation then;
} epilogue;

/* Add the addend, activate, and store up to `room` floats at `out[place]`. */
INLINE void finish(const epilogue *last, floats value, float *out, isize place, isize room)
{
    if (last->addend) value += load_some(last->addend + place, room);
    store_some(out + place, activate(&last->then, value), room);
}
