/* Products of matrices with any steps. */

#include "../copying.h"
#include "../product.h"
#include "filters.h"

/* A task packs this many rows of this many columns of b at a time, which stay in the cache. */
#define BLOCK_DEPTH 256
#define BLOCK_COLUMNS 128
#define BLOCK_ROWS 240
/* With fewer multiply-adds, moving the matrices between cores costs more than sharing saves. */
#define SHARED_PRODUCTS (1 << 21)

typedef struct { isize matrix, row, column; } matrix_steps;

/* `count` products of (height, depth) and (depth, width). */
typedef struct { isize count, height, depth, width; matrix_steps a, b; } matmul_shape;

typedef struct {
    matmul_shape shape;
    const float *a, *b, *bias;
    isize rows, columns, shards; /* A task's share of an output, and how many share the depth. */
    int packs_a;
    float *out;                  /* (shards, count, height, width) */
} matrices;

static void matmul_task(const void *job, isize index, float *packed)
{
    const matrices *m = job;
    const matmul_shape s = m->shape;
    const isize across = parts_of(s.width, m->columns), down = parts_of(s.height, m->rows);
    const isize shard = index % m->shards, left = index / m->shards % across * m->columns;
    const isize top = index / m->shards / across % down * m->rows;
    const isize matrix = index / m->shards / across / down;
    const isize first = s.depth * shard / m->shards, end = s.depth * (shard + 1) / m->shards;
    const float *a = m->a + matrix * s.a.matrix + top * s.a.row;
    const float *b = m->b + matrix * s.b.matrix + left * s.b.column;
    product p = {.out = m->out + ((shard * s.count + matrix) * s.height + top) * s.width + left,
                 .rows = {{least(m->rows, s.height - top), s.a.row, s.width}, ONCE, ONCE},
                 .depth = {{0, s.a.column, PANEL}, ONCE, ONCE},
                 .columns = least(m->columns, s.width - left),
                 .last.bias = m->bias && !shard ? m->bias + left : NULL};
    for (isize k = first; k < end; k += BLOCK_DEPTH) {
        const isize depth = p.depth[0].count = least(BLOCK_DEPTH, end - k);
        p.a = a + k * s.a.column, p.b = packed, p.panel = depth * PANEL;
        for (isize j = 0; j < p.columns; j += PANEL) {
            const isize count = least(PANEL, p.columns - j);
            if (count < PANEL) clear_floats(packed + j * depth, p.panel);
            copy_matrix((copy_axis){count, s.b.column, 1}, (copy_axis){depth, s.b.row, PANEL},
                        b + k * s.b.row + j * s.b.column, packed + j * depth);
        }
        if (m->packs_a) {
            const isize pitch = round_up(p.rows[0].count, 2 * PANEL) + PANEL;
            float *columns = packed + BLOCK_DEPTH * BLOCK_COLUMNS;
            copy_matrix((copy_axis){p.rows[0].count, 1, 1}, (copy_axis){depth, s.a.column, pitch},
                        p.a, columns);
            p.a = columns, p.depth[0].a = pitch;
        }
        multiply(&p);
        p.last.addend = p.out, p.last.bias = NULL;
    }
}

/* `bias` has a number for each column, or is NULL. */
EXPORT void matmul(resources *call, const matmul_shape *shape, const float *a, const float *b,
                   const float *bias, float *out)
{
    const matmul_shape s = *shape;
    matrices m = {s, a, b, NULL, s.height, BLOCK_COLUMNS, 1, 0, out};
    const isize size = s.count * s.height * s.width;
    const isize all = size * s.depth < SHARED_PRODUCTS ? 1 : 8;
    const isize wanted = parts_of(all, s.count);
    while (m.columns > 2 * PANEL && parts_of(s.width, m.columns) < wanted) m.columns /= 2;
    const isize across = parts_of(s.width, m.columns);
    if (s.depth >= 8 * s.height) m.shards = least(parts_of(wanted, across), s.depth);
    else m.rows = least(round_up(parts_of(s.height, parts_of(wanted, across)), 24), BLOCK_ROWS);
    if (m.shards > 1) m.out = reserve(call, m.shards * size);
    float *padded = reserve(call, s.width + PANEL);
    /* The long columns of a transposed a would push each other from the cache. */
    m.packs_a = s.a.row == 1 && s.a.column >= 1024 && m.columns > 2 * PANEL;
    const isize room_for_a = m.packs_a ? BLOCK_DEPTH * (m.rows + 3 * PANEL) : 0;
    if (!reserved(call, BLOCK_DEPTH * BLOCK_COLUMNS + room_for_a)) return;
    m.bias = padded_bias(padded, bias, s.width);
    if (all == 1) call->threads = 1;
    share(call, matmul_task, &m, s.count * m.shards * across * parts_of(s.height, m.rows));
    if (m.shards == 1) return;
    copy_floats(out, m.out, size);
    for (isize shard = 1; shard < m.shards; shard++)
        INDEPENDENT for (isize i = 0; i < size; i++) out[i] += m.out[shard * size + i];
}
