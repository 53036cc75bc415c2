/* Kernels with one number for each channel: BatchNorm with the activation after it, and sums.
 *
 * An array is taken as rows of a few whole pixels, and the channels' numbers are spread into such
 * a row. So the loops are long, and vectorize, with any number of channels. */

#include "team.h"

/* Float i of `size` belongs to channel i / inner % channels. */
typedef struct { isize size, channels, inner; } layout;

/* y = activation(scale * x + shift). LEAK multiplies what is not positive by a slope. */
typedef struct {
    const float *scale, *shift, *slope;
    enum { PLAIN, LIMIT, LEAK } kind;
    float low, high; /* A limit that is NaN never applies. */
} affine;

typedef struct {
    layout shape;
    isize width, each, tasks; /* The floats in a row and in a task. */
    affine by;                /* These and the next are spread into rows. */
    const float *mean, *from_x, *constant;
    const float *x, *g, *addend;
    float *out;
    int streams;              /* Whether `out` is written past the caches. */
    double *partial;          /* (tasks, TOTALS, channels) */
} channelwise;

#define TOTALS 3
/* A task goes through this many parts of its rows side by side. The processor then fetches ahead in
 * each, which keeps the memory busier than one does. Eight would crowd the fastest cache. */
#define STRANDS 4
/* An output of this many floats would leave the caches before it is read. Writing past them spares
 * the read of each line that an ordinary store starts with, which is a third of the time. */
#define STREAMED_FLOATS (1 << 22)

static channelwise plan_rows(resources *call, const layout *shape, const float *x)
{
    const isize period = shape->channels * shape->inner;
    isize width = period;
    while (width < 128 || (width % PANEL && width < 1024)) width += period;
    const isize each = width * most(parts_of(2 * STREAM, width), 32);
    channelwise c = {*shape, width, each, parts_of(shape->size, each), .x = x};
    c.partial = (double *)reserve(call, 2 * c.tasks * TOTALS * shape->channels);
    return c;
}

static const float *spread(const channelwise *c, const float *values, float *row)
{
    if (!values) return NULL;
    for (isize i = 0; i < c->width;)
        for (isize channel = 0; channel < c->shape.channels; channel++)
            for (isize j = 0; j < c->shape.inner; j++) row[i++] = values[channel];
    return row;
}

/* Takes three rows. */
static void spread_affine(channelwise *c, const affine *by, float *rows)
{
    c->by = *by;
    c->by.scale = spread(c, by->scale, rows);
    c->by.shift = spread(c, by->shift, rows + c->width);
    c->by.slope = spread(c, by->slope, rows + 2 * c->width);
}

/* Add up the `count` rows of sums of one task, for each channel. */
static void keep_sums(const channelwise *c, isize task, float *sums, isize count)
{
    const isize channels = c->shape.channels, inner = c->shape.inner, period = channels * inner;
    for (isize k = 0; k < count; k++, sums += c->width) {
        /* By halves at first: with few channels, each addition would wait for the last. */
        isize width = c->width;
        for (; width % (2 * period) == 0; width /= 2)
            INDEPENDENT for (isize j = 0; j < width / 2; j++) sums[j] += sums[width / 2 + j];
        double *totals = c->partial + (task * TOTALS + k) * channels;
        memset(totals, 0, (size_t)channels * sizeof *totals);
        for (const float *pixel = sums; pixel < sums + width; pixel += period)
            for (isize j = 0; j < inner; j++)
                for (isize channel = 0; channel < channels; channel++)
                    totals[channel] += pixel[channel * inner + j];
    }
}

static void total_sums(const channelwise *c, isize count, double *totals)
{
    const isize channels = c->shape.channels;
    memset(totals, 0, (size_t)(count * channels) * sizeof *totals);
    for (isize task = 0; task < c->tasks; task++)
        for (isize i = 0; i < count * channels; i++)
            totals[i] += c->partial[task * TOTALS * channels + i];
}

/* Rows of `count` floats that lie `apart`, from `start` on. */
typedef struct { isize start, count, apart; } spaced_rows;

/* Call `work(c, rows, height, ...)` on all rows of a task, with their number as a constant. */
#define OVER_ROWS(c, task, work, ...)                                                              \
    do {                                                                                           \
        const isize first = (task) * (c)->each, end = least(first + (c)->each, (c)->shape.size);   \
        const isize width = (c)->width, apart = (end - first) / width / STRANDS * width;           \
        for (isize i = first; i < first + apart; i += width)                                       \
            work(c, (spaced_rows){i, width, apart}, STRANDS, __VA_ARGS__);                         \
        for (isize i = first + STRANDS * apart; i < end; i += width)                               \
            work(c, (spaced_rows){i, least(width, end - i), 0}, 1, __VA_ARGS__);                   \
    } while (0)

