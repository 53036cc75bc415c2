/* Dropout's factors and noise, and a batch dealt out at random. */

#include "random.h"
#include "team.h"

/* The output is (samples, rows, columns). A sample's counter takes these steps along the two. */
typedef struct { isize samples, rows, columns, row_step, column_step, first; } counting;

typedef struct {
    counting shape;
    const uint32_t *keys;
    const double *probability; /* Of dropping a number; or NULL, for noise. */
    float *out;
    isize each;                /* The rows of a task. */
} drawing;

static void draw_task(const void *job, isize task, float *scratch UNUSED)
{
    const drawing *d = job;
    const counting s = d->shape;
    const uint32_t first_key = d->keys[0], second_key = d->keys[1], step = (uint32_t)s.column_step;
    const double p = d->probability ? *d->probability : 0;
    const uint32_t threshold = (uint32_t)(p * 4294967296.0);
    const float kept = 1 / (float)(1 - p);
    for (isize i = task * d->each; i < least((task + 1) * d->each, s.samples * s.rows); i++) {
        const isize sample = i / s.rows * s.rows * s.columns;
        uint32_t counter = (uint32_t)(s.first + sample + i % s.rows * s.row_step);
        float *out = d->out + i * s.columns;
        if (d->probability) {
            INDEPENDENT for (isize j = 0; j < s.columns; j++, counter += step)
                out[j] = mixed(mixed(counter, first_key), second_key) >= threshold ? kept : 0;
        } else {
            INDEPENDENT for (isize j = 0; j < s.columns; j++, counter += step)
                out[j] = noise_of(mixed(mixed(counter, first_key), second_key));
        }
    }
}

EXPORT void draw(resources *call, const counting *shape, const uint32_t *keys,
                 const double *probability, float *out)
{
    drawing d = {*shape, keys, probability, out, parts_of(STREAM / 2, shape->columns)};
    if (reserved(call, 0))
        share(call, draw_task, &d, parts_of(shape->samples * shape->rows, d.each));
}

/* Deal `count` samples to `members` hands in turn. `places` are the samples' in (members, rows),
 * and `sources` the other way round, with sample 0 in the places that stay empty. */
EXPORT void deal(resources *call UNUSED, const uint32_t *keys, isize offset, isize count,
                 isize members, int64_t *places, int64_t *sources)
{
    const isize rows = parts_of(count, members);
    memset(sources, 0, (size_t)(members * rows) * sizeof *sources);
    for (isize i = 0; i < count; i++) {
        places[i] = ((int64_t)keys[0] + offset + i) % members * rows + i / members;
        sources[places[i]] = i;
    }
}
