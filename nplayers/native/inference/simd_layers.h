/* int8 convolutions and dense layers on vectors, for channels-last images.
 *
 * The weights are int8, packed as (groups, panels of outputs, steps, PANEL, 4). */

#include "simd_avx512.h"
#include "simd_staging.h"

/* What turns a strip of sums into bytes. */
typedef struct {
    words multiplier[2], offset[2], addend_multiplier[2];
    octets low, high;
    const uint8_t *addend; /* Laid out as the output is; or NULL. */
    uint8_t *out;
} simd_ending;

INLINE simd_ending simd_ending_at(const simd_layer *l, const simd_scales *scales, isize column,
                                  const uint8_t *addend, uint8_t *out)
{
    simd_ending end;
    scales += column / PANEL;
    UNROLLED for (int v = 0; v < 2; v++) {
        const isize lane = column % PANEL + v * INTS;
        end.multiplier[v] = load_words(scales->multiplier + lane);
        end.offset[v] = load_words(scales->offset + lane);
        end.addend_multiplier[v] = load_words(scales->addend_multiplier + lane);
    }
    end.low = l->low + (octets){0}, end.high = l->high + (octets){0};
    end.addend = addend, end.out = out;
    return end;
}

/* (bytes * multiplier) >> 16, in two parts that each fit 32 bits. */
INLINE words simd_term(words bytes, words multiplier)
{
    return bytes * (words)((signed_words)multiplier >> 16) + (bytes * (multiplier & 0xffff) >> 16);
}

/* Half v of a strip of outputs, not yet clipped, from their sums times 2^extra. */
INLINE words simd_output(const simd_ending *end, words sums, const int v, const int extra)
{
    return scaled_whole(sums, end->multiplier[v], end->offset[v], extra);
}

INLINE words simd_residual_output(const simd_ending *end, words sums, octets addend, const int v,
                                  const int extra)
{
    const words added = simd_term(as_words(addend, v), end->addend_multiplier[v]) + end->offset[v];
    return without_fraction(shifted_product(sums, end->multiplier[v], 24 + extra) + added);
}

/* Stores up to `room` outputs at `place`, from `width` vectors of sums. */
INLINE void simd_finish(const simd_ending *end, const words *sums, isize place, isize room,
                        const int width, const int extra)
{
    words y[2];
    const octets added = end->addend ? load_octets(end->addend + place, room) : (octets){0};
    UNROLLED for (int v = 0; v < width; v++)
        y[v] = end->addend ? simd_residual_output(end, sums[v], added, v, extra)
                           : simd_output(end, sums[v], v, extra);
    store_octets(end->out + place, clipped_octets(y[0], y[width - 1], end->low, end->high), room);
}

/* The same for `count` of a tile's `height` pixels, which are `step` apart. Each has `less` room
 * than the one before it. */
INLINE void simd_finish_tile(const simd_ending *end, words sums[][2], isize place, isize step,
                             isize count, isize room, isize less, const int height, const int width,
                             const int extra)
{
    words y[PIXELS][2];
    if (__builtin_expect(count < height || room - (height - 1) * less < STRIP, 0)) {
        words edge[PIXELS][2]; /* A copy, since indexing `sums` would put it in memory. */
        UNROLLED for (int s = 0; s < height * width; s++)
            edge[s / width][s % width] = sums[s / width][s % width];
        ROLLED for (isize r = 0; r < least(count, height); r++)
            simd_finish(end, edge[r], place + r * step, room - r * less, width, extra);
        return;
    }
    if (end->addend) {
        UNROLLED for (int s = 0; s < height * width; s++) {
            const int r = s % height, v = s / height;
            const octets added = load_octets(end->addend + place + r * step, STRIP);
            y[r][1] = y[r][v] = simd_residual_output(end, sums[r][v], added, v, extra);
        }
    } else {
        UNROLLED for (int s = 0; s < height * width; s++) {
            const int r = s % height, v = s / height;
            y[r][1] = y[r][v] = simd_output(end, sums[r][v], v, extra);
        }
    }
    UNROLLED for (int r = 0; r < height; r += 2)
        store_two_clipped(end->out + place + r * step, step, y[r], y[r + 1], end->low, end->high);
}

/* Runs the statement for each pixel r and vector v of a tile. */
#define EACH_PIXEL(statement)                           \
    UNROLLED for (int s = 0; s < PIXELS * width; s++) { \
        const int r = s / width, v = s % width;         \
        statement;                                      \
    }

/* Adds the products of a strip of pairs with two int16, `i` bytes from each corner. */
INLINE void simd_add_pairs(words sums[][2], const uint8_t **corners, isize i, const uint8_t *pairs,
                           const int width)
{
    words weights[2];
    UNROLLED for (int v = 0; v < width; v++)
        weights[v] = load_and_keep(pairs + v * sizeof(words));
    EACH_PIXEL(sums[r][v] = add_pairs(sums[r][v], repeated_word(corners[r] + i), weights[v]))
}

