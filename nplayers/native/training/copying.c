/* A strided copy, shared among the threads. */

#include "../copying.h"
#include "team.h"

typedef struct { const copy_plan *plan; const float *from; float *to; isize each; } copying;

static void copy_task(const void *job, isize index, float *scratch UNUSED)
{
    const copying *c = job;
    isize end = least((index + 1) * c->each, count_sheets(c->plan));
    copy_sheets(c->plan, index * c->each, end, c->from, c->to);
}

EXPORT void copy(resources *call, const copy_plan *plan, const float *from, float *to)
{
    copying c = {plan, from, to, parts_of(STREAM, plan->axes[0].count * plan->axes[1].count)};
    if (reserved(call, 0)) share(call, copy_task, &c, parts_of(count_sheets(plan), c.each));
}
