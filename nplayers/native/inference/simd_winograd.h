/* Exact int8 3x3 convolutions by Winograd's method, in tiles of 2x2 or 4x4 outputs.
 *
 * The transforms are scaled to whole numbers, so the transformed inputs and weights fit int16, and
 * the results are 4 or 576 times the true sums, modulo 2^32. Since 9 has an inverse there, 576
 * becomes 64. The generator takes this way only where those multiples of the sums fit int32.
 *
 * The weights are int16, packed as (panels, planes, pairs of channels, PANEL, 2). */

#include "simd_layers.h"

#define INVERSE_OF_9 0x38e38e39u

/* One line of a tile of inputs, in place. */
INLINE void simd_input_line(shorts *d, const int step, const int side)
{
    const shorts a = d[0], b = d[step], c = d[2 * step], e = d[3 * step];
    if (side == 2) {
        d[0] = a - c, d[step] = b + c, d[2 * step] = c - b, d[3 * step] = b - e;
        return;
    }
    const shorts f = d[4 * step], g = d[5 * step];
    const shorts even = f - (c << 2), odd = e - (b << 2), near = f - c, far = e - b;
    d[0] = ((a - c) << 2) + near, d[5 * step] = g - e - (far << 2);
    d[step] = even + odd, d[2 * step] = even - odd;
    d[3 * step] = near + (far + far), d[4 * step] = near - (far + far);
}

/* One line of a tile of products. */
INLINE void simd_output_line(const words *m, const int step, words *y, const int pitch,
                             const int side)
{
    const words sum = m[step] + m[2 * step], difference = m[step] - m[2 * step];
    if (side == 2) {
        y[0] = m[0] + sum, y[pitch] = difference - m[3 * step];
        return;
    }
    const words outer = m[3 * step] + m[4 * step], half = m[3 * step] - m[4 * step];
    const words twice = half + half;
    y[0] = m[0] + sum + outer, y[pitch] = difference + twice, y[2 * pitch] = sum + (outer << 2);
    y[3 * pitch] = difference + ((twice + m[5 * step]) << 2);
}

/* A tile's inputs, to (planes, channels) with planes that are `plane` bytes apart. */
INLINE void simd_input_tile(const uint8_t *corner, isize pixel, isize row, uint8_t *to, isize plane,
                            const int side)
{
    const int n = side + 2;
    for (isize c = 0; c < pixel; c += sizeof(shorts)) {
        shorts d[36];
        const uint8_t *from = corner + c;
        UNROLLED for (int j = 0; j < n; j++, from += pixel) {
            UNROLLED for (int i = 0; i < n; i++) d[i * n + j] = load_shorts(from + i * row);
            simd_input_line(d + j, n, side);
        }
        uint8_t *next = to + c;
        UNROLLED for (int i = 0; i < n; i++) {
            simd_input_line(d + i * n, 1, side);
            UNROLLED for (int j = 0; j < n; j++, next += plane) {
                store_words(next, (words)d[i * n + j]);
                __asm__("" : "+r"(next)); /* Or all these addresses are kept, on the stack. */
            }
        }
    }
}

/* A strip of a tile's outputs, of which `high` by `wide` are inside the image. */
INLINE void simd_output_tile(const simd_layer *l, const simd_ending *end, words *m, isize place,
                             isize high, isize wide, isize room, const int side)
{
    const int n = side + 2;
    const isize outputs = l->outputs, row = l->x.count * outputs;
    ROLLED for (int j = 0; j < 2 * n; j++) simd_output_line(m + j, 2 * n, m + j, 2 * n, side);
    ROLLED for (isize i = 0; i < high; i++, m += 2 * n, place += row) {
        words y[4][2];
        UNROLLED for (int v = 0; v < 2; v++) {
            words line[4];
            simd_output_line(m + v, 2, line, 1, side);
            UNROLLED for (int j = 0; j < side; j++)
                y[j][v] = side == 2 ? line[j] : line[j] * INVERSE_OF_9;
        }
        simd_finish_tile(end, y, place, outputs, wide, room, 0, side, 2, side == 2 ? 2 : 6);
    }
}

/* From (planes, tiles, pitch bytes) to (tiles, planes, strip), for `count` of the tiles. The
 * `depth` is in bytes. */
