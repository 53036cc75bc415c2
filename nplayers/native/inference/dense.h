/* A matrix times one vector. The matrix's rows are padded with zeros to whole panels. */

#include "../vector.h"

INLINE void dot_rows(const float *matrix, isize inputs, const float *x, const float *bias,
                     const activation *then, float *out, const int height)
{
    const isize pitch = round_up(inputs, PANEL);
    floats sums[8];
    UNROLLED for (int r = 0; r < height; r++) sums[r] = splat(0);
    ROLLED for (isize k = 0; k < inputs; k += LANES) {
        const floats value = load_some(x + k, inputs - k);
        UNROLLED for (int r = 0; r < height; r++) sums[r] += load(matrix + r * pitch + k) * value;
    }
    UNROLLED for (int r = 0; r < height; r++)
        out[r] = LANE(activate(then, splat(sum_of_lanes(sums[r]) + (bias ? bias[r] : 0))), 0);
}

typedef struct { isize outputs, inputs; activation then; } dense_layer;

KERNEL void dense(const dense_layer *layer, const float *x, const float *matrix, const float *bias,
                  float *out)
{
    const isize inputs = layer->inputs, pitch = round_up(inputs, PANEL);
    for (isize o = 0; o < layer->outputs;) {
        const float *rows = matrix + o * pitch, *added = bias ? bias + o : NULL;
        const isize left = layer->outputs - o;
        if (left >= 8) dot_rows(rows, inputs, x, added, &layer->then, out + o, 8), o += 8;
        else if (left >= 3) dot_rows(rows, inputs, x, added, &layer->then, out + o, 3), o += 3;
        else dot_rows(rows, inputs, x, added, &layer->then, out + o, 1), o += 1;
    }
}
