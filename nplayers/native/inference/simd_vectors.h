/* Vectors of integers, for the int8 kernels of application processors. Any instruction set that
 * this file does not name gets plain loops, on the same packed weights. */

#include "../vector.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the int8 kernels need a little-endian processor"
#endif

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#elif defined(__wasm_simd128__)
#include <wasm_simd128.h>
#endif

/* The 32-bit lanes of a vector. A strip of channels fills two, or one vector of `shorts`. */
#ifdef __AVX2__
#define INTS 8
#else
#define INTS 4
#endif
#define STRIP (2 * INTS)

#if defined(__AVX512VNNI__) && defined(__AVX512VL__)
#define VNNI(name) _mm256_##name##_epi32
#elif defined(__AVXVNNI__)
#define VNNI(name) _mm256_##name##_avx_epi32
#endif

/* Whether one instruction multiplies quads of bytes. Arm's takes signed ones, so inputs have FLIP
 * taken off, and the sums start from FLIP times the sum of their weights. */
#if defined(__ARM_FEATURE_DOTPROD)
#define QUADS 1
#define FLIP 128
#elif defined(VNNI)
#define QUADS 1
#define FLIP 0
#else
#define QUADS 0
#define FLIP 0
#endif

/* Sums are unsigned, since Winograd's wrap around on their way to a result that fits. */
#define INTEGERS(type, count) type __attribute__((vector_size(count * sizeof(type))))
typedef INTEGERS(uint32_t, INTS) words;
typedef INTEGERS(int32_t, INTS) signed_words;
typedef INTEGERS(uint16_t, STRIP) shorts;
typedef INTEGERS(int16_t, STRIP) signed_shorts;
typedef INTEGERS(uint8_t, STRIP) octets;
typedef words unaligned_words __attribute__((aligned(1), may_alias));
typedef octets unaligned_octets __attribute__((aligned(1), may_alias));

INLINE words load_words(const void *from) { return *(const unaligned_words *)from; }
INLINE shorts load_shorts(const void *from) { return (shorts)load_words(from); }
INLINE void store_words(void *to, words value) { *(unaligned_words *)to = value; }

/* A vector that several instructions use. GCC would have each of them load it again. */
INLINE words load_and_keep(const void *from)
{
    words value = load_words(from);
#ifdef __SSE2__
    __asm__("" : "+x"(value));
#endif
    return value;
}

/* Four bytes, in every lane. */
INLINE words repeated_word(const void *from)
{
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (words){0};
}

/* Fewer bytes than a strip, in pieces of constant size, which need no call. */
INLINE void copy_few_octets(uint8_t *to, const uint8_t *from, isize count)
{
    UNROLLED for (int piece = STRIP / 2; piece; piece /= 2) {
        if (count & piece) {
            memcpy(to, from, (size_t)piece);
            to += piece, from += piece;
        }
    }
}

KERNEL octets load_few_octets(const uint8_t *from, isize count)
{
    octets value = {0};
    copy_few_octets((uint8_t *)&value, from, count);
    return value;
}

KERNEL void store_few_octets(uint8_t *to, octets value, isize count)
{
    copy_few_octets(to, (const uint8_t *)&value, count);
}

/* A strip, of which only the `available` bytes are read from memory. */
INLINE octets load_octets(const uint8_t *from, isize available)
{
    if (__builtin_expect(available >= STRIP, 1)) return *(const unaligned_octets *)from;
    return load_few_octets(from, available);
}

INLINE void store_octets(uint8_t *to, octets value, isize room)
{
    if (__builtin_expect(room >= STRIP, 1)) *(unaligned_octets *)to = value;
    else store_few_octets(to, value, room);
}

INLINE shorts as_shorts(octets value)
{
#if defined(__AVX2__)
    return (shorts)_mm256_cvtepu8_epi16((__m128i)value);
#elif defined(__ARM_NEON)
    return (shorts)vmovl_u8((uint8x8_t)value);
#elif defined(__SSE2__)
    return (shorts)_mm_unpacklo_epi8((__m128i){(long long)value, 0}, _mm_setzero_si128());
#else
    return __builtin_convertvector(value, shorts);
#endif
}

