/* How an int8 layer on vectors reads its channels-last input.
 *
 * A few rows of the input at a time are staged in scratch memory, with their border. A table of
 * `places` then says where each step of a window lies from its corner, whatever its shape. */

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
    isize span;  /* The pixels that a depthwise kernel takes as one, or Winograd's tiles. */
    isize room;  /* The bytes of scratch for the staged rows. What else is needed comes after. */
    uint8_t zero, low, high;
} simd_layer;

/* For a panel of outputs. `total` is the sum of each one's weights. */
typedef struct {
    int32_t multiplier[PANEL], offset[PANEL], addend_multiplier[PANEL], total[PANEL];
} simd_scales;

/* One strip, as int16 or else as bytes less FLIP. */
INLINE void simd_put(uint8_t *to, isize i, octets value, const int wide)
{
    if (wide) store_words(to + 2 * i, (words)as_shorts(value));
    else store_octets(to + i, value ^ (uint8_t)FLIP, STRIP);
}

/* The inputs of `rows` rows of the output, from `first` on. It writes up to a strip too many. */
INLINE void simd_stage(const simd_layer *l, const uint8_t *x, isize first, isize rows,
                       uint8_t *staged, const int wide)
{
    const isize c = l->channels, pitch = l->width * c, row = l->x.size * c, size = l->y.size * row;
    const isize before = least(-l->x.start * c, pitch), real = least(row, pitch - before);
    const isize top = l->y.start + first * l->y.stride, bottom = top + span(&l->y, rows);
    const octets border = l->zero + (octets){0};
    const isize down = l->y.taps == 1 ? l->y.stride : 1; /* Rows between those are not read. */
    for (isize y = top, start = 0; y < bottom; y += down, start += down * pitch << wide) {
        uint8_t *const to = staged + start;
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
        if (++at->column == at->count)
            at->column = 0, at->place += at->down - at->count * at->across;
    }
}
