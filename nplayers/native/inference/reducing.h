/* Kernels along the middle axis of a contiguous (outer, count, inner). */

#include "../vector.h"

typedef enum { TOTAL, LARGEST, SMALLEST } reduction;

/* A sum is made in runs of this many, so that a long one loses few digits. */
#define RUN 256

INLINE floats reduce_pair(reduction kind, floats a, floats b)
{
    return kind == TOTAL ? a + b : kind == LARGEST ? larger(a, b) : -larger(-a, -b);
}

/* `count` vectors, `step` apart, of which `width` lanes can be read. */
INLINE floats reduce_vectors(reduction kind, const float *x, isize count, isize step, isize width)
{
    floats whole = splat(0);
    for (isize first = 0; first < count; first += RUN) {
        floats part = load_some(x + first * step, width);
        for (isize i = first + 1; i < least(first + RUN, count); i++)
            part = reduce_pair(kind, part, load_some(x + i * step, width));
        whole = first ? reduce_pair(kind, whole, part) : part;
    }
    return whole;
}

KERNEL void reduce(reduction kind, isize outer, isize count, isize inner, float factor,
                   const float *x, float *out)
{
    for (; outer; outer--, x += count * inner, out += inner) {
        if (inner > 1 || count < LANES) {
            for (isize j = 0; j < inner; j += LANES)
                store_some(out + j, factor * reduce_vectors(kind, x + j, count, inner, inner - j),
                           inner - j);
            continue;
        }
        const floats lanes = reduce_vectors(kind, x, count / LANES, LANES, LANES);
        floats value = splat(LANE(lanes, 0));
        for (int lane = 1; lane < LANES; lane++)
            value = reduce_pair(kind, value, splat(LANE(lanes, lane)));
        for (isize i = count / LANES * LANES; i < count; i++)
            value = reduce_pair(kind, value, splat(x[i]));
        *out = factor * LANE(value, 0);
    }
}

KERNEL void softmax(int logarithm, isize outer, isize count, isize inner, const float *x,
                    float *out)
{
    for (isize line = 0; line < outer * inner; line++) {
        const isize first = line / inner * count * inner + line % inner;
        const isize end = first + count * inner;
        float peak = x[first];
        double total = 0;
        for (isize i = first; i < end; i += inner) peak = x[i] > peak ? x[i] : peak;
        for (isize i = first; i < end; i += inner) total += out[i] = expf(x[i] - peak);
        const float whole = logarithm ? logf((float)total) : (float)total;
        for (isize i = first; i < end; i += inner)
            out[i] = logarithm ? x[i] - peak - whole : out[i] / whole;
    }
}

/* The `taken` entries at `indices`. */
KERNEL void take(const int32_t *indices, isize taken, isize outer, isize count, isize inner,
                 const float *x, float *out)
{
    for (; outer; outer--, x += count * inner)
        for (isize i = 0; i < taken; i++, out += inner)
            copy_floats(out, x + indices[i] * inner, inner);
}
