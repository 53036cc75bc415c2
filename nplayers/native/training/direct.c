/* Direct convolution of a batch, and its gradient for the weights. */

#include "../direct.h"
#include "filters.h"

/* The panels of g that are packed at a time, for the gradient. */
#define STRIP_PANELS 4

static isize panels_a_group(const window *w) { return parts_of(w->outputs / w->groups, PANEL); }

/* Pack one panel of `filters` into rows `pitch` apart; or, given `shards`, sum those and unpack. */
INLINE void move_panel(const window *w, const filters *f, isize index, float *rows, isize pitch,
                       isize shards)
{
    const isize first = index % panels_a_group(w) * PANEL, count = w->outputs / w->groups - first;
    const isize size = w->groups * packed_group(w), channels = w->channels / w->groups;
    float *panel = f->data + index / panels_a_group(w) * f->group + first * f->output;
    for (isize c = 0; c < channels; c++) {
        for (isize ty = 0; ty < w->y.taps; ty++) {
            for (isize tx = 0; tx < w->x.taps; tx++) {
                float *tap = panel + ty * f->row + tx * f->column + c * f->channel;
                float *row = rows + ((ty * w->x.taps + tx) * channels + c) * pitch;
                for (isize j = 0; j < least(count, PANEL); j += LANES) {
                    float *place = tap + j * f->output;
                    if (shards)
                        scatter(place, f->output, count - j, sum_shards(row + j, shards, size));
                    else store(row + j, gather(place, f->output, count - j));
                }
            }
        }
    }
}

static void pack_panel(const void *job, isize index, float *scratch UNUSED)
{
    const convolution *c = job;
    move_panel(c->w, &c->weights, index, c->packed + index * window_floats(c->w) * PANEL, PANEL, 0);
}

/* Lookaheads that fetch a patch of x and of y while the one before it is multiplied. Both lie about
 * as far into their arrays as the patch lies into the batch. */
static void plan_ahead(const window *w, isize index, const float *x, const float *y, lookahead *two)
{
    const patch p = patch_at(w, index);
    const isize pixels = w->y.count * w->x.count;
    const isize before = p.first.images * pixels + p.first.rows * w->x.count + p.first.columns;
    const isize vectors = window_floats(w) * w->groups * parts_of(w->outputs / w->groups, LANES);
    const isize sizes[] = {w->y.size * w->x.size * w->channels, w->steps.images};
    for (int i = 0; i < 2; i++)
        two[i] = ahead_of((uintptr_t)(i ? y : x) + 4 * (uintptr_t)(before * sizes[i] / pixels),
                          sizes[i], pixels * vectors);
}

static void direct_task(const void *job, isize index, float *scratch)
{
    const convolution *c = job;
    lookahead two[2];
    plan_ahead(c->w, index + 1, c->x, c->out, two);
    convolve_patch(c->w, index, c->x, c->packed, &c->last, c->out, scratch, two);
}

EXPORT void direct(resources *call, const window *w, const float *x, const filters *weights,
                   const float *bias, float *out)
{
    convolution c = {.w = w, .x = x, .weights = *weights, .out = out};
    c.packed = reserve(call, w->groups * packed_group(w));
    float *padded = reserve(call, w->outputs + PANEL);
    if (!reserved(call, w->scratch)) return;
    c.last.bias = padded_bias(padded, bias, w->outputs);
    share(call, pack_panel, &c, w->groups * panels_a_group(w));
    share(call, direct_task, &c, count_patches(w));
}

static isize patch_pixels(const window *w)
{
    return w->patch.images * w->patch.rows * w->patch.columns;
}

/* `count` channels of a patch of g as panels, which stay in the fastest cache while in use. */
static void pack_pixels(const window *w, const patch *p, const float *g, isize channel, isize count,
                        float *to)
{
    const isize panel = patch_pixels(w) * PANEL, size = w->images * w->steps.images;
    const isize step = w->steps.columns, columns = p->size.columns;
    const isize corner = patch_place(w, p) + channel;
    for (isize n = 0; n < p->size.images; n++) {
        for (isize y = 0; y < p->size.rows; y++, to += columns * PANEL) {
            const isize start = corner + n * w->steps.images + y * w->steps.rows;
            for (isize j = 0; j < count; j += LANES) {
                float *target = to + j / PANEL * panel + j % PANEL;
                for (isize x = 0, i = start + j; x < columns; x++, i += step)
                    store(target + x * PANEL, load_some(g + i, size - i));
            }
        }
    }
}

/* The floats in one row of a window. */
static isize window_row(const window *w) { return w->x.taps * w->channels; }

/* Whether the outputs are so few that a window's rows fill the vectors better. */
static int along_rows(const window *w)
{
    const isize usual = window_row(w) * parts_of(w->outputs, LANES);
    return w->groups == 1 && w->x.dilation == 1 && w->outputs >= 4 && w->outputs <= PANEL
           && 6 * w->outputs * parts_of(window_row(w), LANES) <= 5 * usual;
}