/* Float j of each row r is float i of the array. */
#define EACH_ROW UNROLLED for (isize r = 0, i = rows.start + j; r < height; r++, i += rows.apart)

INLINE void add_moments(const channelwise *c, spaced_rows rows, const int height, float *sums)
{
    const isize width = c->width;
    const float *x = c->x, *mean = c->mean;
    INDEPENDENT for (isize j = 0; j < rows.count; j++) {
        float total = sums[j], squares = sums[width + j];
        EACH_ROW {
            const float centered = x[i] - mean[j];
            total += centered, squares += centered * centered;
        }
        sums[j] = total, sums[width + j] = squares;
    }
}

static void moments_task(const void *job, isize task, float *sums)
{
    const channelwise *c = job;
    clear_floats(sums, 2 * c->width);
    OVER_ROWS(c, task, add_moments, sums);
    keep_sums(c, task, sums, 2);
}

/* Each channel's sum and its sum of squares. If `centers`, the values are centered on the mean of
 * the first few while they are summed, so that a large mean costs float no digits. */
EXPORT void moments(resources *call, const layout *shape, const float *x, isize centers,
                    double *totals)
{
    channelwise c = plan_rows(call, shape, x);
    const isize channels = shape->channels;
    float *row = reserve(call, c.width), *pivot = reserve(call, channels);
    if (!reserved(call, 2 * c.width)) return;
    clear_floats(pivot, channels);
    c.mean = spread(&c, pivot, row);
    if (centers) {
        moments_task(&c, 0, call->scratch);
        for (isize i = 0; i < channels; i++)
            pivot[i] = (float)(c.partial[i] / (double)(least(c.each, shape->size) / channels));
        spread(&c, pivot, row);
    }
    share(call, moments_task, &c, c.tasks);
    total_sums(&c, 2, totals);
    for (isize i = 0; centers && i < channels; i++) {
        double whole = (double)pivot[i] * (double)(shape->size / channels) + totals[i];
        totals[channels + i] += pivot[i] * (whole + totals[i]);
        totals[i] = whole;
    }
}

/* An output that replaces an input is in the caches by the time that it is written. */
static void set_output(channelwise *c, float *out)
{
    const int whole_lines = c->width % PANEL == 0 && (uintptr_t)out % (PANEL * sizeof *out) == 0;
    const int is_new = out != c->x && out != c->g && out != c->addend;
    c->out = out;
    c->streams = CAN_STREAM && whole_lines && is_new && c->shape.size >= STREAMED_FLOATS;
}

INLINE void stream_rows(const channelwise *c, spaced_rows rows, int height, const float *staged)
{
    for (int r = 0; c->streams && r < height; r++)
        stream_floats(c->out + rows.start + r * rows.apart, staged + r * rows.count, rows.count);
}

/* Call `work(..., kind)` with the activation as a constant. */
#define BY_ACTIVATION(c, task, work, ...)                                    \
    switch ((c)->by.kind) {                                                  \
    case PLAIN: OVER_ROWS(c, task, work, __VA_ARGS__, PLAIN); break;         \
    case LIMIT: OVER_ROWS(c, task, work, __VA_ARGS__, LIMIT); break;         \
    case LEAK: OVER_ROWS(c, task, work, __VA_ARGS__, LEAK); break;           \
    }

INLINE void apply_affine(const channelwise *c, spaced_rows rows, const int height, float *staged,
                         const int adds, const int kind)
{
    const affine by = c->by;
    const float *x = c->x, *addend = c->addend;
    float *out = c->streams ? staged : c->out + rows.start;
    const isize pitch = c->streams ? rows.count : rows.apart;
    INDEPENDENT for (isize j = 0; j < rows.count; j++) {
        const float scale = by.scale[j], shift = by.shift[j];
        EACH_ROW {
            float y = scale * x[i] + shift;
            if (adds) y += addend[i];
            if (kind == LIMIT) y = y < by.low ? by.low : y, y = y > by.high ? by.high : y;
            if (kind == LEAK) {
                float leaked = y * by.slope[j];
                y = y > 0 ? y : leaked;
            }
            out[r * pitch + j] = y;
        }
    }
    stream_rows(c, rows, height, staged);
}

static void affine_task(const void *job, isize task, float *staged)
{
    const channelwise *c = job;
    if (c->addend) BY_ACTIVATION(c, task, apply_affine, staged, 1)
    else BY_ACTIVATION(c, task, apply_affine, staged, 0)
    if (c->streams) end_streaming();
}

