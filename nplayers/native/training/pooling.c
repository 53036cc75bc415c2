/* Pooling of a batch, and its gradients. */

#include "../pooling.h"
#include "team.h"

typedef struct {
    const window *w;
    const float *x, *g, *factors;
    float *out;
} pooling;

static isize input_floats(const window *w) { return w->y.size * w->x.size * w->channels; }

/* The images of one task. */
static isize pooled_at_once(const window *w) { return parts_of(STREAM, input_floats(w)); }

static void pool_task(const void *job, isize index, float *scratch UNUSED)
{
    const pooling *p = job;
    const window *w = p->w;
    const isize last = least((index + 1) * pooled_at_once(w), w->images);
    for (isize n = index * pooled_at_once(w); n < last; n++) {
        const float *x = p->x + n * input_floats(w);
        if (p->factors) average_pool_image(w, x, p->factors, p->out + n * w->steps.images);
        else max_pool_image(w, x, p->out + n * w->steps.images);
    }
}

/* The maxima; or, with a factor for each output pixel, the sums times those. */
EXPORT void pool(resources *call, const window *w, const float *x, const float *factors, float *out)
{
    pooling p = {w, x, NULL, factors, out};
    if (reserved(call, 0)) share(call, pool_task, &p, parts_of(w->images, pooled_at_once(w)));
}

/* Hand each output's gradient to its window: to all of it times a factor, or else to its first
 * largest value (as in PyTorch, its last NaN if it has one). `out` is added to if `overlaps`. */
INLINE void spread_image(const window *w, const float *x, const float *g, const float *factors,
                         float *out, const int averages, const int overlaps, const int pairs)
{
    const axis ay = w->y, ax = w->x;
    const isize c = w->channels, row = ax.size * c, size = ay.size * row;
    const isize below = ay.dilation * row, beside = ax.dilation * c;
    const float *end = g + w->steps.images;
    for (isize oy = 0; oy < ay.count; oy++) {
        const reach down = reach_of(&ay, oy, pairs);
        for (isize ox = 0; ox < ax.count; ox++, g += c) {
            const reach across = reach_of(&ax, ox, pairs);
            /* A pair's ragged vectors run over into the pairs after it, if it has enough
             * of them. */
            const int overruns = pairs && c < LANES && (ax.count - 1 - ox) * 2 * c >= LANES;
            for (isize j = 0; j < c; j += LANES) {
                const isize start = down.first * row + across.first * c + j;
                floats share = load_some(g + j, end - g - j), best = splat(-INFINITY);
                truths winner = {0}, tap = {0};
                if (averages) {
                    share *= factors[oy * ax.count + ox];
                } else {
                    EACH_TAP({
                        const floats value = load_some(x + i, size - i);
                        if (pairs) fetch_below(x + i, &ay, row);
                        const truths wins = (value > best) | (value != value);
                        best = choose(wins, value, best);
                        winner = (truths)choose(wins, (floats)tap, (floats)winner);
                        tap += 1;
                    })
                }
                EACH_TAP({
                    floats value = averages ? share : (floats)((truths)share & (winner == 0));
                    if (overlaps) value += load_some(out + i, size - i);
                    store_some(out + i, value, overruns ? LANES : c - j);
                    winner -= 1;
                })
            }
        }
    }
}

static int overlapping(const axis *a) { return a->count > 1 && span(a, 1) > a->stride; }

static int covering(const axis *a)
{
    return a->dilation == 1 && a->taps >= a->stride && a->start + span(a, a->count) >= a->size;
}

static void spread_task(const void *job, isize index, float *scratch UNUSED)
{
    const pooling *p = job;
    const window *w = p->w;
    const int overlaps = overlapping(&w->y) || overlapping(&w->x);
    const int pairs = in_pairs(w) && !overlaps && w->x.stride == 2 && w->x.dilation == 1;
    const isize last = least((index + 1) * pooled_at_once(w), w->images);
    for (isize n = index * pooled_at_once(w); n < last; n++) {
        const float *g = p->g + n * w->steps.images;
        float *out = p->out + n * input_floats(w);
        if (overlaps || !covering(&w->y) || !covering(&w->x)) clear_floats(out, input_floats(w));
        if (p->factors && pairs) spread_image(w, NULL, g, p->factors, out, 1, 0, 1);
        else if (p->factors) spread_image(w, NULL, g, p->factors, out, 1, overlaps, 0);
        else if (pairs) spread_image(w, p->x + n * input_floats(w), g, NULL, out, 0, 0, 1);
        else spread_image(w, p->x + n * input_floats(w), g, NULL, out, 0, overlaps, 0);
    }
}

/* The gradient of `pool`. The average's needs no x. */
EXPORT void pool_gradient(resources *call, const window *w, const float *x, const float *g,
                          const float *factors, float *out)
{
    pooling p = {w, x, g, factors, out};
    if (reserved(call, 0)) share(call, spread_task, &p, parts_of(w->images, pooled_at_once(w)));
}
