/* The element-wise steps of bytes.h, a strip at a time. They take the same arguments. */

#include "bytes.h"
#include "simd_layers.h"

typedef float reals __attribute__((vector_size(4 * INTS)));

/* Up to a strip of the `count` bytes that are `step` apart. */
INLINE octets simd_operand(const uint8_t *from, isize step, isize count)
{
    if (step == 1) return load_octets(from, count);
    octets value = *from + (octets){0};
    if (step)
        for (isize i = 1; i < least(count, STRIP); i++) value[i] = from[i * step];
    return value;
}

INLINE void simd_result(uint8_t *to, octets value, isize step, isize count)
{
    if (step == 1) store_octets(to, value, count);
    else for (isize i = 0; i < least(count, STRIP); i++) to[i * step] = value[i];
}

/* Runs the statements for each strip, whose inputs start at `i` and `j`, and which `left` outputs
 * remain from. They set `total[v]`, for each half v, from which `bytes` makes the outputs. */
#define EACH_STRIP(bytes, ...)                                                        \
    const walk_axis row = how->axes[0];                                               \
    isize place[8] = {0}, at[3] = {0};                                                \
    do {                                                                              \
        isize i = at[0], j = at[1], k = at[2];                                        \
        for (isize left = row.count; left > 0; left -= STRIP) {                       \
            words total[2];                                                           \
            UNROLLED for (int v = 0; v < 2; v++) { __VA_ARGS__; }                     \
            simd_result(out + k, bytes, row.steps[2], left);                          \
            i += STRIP * row.steps[0], j += STRIP * row.steps[1];                     \
            k += STRIP * row.steps[2];                                                \
        }                                                                             \
        (void)j;                                                                      \
    } while (next_row(how, place, at))

#define FIRST_OPERAND as_words(simd_operand(a + i, row.steps[0], left), v)
#define SECOND_OPERAND as_words(simd_operand(b + j, row.steps[1], left), v)

INLINE octets simd_bytes(const words *total, int low, int high)
{
    return clipped_octets(without_fraction(total[0]), without_fraction(total[1]),
                          (uint8_t)low + (octets){0}, (uint8_t)high + (octets){0});
}

KERNEL void simd_add_bytes(const walk *how, const uint8_t *a, const uint8_t *b, uint8_t *out,
                           int32_t of_a, int32_t of_b, int32_t offset, int low, int high)
{
    const words first = (uint32_t)of_a + (words){0}, second = (uint32_t)of_b + (words){0};
    EACH_STRIP(simd_bytes(total, low, high),
               total[v] = simd_term(FIRST_OPERAND, first) + simd_term(SECOND_OPERAND, second)
                          + (uint32_t)offset);
}

KERNEL void simd_multiply_bytes(const walk *how, const uint8_t *a, const uint8_t *b, uint8_t *out,
                                int zero_a, int zero_b, int32_t multiplier, int32_t offset, int low,
                                int high)
{
    const words factor = (uint32_t)multiplier + (words){0};
    EACH_STRIP(simd_bytes(total, low, high),
               total[v] = (FIRST_OPERAND - (uint32_t)zero_a) * (SECOND_OPERAND - (uint32_t)zero_b),
               total[v] = shifted_product(total[v], factor, 24) + (uint32_t)offset);
}

/* Half v of a strip of the `count` floats that are `step` apart. */
INLINE reals simd_reals(const float *from, isize step, isize count, const int v)
{
    if (step == 1 && count >= STRIP) return (reals)load_words(from + v * INTS);
    reals value = {0};
    UNROLLED for (int i = 0; i < INTS; i++) value[i] = from[least(v * INTS + i, count - 1) * step];
    return value;
}

/* As `quantized`, but numbers past 255 are only brought within int32. */
INLINE words simd_quantized(reals value, float scale, int zero, words *lost)
{
    *lost |= (words)(value != value);
    value /= scale;
    const words above = (words)(value > -256.0f), below = (words)(value < 256.0f);
    const words rounded = (words)(value + 12582912.0f) - (0x4b400000u - (uint32_t)zero);
    return ((rounded & below) | (255 & ~below)) & above;
}

#define QUANTIZED clipped_octets(total[0], total[1], (octets){0}, ~(octets){0})

