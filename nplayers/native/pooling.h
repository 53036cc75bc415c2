/* Maximum and average pooling of channels-last images. A vector holds neighbouring channels. */

#include "window.h"

/* The taps of one window that meet real inputs: `count` of them, from the input `first` on. */
typedef struct { isize first, count; } reach;

INLINE reach reach_of(const axis *a, isize output)
{
    isize first = a->start + output * a->stride, count = a->taps;
    if (first < 0) {
        isize skipped = parts_of(-first, a->dilation);
        first += skipped * a->dilation, count -= skipped;
    }
    if (first + (count - 1) * a->dilation >= a->size) count = parts_of(a->size - first, a->dilation);
    return (reach){first, count};
}

/* Pool one image. With `factors`, one for each output pixel, the sums times those; else maxima. */
INLINE void pool_image(const window *w, const float *x, const float *factors, float *out,
                       const int averages)
{
    const axis ay = w->y, ax = w->x;
    const isize c = w->channels, row = ax.size * c, size = ay.size * row;
    for (isize oy = 0; oy < ay.count; oy++) {
        const reach down = reach_of(&ay, oy);
        for (isize ox = 0; ox < ax.count; ox++, out += c) {
            const reach across = reach_of(&ax, ox);
            for (isize j = 0; j < c; j += LANES) {
                floats value = splat(averages ? 0 : -INFINITY);
                isize start = down.first * row + across.first * c + j;
                for (isize ty = 0; ty < down.count; ty++, start += ay.dilation * row) {
                    isize i = start;
                    ROLLED for (isize tx = 0; tx < across.count; tx++, i += ax.dilation * c) {
                        floats input = load_some(x + i, size - i);
                        value = averages ? value + input : larger(value, input);
                    }
                }
                store_some(out + j, averages ? value * factors[oy * ax.count + ox] : value, c - j);
            }
        }
    }
}

KERNEL void max_pool_image(const window *w, const float *x, float *out)
{
    pool_image(w, x, NULL, out, 0);
}

KERNEL void average_pool_image(const window *w, const float *x, const float *factors, float *out)
{
    pool_image(w, x, factors, out, 1);
}
