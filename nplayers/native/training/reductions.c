/* Sums, maxima and minima along the middle axis of (outer, count, inner), of floats or doubles.
 *
 * They are taken in double, and in shards that do not depend on the number of threads. */

#include "team.h"

/* The columns whose results a task holds at a time. */
#define REDUCED_COLUMNS 512

typedef struct {
    isize outer, count, inner;
    isize wide; /* Whether the array holds doubles. */
    isize kind;
} reduction;

enum { SUM, MAXIMUM, MINIMUM };

typedef struct {
    reduction shape;
    const void *x;
    void *out;    /* (outer, shards, inner) */
    isize shards, wide_out;
    isize strips; /* Of REDUCED_COLUMNS, in `inner`. */
    isize each;   /* The strips of shards in a task. */
} reducing;

/* As in NumPy, a NaN wins. */
INLINE double joined(double a, double b, const int kind)
{
    if (kind == SUM) return a + b;
    return ((kind == MAXIMUM ? a > b : a < b) | (a != a)) ? a : b;
}

INLINE void join_row(double *results, const void *x, isize start, isize count, isize wide,
                     const int kind)
{
    if (wide) {
        INDEPENDENT for (isize j = 0; j < count; j++)
            results[j] = joined(results[j], ((const double *)x)[start + j], kind);
    } else {
        INDEPENDENT for (isize j = 0; j < count; j++)
            results[j] = joined(results[j], ((const float *)x)[start + j], kind);
    }
}

INLINE void reduce_strip(const reducing *r, isize index, const int kind)
{
    const reduction s = r->shape;
    const isize left = index % r->strips * REDUCED_COLUMNS, part = index / r->strips;
    const isize columns = least(REDUCED_COLUMNS, s.inner - left), shard = part % r->shards;
    const isize first = s.count * shard / r->shards;
    const isize rows = s.count * (shard + 1) / r->shards - first;
    /* Short rows are taken several at a time, so that the loop is long enough to vectorize. */
    const isize together = most(least(2 * PANEL / columns, rows / 4), 1);
    const isize start = (part / r->shards * s.count + first) * s.inner + left;
    double results[REDUCED_COLUMNS];
    for (isize j = 0; j < together * columns; j++)
        results[j] = kind == SUM ? 0 : kind == MAXIMUM ? -INFINITY : INFINITY;
    for (isize i = 0; i < rows; i += together)
        join_row(results, r->x, start + i * s.inner, least(together, rows - i) * columns, s.wide,
                 kind);
    for (isize j = 0; j < columns; j++) {
        double result = results[j];
        for (isize k = 1; k < together; k++)
            result = joined(result, results[k * columns + j], kind);
        if (r->wide_out) ((double *)r->out)[part * s.inner + left + j] = result;
        else ((float *)r->out)[part * s.inner + left + j] = (float)result;
    }
}

static void reduce_task(const void *job, isize task, float *scratch UNUSED)
{
    const reducing *r = job;
    const isize end = least((task + 1) * r->each, r->shape.outer * r->shards * r->strips);
    for (isize index = task * r->each; index < end; index++) {
        if (r->shape.kind == SUM) reduce_strip(r, index, SUM);
        else if (r->shape.kind == MAXIMUM) reduce_strip(r, index, MAXIMUM);
        else reduce_strip(r, index, MINIMUM);
    }
}

static void reduce_shards(resources *call, reducing r)
{
    const isize size = r.shape.count / r.shards * least(r.shape.inner, REDUCED_COLUMNS);
    r.each = parts_of(STREAM, size);
    share(call, reduce_task, &r, parts_of(r.shape.outer * r.shards * r.strips, r.each));
}

EXPORT void reduce(resources *call, const reduction *shape, const void *x, void *out)
{
    const isize strips = parts_of(shape->inner, REDUCED_COLUMNS);
    const isize worthwhile = shape->count * least(shape->inner, REDUCED_COLUMNS) / STREAM;
    const isize shards = most(least(16 / (shape->outer * strips), worthwhile), 1);
    void *partial = reserve(call, shards > 1 ? 2 * shape->outer * shards * shape->inner : 0);
    if (!reserved(call, 0)) return;
    reducing last = {*shape, x, out, 1, shape->wide, strips, 0};
    if (shards > 1) {
        reduce_shards(call, (reducing){*shape, x, partial, shards, 1, strips, 0});
        last.shape.count = shards, last.shape.wide = 1, last.x = partial;
    }
    reduce_shards(call, last);
}
