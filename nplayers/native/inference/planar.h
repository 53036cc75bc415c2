/* Convolution of one channels-first image into few channels, with a stride of 1 and no padding.
 *
 * Few outputs would leave much of a vector empty, so here a vector holds neighboring pixels. A row
 * has at least PANEL of them. The weights are (outputs / 6, channels, y.taps, x.taps, 6), with
 * zeros after the last output. The result is channels-last, as every other kernel's is. */

#include "../copying.h"
#include "../window.h"

/* Six outputs for two vectors of a row, at `left` and `right`, into rows `pitch` apart. */
INLINE void planar_tile(const window *w, const float *x, const float *weights, const float *bias,
                        isize left, isize right, float *out, isize pitch)
{
    const isize row = w->x.size, plane = w->y.size * row, taps = w->x.taps;
    floats sums[6][2];
    UNROLLED for (int o = 0; o < 6; o++) sums[o][0] = sums[o][1] = splat(bias ? bias[o] : 0);
    for (isize c = w->channels; c; c--, x += plane) {
        const float *line = x;
        for (isize i = w->y.taps; i; i--, line += row) {
            ROLLED for (isize j = 0; j < taps; j++, weights += 6) {
                const floats a = load(line + left + j), b = load(line + right + j);
                UNROLLED for (int o = 0; o < 6; o++) {
                    const floats weight = splat(weights[o]);
                    sums[o][0] += weight * a, sums[o][1] += weight * b;
                }
            }
        }
    }
    UNROLLED for (int o = 0; o < 6; o++)
        store(out + o * pitch + left, sums[o][0]), store(out + o * pitch + right, sums[o][1]);
}

/* A patch is whole rows. `scratch` holds one row of each output. */
KERNEL void planar_patch(const window *w, isize index, const float *x, const float *packed,
                         const epilogue *last, float *out, float *scratch)
{
    const patch p = patch_at(w, index);
    const isize count = w->x.count, end = count - LANES, size = count * w->outputs;
    const isize window_floats = w->channels * w->y.taps * w->x.taps;
    for (isize y = p.first.rows; y < p.first.rows + p.size.rows; y++) {
        for (isize o = 0; o < w->outputs; o += 6)
            for (isize at = 0; at < count; at += 2 * LANES) /* The last vectors overlap. */
                planar_tile(w, x + (w->y.start + y) * w->x.size, packed + o * window_floats,
                            last->bias ? last->bias + o : NULL, least(at, end),
                            least(at + LANES, end), scratch + o * count, count);
        const isize first = y * w->steps.rows;
        copy_matrix((copy_axis){w->outputs, count, 1}, (copy_axis){count, 1, w->outputs}, scratch,
                    out + first);
        if (last->addend || last->then.kind != KEEP)
            for (isize i = 0; i < size; i += LANES)
                finish(last, load_some(out + first + i, size - i), out, first + i, size - i);
    }
}
