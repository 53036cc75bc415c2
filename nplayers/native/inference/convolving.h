/* A whole convolution by any of the kernels, alone or with the pooling after it. */

#include "../pooling.h"
#include "../window.h"

typedef void patch_kernel(const window *w, isize index, const float *x, const float *packed,
                          const epilogue *last, float *out, float *scratch);

typedef struct {
    window w;
    int side; /* That of Winograd's tiles, or 0 for a kernel that works by patches. */
    activation then;
} convolution;

INLINE void convolve_window(patch_kernel *kernel, const window *w, int side, const float *x,
                            const float *packed, const epilogue *last, float *out, float *scratch)
{
    const isize count = side ? parts_of(count_tiles(w, side), w->tiles) : count_patches(w);
    for (isize index = 0; index < count; index++) kernel(w, index, x, packed, last, out, scratch);
}

KERNEL void convolve(const convolution *c, patch_kernel *kernel, const float *x,
                     const float *packed,
                     const float *bias, const float *addend, float *out, float *scratch)
{
    const epilogue last = {bias, addend, c->then};
    convolve_window(kernel, &c->w, c->side, x, packed, &last, out, scratch);
}

/* The maxima; or, with a factor for each output pixel, the sums times those. */
KERNEL void pool(const window *w, const float *x, const float *factors, float *out)
{
    for (isize n = 0; n < w->images; n++, out += w->steps.images) {
        if (factors) average_pool_image(w, x, factors, out);
        else max_pool_image(w, x, out);
        x += w->y.size * w->x.size * w->channels;
    }
}

/* One image's convolution, pooled a few rows at a time, so that it never leaves the cache. Its rows
 * for `pooling->patch.rows` rows of the pooling are held in `band`. */
KERNEL void convolve_and_pool(const convolution *c, patch_kernel *kernel, const float *x,
                              const float *packed, const float *bias, const window *pooling,
                              const float *factors, float *out, float *band, float *scratch)
{
    const epilogue last = {bias, NULL, c->then};
    window part = c->w, pooled = *pooling;
    for (isize row = 0; row < pooling->y.count; row += pooling->patch.rows) {
        const isize start = pooling->y.start + row * pooling->y.stride, top = most(start, 0);
        pooled.y.count = least(pooling->patch.rows, pooling->y.count - row);
        pooled.y.size = least(start + span(&pooled.y, pooled.y.count), pooling->y.size) - top;
        pooled.y.start = start - top;
        part.y.count = pooled.y.size;
        part.y.start = c->w.y.start + top * c->w.y.stride;
        convolve_window(kernel, &part, c->side, x, packed, &last, band, scratch);
        pool(&pooled, band, factors ? factors + row * pooling->x.count : NULL,
             out + row * pooling->steps.rows);
    }
}
