/* dense.h's layer for several samples, `pitch` apart. Four share one reading of the matrix. */

#include "dense.h"

KERNEL void dense_group(const dense_layer *layer, const float *x, const float *matrix,
                        const float *bias, float *out, isize samples, isize pitch)
{
    const isize inputs = layer->inputs, last = layer->outputs - 1, row = round_up(inputs, PANEL);
    for (; samples >= 4; samples -= 4, x += 4 * pitch, out += 4 * pitch) {
        for (isize o = 0; o <= last; o += 2) {
            const isize pair[2] = {o, least(o + 1, last)};
            floats sums[2][4];
            UNROLLED for (int s = 0; s < 8; s++) sums[s / 4][s % 4] = splat(0);
            ROLLED for (isize k = 0; k < inputs; k += LANES) {
                const floats first = load(matrix + o * row + k);
                const floats second = load(matrix + pair[1] * row + k);
                UNROLLED for (int n = 0; n < 4; n++) {
                    const floats value = load_some(x + n * pitch + k, inputs - k);
                    sums[0][n] += first * value, sums[1][n] += second * value;
                }
            }
            UNROLLED for (int s = 0; s < 8; s++) {
                const float sum = sum_of_lanes(sums[s / 4][s % 4]) + (bias ? bias[pair[s / 4]] : 0);
                out[s % 4 * pitch + pair[s / 4]] = LANE(activate(&layer->then, splat(sum)), 0);
            }
        }
    }
    for (; samples; samples--, x += pitch, out += pitch) dense(layer, x, matrix, bias, out);
}
