/* A product of two matrices with any steps. It beats BLAS where one side is short, as in a head. */

#include "../copying.h"
#include "../product.h"
#include "team.h"

/* A task packs this many rows of this many columns of b at a time, which stay in the cache. */
#define BLOCK_DEPTH 256
#define BLOCK_COLUMNS 128

typedef struct { const float *data; isize row, column; } matrix;

typedef struct {
    matrix a, b;
    isize height, depth, width;
    isize rows, columns, shards; /* A task's share of the output, and how many share the depth. */
    float *out;                  /* (shards, height, width) */
} matrices;

static void matmul_task(const void *job, isize index, float *packed)
{
    const matrices *m = job;
    const isize across = parts_of(m->width, m->columns), shard = index % m->shards;
    const isize left = index / m->shards % across * m->columns;
    const isize top = index / m->shards / across * m->rows;
    const isize first = m->depth * shard / m->shards, end = m->depth * (shard + 1) / m->shards;
    product p = {.b = packed, .out = m->out + (shard * m->height + top) * m->width + left,
                 .rows = {{least(m->rows, m->height - top), m->a.row, m->width}, ONCE, ONCE},
                 .depth = {{0, m->a.column, PANEL}, ONCE, ONCE},
                 .columns = least(m->columns, m->width - left)};
    for (isize k = first; k < end; k += BLOCK_DEPTH) {
        const isize depth = p.depth[0].count = least(BLOCK_DEPTH, end - k);
        p.a = m->a.data + top * m->a.row + k * m->a.column, p.panel = depth * PANEL;
        for (isize j = 0; j < p.columns; j += PANEL) {
            const isize count = least(PANEL, p.columns - j);
            if (count < PANEL) clear_floats(packed + j * depth, p.panel);
            copy_sheet((copy_axis){count, m->b.column, 1}, (copy_axis){depth, m->b.row, PANEL},
                       m->b.data + k * m->b.row + (left + j) * m->b.column, packed + j * depth);
        }
        multiply(&p);
        p.last.addend = p.out;
    }
}

EXPORT void matmul(resources *call, const isize *sizes, const float *a, const float *b, float *out)
{
    matrices m = {{a, sizes[3], sizes[4]}, {b, sizes[5], sizes[6]}, sizes[0], sizes[1], sizes[2],
                  sizes[0], BLOCK_COLUMNS, 1, out};
    const isize size = m.height * m.width, wanted = least(parts_of(size * m.depth, 1 << 18), 8);
    while (m.columns > 2 * PANEL && parts_of(m.width, m.columns) < wanted) m.columns /= 2;
    const isize across = parts_of(m.width, m.columns);
    if (m.depth >= 8 * m.height) m.shards = least(parts_of(wanted, across), m.depth);
    else m.rows = least(round_up(parts_of(m.height, parts_of(wanted, across)), 24), 240);
    if (m.shards > 1) m.out = reserve(call, m.shards * size);
    if (!reserved(call, BLOCK_DEPTH * BLOCK_COLUMNS)) return;
    share(call, matmul_task, &m, m.shards * across * parts_of(m.height, m.rows));
    if (m.shards == 1) return;
    copy_floats(out, m.out, size);
    for (isize shard = 1; shard < m.shards; shard++)
        INDEPENDENT for (isize i = 0; i < size; i++) out[i] += m.out[shard * size + i];
}
