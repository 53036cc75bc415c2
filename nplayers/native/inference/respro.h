/* A ReSPro block's denominator, which is a double, and the division by it. */

#include "../vector.h"

/* Floats are summed a run at a time, and again as doubles if a run's sum nears their limits. */
KERNEL double dot(const float *a, const float *b, isize count)
{
    double total = 0;
    for (isize first = 0; first < count; first += 1024) {
        const isize end = least(first + 1024, count);
        floats sums[4] = {splat(0), splat(0), splat(0), splat(0)};
        isize i = first;
        for (; i + 4 * LANES <= end; i += 4 * LANES)
            UNROLLED for (int j = 0; j < 4; j++)
                sums[j] += load(a + i + j * LANES) * load(b + i + j * LANES);
        for (; i < end; i += LANES)
            sums[0] += load_some(a + i, end - i) * load_some(b + i, end - i);
        const float sum = sum_of_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
        if (fabsf(sum) > 1e-25f && fabsf(sum) < 1e37f) total += sum;
        else for (i = first; i < end; i++) total += (double)a[i] * b[i];
    }
    return total;
}

/* scale * z / denominator, or 0 where that is 0. */
KERNEL void divide(const float *z, isize count, double scale, double denominator, float *out)
{
    const double factor = denominator == 0 ? 0 : scale / denominator;
    if (fabs(factor) > 1e-37 && fabs(factor) < 1e37) {
        for (isize i = 0; i < count; i += LANES)
            store_some(out + i, load_some(z + i, count - i) * (float)factor, count - i);
    } else {
        for (isize i = 0; i < count; i++) out[i] = (float)(z[i] * factor);
    }
}
