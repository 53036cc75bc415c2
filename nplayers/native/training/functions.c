/* The kernels for a row of the table of element-wise functions. `sources.py` adds the rows. */

#include "../exponential.h"
#include "team.h"

typedef struct { isize size; const float *x, *y, *g; float a; float *out; } application;

/* Defines the exported `name`: f(x); or, given y = f(x) and its gradient g, the gradient for x. */
#define FUNCTION(name, value, slope)                                                    \
    static void name##_task(const void *job, isize index, float *scratch UNUSED)        \
    {                                                                                   \
        const application p = *(const application *)job;                                \
        const isize first = index * STREAM, end = least(first + STREAM, p.size);        \
        const float a UNUSED = p.a;                                                     \
        if (p.g) {                                                                      \
            INDEPENDENT for (isize i = first; i < end; i++) {                           \
                const float x UNUSED = p.x[i], y UNUSED = p.y[i];                       \
                p.out[i] = p.g[i] * (slope);                                            \
            }                                                                           \
            return;                                                                     \
        }                                                                               \
        INDEPENDENT for (isize i = first; i < end; i++) {                               \
            const float x = p.x[i];                                                     \
            p.out[i] = value;                                                           \
        }                                                                               \
    }                                                                                   \
    EXPORT void name(resources *call, isize size, const float *x, const float *y,       \
                     const float *g, double a, float *out)                              \
    {                                                                                   \
        application p = {size, x, y, g, (float)a, out};                                 \
        if (reserved(call, 0)) share(call, name##_task, &p, parts_of(size, STREAM));    \
    }