/* A strip of quads as two strips of pairs, for each step. */
INLINE void simd_widen_weights(const uint8_t *quads, isize steps, uint8_t *pairs, const int width)
{
    for (; steps; steps--, quads += 4 * PANEL, pairs += 8 * STRIP) {
        UNROLLED for (int v = 0; v < width; v++) {
            const words both = load_words(quads + v * sizeof(words));
            const words even = even_weights(both), odd = odd_weights(both);
            store_words(pairs + v * sizeof(words), (even & 0xffff) | odd << 16);
            store_words(pairs + (2 + v) * sizeof(words), even >> 16 | (odd & 0xffff0000));
        }
    }
}

/* A strip of outputs for `pixels` pixels, with `room` and `less` as in `simd_finish_tile`. */
INLINE void simd_direct_strip(const simd_layer *l, const simd_ending *end, const uint8_t *staged,
                              const int32_t *places, const uint8_t *weights, const int32_t *total,
                              isize pixels, isize room, isize less, uint8_t *pairs,
                              const int width)
{
    const isize steps = l->steps, outputs = l->outputs, pixel = l->channels << !QUADS;
    simd_walk at = {l->x.count, l->x.stride * pixel, l->y.stride * l->width * pixel, 0, 0};
    if (!QUADS) simd_widen_weights(weights, steps, pairs, width);
    for (isize first = 0; first < pixels; first += PIXELS) {
        const uint8_t *corners[PIXELS], *next = QUADS ? weights : pairs;
        words sums[PIXELS][2];
        simd_corners(&at, staged, pixels - first, corners);
        EACH_PIXEL(sums[r][v] = FLIP * load_words(total + v * INTS))
        ROLLED for (isize step = 0; step < steps; step++, next += QUADS ? 4 * PANEL : 8 * STRIP) {
            const isize i = places[step];
            if (QUADS) {
                EACH_PIXEL(sums[r][v] = add_quads(sums[r][v], repeated_word(corners[r] + i),
                                                  load_words(next + v * sizeof(words))))
            } else {
                simd_add_pairs(sums, corners, 2 * i, next, width);
                simd_add_pairs(sums, corners, 2 * i + 4, next + 4 * STRIP, width);
            }
        }
        simd_finish_tile(end, sums, first * outputs, outputs, pixels - first, room - first * less,
                         less, PIXELS, width, 0);
    }
}

/* Any convolution. The last strip goes first, so that the others mend what it writes too many. */
KERNEL void simd_direct(const simd_layer *l, const uint8_t *x, const int32_t *places,
                        const void *weights, const void *scales, const uint8_t *addend,
                        uint8_t *out, void *scratch)
{
#if WIDE_QUADS
    wide_direct(l, x, places, weights, scales, addend, out, scratch);
#else
    const isize each = l->outputs / l->groups, panels = parts_of(each, PANEL);
    uint8_t *const staged = scratch;
    for (isize row = 0; row < l->y.count; row += l->band) {
        const isize rows = least(l->band, l->y.count - row), pixels = rows * l->x.count;
        if (QUADS) simd_stage(l, x, row, rows, staged, 0);
        else simd_stage_shorts(l, x, row, rows, staged);
        for (isize group = 0; group < l->groups; group++) {
            const uint8_t *from = staged + (group * (l->channels / l->groups) << !QUADS);
            for (isize column = (each - 1) / STRIP * STRIP; column >= 0; column -= STRIP) {
                const isize panel = group * panels + column / PANEL, lane = column % PANEL;
                const isize place = row * l->x.count * l->outputs + group * each + column;
                const isize less = l->groups > 1 ? 0 : each; /* Nothing mends another group. */
                const isize room = each - column + (pixels - 1) * less;
                const simd_scales *own = (const simd_scales *)scales + panel;
                const simd_ending end =
                    simd_ending_at(l, own, lane, addend ? addend + place : NULL, out + place);
                const uint8_t *quads =
                    (const uint8_t *)weights + 4 * (panel * l->steps * PANEL + lane);
                if (each - column > INTS)
                    simd_direct_strip(l, &end, from, places, quads, own->total + lane, pixels, room,
                                      less, staged + l->room, 2);
                else
                    simd_direct_strip(l, &end, from, places, quads, own->total + lane, pixels, room,
                                      less, staged + l->room, 1);
            }
        }
    }
#endif
}

/* Each channel with its own filter. The weights are int16, packed as (panels, steps, PANEL), and
 * the steps are even in number. */
