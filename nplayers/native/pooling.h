/* Maximum and average pooling of channels-last images. A vector holds neighboring channels. */

#include "window.h"

/* The taps of one window that meet real inputs: `count` of them, from the input `first` on. */
typedef struct { isize first, count; } reach;

/* Whether the windows are the usual ones, 2x2 and all inside the image. They get code of
 * their own. */
INLINE int in_pairs(const window *w)
{
    return w->y.taps == 2 && w->x.taps == 2 && !w->y.start && !w->x.start
           && span(&w->y, w->y.count) <= w->y.size && span(&w->x, w->x.count) <= w->x.size;
}

INLINE reach reach_of(const axis *a, isize output, const int pairs)
{
    isize first = a->start + output * a->stride, count = a->taps;
    if (pairs) return (reach){first, 2};
    if (first < 0) {
        isize skipped = parts_of(-first, a->dilation);
        first += skipped * a->dilation, count -= skipped;
    }
    if (first + (count - 1) * a->dilation >= a->size)
        count = parts_of(a->size - first, a->dilation);
    return (reach){first, count};
}

/* Runs the statement for each tap of a window, with its place in `i`. */
#define EACH_TAP(statement)                                                                     \
    if (pairs) {                                                                                \
        UNROLLED for (int t = 0; t < 4; t++) {                                                  \
            const isize i = start + t / 2 * below + t % 2 * beside;                             \
            statement                                                                           \
        }                                                                                       \
    } else {                                                                                    \
        for (isize ty = 0; ty < down.count; ty++)                                               \
            ROLLED for (isize tx = 0; tx < across.count; tx++) {                                \
                const isize i = start + ty * below + tx * beside;                               \
                statement                                                                       \
            }                                                                                   \
    }

/* Ask for the float that the next row of windows will read in place of this one. A window's taps
 * hide from the processor that the image is read in order. */
INLINE void fetch_below(const float *at, const axis *y, isize row)
{
    const uintptr_t below = (uintptr_t)at + 4 * (uintptr_t)(y->stride * row);
    if (LANES >= 8) __builtin_prefetch((const void *)below);
}

/* Pool one image. With `factors`, one for each output pixel, the sums times those; else maxima.
 * A ragged vector runs over into the next pixel, which is written later. */
INLINE void pool_image(const window *w, const float *x, const float *factors, float *out,
                       const int averages, const int pairs)
{
    const axis ay = w->y, ax = w->x;
    const isize c = w->channels, row = ax.size * c, size = ay.size * row;
    const isize below = ay.dilation * row, beside = ax.dilation * c;
    const float *end = out + ay.count * ax.count * c;
    for (isize oy = 0; oy < ay.count; oy++) {
        const reach down = reach_of(&ay, oy, pairs);
        for (isize ox = 0; ox < ax.count; ox++, out += c) {
            const reach across = reach_of(&ax, ox, pairs);
            const floats factor = splat(averages ? factors[oy * ax.count + ox] : 1);
            for (isize j = 0; j < c; j += LANES) {
                const isize start = down.first * row + across.first * c + j;
                floats value = splat(averages ? 0 : -INFINITY);
                EACH_TAP({
                    const floats input = load_some(x + i, size - i);
                    if (pairs) fetch_below(x + i, &ay, row);
                    value = averages ? value + input : larger(value, input);
                })
                store_some(out + j, averages ? value * factor : value, end - out - j);
            }
        }
    }
}

KERNEL void max_pool_image(const window *w, const float *x, float *out)
{
    if (in_pairs(w)) pool_image(w, x, NULL, out, 0, 1);
    else pool_image(w, x, NULL, out, 0, 0);
}

KERNEL void average_pool_image(const window *w, const float *x, const float *factors, float *out)
{
    if (in_pairs(w)) pool_image(w, x, factors, out, 1, 1);
    else pool_image(w, x, factors, out, 1, 0);
}
