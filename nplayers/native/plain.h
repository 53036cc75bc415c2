/* A product whose nests are one loop each, over whole vectors, with no bias and no activation.
 *
 * Winograd's planes are thousands of small ones, in which setting up `multiply` and looking out for
 * its edges would take a tenth of the time. The sums are the same, bit for bit. */

#include "product.h"

/* Rows `top` to `end` of a strip of columns, in whole tiles. */
INLINE void plain_tiles(const product *p, isize top, isize end, isize column, const int height,
                        const int width)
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
        EACH_SUM(sums[r][v] = splat(0))
        add_products(sums, a, top * down.a, b, depth, panel, height, width);
        if (addend) {
            EACH_SUM(sums[r][v] += load(addend + place + r * down.b + v * LANES))
        }
        EACH_SUM(store(out + place + r * down.b + v * LANES, sums[r][v]))
    }
}

/* Pairs of tall tiles, and then tiles of four rows. */
INLINE void plain_strip(const product *p, isize column, const int width)
{
    const int height = HEIGHT(width);
    const isize rows = p->rows[0].count, tall = height > 4 ? rows - rows % (2 * height) : 0;
    plain_tiles(p, 0, tall, column, height, width);
    plain_tiles(p, tall, rows, column, 4, width);
}

KERNEL void multiply_plain(const product *p)
{
    if (p->rows[0].count % 4) {
        multiply(p);
        return;
    }
    for (isize column = 0, width; column < p->columns; column += width * LANES) {
        width = strip_width(p, column);
        if (width == 1) plain_strip(p, column, 1);
        else if (width == 3) plain_strip(p, column, 3);
        else if (width == 2) plain_strip(p, column, 2);
        else if (WIDEST == 4) plain_strip(p, column, 4);
    }
}
