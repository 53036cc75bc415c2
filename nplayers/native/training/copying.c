/* A strided copy, and rows that are picked by their indices. */

#include "../copying.h"
#include "team.h"

typedef struct { const copy_plan *plan; const float *from; float *to; isize each; } copying;

static void copy_task(const void *job, isize index, float *scratch UNUSED)
{
    const copying *c = job;
    isize end = least((index + 1) * c->each, count_matrices(c->plan));
    copy_matrices(c->plan, index * c->each, end, c->from, c->to);
}

EXPORT void copy(resources *call, const copy_plan *plan, const float *from, float *to)
{
    copying c = {plan, from, to, parts_of(STREAM, plan->axes[0].count * plan->axes[1].count)};
    if (reserved(call, 0)) share(call, copy_task, &c, parts_of(count_matrices(plan), c.each));
}

/* From (outer, size, inner) to (outer, count, inner), by `count` indices. */
typedef struct { isize outer, size, count, inner; } taking_shape;

typedef struct {
    taking_shape shape;
    const int64_t *indices;
    const float *from;
    float *to;
    isize each;
} taking;

/* Where a row starts. A negative index counts from the end, and none leads out of the array. */
INLINE isize taken_row(const taking *t, isize outer, isize place)
{
    const isize size = t->shape.size, index = (isize)t->indices[place];
    return (outer * size + most(least(index < 0 ? index + size : index, size - 1), 0))
           * t->shape.inner;
}

static void take_task(const void *job, isize task, float *scratch UNUSED)
{
    const taking *t = job;
    const taking_shape s = t->shape;
    const isize first = task * t->each, end = least(first + t->each, s.outer * s.count);
    for (isize row = first, outer = first / s.count, place = first % s.count; row < end; row++) {
        const float *from = t->from + taken_row(t, outer, place);
        if (s.inner == 1) t->to[row] = *from;
        else if (s.inner < LANES) copy_few(t->to + row * s.inner, from, s.inner);
        else copy_floats(t->to + row * s.inner, from, s.inner);
        if (++place == s.count) place = 0, outer++;
    }
}

EXPORT void take(resources *call, const taking_shape *shape, const int64_t *indices,
                 const float *from, float *to)
{
    taking t = {*shape, indices, from, to, parts_of(STREAM, shape->inner)};
    if (reserved(call, 0))
        share(call, take_task, &t, parts_of(shape->outer * shape->count, t.each));
}

static void take_transpose_task(const void *job, isize task, float *scratch UNUSED)
{
    const taking *t = job;
    const taking_shape s = t->shape;
    for (isize outer = task * t->each; outer < least((task + 1) * t->each, s.outer); outer++) {
        const float *from = t->from + outer * s.count * s.inner;
        clear_floats(t->to + outer * s.size * s.inner, s.size * s.inner);
        for (isize place = 0; place < s.count; place++, from += s.inner) {
            float *to = t->to + taken_row(t, outer, place);
            INDEPENDENT for (isize j = 0; j < s.inner; j++) to[j] += from[j];
        }
    }
}

/* The other way: each row is the sum of those that were taken from it. */
EXPORT void take_transpose(resources *call, const taking_shape *shape, const int64_t *indices,
                           const float *from, float *to)
{
    taking t = {*shape, indices, from, to, parts_of(STREAM, shape->count * shape->inner)};
    if (reserved(call, 0)) share(call, take_transpose_task, &t, parts_of(shape->outer, t.each));
}
