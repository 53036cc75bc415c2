/* int8 convolutions and dense layers on vectors, for channels-last images.
 *
 * A few rows of the input at a time are staged in scratch memory, with their border. A table of
 * `places` then says where each step of a window lies from its corner, whatever its shape.
 *
 * Outputs come in panels of PANEL. Weights are int8, packed as (groups, panels, steps, PANEL, 4). */

#include "../window.h"
#include "simd_vectors.h"

/* The pixels whose sums are in registers together. */
#define PIXELS 4

typedef struct {
    axis y, x;
    isize channels, outputs, groups;
    isize band;  /* The rows of the output that are computed at a time. */
    isize width; /* The pixels of a staged row. */
    isize steps; /* The length of `places`. */
    isize span;  /* Neighbouring pixels that a depthwise kernel takes as one; or Winograd's tiles. */
    isize room;  /* The bytes of scratch for the staged rows. What else is needed comes after. */
    uint8_t zero, low, high;
} simd_layer;

/* For a panel of outputs. `total` is the sum of each one's weights. */
typedef struct {
    int32_t multiplier[PANEL], offset[PANEL], addend_multiplier[PANEL], total[PANEL];
} simd_scales;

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

INLINE words simd_whole(words total) { return (words)((signed_words)total >> 8); }

/* Stores up to `room` outputs at `place`, from `width` vectors of sums times 2^extra. */
INLINE void simd_finish(const simd_ending *end, const words *sums, isize place, isize room,
                        const int width, const int extra)
{
    words total[2];
    UNROLLED for (int v = 0; v < width; v++)
        total[v] = shifted_product(sums[v], end->multiplier[v], 24 + extra) + end->offset[v];
    if (end->addend) {
        const octets added = load_octets(end->addend + place, room);
        UNROLLED for (int v = 0; v < width; v++)
            total[v] += simd_term(as_words(added, v), end->addend_multiplier[v]);
    }
    const words first = simd_whole(total[0]), second = simd_whole(total[width - 1]);
    store_octets(end->out + place, clipped_octets(first, second, end->low, end->high), room);
}

/* One strip, as int16 or else as bytes less FLIP. */
INLINE void simd_put(uint8_t *to, isize i, octets value, const int wide)
{
    if (wide) store_words(to + 2 * i, (words)as_shorts(value));
    else store_octets(to + i, value ^ (uint8_t)FLIP, STRIP);
}

/* The inputs of `rows` rows of the output, from `first` on. It writes up to a strip too many. */
INLINE void simd_stage(const simd_layer *l, const uint8_t *x, isize first, isize rows, uint8_t *to,
                       const int wide)
{
    const isize c = l->channels, pitch = l->width * c, row = l->x.size * c, size = l->y.size * row;
    const isize before = least(-l->x.start * c, pitch), real = least(row, pitch - before);
    const isize top = l->y.start + first * l->y.stride, bottom = top + span(&l->y, rows);
    const octets border = l->zero + (octets){0};
    for (isize y = top; y < bottom; y++, to += pitch << wide) {
        isize i = 0;
        if (y >= 0 && y < l->y.size) {
            for (; i < before; i += STRIP) simd_put(to, i, border, wide);
            const uint8_t *from = x + y * row;
            for (i = 0; i + STRIP <= real; i += STRIP)
                simd_put(to, before + i, load_octets(from + i, STRIP), wide);
            if (i < real) simd_put(to, before + i, load_octets(from + i, size - y * row - i), wide);
            i = before + real;
        }
        for (; i < pitch; i += STRIP) simd_put(to, i, border, wide);
    }
}

KERNEL void simd_stage_shorts(const simd_layer *l, const uint8_t *x, isize first, isize rows,
                              uint8_t *to)
{
    simd_stage(l, x, first, rows, to, 1);
}

/* A walk over the corners of the windows in the staged rows, in bytes. */
typedef struct { isize count, across, down, column, place; } simd_walk;

/* The next PIXELS corners. Past the `left` that remain, the last one repeats. */
INLINE void simd_corners(simd_walk *at, const uint8_t *staged, isize left, const uint8_t **corners)
{
    if (at->column + PIXELS < at->count) {
        UNROLLED for (int r = 0; r < PIXELS; r++) corners[r] = staged + at->place + r * at->across;
        at->column += PIXELS, at->place += PIXELS * at->across;
        return;
    }
    UNROLLED for (int r = 0; r < PIXELS; r++) {
        corners[r] = staged + at->place;
        if (r + 1 >= left) continue;
        at->place += at->across;
        if (++at->column == at->count) at->column = 0, at->place += at->down - at->count * at->across;
    }
}