/* The first or the second half of a strip. */
INLINE words as_words(octets value, const int half)
{
#if defined(__AVX2__)
    const __m128i all = (__m128i)value;
    return (words)_mm256_cvtepu8_epi32(half ? _mm_unpackhi_epi64(all, all) : all);
#elif defined(__SSE2__)
    const __m128i wide = (__m128i)as_shorts(value), zero = _mm_setzero_si128();
    return (words)(half ? _mm_unpackhi_epi16(wide, zero) : _mm_unpacklo_epi16(wide, zero));
#elif defined(__ARM_NEON)
    const uint16x8_t wide = (uint16x8_t)as_shorts(value);
    return (words)vmovl_u16(half ? vget_high_u16(wide) : vget_low_u16(wide));
#elif defined(__wasm_simd128__)
    const v128_t wide = (v128_t)as_shorts(value);
    return (words)(half ? wasm_u32x4_extend_high_u16x8(wide) : wasm_u32x4_extend_low_u16x8(wide));
#else
    const shorts wide = as_shorts(value);
    return (words){wide[4 * half], wide[4 * half + 1], wide[4 * half + 2], wide[4 * half + 3]};
#endif
}

/* A strip of signed numbers, each kept from `low` to `high`. */
INLINE octets clipped_octets(words first, words second, octets low, octets high)
{
#if defined(__AVX2__)
    const __m256i both = _mm256_packs_epi32((__m256i)first, (__m256i)second);
    __m128i all = _mm_packus_epi16(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
    all = _mm_shuffle_epi32(all, 0xd8);
    return (octets)_mm_min_epu8(_mm_max_epu8(all, (__m128i)low), (__m128i)high);
#elif defined(__ARM_NEON)
    const int16x4_t a = vqmovn_s32((int32x4_t)first), b = vqmovn_s32((int32x4_t)second);
    const uint8x8_t all = vqmovun_s16(vcombine_s16(a, b));
    return (octets)vmin_u8(vmax_u8(all, (uint8x8_t)low), (uint8x8_t)high);
#elif defined(__SSE2__)
    __m128i all = _mm_packs_epi32((__m128i)first, (__m128i)second);
    all = _mm_min_epi16(_mm_max_epi16(all, (__m128i)as_shorts(low)), (__m128i)as_shorts(high));
    return (octets)_mm_packus_epi16(all, all)[0];
#elif defined(__wasm_simd128__)
    v128_t all = wasm_i16x8_narrow_i32x4((v128_t)first, (v128_t)second);
    all = wasm_i16x8_min(wasm_i16x8_max(all, (v128_t)as_shorts(low)), (v128_t)as_shorts(high));
    return (octets)wasm_i64x2_extract_lane(wasm_u8x16_narrow_i16x8(all, all), 0);
#else
    octets all = low;
    UNROLLED for (int i = 0; i < STRIP; i++) {
        const int32_t value = (int32_t)(i < INTS ? first : second)[i % INTS];
        all[i] = (uint8_t)(value < low[0] ? low[0] : value > high[0] ? high[0] : value);
    }
    return all;
#endif
}

/* The same for the strips of two pixels, which are stored. */
INLINE void store_two_clipped(uint8_t *to, isize step, const words *a, const words *b, octets low,
                              octets high)
{
#if defined(__AVX2__)
    __m256i all = _mm256_packus_epi16(_mm256_packs_epi32((__m256i)a[0], (__m256i)a[1]),
                                      _mm256_packs_epi32((__m256i)b[0], (__m256i)b[1]));
    all = _mm256_permutevar8x32_epi32(all, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    all = _mm256_max_epu8(all, _mm256_broadcastsi128_si256((__m128i)low));
    all = _mm256_min_epu8(all, _mm256_broadcastsi128_si256((__m128i)high));
    store_octets(to, (octets)_mm256_castsi256_si128(all), STRIP);
    store_octets(to + step, (octets)_mm256_extracti128_si256(all, 1), STRIP);
#else
    store_octets(to, clipped_octets(a[0], a[1], low, high), STRIP);
    store_octets(to + step, clipped_octets(b[0], b[1], low, high), STRIP);
#endif
}

#define ODD(value) _mm256_shuffle_epi32((__m256i)value, 0xf5)

/* Signed (a * b) >> shift, with a product of 64 bits. The shift is at most 32. */
INLINE words shifted_product(words a, words b, const int shift)
{
#if defined(__AVX2__)
    const __m256i even = _mm256_mul_epi32((__m256i)a, (__m256i)b);
    const __m256i odd = _mm256_mul_epi32(ODD(a), ODD(b));
    return (words)_mm256_blend_epi32(_mm256_srli_epi64(even, shift),
                                     _mm256_slli_epi64(odd, 32 - shift), 0xaa);
#elif defined(__ARM_NEON)
    const int32x4_t x = (int32x4_t)a, y = (int32x4_t)b;
    return (words)vcombine_s32(vmovn_s64(vmull_s32(vget_low_s32(x), vget_low_s32(y)) >> shift),
                               vmovn_s64(vmull_s32(vget_high_s32(x), vget_high_s32(y)) >> shift));
#elif defined(__SSE2__)
    /* Its product is unsigned, and so too large by 2^32 times the other for a negative factor. */
    const __m128i x = (__m128i)a, y = (__m128i)b, even = _mm_srli_epi64(_mm_mul_epu32(x, y), shift);
    const __m128i odd = _mm_mul_epu32(_mm_srli_epi64(x, 32), _mm_srli_epi64(y, 32));
    const words excess = ((words)((signed_words)a < 0) & b) + ((words)((signed_words)b < 0) & a);
    const words evens = {~0u, 0, ~0u, 0}, odds = (words)_mm_slli_epi64(odd, 32 - shift) & ~evens;
    return (((words)even & evens) | odds) - (excess << (32 - shift));
#elif defined(__wasm_simd128__)
    /* Or Clang widens b ahead of the loop, and then takes the far slower product of 64 bits. */
    __asm__("" : "+r"(a), "+r"(b));
    const v128_t low = wasm_i64x2_extmul_low_i32x4((v128_t)a, (v128_t)b);
    const v128_t high = wasm_i64x2_extmul_high_i32x4((v128_t)a, (v128_t)b);
    return (words)wasm_i32x4_shuffle(wasm_u64x2_shr(low, shift), wasm_u64x2_shr(high, shift),
                                     0, 2, 4, 6);
#else
    UNROLLED for (int i = 0; i < INTS; i++)
        a[i] = (uint32_t)((int64_t)(int32_t)a[i] * (int32_t)b[i] >> shift);
    return a;
#endif
}

INLINE words without_fraction(words total) { return (words)((signed_words)total >> 8); }

/* (shifted_product(a, b, 24 + extra) + offset) >> 8. That is in the high half of a 64-bit sum. */
INLINE words scaled_whole(words a, words b, words offset, const int extra)
{
#if defined(__AVX2__)
    const __m256i unit = _mm256_set1_epi32(1 << (24 + extra));
    const __m256i even = _mm256_mul_epi32((__m256i)a, (__m256i)b)
                         + _mm256_mul_epi32((__m256i)offset, unit);
    const __m256i odd = _mm256_mul_epi32(ODD(a), ODD(b)) + _mm256_mul_epi32(ODD(offset), unit);
    return (words)((signed_words)_mm256_blend_epi32(ODD(even), odd, 0xaa) >> extra);
#else
    return without_fraction(shifted_product(a, b, 24 + extra) + offset);
#endif
}

/* Each lane of a and b is a pair of int16. Adds both their products to that lane of the sums. */
INLINE words add_pairs(words sums, words a, words b)
{
#if defined(VNNI)
    return (words)VNNI(dpwssd)((__m256i)sums, (__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
#if defined(__AVX2__)
    sums += (words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    sums += (words)_mm_madd_epi16((__m128i)a, (__m128i)b);
#endif
    __asm__("" : "+x"(sums)); /* Or GCC reorders the additions, and runs out of registers. */
    return sums;
#elif defined(__ARM_NEON)
    const int32x4_t x = (int32x4_t)a, y = (int32x4_t)b;
    const int32x4_t first = vmlal_s16((int32x4_t)sums, vmovn_s32(x), vmovn_s32(y));
    return (words)vmlal_s16(first, vshrn_n_s32(x, 16), vshrn_n_s32(y, 16));
#elif defined(__wasm_simd128__)
    return sums + (words)wasm_i32x4_dot_i16x8((v128_t)a, (v128_t)b);
#else
    const signed_shorts x = (signed_shorts)a, y = (signed_shorts)b;
    UNROLLED for (int i = 0; i < STRIP; i++) sums[i / 2] += (uint32_t)((int32_t)x[i] * y[i]);
    return sums;
#endif
}

/* The first and third, or the second and fourth, of each quad of int8, as a pair of int16. */
INLINE words even_weights(words quads) { return (words)((signed_shorts)((shorts)quads << 8) >> 8); }
INLINE words odd_weights(words quads) { return (words)((signed_shorts)quads >> 8); }

/* The same as `add_pairs`, for quads of inputs, less FLIP, and quads of int8 weights. */
INLINE words add_quads(words sums, words inputs, words weights)
{
#if defined(__ARM_FEATURE_DOTPROD)
    return (words)vdotq_s32((int32x4_t)sums, (int8x16_t)inputs, (int8x16_t)weights);
#elif defined(VNNI)
    return (words)VNNI(dpbusd)((__m256i)sums, (__m256i)inputs, (__m256i)weights);
#else
    sums = add_pairs(sums, inputs & 0x00ff00ff, even_weights(weights));
    return add_pairs(sums, (words)((shorts)inputs >> 8), odd_weights(weights));
#endif
}

/* Where a weight is used once, AVX2 takes longer to widen it than to multiply it. Its product of
 * bytes needs no widening, but saturates. So it is given inputs of four bits, for which the
 * products of eight steps still fit int16: 8 * 2 * 15 * 127. */
#if defined(__AVX2__) && !QUADS
#define NIBBLES 1
INLINE shorts add_nibbles(shorts sums, words inputs, words weights)
{
    sums += (shorts)_mm256_maddubs_epi16((__m256i)inputs, (__m256i)weights);
    __asm__("" : "+x"(sums)); /* As in `add_pairs`. */
    return sums;
}
#endif

/* Adds a * u + b * v to a strip of sums, which are in the target's own order until `sort_strip`. */
INLINE void add_two_taps(words *sums, shorts a, shorts u, shorts b, shorts v)
{
#if defined(__AVX2__)
#define PAIRED(half, a, b) (words)_mm256_unpack##half##_epi16((__m256i)a, (__m256i)b)
#elif defined(__SSE2__)
#define PAIRED(half, a, b) (words)_mm_unpack##half##_epi16((__m128i)a, (__m128i)b)
#elif defined(__wasm_simd128__)
#define PAIRED_lo(a, b) wasm_i16x8_shuffle((v128_t)a, (v128_t)b, 0, 8, 1, 9, 2, 10, 3, 11)
#define PAIRED_hi(a, b) wasm_i16x8_shuffle((v128_t)a, (v128_t)b, 4, 12, 5, 13, 6, 14, 7, 15)
#define PAIRED(half, a, b) (words)PAIRED_##half(a, b)
#else
#define PAIRED_lo(a, b) (shorts){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]}
#define PAIRED_hi(a, b) (shorts){a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]}
#define PAIRED(half, a, b) (words)PAIRED_##half(a, b)
#endif
#if defined(__ARM_NEON)
#define HALF(half, a) vget_##half##_s16((int16x8_t)a)
#define ADD_HALF(sums, half, a, b) (words)vmlal_s16((int32x4_t)sums, HALF(half, a), HALF(half, b))
    sums[0] = ADD_HALF(ADD_HALF(sums[0], low, a, u), low, b, v);
    sums[1] = ADD_HALF(ADD_HALF(sums[1], high, a, u), high, b, v);
#else
    sums[0] = add_pairs(sums[0], PAIRED(lo, a, b), PAIRED(lo, u, v));
    sums[1] = add_pairs(sums[1], PAIRED(hi, a, b), PAIRED(hi, u, v));
#endif
}

INLINE void sort_strip(words *sums)
{
#if defined(__AVX2__)
    const __m256i a = (__m256i)sums[0], b = (__m256i)sums[1];
    sums[0] = (words)_mm256_permute2x128_si256(a, b, 0x20);
    sums[1] = (words)_mm256_permute2x128_si256(a, b, 0x31);
#else
    (void)sums;
#endif
}
