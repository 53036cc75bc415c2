/* Kernels with one double for each sample, of which ReSPro is made. A double holds the product
 * of any two floats, so nothing here overflows or underflows before its result does. */

#include <float.h>

#include "team.h"

typedef struct {
    isize count, width;
    const float *a, *b;
    const double *factors;
    double *dots;
    float *out;
} samples;

static isize samples_at_once(const samples *s) { return parts_of(STREAM, s->width); }

static void dots_task(const void *job, isize index, float *scratch UNUSED)
{
    const samples *s = job;
    const isize last = least((index + 1) * samples_at_once(s), s->count);
    for (isize n = index * samples_at_once(s); n < last; n++) {
        const float *a = s->a + n * s->width, *b = s->b + n * s->width;
        double sums[2 * PANEL] = {0}, total = 0;
        isize i = 0;
        for (; i + 2 * PANEL <= s->width; i += 2 * PANEL)
            for (int j = 0; j < 2 * PANEL; j++) sums[j] += (double)a[i + j] * b[i + j];
        for (; i < s->width; i++) total += (double)a[i] * b[i];
        for (int j = 0; j < 2 * PANEL; j++) total += sums[j];
        s->dots[n] = total;
    }
}

EXPORT void sample_dots(resources *call, isize count, isize width, const float *a, const float *b,
                        double *dots)
{
    samples s = {count, width, a, b, NULL, dots, NULL};
    if (reserved(call, 0)) share(call, dots_task, &s, parts_of(count, samples_at_once(&s)));
}

static void scale_task(const void *job, isize index, float *scratch UNUSED)
{
    const samples *s = job;
    const isize width = s->width;
    const isize last = least((index + 1) * samples_at_once(s), s->count);
    for (isize n = index * samples_at_once(s); n < last; n++) {
        const float *a = s->a + n * width;
        const double factor = s->factors[n];
        float *out = s->out + n * width;
        if (fabs(factor) >= FLT_MIN && fabs(factor) <= FLT_MAX) {
            INDEPENDENT for (isize i = 0; i < width; i++) out[i] = a[i] * (float)factor;
        } else {
            INDEPENDENT for (isize i = 0; i < width; i++) out[i] = (float)(a[i] * factor);
        }
    }
}

EXPORT void sample_scale(resources *call, isize count, isize width, const float *a,
                         const double *factors, float *out)
{
    samples s = {count, width, a, NULL, factors, NULL, out};
    if (reserved(call, 0)) share(call, scale_task, &s, parts_of(count, samples_at_once(&s)));
}
