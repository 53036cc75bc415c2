/* 3x3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016).
 *
 * A tile of m x m outputs is Y = At [(G k Gt) . (Bt X B)] A, which takes (m + 2)^2 multiplications
 * for each pair of channels instead of 9 m^2. Each of those (m + 2)^2 planes is one matrix product
 * over a block of tiles. m is 4; or 3 or 5 where such tiles fit the image better; or 2 where the
 * larger weights would cost more than they save.
 *
 * The weights G k Gt are packed as (planes, panels, channels, PANEL), with a PANEL between planes
 * so that those start in different sets of the cache. There are at least PANEL
 * channels and outputs, so a ragged last vector can overlap the one before it. */

#include "ragged.h"
#include "window.h"

/* For m = 4 the points are 0, +-NEAR, +-FAR and infinity. These are exact in float, and lose
 * several times fewer digits than the usual +-1 and +-2. For m = 3 infinity is left out. */
#define NEAR_POINT 0.625f
#define FAR_POINT 1.5f
#define NEAR_2 (NEAR_POINT * NEAR_POINT)
#define FAR_2 (FAR_POINT * FAR_POINT)

/* For m = 5 they are 0 and three pairs. Of all eighths these lose the fewest digits: about twice
 * the error of m = 4, or that of its usual points. */
#define PAIR_POINT(k) ((k) % 3 == 0 ? 0.625f : (k) % 3 == 1 ? 1.125f : 3.0f)
#define PAIR_2(k) (PAIR_POINT(k) * PAIR_POINT(k))
#define EACH_PAIR(k) UNROLLED for (int k = 0; k < 3; k++)

/* The most inputs along a tile's side. */
#define LONGEST_TILE 7

/* With the other two pairs' squares s and t: d[4] - (s + t) d[2] + s t d[0]. */
INLINE floats without_pair(const int k, const floats *d)
{
    return d[4] - (PAIR_2(k + 1) + PAIR_2(k + 2)) * d[2] + PAIR_2(k + 1) * PAIR_2(k + 2) * d[0];
}

/* Bt d: from m + 2 inputs to as many planes. */
INLINE void from_inputs(const int m, const floats *d, floats *v)
{
    if (m == 5) {
        v[0] = without_pair(2, d + 2) - PAIR_2(2) * without_pair(2, d);
        EACH_PAIR(k) {
            const floats even = without_pair(k, d + 2), odd = without_pair(k, d + 1);
            v[2 * k + 1] = even + PAIR_POINT(k) * odd, v[2 * k + 2] = even - PAIR_POINT(k) * odd;
        }
        return;
    }
    if (m == 2) {
        v[0] = d[0] - d[2], v[1] = d[1] + d[2], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
        return;
    }
    floats near_even = d[4] - FAR_2 * d[2], near_odd = d[3] - FAR_2 * d[1];
    floats far_even = d[4] - NEAR_2 * d[2], far_odd = d[3] - NEAR_2 * d[1];
    v[0] = far_even - FAR_2 * (d[2] - NEAR_2 * d[0]);
    v[1] = near_even + NEAR_POINT * near_odd, v[2] = near_even - NEAR_POINT * near_odd;
    v[3] = far_even + FAR_POINT * far_odd, v[4] = far_even - FAR_POINT * far_odd;
    if (m == 4) v[5] = d[5] - NEAR_2 * d[3] - FAR_2 * far_odd;
}

/* At v: from m + 2 planes to m outputs. */
INLINE void to_outputs(const int m, const floats *v, floats *y)
{
    if (m == 5) {
        y[0] = v[0], y[1] = y[2] = y[3] = y[4] = splat(-0.0f); /* Adding that costs nothing. */
        EACH_PAIR(k) {
            const floats even = v[2 * k + 1] + v[2 * k + 2], odd = v[2 * k + 1] - v[2 * k + 2];
            y[0] += even, y[2] += PAIR_2(k) * even, y[4] += PAIR_2(k) * PAIR_2(k) * even;
            y[1] += PAIR_POINT(k) * odd, y[3] += PAIR_2(k) * PAIR_POINT(k) * odd;
        }
        return;
    }
    if (m == 2) {
        y[0] = v[0] + v[1] + v[2], y[1] = v[1] - v[2] + v[3];
        return;
    }
    floats near_even = v[1] + v[2], near_odd = NEAR_POINT * (v[1] - v[2]);
    floats far_even = v[3] + v[4], far_odd = FAR_POINT * (v[3] - v[4]);
    y[0] = v[0] + near_even + far_even;
    y[1] = near_odd + far_odd;
    y[2] = NEAR_2 * near_even + FAR_2 * far_even;
    if (m == 4) y[3] = v[5] + NEAR_2 * near_odd + FAR_2 * far_odd;
}