/* Runs the statement for each pixel r and vector v of a tile. */
#define EACH_PIXEL(statement)                           \
    UNROLLED for (int s = 0; s < PIXELS * width; s++) { \
        const int r = s / width, v = s % width;         \
        statement;                                      \
    }

/* Adds the products of two int16 of each pixel, `i` bytes from its corner, with a strip of pairs. */
INLINE void simd_add_pairs(words sums[][2], const uint8_t **corners, isize i, const uint8_t *pairs,
                           const int width)
{
    words weights[2];
    UNROLLED for (int v = 0; v < width; v++) weights[v] = load_and_keep(pairs + v * sizeof(words));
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

/* A strip of outputs for `pixels` pixels. It may write on into the later ones of those, unless
 * `exact` is the number of its outputs. */
INLINE void simd_direct_strip(const simd_layer *l, const simd_ending *end, const uint8_t *staged,
                              const int32_t *places, const uint8_t *weights, const int32_t *total,
                              isize pixels, isize room, isize exact, uint8_t *pairs, const int width)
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
        UNROLLED for (int r = 0; r < PIXELS; r++) {
            const isize place = (first + r) * outputs;
            if (first + r < pixels)
                simd_finish(end, sums[r], place, exact ? exact : room - place, width, 0);
        }
    }
}

/* Any convolution. The last strip goes first, so that the others mend what it writes too many. */
KERNEL void simd_direct(const simd_layer *l, const uint8_t *x, const int32_t *places,
                        const void *weights, const void *scales, const uint8_t *addend,
                        uint8_t *out, void *scratch)
{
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
                const isize room = pixels * l->outputs - column;
                const isize exact = l->groups > 1 ? each - column : 0;
                const simd_scales *own = (const simd_scales *)scales + panel;
                const simd_ending end =
                    simd_ending_at(l, own, lane, addend ? addend + place : NULL, out + place);
                const uint8_t *quads = (const uint8_t *)weights + 4 * (panel * l->steps * PANEL + lane);
                if (each - column > INTS)
                    simd_direct_strip(l, &end, from, places, quads, own->total + lane, pixels, room,
                                      exact, staged + l->room, 2);
                else
                    simd_direct_strip(l, &end, from, places, quads, own->total + lane, pixels, room,
                                      exact, staged + l->room, 1);
            }
        }
    }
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
                UNROLLED for (int r = 0; r < PIXELS; r++) {
                    const isize place = (first + r) * channels;
                    sort_strip(sums[r]);
                    if (first + r < pixels) simd_finish(&end, sums[r], place, room - place, 2, 0);
                }
            }
        }
    }
}

/* A matrix times one vector of `channels`. The steps are in order, and PIXELS divides their number:
 * that many are summed apart, so as not to wait for each other. */
KERNEL void simd_dense(const simd_layer *l, const uint8_t *x, const void *weights,
                       const void *scales, uint8_t *out, void *scratch)
{
    const isize steps = l->steps;
    const int width = 2;
    uint8_t *const staged = scratch;
    simd_stage(l, x, 0, 1, staged, 0);
    for (isize column = 0; column < l->outputs; column += STRIP) {
        const isize panel = column / PANEL, lane = column % PANEL;
        const uint8_t *next = (const uint8_t *)weights + 4 * (panel * steps * PANEL + lane);
        const int32_t *total = ((const simd_scales *)scales)[panel].total + lane;
        words sums[PIXELS][2];
        EACH_PIXEL(sums[r][v] = (r ? 0u : FLIP) * load_words(total + v * INTS))
        ROLLED for (isize step = 0; step < steps; step += PIXELS, next += PIXELS * 4 * PANEL) {
            EACH_PIXEL(sums[r][v] = add_quads(sums[r][v], repeated_word(staged + 4 * (step + r)),
                                              load_words(next + 4 * (r * PANEL + v * INTS))))
        }
        EACH_PIXEL(if (r) sums[0][v] += sums[r][v])
        const simd_ending end = simd_ending_at(l, scales, column, NULL, out);
        simd_finish(&end, sums[0], column, l->outputs - column, 2, 0);
    }
}
