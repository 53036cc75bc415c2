/* What the convolutions' drivers share: their arguments, and sums of gradients in a fixed order. */

#include "../window.h"
#include "team.h"

/* Weights, or their gradient, as (groups, outputs, channels, y.taps, x.taps) with any steps. */
typedef struct { float *data; isize group, output, channel, row, column; } filters;

typedef struct {
    const window *w;
    const float *x, *g; /* The input, and the gradient for the output. */
    filters weights, gradient;
    epilogue last;
    float *out, *packed;
    float *sums;        /* The gradient's partial sums, one for each lane. */
    isize lanes, slices;
} convolution;

/* A copy of the bias that can be read in whole vectors, or NULL for none. */
static float *padded_bias(float *to, const float *bias, isize outputs)
{
    if (!bias) return NULL;
    copy_floats(to, bias, outputs);
    clear_floats(to + outputs, PANEL);
    return to;
}

/* Each lane sums the gradient over its own run of the `parts` of a batch. More lanes keep more
 * threads busy, but each costs `size` floats to clear and to add up. */
static isize count_lanes(isize parts, isize size, isize wanted)
{
    isize lanes = 16;
    while (lanes > 1 && (lanes > parts || lanes > wanted || lanes * size > (1 << 22))) lanes /= 2;
    return lanes;
}

INLINE floats sum_lanes(const float *first, isize lanes, isize size)
{
    floats total = load(first);
    for (isize lane = 1; lane < lanes; lane++) total += load(first + lane * size);
    return total;
}

INLINE floats gather(const float *from, isize step, isize count)
{
    floats value = {0};
    if (count >= LANES) {
        UNROLLED for (int lane = 0; lane < LANES; lane++) value[lane] = from[lane * step];
    } else {
        for (isize lane = 0; lane < count; lane++) value[lane] = from[lane * step];
    }
    return value;
}

INLINE void scatter(float *to, isize step, isize count, floats value)
{
    for (isize lane = 0; lane < least(count, LANES); lane++) to[lane * step] = value[lane];
}
