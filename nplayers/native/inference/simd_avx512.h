/* The direct int8 convolution for AVX-512 with VNNI, where a panel of sums is one vector, and masks
 * take care of a last panel that is not full. */

#include "simd_staging.h"

#if defined(__AVX512VNNI__) && defined(__AVX512VL__) && defined(__AVX512BW__)
#define WIDE_QUADS 1

typedef INTEGERS(uint32_t, PANEL) wide_words;
typedef INTEGERS(int32_t, PANEL) signed_wide_words;

/* As `scaled_whole`. */
INLINE __m512i wide_scaled(__m512i sums, __m512i multiplier, __m512i offset)
{
#define WIDE_ODD(value) _mm512_srli_epi64(value, 32)
    const __m512i unit = _mm512_set1_epi32(1 << 24);
    const __m512i even = _mm512_mul_epi32(sums, multiplier) + _mm512_mul_epi32(offset, unit);
    const __m512i odd = _mm512_mul_epi32(WIDE_ODD(sums), WIDE_ODD(multiplier))
                        + _mm512_mul_epi32(WIDE_ODD(offset), unit);
    return _mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB);
}

/* Stores up to `room` outputs for each of `count` pixels, which are `step` apart. */
INLINE void wide_finish(const simd_layer *l, const simd_scales *scales, const __m512i *sums,
                        const uint8_t *addend, uint8_t *out, isize place, isize step, isize count,
                        isize room, const int height)
{
    const __mmask16 mask = (__mmask16)((1u << least(room, PANEL)) - 1);
    const __m512i multiplier = _mm512_loadu_si512(scales->multiplier);
    const __m512i offset = _mm512_loadu_si512(scales->offset);
    const __m512i low = _mm512_set1_epi32(l->low), high = _mm512_set1_epi32(l->high);
    const wide_words factor = (wide_words)_mm512_loadu_si512(scales->addend_multiplier);
    UNROLLED for (int r = 0; r < height; r++, place += step) {
        if (r >= count) break;
        __m512i y;
        if (addend) { /* As `simd_term`. */
            const wide_words bytes =
                (wide_words)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask, addend + place));
            const wide_words term = bytes * (wide_words)((signed_wide_words)factor >> 16)
                                    + (bytes * (factor & 0xffff) >> 16);
            y = wide_scaled(sums[r], multiplier, (__m512i)(term + (wide_words)offset));
        } else {
            y = wide_scaled(sums[r], multiplier, offset);
        }
        y = _mm512_min_epi32(_mm512_max_epi32(y, low), high);
        _mm_mask_storeu_epi8(out + place, mask, _mm512_cvtepi32_epi8(y));
    }
}

/* `width` panels of outputs, or the `room` that remain, in tiles of `height` pixels. */
INLINE void wide_panels(const simd_layer *l, const uint8_t *staged, const int32_t *places,
                        const uint8_t *quads, const simd_scales *scales, const uint8_t *addend,
                        uint8_t *out, isize pixels, isize room, const int height, const int width)
{
    const simd_layer layer = *l; /* A copy, which no store of a byte can change. */
    const isize steps = layer.steps, pixel = layer.channels;
    const isize down = layer.y.stride * layer.width * pixel;
    simd_walk at = {layer.x.count, layer.x.stride * pixel, down, 0, 0};
    for (isize first = 0; first < pixels; first += height) {
        const uint8_t *corners[2 * PIXELS];
        __m512i sums[4][2 * PIXELS], weights[4];
        UNROLLED for (int r = 0; r < height; r += PIXELS)
            simd_corners(&at, staged, pixels - first - r, corners + r);
        UNROLLED for (int s = 0; s < height * width; s++)
            sums[s % width][s / width] = _mm512_setzero_si512();
        ROLLED for (isize step = 0; step < steps; step++) {
            const isize i = places[step];
            UNROLLED for (int v = 0; v < width; v++)
                weights[v] = _mm512_loadu_si512(quads + 4 * PANEL * (v * steps + step));
            UNROLLED for (int r = 0; r < height; r++) {
                int32_t quad;
                memcpy(&quad, corners[r] + i, sizeof quad);
                const __m512i inputs = _mm512_set1_epi32(quad);
                /* Given the intrinsic, GCC copies each sum to another register and back. */
                UNROLLED for (int v = 0; v < width; v++) {
                    __m512i sum = sums[v][r];
                    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights[v]));
                    sums[v][r] = sum;
                }
            }
        }
        UNROLLED for (int v = 0; v < width; v++)
            wide_finish(&layer, scales + v, sums[v], addend, out, first * layer.outputs + v * PANEL,
                        layer.outputs, pixels - first, room - v * PANEL, height);
    }
}

/* As `simd_direct`. */
INLINE void wide_direct(const simd_layer *l, const uint8_t *x, const int32_t *places,
                        const uint8_t *quads, const simd_scales *scales, const uint8_t *addend,
                        uint8_t *out, uint8_t *staged)
{
    const isize each = l->outputs / l->groups, panels = parts_of(each, PANEL);
    for (isize row = 0; row < l->y.count; row += l->band) {
        const isize rows = least(l->band, l->y.count - row), pixels = rows * l->x.count;
        simd_stage(l, x, row, rows, staged, 0);
        for (isize group = 0; group < l->groups; group++) {
            const uint8_t *from = staged + group * (l->channels / l->groups);
            for (isize done = 0; done < panels;) {
                const isize panel = group * panels + done, room = each - done * PANEL;
                const isize place = row * l->x.count * l->outputs + group * each + done * PANEL;
#define WIDE_PANELS(height, width)                                                       \
    wide_panels(l, from, places, quads + 4 * PANEL * panel * l->steps, scales + panel,   \
                addend ? addend + place : NULL, out + place, pixels, room, height, width), \
        done += width
                if (panels - done >= 4) WIDE_PANELS(PIXELS, 4);
                else if (panels - done >= 2) WIDE_PANELS(2 * PIXELS, 2);
                else WIDE_PANELS(2 * PIXELS, 1);
            }
        }
    }
}
#else
#define WIDE_QUADS 0
#endif
