/* The transpose of a convolution: each output's gradient times the weights is a whole window, which
 * is added into the input's gradient. No padding is multiplied, and a window's taps fill the
 * vectors however few the channels are. */

#include "../copying.h"
#include "../direct.h"
#include "../pooling.h"
#include "filters.h"

/* The floats of the windows that wait to be added, and the fewest windows worth a product. */
#define WAITING_FLOATS 8192
#define LEAST_WINDOWS 48

static isize window_pitch(const window *w) { return round_up(window_floats(w), PANEL); }

static isize windows_at_once(const window *w)
{
    return most(WAITING_FLOATS / window_pitch(w) / 24 * 24, LEAST_WINDOWS);
}

static isize images_at_once(const window *w)
{
    return parts_of(LEAST_WINDOWS, w->y.count * w->x.count);
}

/* One output's weights, as a row of the panels (panels, outputs, PANEL) over a window. */
static void pack_window(const void *job, isize index, float *row)
{
    const convolution *c = job;
    const window *w = c->w;
    const filters *f = &c->weights;
    clear_floats(row + window_pitch(w) - PANEL, PANEL);
    for (isize ty = 0; ty < w->y.taps; ty++)
        copy_matrix((copy_axis){w->channels, f->channel, 1},
                    (copy_axis){w->x.taps, f->column, w->channels},
                    f->data + index * f->output + ty * f->row, row + ty * w->x.taps * w->channels);
    for (isize j = 0; j < window_pitch(w); j += PANEL)
        copy_floats(c->packed + j * w->outputs + index * PANEL, row + j, PANEL);
}

/* Add `count` floats. The `room` floats from `to` on are this task's own. */
INLINE void add_run(float *to, const float *from, isize count, isize room)
{
    static const int32_t numbers[PANEL] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    isize j = 0;
    ROLLED for (; j + LANES <= count; j += LANES) store(to + j, load(to + j) + load(from + j));
    if (j == count) return;
    truths lane;
    memcpy(&lane, numbers, sizeof lane);
    const floats rest = choose(lane < (int32_t)(count - j), load(from + j), splat(0));
    store_some(to + j, load_some(to + j, room - j) + rest, room - j);
}

static void transposed_task(const void *job, isize index, float *windows)
{
    const convolution *c = job;
    const window *w = c->w;
    const axis ay = w->y, ax = w->x;
    const isize channels = w->channels, row = ax.size * channels, pitch = window_pitch(w);
    const isize first = index * images_at_once(w);
    const isize images = least(images_at_once(w), w->images - first);
    const isize pixels = images * ay.count * ax.count, size = images * ay.size * row;
    float *out = c->out + first * ay.size * row;
    product m = {.b = c->packed, .out = windows, .rows = {{0, w->outputs, pitch}, ONCE, ONCE},
                 .depth = {{w->outputs, 1, PANEL}, ONCE, ONCE},
                 .columns = round_up(window_floats(w), LANES), .panel = w->outputs * PANEL};
    const isize steps = pixels * w->outputs * parts_of(window_floats(w), LANES);
    const isize read = images * w->steps.images;
    lookahead two[] = {ahead_of((uintptr_t)(c->g + first * w->steps.images + read), read, steps),
                       ahead_of((uintptr_t)(out + size), size, steps)};
    clear_floats(out, size);
    isize n = 0, oy = 0, ox = 0;
    for (isize done = 0; done < pixels; done += m.rows[0].count) {
        m.a = c->g + first * w->steps.images + done * w->outputs;
        m.rows[0].count = least(windows_at_once(w), pixels - done);
        multiply_ahead(&m, two);
        for (const float *from = windows; from < windows + m.rows[0].count * pitch; from += pitch) {
            const reach down = reach_of(&ay, oy, 0), across = reach_of(&ax, ox, 0);
            const isize top = down.first - (ay.start + oy * ay.stride);
            const isize left = across.first - (ax.start + ox * ax.stride);
            for (isize ty = 0; ty < down.count && across.count > 0; ty++) {
                const isize i = (n * ay.size + down.first + ty) * row + across.first * channels;
                add_run(out + i, from + ((top + ty) * ax.taps + left) * channels,
                        across.count * channels, size - i);
            }
            if (++ox < ax.count) continue;
            ox = 0;
            if (++oy == ay.count) oy = 0, n++;
        }
    }
}

/* For one group, and no dilation. */
EXPORT void transposed(resources *call, const window *w, const float *g, const filters *weights,
                       float *out)
{
    convolution c = {.w = w, .g = g, .weights = *weights, .out = out};
    c.packed = reserve(call, w->outputs * window_pitch(w));
    if (!reserved(call, windows_at_once(w) * window_pitch(w) + PANEL)) return;
    share(call, pack_window, &c, w->outputs);
    share(call, transposed_task, &c, parts_of(w->images, images_at_once(w)));
}
