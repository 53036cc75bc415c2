/* The rows of a table, by indices that are floats. The kernels tell whether any is no row's. */

#include "../vector.h"

/* The rows lie in groups of `lanes`, whose numbers alternate: 1, or a PANEL as `multiply` reads. */
typedef struct { isize count, rows, width, lanes; } embedding;

/* The row that a number names, or -1. It is in range before it is cast, which is then defined. */
INLINE isize row_named(float index, isize rows)
{
    return index >= 0 && index < (float)rows && index == (float)(isize)index ? (isize)index : -1;
}

KERNEL int embed(const embedding *e, const float *indices, const float *table, float *out)
{
    int lost = 0;
    for (isize i = 0; i < e->count; i++, out += e->width) {
        const isize row = row_named(indices[i], e->rows), at = most(row, 0), lanes = e->lanes;
        const float *const from = table + at / lanes * lanes * e->width + at % lanes;
        if (lanes == 1) copy_floats(out, from, e->width);
        else for (isize k = 0; k < e->width; k++) out[k] = from[k * lanes];
        lost |= row < 0;
    }
    return lost;
}

/* The same from int8, with a scale for each row. */
KERNEL int embed_int8(const embedding *e, const float *indices, const int8_t *table,
                      const float *scales, float *out)
{
    int lost = 0;
    for (isize i = 0; i < e->count; i++, out += e->width) {
        const isize row = row_named(indices[i], e->rows), at = most(row, 0);
        for (isize k = 0; k < e->width; k++) out[k] = scales[at] * table[at * e->width + k];
        lost |= row < 0;
    }
    return lost;
}
