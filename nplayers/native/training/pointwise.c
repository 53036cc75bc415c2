/* Element-wise kernels over flat arrays. `sources.py` adds those of the table of functions. */

#include "../exponential.h"
#include "team.h"

typedef struct { isize size; const float *x, *y, *g; float a, b; float *out; } pointwise;

/* Defines the exported `name`, which writes `expression` of the numbers a and b, and of each float
 * of the first `arrays` of x, y and g. */
#define POINTWISE(name, arrays, expression)                                              \
    static void name##_task(const void *job, isize index, float *scratch UNUSED)         \
    {                                                                                    \
        const pointwise p = *(const pointwise *)job;                                     \
        const isize end = least((index + 1) * STREAM, p.size);                           \
        const float a UNUSED = p.a, b UNUSED = p.b;                                      \
        INDEPENDENT for (isize i = index * STREAM; i < end; i++) {                       \
            const float x UNUSED = p.x[i], y UNUSED = arrays > 1 ? p.y[i] : 0;           \
            const float g UNUSED = arrays > 2 ? p.g[i] : 0;                              \
            p.out[i] = expression;                                                       \
        }                                                                                \
    }                                                                                    \
    EXPORT void name(resources *call, isize size, const float *x, const float *y,        \
                     const float *g, const float *numbers, float *out)                   \
    {                                                                                    \
        pointwise p = {size, x, y, g, numbers[0], numbers[1], out};                      \
        if (reserved(call, 0)) share(call, name##_task, &p, parts_of(size, STREAM));     \
    }

/* A limit that is NaN never applies. */
POINTWISE(clip, 1, x < a ? a : x > b ? b : x)
POINTWISE(pass_between, 2, ((x > a) & !(x >= b)) ? y : 0)

/* y = f(x); and from y and its gradient g, the gradient for x. */
#define FUNCTION(name, value, slope) \
    POINTWISE(name, 1, value)        \
    POINTWISE(name##_gradient, 3, g * (slope))
