/* Depthwise convolution of a batch, and its gradient for the weights. */

#include "../depthwise.h"
#include "../pooling.h"
#include "filters.h"

/* The taps whose sums are held in registers at a time. */
#define TAPS 9

static isize depthwise_floats(const window *w)
{
    return w->y.taps * w->x.taps * round_up(w->channels, PANEL);
}

/* The usual filters run in strips: this many outputs of a row share their inputs, read in place. */
#define STRIP 8

/* Runs the statement with `taps` and `stride` as constants, if they are the usual ones. Filters
 * of 1 and 2 taps are the phases of a strided one's transpose. */
#define USUAL(k, s, ...)                              \
    if (w->x.taps == k && w->x.stride == s) {         \
        const int taps UNUSED = k, stride UNUSED = s; \
        __VA_ARGS__;                                  \
    }
#define IF_USUAL(...)                                                           \
    USUAL(1, 1, __VA_ARGS__) USUAL(2, 1, __VA_ARGS__) USUAL(3, 1, __VA_ARGS__)  \
    USUAL(5, 1, __VA_ARGS__) USUAL(3, 2, __VA_ARGS__) USUAL(5, 2, __VA_ARGS__)

static int in_strips(const window *w)
{
    IF_USUAL(return w->x.dilation == 1 && w->channels >= LANES)
    return 0;
}

/* Pack the filters; or, given `shards`, sum those and unpack them. In strips, a ragged last vector
 * overlaps the one before it. */
static void move_taps(const window *w, const filters *f, float *packed, isize shards)
{
    const isize pitch = round_up(w->channels, PANEL);
    for (isize tap = 0; tap < w->y.taps * w->x.taps; tap++, packed += pitch) {
        for (isize c = 0; c < w->channels; c += LANES) {
            const isize first = in_strips(w) ? least(c, w->channels - LANES) : c;
            float *place = f->data + tap / w->x.taps * f->row + tap % w->x.taps * f->column
                           + first * f->group;
            isize count = w->channels - first;
            if (shards)
                scatter(place, f->group, count,
                        sum_shards(packed + c, shards, depthwise_floats(w)));
            else store(packed + c, gather(place, f->group, count));
        }
    }
}

static isize count_strips(const window *w)
{
    return w->images * w->y.count * parts_of(w->x.count, STRIP);
}

static isize strips_at_once(const window *w) { return parts_of(STREAM, STRIP * w->channels); }