/* A y, the transpose of `to_outputs` from m = 3 on, which the weights' gradient needs. */
INLINE void from_outputs(const int m, const floats *y, floats *v)
{
    if (m == 5) {
        v[0] = y[0];
        EACH_PAIR(k) {
            const floats even = y[0] + PAIR_2(k) * (y[2] + PAIR_2(k) * y[4]);
            const floats odd = y[1] + PAIR_2(k) * y[3];
            v[2 * k + 1] = even + PAIR_POINT(k) * odd, v[2 * k + 2] = even - PAIR_POINT(k) * odd;
        }
        return;
    }
    const floats last = m == 4 ? y[3] : splat(0);
    floats near_even = y[0] + NEAR_2 * y[2], near_odd = y[1] + NEAR_2 * last;
    floats far_even = y[0] + FAR_2 * y[2], far_odd = y[1] + FAR_2 * last;
    v[0] = y[0], v[5] = last;
    v[1] = near_even + NEAR_POINT * near_odd, v[2] = near_even - NEAR_POINT * near_odd;
    v[3] = far_even + FAR_POINT * far_odd, v[4] = far_even - FAR_POINT * far_odd;
}

/* Transformed tiles, as (planes, tiles, channels). Neither step is a large power of two, at which
 * all of a tile would fall into one set of the cache. */
typedef struct { float *data; isize pitch, plane; } planes;

INLINE planes planes_at(float *data, isize tiles, isize channels)
{
    isize pitch = round_up(channels, LANES);
    if (pitch % 128 == 0) pitch += PANEL;
    return (planes){data, pitch, round_up(tiles * pitch, 2 * PANEL) + PANEL};
}

/* Images that are cut into tiles, the first of which starts at (top, left). */
typedef struct { const float *data; isize height, width, channels, top, left; } images;

/* For m = 4, the point at infinity serves only a tile's fourth row or column. Where an image ends
 * before that, the tile is left out of those planes, which spares a sixth of the work on 7x7 images.
 * So a tile has one number in the FINITE planes, and others in those of the rest of these kinds. */
enum { FINITE, LAST_COLUMN, LAST_ROW, KINDS = 4 };

INLINE int kind_at(const int m, isize row, isize column)
{
    return m == 4 ? (row == 5) * LAST_ROW + (column == 5) * LAST_COLUMN : FINITE;
}

/* How many of the batch's first tiles are in the planes of a kind. */
INLINE isize tiles_before(const window *w, const int m, int kind, isize tile)
{
    if (kind == FINITE) return tile;
    const isize across = parts_of(w->x.count, m), down = parts_of(w->y.count, m);
    const isize wide = kind & LAST_COLUMN ? w->x.count / m : across;
    const isize high = kind & LAST_ROW ? w->y.count / m : down, y = tile / across % down;
    return (tile / across / down * high + least(y, high)) * wide
           + (y < high ? least(tile % across, wide) : 0);
}

/* The tiles of a block that each kind of plane holds. */
typedef struct { isize of_kind[KINDS]; } tile_counts;

INLINE tile_counts counts_between(const window *w, const int m, isize first, isize end)
{
    tile_counts counts = {{end - first}};
    for (int kind = 1; m == 4 && kind < KINDS; kind++)
        counts.of_kind[kind] = tiles_before(w, m, kind, end) - tiles_before(w, m, kind, first);
    return counts;
}

INLINE isize tiles_of_plane(const tile_counts *counts, const int m, int plane)
{
    return counts->of_kind[kind_at(m, plane / 6, plane % 6)];
}

/* Neighboring tiles in one row of tiles. */
typedef struct { isize image, y, x, count; } tile_row;

