/* Element-wise kernels over flat arrays. A limit that is NaN never applies. */

#include "team.h"

typedef struct {
    isize size;
    const float *a, *b;
    float low, high;
    float *out;
} pointwise;

/* Defines the exported `name`, which writes `expression` of the floats a[i] and b[i]. */
#define POINTWISE(name, expression)                                                       \
    static void name##_task(const void *job, isize index, float *scratch UNUSED)          \
    {                                                                                     \
        const pointwise p = *(const pointwise *)job;                                      \
        const isize end = least((index + 1) * STREAM, p.size);                            \
        INDEPENDENT for (isize i = index * STREAM; i < end; i++) {                        \
            const float a = p.a[i], b UNUSED = p.b[i];                                    \
            p.out[i] = expression;                                                        \
        }                                                                                 \
    }                                                                                     \
    EXPORT void name(resources *call, isize size, const float *a, const float *b, double low,  \
                     double high, float *out)                                             \
    {                                                                                     \
        pointwise p = {size, a, b, (float)low, (float)high, out};                         \
        if (reserved(call, 0)) share(call, name##_task, &p, parts_of(size, STREAM));      \
    }

POINTWISE(add, a + b)
POINTWISE(times, a * b)
POINTWISE(add_scaled, a + p.low * b)
POINTWISE(clip, a < p.low ? p.low : a > p.high ? p.high : a)
POINTWISE(pass_between, ((a > p.low) & !(a >= p.high)) ? b : 0)

typedef struct { isize pixels, channels; const float *x, *gates; float *out; } gating;

static void gate_task(const void *job, isize sample, float *scratch UNUSED)
{
    const gating g = *(const gating *)job;
    const float *gates = g.gates + sample * g.channels;
    for (isize i = sample * g.pixels * g.channels, left = g.pixels; left; left--, i += g.channels)
        INDEPENDENT for (isize c = 0; c < g.channels; c++) g.out[i + c] = g.x[i + c] * gates[c];
}

/* (count, pixels, channels) times (count, 1, channels), as in squeeze-and-excite. */
EXPORT void gate(resources *call, isize count, isize pixels, isize channels, const float *x,
                 const float *gates, float *out)
{
    gating g = {pixels, channels, x, gates, out};
    if (reserved(call, 0)) share(call, gate_task, &g, count);
}