/* One patch's share of the gradient, with those rows as the vectors. */
static void sum_along_rows(const window *w, const patch *p, const inputs *in, const float *g,
                           int adds, float *sums, float *scratch)
{
    const isize length = window_row(w), pitch = round_up(length, LANES);
    product m = {.a = g + patch_place(w, p), .out = scratch,
                 .rows = {{w->outputs, 1, pitch}, ONCE, ONCE}, .columns = pitch, .panel = PANEL};
    over_pixels(m.depth, w, p, in, w->steps);
    for (int i = 0; i < 3; i++) m.depth[i] = (loop){m.depth[i].count, m.depth[i].b, m.depth[i].a};
    for (isize ty = 0; ty < w->y.taps; ty++) {
        m.b = in->data + ty * w->y.dilation * in->row;
        multiply(&m);
        for (isize k = 0; k < length; k++, sums += PANEL)
            for (isize j = 0; j < w->outputs; j += LANES)
                store(sums + j, gather(scratch + j * pitch + k, pitch, w->outputs - j)
                                + (adds ? load(sums + j) : splat(0)));
    }
}

/* One shard's sums, as (groups, window, outputs rounded up to panels), for a slice of panels. */
static void direct_gradient_task(const void *job, isize index, float *scratch)
{
    const convolution *c = job;
    const window *w = c->w;
    const isize shard = index / c->slices, slice = index % c->slices, patches = count_patches(w);
    const isize each = panels_a_group(w), panels = w->groups * each;
    const isize outputs = w->outputs / w->groups;
    const isize first = patches * shard / c->shards, end = panels * (slice + 1) / c->slices;
    float *sums = c->sums + shard * w->groups * packed_group(w);
    float *pixels = scratch + round_up(w->scratch, PANEL);
    /* Packing g pays if it is read many times, or if its pixels are far apart or ragged. */
    const int packs = window_floats(w) > 64 || w->outputs > 64 || outputs % LANES;
    for (isize i = first; i < patches * (shard + 1) / c->shards; i++) {
        const patch p = patch_at(w, i);
        const inputs in = patch_inputs(w, &p, c->x, along_rows(w) ? LANES : 0, scratch);
        if (along_rows(w)) {
            sum_along_rows(w, &p, &in, c->g, i > first, sums, pixels);
            continue;
        }
        lookahead two[2];
        plan_ahead(w, i + 1, c->x, c->g, two);
        const isize row = p.size.columns * PANEL;
        product m = {.b = pixels, .panel = packs ? patch_pixels(w) * PANEL : PANEL};
        over_window(m.rows, w, &in, each * PANEL);
        over_pixels(m.depth, w, &p, &in,
                    packs ? (triple){p.size.rows * row, row, PANEL} : w->steps);
        for (isize at = panels * slice / c->slices; at < end;) {
            const isize group = at / each, column = at % each * PANEL;
            const isize count = least(least(end - at, STRIP_PANELS) * PANEL, outputs - column);
            if (packs) pack_pixels(w, &p, c->g, group * outputs + column, count, pixels);
            else m.b = c->g + patch_place(w, &p) + group * outputs + column;
            m.a = in.data + group * (w->channels / w->groups);
            m.out = sums + group * packed_group(w) + column;
            m.last.addend = i == first ? NULL : m.out;
            m.columns = round_up(count, LANES);
            multiply_ahead(&m, two);
            at += parts_of(count, PANEL);
        }
    }
}

static void unpack_panel(const void *job, isize index, float *scratch UNUSED)
{
    const convolution *c = job;
    const isize each = panels_a_group(c->w);
    float *rows = c->sums + index / each * packed_group(c->w) + index % each * PANEL;
    move_panel(c->w, &c->gradient, index, rows, each * PANEL, c->shards);
}

EXPORT void direct_gradient(resources *call, const window *w, const float *x, const float *g,
                            const filters *gradient)
{
    const isize size = w->groups * packed_group(w), panels = w->groups * panels_a_group(w);
    convolution c = {.w = w, .x = x, .g = g, .gradient = *gradient};
    c.shards = count_shards(count_patches(w), size, w->images * w->y.count * w->x.count / 512);
    c.slices = least(parts_of(8, c.shards), parts_of(panels, STRIP_PANELS));
    c.sums = reserve(call, c.shards * size);
    const isize rows = along_rows(w) ? round_up(window_row(w), LANES)
                                     : STRIP_PANELS * patch_pixels(w);
    if (!reserved(call, round_up(w->scratch, PANEL) + rows * PANEL)) return;
    share(call, direct_gradient_task, &c, c.shards * c.slices);
    share(call, unpack_panel, &c, panels);
}