KERNEL void simd_depthwise(const simd_layer *l, const uint8_t *x, const int32_t *places,
                           const void *weights, const void *scales, const uint8_t *addend,
                           uint8_t *out, void *scratch)
{
    const isize channels = l->channels * l->span, count = l->x.count / l->span, steps = l->steps;
    const int width = 2;
    for (isize row = 0; row < l->y.count; row += l->band) {
        const isize rows = least(l->band, l->y.count - row), pixels = rows * count;
        simd_stage_shorts(l, x, row, rows, scratch);
        for (isize column = (channels - 1) / STRIP * STRIP; column >= 0; column -= STRIP) {
            const isize start = row * count * channels + column, room = pixels * channels - column;
            const simd_ending end =
                simd_ending_at(l, scales, column, addend ? addend + start : NULL, out + start);
            simd_walk at = {count, 2 * l->x.stride * channels,
                            2 * l->y.stride * l->width * l->channels, 0, 2 * column};
            for (isize first = 0; first < pixels; first += PIXELS) {
                const uint8_t *corners[PIXELS];
                const uint8_t *next = (const uint8_t *)weights
                                      + 2 * (column / PANEL * steps * PANEL + column % PANEL);
                words sums[PIXELS][2];
                simd_corners(&at, scratch, pixels - first, corners);
                EACH_PIXEL(sums[r][v] = (words){0})
                ROLLED for (isize step = 0; step < steps; step += 2, next += 4 * PANEL) {
                    const isize i = 2 * (isize)places[step], j = 2 * (isize)places[step + 1];
                    const shorts u = load_shorts(next), v = load_shorts(next + 2 * PANEL);
                    UNROLLED for (int r = 0; r < PIXELS; r++)
                        add_two_taps(sums[r], load_shorts(corners[r] + i), u,
                                     load_shorts(corners[r] + j), v);
                }
                UNROLLED for (int r = 0; r < PIXELS; r++) sort_strip(sums[r]);
                simd_finish_tile(&end, sums, first * channels, channels, pixels - first,
                                 room - first * channels, channels, PIXELS, 2, 0);
            }
        }
    }
}

/* The steps of a dense layer come in runs of this many. */
#define DENSE_RUN 8

/* Adds a run to a strip of sums. Odd steps are summed apart, so as not to wait for the even. */
INLINE void simd_add_run(words sums[][2], const uint8_t *x, isize size, const uint8_t *quads)
{
#ifdef NIBBLES
    shorts part[2][2] = {{{0}}};
    UNROLLED for (int s = 0; s < 2 * DENSE_RUN; s++) {
        const int step = s / 2, v = s % 2;
        const words weights = load_and_keep(quads + 4 * (step * PANEL + v * INTS));
        part[0][v] = add_nibbles(part[0][v], repeated_word(x + 4 * step), weights);
        part[1][v] = add_nibbles(part[1][v], repeated_word(x + size + 4 * step), weights);
    }
    UNROLLED for (int v = 0; v < 2; v++) {
        sums[0][v] = add_pairs(sums[0][v], (words)part[0][v], (words)(1 + (shorts){0}));
        sums[1][v] = add_pairs(sums[1][v], (words)part[1][v], (words)(16 + (shorts){0}));
    }
#else
    (void)size;
    UNROLLED for (int s = 0; s < 2 * DENSE_RUN; s++) {
        const int step = s / 2, v = s % 2;
        sums[step % 2][v] = add_quads(sums[step % 2][v], repeated_word(x + 4 * step),
                                      load_words(quads + 4 * (step * PANEL + v * INTS)));
    }
#endif
}

/* A matrix times one vector of `channels`. The steps are in order. */
KERNEL void simd_dense(const simd_layer *l, const uint8_t *x, const void *weights,
                       const void *scales, uint8_t *out, void *scratch)
{
    const isize size = 4 * l->steps;
    uint8_t *const staged = scratch;
    simd_stage(l, x, 0, 1, staged, 0);
#ifdef NIBBLES
    for (isize i = 0; i < size; i += sizeof(words)) {
        const words bytes = load_words(staged + i);
        store_words(staged + i, bytes & 0x0f0f0f0f);
        store_words(staged + size + i, bytes >> 4 & 0x0f0f0f0f);
    }
#endif
    for (isize column = 0; column < l->outputs; column += STRIP) {
        const isize panel = column / PANEL, lane = column % PANEL;
        const uint8_t *quads = (const uint8_t *)weights + panel * size * PANEL + 4 * lane;
        const int32_t *total = ((const simd_scales *)scales)[panel].total + lane;
        words sums[2][2] = {{FLIP * load_words(total), FLIP * load_words(total + INTS)}, {{0}}};
        ROLLED for (isize i = 0; i < size; i += 4 * DENSE_RUN)
            simd_add_run(sums, staged + i, size, quads + i * PANEL);
        sums[0][0] += sums[1][0], sums[0][1] += sums[1][1];
        const simd_ending end = simd_ending_at(l, scales, column, NULL, out);
        simd_finish(&end, sums[0], column, l->outputs - column, 2, 0);
    }
}
