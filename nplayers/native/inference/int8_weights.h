/* A convolution of floats with weights that are stored as int8, (outputs, taps, taps, depth). */

#include "bytes.h"

typedef struct { byte_axis y, x; isize images, groups, depth, outputs, tile; } mixed_layer;

INLINE void gather_floats(const mixed_layer *l, const float *x, isize pixel, float *to)
{
    const isize channels = l->groups * l->depth, line = pixel / l->x.count;
    const isize top = l->y.start + line % l->y.count * l->y.stride;
    const isize left = l->x.start + pixel % l->x.count * l->x.stride;
    x += line / l->y.count * l->y.size * l->x.size * channels;
    for (isize i = 0; i < l->y.taps; i++)
        for (isize j = 0; j < l->x.taps; j++) {
            const isize row = top + i * l->y.dilation, column = left + j * l->x.dilation;
            const int seen = row >= 0 && row < l->y.size && column >= 0 && column < l->x.size;
            for (isize c = 0; c < l->depth; c++, to += l->tile)
                *to = seen ? x[(row * l->x.size + column) * channels + c] : 0;
        }
}

/* One output for `count` of the `tile` interleaved windows, which share a weight's conversion. */
INLINE void weigh_windows(const int8_t *w, const float *windows, isize length, float *out,
                          isize pitch, isize count, const int tile)
{
    float sums[8] = {0};
    for (isize k = 0; k < length; k++, windows += tile) {
        const float weight = w[k];
        UNROLLED for (int p = 0; p < tile; p++) sums[p] += weight * windows[p];
    }
    UNROLLED for (int p = 0; p < tile; p++)
        if (p < count) out[p * pitch] = sums[p];
}

KERNEL void convolve_mixed(const mixed_layer *l, const float *x, const int8_t *weights, float *out,
                           float *windows)
{
    const isize pixels = l->images * l->y.count * l->x.count, pitch = l->groups * l->outputs;
    const isize length = l->y.taps * l->x.taps * l->depth;
    for (isize pixel = 0; pixel < pixels; pixel += l->tile)
        for (isize group = 0; group < l->groups; group++) {
            for (isize p = 0; p < l->tile; p++)
                gather_floats(l, x + group * l->depth, least(pixel + p, pixels - 1), windows + p);
            for (isize o = group * l->outputs; o < (group + 1) * l->outputs; o++) {
                const int8_t *const w = weights + o * length;
                float *const to = out + pixel * pitch + o;
                if (l->tile == 1) weigh_windows(w, windows, length, to, pitch, 1, 1);
                else weigh_windows(w, windows, length, to, pitch, pixels - pixel, 8);
            }
        }
}
