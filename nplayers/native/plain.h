/* A product whose nests are one loop each, over whole vectors, with no bias and no activation.
 *
 * Winograd's planes are thousands of small ones, in which setting up `multiply` and looking out for
 * its edges would take a tenth of the time. */

#include "product.h"

/* Rows `top` to `end` of a strip of columns, in whole tiles. */
INLINE void plain_tiles(const product *p, isize top, isize end, isize column,
                        lookahead *soon, const int height, const int width)
{
    const float *a[TALLEST], *b = p->b + column / PANEL * p->panel + column % PANEL;
    const float *addend = p->last.addend;
    const loop down = p->rows[0], depth = p->depth[0];
    const isize panel = p->panel;
    float *out = p->out;
    for (; top < end; top += height) {
        const isize place = column + top * down.b;
        floats sums[TALLEST][BROADEST];
        UNROLLED for (int r = 0; r < height; r++) a[r] = p->a + r * down.a;
        if (addend) {
            EACH_SUM(sums[r][v] = load(addend + place + r * down.b + v * LANES))
        } else {
            EACH_SUM(sums[r][v] = splat(0))
        }
        add_products(sums, a, top * down.a, b, depth, panel, soon, height, width);
        EACH_SUM(store(out + place + r * down.b + v * LANES, sums[r][v]))
    }
}

/* Pairs of tall tiles, and then tiles of four rows. */
INLINE void plain_strip(const product *p, isize column, lookahead *soon, const int width)
{
    const int height = HEIGHT(width);
    const isize rows = p->rows[0].count, tall = height > 4 ? rows - rows % (2 * height) : 0;
    plain_tiles(p, 0, tall, column, soon, height, width);
    plain_tiles(p, tall, rows, column, soon, 4, width);
}

INLINE void plain_strips(const product *p, lookahead *soon)
{
    if (p->rows[0].count % 4) {
        multiply(p);
        return;
    }
    for (isize column = 0, width; column < p->columns; column += width * LANES) {
        width = strip_width(p, column);
        if (width == 1) plain_strip(p, column, soon, 1);
        else if (width == 3) plain_strip(p, column, soon, 3);
        else if (width == 2) plain_strip(p, column, soon, 2);
        else if (WIDEST == 4) plain_strip(p, column, soon, 4);
    }
}

KERNEL void multiply_plain(const product *p) { plain_strips(p, NULL); }

/* Floats that will be passed over soon, and would be waited for. */
typedef struct { const float *start; isize size; } upcoming;

/* The same product, which fetches those meanwhile. */
KERNEL void multiply_fetching(const product *p, upcoming next)
{
    const isize vectors = p->rows[0].count * parts_of(p->columns, LANES);
    const float steps = (float)(vectors * p->depth[0].count) / (6 * WIDEST);
    lookahead soon = {(uintptr_t)(next.size ? next.start : p->a),
                      (uintptr_t)least((isize)((float)(4 * next.size) / (steps + 1)), 64)};
    plain_strips(p, &soon);
}