INLINE tile_row run_at(const window *w, const int m, isize tile, isize end)
{
    isize across = parts_of(w->x.count, m), down = parts_of(w->y.count, m), x = tile % across;
    return (tile_row){tile / across / down, tile / across % down * m, x * m,
                      least(across - x, end - tile)};
}

/* Transform tiles of `side` pixels: m + 2 for inputs, and m for outputs. Down the image this is
 * one pass along whole rows, which neighboring tiles share, and which pads them as it goes. */
INLINE void transform_tiles(const window *w, const images *in, isize first, isize end,
                            const planes *to, float *rows, const int m, const int side)
{
    const isize c = in->channels, plane = to->plane, pitch = to->pitch;
    const isize longest = least(parts_of(w->x.count, m), end - first) * m + 2;
    const isize row = round_up(longest * c + LANES, 2 * PANEL) + PANEL;
    float *zeros = rows + (m + 2) * row, *targets[KINDS] = {to->data, to->data, to->data, to->data};
    clear_floats(zeros, row);
    while (first < end) {
        const tile_row run = run_at(w, m, first, end);
        const isize left = in->left + run.x, width = run.count * m + side - m;
        const isize before = least(most(-left, 0), width) * c;
        const isize real = most(least(left + width, in->width) - most(left, 0), 0) * c;
        const float *source[LONGEST_TILE];
        floats d[LONGEST_TILE], v[LONGEST_TILE];
        UNROLLED for (int i = 0; i < side; i++) {
            isize y = in->top + run.y + i;
            source[i] = y < 0 || y >= in->height || !real
                ? zeros : in->data + ((run.image * in->height + y) * in->width + most(left, 0)) * c;
        }
        for (isize j = 0; j < before; j += LANES)
            UNROLLED for (int i = 0; i < m + 2; i++) store(rows + i * row + j, splat(0));
        for (isize next = 0; next < real; next += LANES) {
            isize j = least(next, real - LANES);
            UNROLLED for (int i = 0; i < side; i++) d[i] = load(source[i] + j);
            if (side == m) from_outputs(m, d, v);
            else from_inputs(m, d, v);
            UNROLLED for (int i = 0; i < m + 2; i++) store(rows + i * row + before + j, v[i]);
        }
        for (isize j = before + real; j < width * c + (c % LANES ? LANES : 0); j += LANES)
            UNROLLED for (int i = 0; i < m + 2; i++) store(rows + i * row + j, splat(0));

        const int is_high = m != 4 || run.y + m <= w->y.count;
        for (int i = 0; i < m + 1 + is_high; i++) {
            for (isize t = 0; t < run.count; t++) {
                const float *from = rows + i * row + t * m * c;
                float *tile = targets[kind_at(m, i, 0)] + i * (m + 2) * plane + t * pitch;
                /* That of a narrow tile is written over by the next run. */
                float *last = targets[kind_at(m, i, m + 1)] + i * (m + 2) * plane + t * pitch;
                for (isize j = 0; j < c; j += LANES) {
                    UNROLLED for (int k = 0; k < side; k++) d[k] = load(from + k * c + j);
                    if (side == m) from_outputs(m, d, v);
                    else from_inputs(m, d, v);
                    UNROLLED for (int k = 0; k < m + 2; k++)
                        store((k <= m ? tile : last) + k * plane + j, v[k]);
                }
            }
        }
        const isize wide = least(run.count, (w->x.count - run.x) / m);
        UNROLLED for (int kind = 0; kind < KINDS; kind++)
            if (is_high || !(kind & LAST_ROW))
                targets[kind] += (kind & LAST_COLUMN ? wide : run.count) * pitch;
        first += run.count;
    }
}