KERNEL int simd_quantize(const walk *how, const float *x, uint8_t *out, float scale, int zero)
{
    words lost = {0};
    EACH_STRIP(QUANTIZED, total[v] = simd_quantized(simd_reals(x + i, row.steps[0], left, v),
                                                    scale, zero, &lost));
    uint32_t any = 0;
    UNROLLED for (int lane = 0; lane < INTS; lane++) any |= lost[lane];
    return any != 0;
}

KERNEL void simd_dequantize(const walk *how, const uint8_t *x, float *out, float scale, int zero)
{
    const walk_axis row = how->axes[0];
    if (how->rank > 1 || row.steps[0] != 1 || row.steps[2] != 1 || row.count < STRIP) {
        dequantize(how, x, out, scale, zero);
        return;
    }
    for (isize next = 0; next < row.count; next += STRIP) {
        const isize i = least(next, row.count - STRIP);
        UNROLLED for (int v = 0; v < 2; v++) {
            const signed_words steps = (signed_words)as_words(load_octets(x + i, STRIP), v) - zero;
            store_words(out + i + v * INTS, (words)(__builtin_convertvector(steps, reals) * scale));
        }
    }
}

/* Byte shuffles are tables of 16 entries with AVX2, and of 64 on 64-bit Arm. */
KERNEL void simd_look_up(const walk *how, const uint8_t *x, uint8_t *out, const uint8_t *table)
{
    const walk_axis row = how->axes[0];
    isize i = 0;
    if (how->rank > 1 || row.steps[0] != 1 || row.steps[2] != 1) {
        look_up(how, x, out, table);
        return;
    }
#if defined(__AVX2__)
    for (; i + 32 <= row.count; i += 32) {
        /* An index with its top bit set gives 0, so each piece answers only for its own bytes. */
        __m256i index = (__m256i)load_words(x + i), found = _mm256_setzero_si256();
        UNROLLED for (int piece = 0; piece < 16; piece++) {
            const __m128i entries = (__m128i)load_octets(table + 16 * piece, STRIP);
            found |= _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries),
                                         _mm256_adds_epu8(index, _mm256_set1_epi8(0x70)));
            index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
            __asm__("" : "+x"(index), "+x"(found)); /* As in `add_pairs`. */
        }
        store_words(out + i, (words)found);
    }
#elif defined(__aarch64__) && defined(__ARM_NEON)
    uint8x16x4_t pieces[4];
    memcpy(pieces, table, sizeof pieces);
    for (; i + 16 <= row.count; i += 16) {
        uint8x16_t index = vld1q_u8(x + i), found = vdupq_n_u8(0);
        UNROLLED for (int piece = 0; piece < 4; piece++, index -= 64)
            found |= vqtbl4q_u8(pieces[piece], index);
        vst1q_u8(out + i, found);
    }
#endif
    for (; i < row.count; i++) out[i] = table[x[i]];
}

/* Three planes that become pixels, as an RGB image does on its way in, have code of their own. */
KERNEL void simd_copy_bytes(const walk *how, const uint8_t *x, uint8_t *out)
{
#if defined(__AVX2__) || defined(__ARM_NEON)
    const walk_axis row = how->axes[0], planes = how->axes[1];
    if (how->rank == 2 && row.count >= 16 && row.steps[0] == 1 && row.steps[2] == 3
        && planes.count == 3 && planes.steps[2] == 1) {
        for (isize next = 0; next < row.count; next += 16) {
            const isize i = least(next, row.count - 16), plane = planes.steps[0];
#if defined(__AVX2__)
#define PICK(j) (char)((16 * part + j) % 3 == c ? (16 * part + j) / 3 : -1)
#define PICKS(j) PICK(j), PICK(j + 1), PICK(j + 2), PICK(j + 3)
            UNROLLED for (int part = 0; part < 3; part++) {
                __m128i pixels = _mm_setzero_si128();
                UNROLLED for (int c = 0; c < 3; c++) {
                    const __m128i picks = _mm_setr_epi8(PICKS(0), PICKS(4), PICKS(8), PICKS(12));
                    pixels |= _mm_shuffle_epi8((__m128i)load_octets(x + c * plane + i, 16), picks);
                }
                store_octets(out + 3 * i + 16 * part, (octets)pixels, 16);
            }
#else
            uint8x16x3_t pixels;
            UNROLLED for (int c = 0; c < 3; c++) pixels.val[c] = vld1q_u8(x + c * plane + i);
            vst3q_u8(out + 3 * i, pixels);
#endif
        }
        return;
    }
#endif
    copy_bytes(how, x, out);
}
