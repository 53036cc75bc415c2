/* What this machine can do: its vectors' width, and multiply-adds that touch no memory. */

#include "team.h"

#define CHAINS 12

EXPORT int vector_lanes(void) { return LANES; }

typedef struct { isize rounds; float factor; float *results; } spinning;

static void peak_task(const void *job, isize index, float *scratch UNUSED)
{
    const spinning *s = job;
    floats sums[CHAINS], factor = splat(s->factor), total = {0};
    UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] = splat((float)i);
    for (isize round = 0; round < s->rounds; round++)
        UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
    UNROLLED for (int i = 0; i < CHAINS; i++) total += sums[i];
    for (int lane = 0; lane < LANES; lane++) s->results[index] += total[lane];
}

/* `count` tasks of `operations` floating-point operations each. Their results must be kept. */
EXPORT void peak(resources *call, isize count, isize operations, double factor, float *results)
{
    spinning s = {operations / (2 * CHAINS * LANES), (float)factor, results};
    if (reserved(call, 0)) share(call, peak_task, &s, count);
}
