/* The matrix products of two values, which lie in memory in any order and broadcast. */

#include "../product.h"

/* In `stack`, each axis before the matrices steps through a and b, the innermost first. */
typedef struct {
    isize rows, depth, columns, a_row, a_depth, b_depth, b_column, rank;
    loop stack[8];
    activation then;
} matrix_product;

/* One matrix of b as the panels that `multiply` reads, with zeros after its last column. */
INLINE void pack_columns(const matrix_product *m, const float *b, float *packed)
{
    for (isize first = 0; first < m->columns; first += PANEL)
        for (isize k = 0; k < m->depth; k++, packed += PANEL) {
            const float *const from = b + k * m->b_depth + first * m->b_column;
            const isize count = least(m->columns - first, PANEL);
            if (count < PANEL) clear_floats(packed, PANEL);
            for (isize j = 0; j < count; j++) packed[j] = from[j * m->b_column];
        }
}

/* `packed` has room for the depth times the columns, rounded up to whole panels. */
KERNEL void matmul(const matrix_product *m, const float *a, const float *b, float *out,
                   float *packed)
{
    product p = {NULL, packed, NULL, {{m->rows, m->a_row, m->columns}, ONCE, ONCE},
                 {{m->depth, m->a_depth, PANEL}, ONCE, ONCE}, m->columns, m->depth * PANEL,
                 {NULL, NULL, m->then}, 1};
    isize count = 1, held = -1;
    for (isize axis = 0; axis < m->rank; axis++) count *= m->stack[axis].count;
    for (isize n = 0; n < count; n++) {
        isize i = 0, j = 0;
        for (isize axis = 0, rest = n; axis < m->rank; rest /= m->stack[axis++].count) {
            const loop along = m->stack[axis];
            i += rest % along.count * along.a, j += rest % along.count * along.b;
        }
        if (j != held) pack_columns(m, b + (held = j), packed);
        p.a = a + i, p.out = out + n * m->rows * m->columns;
        multiply(&p);
    }
}
