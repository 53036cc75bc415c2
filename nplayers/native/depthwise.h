/* Convolution of each channel with its own filter. A vector holds neighboring channels.
 *
 * The weights are packed as (y.taps, x.taps, channels rounded up to a PANEL). */

#include "direct.h"

/* A ragged last vector reads past its pixel. */
INLINE isize depthwise_slack(const window *w) { return w->channels % LANES ? LANES : 0; }

KERNEL void depthwise_patch(const window *w, isize index, const float *x, const float *packed,
                            const epilogue *after, float *out, float *scratch)
{
    const patch p = patch_at(w, index);
    const inputs in = patch_inputs(w, &p, x, depthwise_slack(w), scratch);
    const isize channels = w->channels, pitch = round_up(channels, PANEL);
    const isize down = w->y.dilation * in.row, across = w->x.dilation * channels;
    const isize high = w->y.taps, wide = w->x.taps;
    const epilogue last = *after;
    loop pixels[3];
    over_pixels(pixels, w, &p, &in, w->steps);
    cursor at = {0, 0, 0, patch_place(w, &p)};
    for (isize left = p.size.images * p.size.rows * p.size.columns; left > 0; left -= TALLEST) {
        const float *a[TALLEST];
        isize places[TALLEST];
        take_rows(pixels, &at, left, TALLEST, in.data, a, places);
        for (isize c = 0; c < channels; c += LANES) {
            floats sums[TALLEST], bias = last.bias ? load(last.bias + c) : splat(0);
            UNROLLED for (int r = 0; r < TALLEST; r++) sums[r] = bias;
            const float *tap = packed + c;
            for (isize ty = 0; ty < high; ty++) {
                isize i = c + ty * down;
                ROLLED for (isize tx = wide; tx; tx--, i += across, tap += pitch) {
                    floats weight = load(tap);
                    __asm__("" : "+r"(i)); /* As in `multiply_tiles`. */
                    UNROLLED for (int r = 0; r < TALLEST; r++) sums[r] += load(a[r] + i) * weight;
                }
            }
            if (c + LANES <= channels && !last.addend) { /* A repeated pixel is stored twice. */
                if (last.then.kind != KEEP) {
                    UNROLLED for (int r = 0; r < TALLEST; r++)
                        sums[r] = activate(&last.then, sums[r]);
                }
                UNROLLED for (int r = 0; r < TALLEST; r++) store(out + places[r] + c, sums[r]);
                continue;
            }
            floats edge[TALLEST];
            UNROLLED for (int r = 0; r < TALLEST; r++) edge[r] = sums[r];
            ROLLED for (isize r = 0; r < least(left, TALLEST); r++)
                finish(&last, edge[r], out, places[r] + c, channels - c);
        }
    }
}