/* From the planes of products to the output. */
INLINE void restore_tiles(const window *w, const planes *from, isize first, isize end,
                          const epilogue *after, float *out, const int m)
{
    const isize outputs = w->outputs, plane = from->plane;
    const isize down = w->steps.rows, across = w->steps.columns;
    const epilogue last = *after;
    const float *tiles[KINDS] = {from->data, from->data, from->data, from->data};
    while (first < end) {
        const tile_row run = run_at(w, m, first, end);
        const isize high = least(m, w->y.count - run.y);
        for (isize x = run.x; x < run.x + run.count * m; x += m) {
            const isize wide = least(m, w->x.count - x);
            const isize corner = run.image * w->steps.images + run.y * down + x * across;
            for (isize next = 0; next < outputs; next += LANES) {
                const isize j = least(next, outputs - LANES);
                floats half[LONGEST_TILE - 2][LONGEST_TILE], v[LONGEST_TILE], y[LONGEST_TILE - 2];
                /* From a plane that lacks this tile, any numbers do: their outputs are dropped. */
                UNROLLED for (int k = 0; k < m + 2; k++) {
                    UNROLLED for (int i = 0; i < m + 2; i++)
                        v[i] = load(tiles[kind_at(m, i, k)] + j + (i * (m + 2) + k) * plane);
                    to_outputs(m, v, y);
                    UNROLLED for (int i = 0; i < m; i++) half[i][k] = y[i];
                }
                const floats bias = last.bias ? load(last.bias + j) : splat(0);
                if (high == m && wide == m && !last.addend && last.then.kind != CLIP) {
                    const floats low = splat(last.then.kind == RECTIFY ? 0 : -INFINITY);
                    float *to = out + corner + j;
                    UNROLLED for (int i = 0; i < m; i++, to += down) {
                        to_outputs(m, half[i], y);
                        UNROLLED for (int k = 0; k < m; k++)
                            store(to + k * across, at_least(y[k] + bias, low));
                    }
                    continue;
                }
                ROLLED for (isize i = 0; i < high; i++) {
                    to_outputs(m, half[i], y);
                    UNROLLED for (int k = 0; k < m; k++)
                        if (k < wide)
                            finish(&last, y[k] + bias, out, corner + i * down + k * across + j,
                                   LANES);
                }
            }
            UNROLLED for (int kind = 0; kind < KINDS; kind++)
                if ((high == m || !(kind & LAST_ROW)) && (wide == m || !(kind & LAST_COLUMN)))
                    tiles[kind] += from->pitch;
        }
        first += run.count;
    }
}

INLINE isize packed_plane(const window *w)
{
    return w->channels * round_up(w->outputs, PANEL) + PANEL;
}

INLINE void multiply_plane(const window *w, const int side, int plane, const tile_counts *counts,
                           const planes *in, const float *packed, const planes *out,
                           const upcoming *next)
{
    /* Spare rows cost less than a product whose rows do not come in fours. */
    const isize tiles = least(round_up(tiles_of_plane(counts, side, plane), 4),
                              counts->of_kind[FINITE]);
    product m = {in->data + plane * in->plane, packed + plane * packed_plane(w),
                 out->data + plane * out->plane,
                 {{tiles, in->pitch, out->pitch}, ONCE, ONCE},
                 {{w->channels, 1, PANEL}, ONCE, ONCE},
                 w->outputs, w->channels * PANEL, {NULL, NULL, {KEEP, 0, 0}}, 0};
    multiply_ragged(m, next);
}

INLINE images input_images(const window *w, const float *x)
{
    return (images){x, w->y.size, w->x.size, w->channels, w->y.start, w->x.start};
}

/* One block of tiles. The scratch holds its planes, then their products, then some rows. */
INLINE void winograd_block(const window *w, isize index, const float *x, const float *packed,
                           const epilogue *last, float *out, float *scratch, const int m)
{
    const int count = (m + 2) * (m + 2);
    const isize first = index * w->tiles, end = least(first + w->tiles, count_tiles(w, m));
    const images in = input_images(w, x);
    const planes tiles = planes_at(scratch, w->tiles, w->channels);
    const planes products = planes_at(scratch + count * tiles.plane, w->tiles, w->outputs);
    transform_tiles(w, &in, first, end, &tiles, products.data + count * products.plane, m, m + 2);
    const tile_counts counts = counts_between(w, m, first, end);
    for (int i = 0; i < count; i++)
        multiply_plane(w, m, i, &counts, &tiles, packed, &products, NULL);
    restore_tiles(w, &products, first, end, last, out, m);
}

KERNEL void winograd_2_block(const window *w, isize index, const float *x, const float *packed,
                             const epilogue *last, float *out, float *scratch)
{
    winograd_block(w, index, x, packed, last, out, scratch, 2);
}

KERNEL void winograd_4_block(const window *w, isize index, const float *x, const float *packed,
                             const epilogue *last, float *out, float *scratch)
{
    winograd_block(w, index, x, packed, last, out, scratch, 4);
}
