/* Depthwise convolution of a batch, and its gradient for the weights. */

#include "../depthwise.h"
#include "filters.h"

/* The taps whose sums are held in registers at a time. */
#define TAPS 9

static isize depthwise_floats(const window *w)
{
    return w->y.taps * w->x.taps * round_up(w->channels, PANEL);
}

/* Pack the filters; or, given `shards`, sum those and unpack them. */
static void move_taps(const window *w, const filters *f, float *packed, isize shards)
{
    const isize pitch = round_up(w->channels, PANEL);
    for (isize tap = 0; tap < w->y.taps * w->x.taps; tap++, packed += pitch) {
        for (isize c = 0; c < w->channels; c += LANES) {
            float *place = f->data + tap / w->x.taps * f->row + tap % w->x.taps * f->column
                           + c * f->group;
            isize count = w->channels - c;
            if (shards)
                scatter(place, f->group, count,
                        sum_shards(packed + c, shards, depthwise_floats(w)));
            else store(packed + c, gather(place, f->group, count));
        }
    }
}

static void depthwise_task(const void *job, isize index, float *scratch)
{
    const convolution *c = job;
    depthwise_patch(c->w, index, c->x, c->packed, &c->last, c->out, scratch);
}

EXPORT void depthwise(resources *call, const window *w, const float *x, const filters *weights,
                      const float *bias, float *out)
{
    convolution c = {.w = w, .x = x, .out = out, .packed = reserve(call, depthwise_floats(w))};
    float *padded = reserve(call, w->outputs + PANEL);
    if (!reserved(call, w->scratch)) return;
    c.last.bias = padded_bias(padded, bias, w->outputs);
    move_taps(w, weights, c.packed, 0);
    share(call, depthwise_task, &c, count_patches(w));
}

/* Add one patch's share to the sums of `count` taps, whose first inputs are `a`. */
static void sum_taps(const window *w, const loop *pixels, const float *const *a, isize count,
                     const float *g, isize available, float *totals)
{
    const isize pitch = round_up(w->channels, PANEL);
    const loop inner = pixels[0];
    const float *tap[TAPS];
    UNROLLED for (int t = 0; t < TAPS; t++) tap[t] = a[t];
    for (isize c = 0; c < w->channels; c += LANES) {
        floats sums[TAPS];
        UNROLLED for (int t = 0; t < TAPS; t++) sums[t] = splat(0);
        for (isize n = 0; n < pixels[2].count; n++) {
            for (isize y = 0; y < pixels[1].count; y++) {
                isize i = c + n * pixels[2].a + y * pixels[1].a;
                isize j = c + n * pixels[2].b + y * pixels[1].b;
                ROLLED for (isize x = inner.count; x; x--, i += inner.a, j += inner.b) {
                    floats share = load_some(g + j, available - j);
                    __asm__("" : "+r"(i)); /* As in `multiply_tiles`. */
                    UNROLLED for (int t = 0; t < TAPS; t++) sums[t] += load(tap[t] + i) * share;
                }
            }
        }
        UNROLLED for (int t = 0; t < TAPS; t++)
            if (t < count) store(totals + t * pitch + c, load(totals + t * pitch + c) + sums[t]);
    }
}

static void depthwise_gradient_task(const void *job, isize shard, float *scratch)
{
    const convolution *c = job;
    const window *w = c->w;
    const isize patches = count_patches(w), taps = w->y.taps * w->x.taps;
    float *sums = c->sums + shard * depthwise_floats(w);
    clear_floats(sums, depthwise_floats(w));
    for (isize i = patches * shard / c->shards; i < patches * (shard + 1) / c->shards; i++) {
        const patch p = patch_at(w, i);
        const inputs in = patch_inputs(w, &p, c->x, depthwise_slack(w), scratch);
        const isize place = patch_place(w, &p);
        loop pixels[3];
        over_pixels(pixels, w, &p, &in, w->steps);
        for (isize first = 0; first < taps; first += TAPS) {
            const float *a[TAPS];
            for (isize t = 0; t < TAPS; t++) {
                isize tap = least(first + t, taps - 1);
                a[t] = in.data + tap / w->x.taps * w->y.dilation * in.row
                       + tap % w->x.taps * w->x.dilation * w->channels;
            }
            sum_taps(w, pixels, a, taps - first, c->g + place, w->images * w->steps.images - place,
                     sums + first * round_up(w->channels, PANEL));
        }
    }
}

EXPORT void depthwise_gradient(resources *call, const window *w, const float *x, const float *g,
                               const filters *gradient)
{
    convolution c = {.w = w, .x = x, .g = g};
    c.shards = count_shards(count_patches(w), depthwise_floats(w), 16);
    c.sums = reserve(call, c.shards * depthwise_floats(w));
    if (!reserved(call, w->scratch)) return;
    share(call, depthwise_gradient_task, &c, c.shards);
    move_taps(w, gradient, c.sums, c.shards);
}