/* Convolve a strip with the packed `weights`; or if it `learns`, add its gradient to them. */
INLINE void run_strip(const convolution *c, isize n, isize y, isize x, float *weights,
                      const int learns, const int taps, const int stride)
{
    const window *w = c->w;
    const isize channels = w->channels, pitch = round_up(channels, PANEL), step = w->steps.columns;
    const isize count = least(STRIP, w->x.count - x), left = w->x.start + x * stride;
    const isize row = w->x.size * channels, below = w->y.dilation * row;
    const reach down = reach_of(&w->y, y, 0);
    const isize skipped = (down.first - w->y.start - y * w->y.stride) / w->y.dilation;
    const isize corner = (n * w->y.size + down.first) * row + left * channels;
    const isize place = n * w->steps.images + y * w->steps.rows + x * step;
    const float *images = c->x, *bias = c->last.bias;
    float *outputs = (learns ? (float *)c->g : c->out) + place;
    unsigned real = 0; /* A bit for each column that is no padding, and that an output reads. */
    for (isize j = most(-left, 0); j < least(w->x.size - left, (count - 1) * stride + taps); j++)
        real |= 1u << j;
    /* The rows that the next row of outputs will be the first to touch. */
    uintptr_t next_in = (uintptr_t)images + 4 * (uintptr_t)(corner + down.count * below);
    uintptr_t next_out = (uintptr_t)outputs + 4 * (uintptr_t)w->steps.rows;

    for (isize v = 0; v < channels; v += LANES) {
        const isize first = least(v, channels - LANES);
        UNROLLED for (int i = 0; i < STRIP * LANES / PANEL; i++, next_out += 64) {
            __builtin_prefetch((const void *)next_out);
            UNROLLED for (int s = 0; s < stride; s++, next_in += 64) {
                __builtin_prefetch((const void *)next_in);
                if (stride > 1) __builtin_prefetch((const void *)(next_in + 4 * (uintptr_t)row));
            }
        }
        floats strip[STRIP], filter[5];
        UNROLLED for (int i = 0; i < STRIP; i++) {
            if (learns) strip[i] = i < count ? load(outputs + i * step + first) : splat(0);
            else strip[i] = bias ? load(bias + first) : splat(0);
        }
        ROLLED for (isize ty = 0; ty < down.count; ty++) {
            float *own = weights + (skipped + ty) * taps * pitch + v;
            isize at = corner + ty * below + first;
            UNROLLED for (int t = 0; t < taps; t++) filter[t] = load(own + t * pitch);
            UNROLLED for (int j = 0; j < (STRIP - 1) * stride + taps; j++, at += channels) {
                __asm__("" : "+r"(at)); /* As in `add_products`. */
                if (__builtin_expect(!(real >> j & 1), 0)) continue;
                const floats input = load(images + at);
                UNROLLED for (int t = 0; t < taps; t++) {
                    if (j < t || (j - t) % stride || (j - t) / stride >= STRIP) continue;
                    if (learns) filter[t] += input * strip[(j - t) / stride];
                    else strip[(j - t) / stride] += input * filter[t];
                }
            }
            UNROLLED for (int t = 0; t < taps; t++)
                if (learns) store(own + t * pitch, filter[t]);
        }
        UNROLLED for (int i = 0; i < STRIP; i++)
            if (!learns && i < count) store(outputs + i * step + first, strip[i]);
    }
}

INLINE void run_strips(const convolution *c, isize first, isize end, float *weights,
                       const int learns)
{
    const window *w = c->w;
    const isize across = parts_of(w->x.count, STRIP);
    isize n = first / across / w->y.count, y = first / across % w->y.count, x = first % across;
    for (; first < end; first++) {
        IF_USUAL(run_strip(c, n, y, x * STRIP, weights, learns, taps, stride))
        if (++x < across) continue;
        x = 0;
        if (++y == w->y.count) y = 0, n++;
    }
}

static void strips_task(const void *job, isize index, float *scratch UNUSED)
{
    const convolution *c = job;
    const isize each = strips_at_once(c->w);
    run_strips(c, index * each, least((index + 1) * each, count_strips(c->w)), c->packed, 0);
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
    if (in_strips(w)) share(call, strips_task, &c, parts_of(count_strips(w), strips_at_once(w)));
    else share(call, depthwise_task, &c, count_patches(w));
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

/* The sums start again every 64 strips, since one long chain would cost float its digits. */
static void strips_gradient_task(const void *job, isize shard, float *scratch)
{
    const convolution *c = job;
    const isize size = depthwise_floats(c->w), strips = count_strips(c->w);
    const isize end = strips * (shard + 1) / c->shards;
    float *sums = c->sums + shard * size;
    clear_floats(sums, size);
    for (isize first = strips * shard / c->shards; first < end; first += 64) {
        clear_floats(scratch, size);
        run_strips(c, first, least(first + 64, end), scratch, 1);
        INDEPENDENT for (isize i = 0; i < size; i++) sums[i] += scratch[i];
    }
}

EXPORT void depthwise_gradient(resources *call, const window *w, const float *x, const float *g,
                               const filters *gradient)
{
    convolution c = {.w = w, .x = x, .g = g};
    c.shards = count_shards(count_patches(w), depthwise_floats(w), 16);
    c.sums = reserve(call, c.shards * depthwise_floats(w));
    if (!reserved(call, most(w->scratch, depthwise_floats(w)))) return;
    share(call, in_strips(w) ? strips_gradient_task : depthwise_gradient_task, &c, c.shards);
    move_taps(w, gradient, c.sums, c.shards);
}