/* The `addend`, which may be NULL, comes before the activation. */
EXPORT void scale_shift(resources *call, const layout *shape, const float *x, const affine *by,
                        const float *addend, float *out)
{
    channelwise c = plan_rows(call, shape, x);
    float *rows = reserve(call, 3 * c.width);
    if (!reserved(call, STRANDS * c.width)) return;
    c.addend = addend;
    set_output(&c, out);
    spread_affine(&c, by, rows);
    share(call, affine_task, &c, c.tasks);
}

/* The gradient for the activation's input y, which is computed again from x. */
INLINE float before_activation(const affine *by, isize j, float y, float g, const int kind)
{
    if (kind == LIMIT) return ((y > by->low) & !(y >= by->high)) ? g : 0;
    if (kind == PLAIN) return g;
    float leaked = g * by->slope[j];
    return y <= 0 ? leaked : g;
}

INLINE void add_gradients(const channelwise *c, spaced_rows rows, const int height, float *sums,
                          const int kind)
{
    const affine by = c->by;
    const isize width = c->width;
    const float *x = c->x, *g = c->g, *mean = c->mean;
    INDEPENDENT for (isize j = 0; j < rows.count; j++) {
        float total = sums[j], along = sums[width + j], to_slope = 0;
        EACH_ROW {
            const float y = by.scale[j] * x[i] + by.shift[j];
            const float inner = before_activation(&by, j, y, g[i], kind);
            total += inner, along += inner * (x[i] - mean[j]), to_slope += (y > 0 ? 0 : y) * g[i];
        }
        sums[j] = total, sums[width + j] = along;
        if (kind == LEAK) sums[2 * width + j] += to_slope;
    }
}

static void gradient_sums_task(const void *job, isize task, float *sums)
{
    const channelwise *c = job;
    clear_floats(sums, TOTALS * c->width);
    BY_ACTIVATION(c, task, add_gradients, sums)
    keep_sums(c, task, sums, c->by.kind == LEAK ? 3 : 2);
}

/* With h the gradient before the activation, each channel's sums of h and of h * (x - mean); and
 * for LEAK, the gradient for its slope. */
EXPORT void gradient_sums(resources *call, const layout *shape, const float *x, const float *g,
                          const affine *by, const float *mean, double *totals)
{
    channelwise c = plan_rows(call, shape, x);
    float *rows = reserve(call, 4 * c.width);
    if (!reserved(call, TOTALS * c.width)) return;
    spread_affine(&c, by, rows);
    c.g = g, c.mean = spread(&c, mean, rows + 3 * c.width);
    share(call, gradient_sums_task, &c, c.tasks);
    total_sums(&c, by->kind == LEAK ? 3 : 2, totals);
}

INLINE void combine(const channelwise *c, spaced_rows rows, const int height, float *staged,
                    const int kind)
{
    const affine by = c->by;
    const float *x = c->x, *g = c->g, *from_x = c->from_x, *constant = c->constant;
    float *out = c->streams ? staged : c->out + rows.start;
    const isize pitch = c->streams ? rows.count : rows.apart;
    if (kind == LEAK && !from_x) {
        INDEPENDENT for (isize j = 0; j < rows.count; j++)
            EACH_ROW out[r * pitch + j] = before_activation(&by, j, x[i], g[i], kind);
    } else {
        INDEPENDENT for (isize j = 0; j < rows.count; j++) {
            const float scale = by.scale[j], shift = by.shift[j];
            const float along = from_x[j], rest = constant[j];
            EACH_ROW {
                const float inner = before_activation(&by, j, scale * x[i] + shift, g[i], kind);
                out[r * pitch + j] = scale * inner + (along * x[i] + rest);
            }
        }
    }
    stream_rows(c, rows, height, staged);
}

static void input_gradient_task(const void *job, isize task, float *staged)
{
    const channelwise *c = job;
    BY_ACTIVATION(c, task, combine, staged)
    if (c->streams) end_streaming();
}

/* The gradient for x: scale * h + from_x * x + constant; or without those two, the gradient of
 * LEAK alone. */
EXPORT void input_gradient(resources *call, const layout *shape, const float *x, const float *g,
                           const affine *by, const float *from_x, const float *constant,
                           float *out)
{
    channelwise c = plan_rows(call, shape, x);
    float *rows = reserve(call, 5 * c.width);
    if (!reserved(call, STRANDS * c.width)) return;
    spread_affine(&c, by, rows);
    c.g = g;
    set_output(&c, out);
    c.from_x = spread(&c, from_x, rows + 3 * c.width);
    c.constant = spread(&c, constant, rows + 4 * c.width);
    share(call, input_gradient_task, &c, c.tasks);
}