KERNEL void simd_multiply_planes(const uint8_t *inputs, const uint8_t *weights, words *products,
                                 isize planes, isize tiles, isize count, isize pitch, isize depth)
{
    const int width = 2;
    const isize unrolled = depth < 2 * PANEL ? 0 : 2 * PANEL; /* A short loop costs much. */
    for (isize plane = 0; plane < planes; plane++, weights += depth * PANEL) {
        for (isize first = 0; first < count; first += PIXELS) {
            const uint8_t *corners[PIXELS];
            words sums[PIXELS][2];
            UNROLLED for (int r = 0; r < PIXELS; r++)
                corners[r] = inputs + (plane * tiles + first + r) * pitch;
            EACH_PIXEL(sums[r][v] = (words){0})
            if (unrolled) {
                UNROLLED for (int i = 0; i < 2 * PANEL; i += 4)
                    simd_add_pairs(sums, corners, i, weights + i * PANEL, 2);
            }
            ROLLED for (isize i = unrolled; i < depth; i += 8) {
                simd_add_pairs(sums, corners, i, weights + i * PANEL, 2);
                simd_add_pairs(sums, corners, i + 4, weights + (i + 4) * PANEL, 2);
            }
            EACH_PIXEL(products[((first + r) * planes + plane) * 2 + v] = sums[r][v])
        }
    }
}

INLINE void simd_tiles(const simd_layer *l, const uint8_t *x, const uint8_t *weights,
                       const simd_scales *scales, const uint8_t *addend, uint8_t *out,
                       uint8_t *staged, const int side)
{
    const isize planes = (side + 2) * (side + 2), across = parts_of(l->x.count, side);
    const isize pixel = 2 * l->channels, pitch = 2 * round_up(l->channels, PANEL);
    const isize depth = 2 * round_up(l->channels, 4), block = l->span;
    uint8_t *const inputs = staged + l->room;
    words *const products = (words *)(void *)(inputs + planes * block * pitch);
    for (isize row = 0; row < l->y.count; row += l->band) {
        const isize rows = round_up(least(l->band, l->y.count - row), side);
        const isize tiles = rows / side * across;
        simd_stage_shorts(l, x, row, rows, staged);
        for (isize first = 0; first < tiles; first += block) {
            const isize count = least(block, tiles - first);
            const isize top = first / across * side, left = first % across * side;
            for (isize t = 0, i = top, j = left; t < count; t++) {
                simd_input_tile(staged + (i * l->width + j) * pixel, pixel, l->width * pixel,
                                inputs + t * pitch, block * pitch, side);
                if ((j += side) >= l->x.count) j = 0, i += side;
            }
            for (isize column = 0; column < l->outputs; column += STRIP) {
                const isize at = column / PANEL * planes * depth * PANEL + column % PANEL * 4;
                simd_multiply_planes(inputs, weights + at, products, planes, block, count, pitch,
                                     depth);
                const simd_ending end = simd_ending_at(l, scales, column, addend, out);
                for (isize t = 0, i = row + top, j = left; t < count; t++) {
                    simd_output_tile(l, &end, products + t * planes * 2,
                                     (i * l->x.count + j) * l->outputs + column,
                                     least(side, l->y.count - i), l->x.count - j,
                                     l->outputs - column, side);
                    if ((j += side) >= l->x.count) j = 0, i += side;
                }
            }
        }
    }
}

KERNEL void simd_tiles_2(const simd_layer *l, const uint8_t *x, const void *weights,
                         const void *scales, const uint8_t *addend, uint8_t *out, void *scratch)
{
    simd_tiles(l, x, weights, scales, addend, out, scratch, 2);
}

KERNEL void simd_tiles_4(const simd_layer *l, const uint8_t *x, const void *weights,
                         const void *scales, const uint8_t *addend, uint8_t *out, void *scratch)
{
    simd_tiles(l, x, weights, scales, addend, out, scratch, 4);
}

/* The dot products of Arm and AVX-512 do four times the work of the int16 product here, which
 * Winograd cannot make up. The compiler drops the weights of the way that is not taken. */
INLINE void simd_winograd(const simd_layer *l, const uint8_t *x, const int32_t *places,
                          const void *quads, const void *scales, const uint8_t *addend,
                          uint8_t *out, void *scratch, const void *planes, const int side)
{
    if (FLIP || WIDE_QUADS) simd_direct(l, x, places, quads, scales, addend, out, scratch);
    else if (side == 2) simd_tiles_2(l, x, planes, scales, addend, out, scratch);
    else simd_tiles_4(l, x, planes, scales, addend, out, scratch);
}
