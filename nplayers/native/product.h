/* The matrix product in which nearly all of the arithmetic is done.
 *
 * Its rows and its depth are each a nest of three loops with any steps. So the windows of a
 * convolution are a matrix that is read in place, and so is their transpose, for the gradient. */

#include "vector.h"

/* Six rows of this many vectors fill the registers, beside one row of b and one number of a. */
#if LANES == 16 || LANES == 1 || defined(__aarch64__)
#define WIDEST 4
#else
#define WIDEST 2
#endif
/* The rows of a tile. One vector gets eight, since fewer sums would wait for each other's
 * multiply-adds. A processor with no vectors has too few registers for more than four pointers. */
#ifdef __wasm_simd128__ /* An engine keeps some registers for itself, and has no multiply-add. */
#define HEIGHT(width) ((width) == 1 ? 8 : 4)
#else
#define HEIGHT(width) (LANES == 1 ? 4 : (width) == 1 ? 8 : (width) <= WIDEST ? 6 : 4)
#endif
/* The most rows and vectors of a tile, on any target. */
#define TALLEST 8
#define BROADEST 4

/* A loop that steps through two arrays. In a nest the innermost comes first. */
typedef struct { isize count, a, b; } loop;

/* out[row, column] = sum of a[row, k] * b[k, column] over k.
 *
 * `rows` steps through a and out, and `depth` through a and b. The columns of b lie side by side
 * in panels of PANEL, which are `panel` floats apart, and can be read up to a whole vector. */
typedef struct {
    const float *a, *b;
    float *out;
    loop rows[3], depth[3];
    isize columns, panel;
    epilogue last;
    int adjoining; /* Each row of out starts where the last one ends, and there is no addend. */
} product;

#define ONCE {1, 0, 0}

/* A place in a nest of loops. */
typedef struct { isize inner, middle, a, b; } cursor;

INLINE void advance(const loop *nest, cursor *at)
{
    at->a += nest[0].a, at->b += nest[0].b;
    if (++at->inner < nest[0].count) return;
    at->inner = 0;
    at->a += nest[1].a - nest[0].count * nest[0].a;
    at->b += nest[1].b - nest[0].count * nest[0].b;
    if (++at->middle < nest[1].count) return;
    at->middle = 0;
    at->a += nest[2].a - nest[1].count * nest[1].a;
    at->b += nest[2].b - nest[1].count * nest[1].b;
}

/* The next `height` places of a nest. Past the `left` that remain, the last one repeats. */
INLINE void take_rows(const loop *nest, cursor *at, isize left, const int height,
                      const float *base, const float **a, isize *places)
{
    if (at->inner + height < nest[0].count) {
        UNROLLED for (int r = 0; r < height; r++) {
            a[r] = base + at->a + r * nest[0].a;
            places[r] = at->b + r * nest[0].b;
        }
        at->inner += height, at->a += height * nest[0].a, at->b += height * nest[0].b;
        return;
    }
    UNROLLED for (int r = 0; r < height; r++) {
        a[r] = base + at->a, places[r] = at->b;
        if (r + 1 < left || r + 1 == height) advance(nest, at);
    }
}

/* Join the loops of a nest that only continue each other, so that the innermost is long. */
KERNEL void merge_loops(loop *nest)
{
    for (int outer = 1; outer >= 0; outer--) {
        loop *in = nest + outer, *out = in + 1;
        if (in->count == 1) *in = *out;
        else if (out->a == in->count * in->a && out->b == in->count * in->b)
            in->count *= out->count;
        else continue;
        for (; out < nest + 2; out++) out[0] = out[1];
        nest[2] = (loop)ONCE;
    }
}

/* Runs the statement for each row r and vector v of a tile. It is one loop, since Clang unrolls
 * two too late to keep a tile of one vector in registers. */
#define EACH_SUM(statement)                             \
    UNROLLED for (int s = 0; s < height * width; s++) { \
        const int r = s / width, v = s % width;         \
        statement;                                      \
    }

/* Memory that is wanted soon. A product leaves the bus idle, and fetches `step` bytes of it with
 * each step of its depth. */
typedef struct { uintptr_t next, step; } lookahead;

/* One run of the depth: from index i of the rows of a, and a `row` of b. `soon` may be NULL. */
INLINE void add_products(floats sums[][BROADEST], const float **a, isize i, const float *row,
                         loop depth, isize panel, lookahead *soon, const int height,
                         const int width)
{
    isize k = depth.count;
#if LANES == 1
    /* Four steps at constant offsets, since stepping the pointers costs as much as the loads. */
    if (depth.a == 1 && depth.b == PANEL) {
        ROLLED for (; k >= 4; k -= 4, i += 4, row += 4 * PANEL) {
            UNROLLED for (int step = 0; step < 4; step++) {
                EACH_SUM(sums[r][v] += a[r][i + step] * row[step * PANEL + v])
                __asm__("" ::: "memory"); /* Or GCC loads for all steps first, and spills. */
            }
        }
    }
#endif
    ROLLED for (; k; k--, i += depth.a, row += depth.b) {
        floats weights[BROADEST];
        /* Hides how `i` changes, or each row would get a pointer of its own to step. */
        __asm__("" : "+r"(i));
        if (soon) __builtin_prefetch((const void *)(soon->next += soon->step));
        UNROLLED for (int v = 0; v < width; v++) {
            weights[v] = load(row + v * LANES / PANEL * panel + v * LANES % PANEL);
#if defined(__AVX__) && LANES <= 8
            /* Or GCC may load it again for each row. */
            __asm__("" : "+x"(weights[v]));
#endif
        }
        EACH_SUM(sums[r][v] += splat(a[r][i]) * weights[v])
    }
}

/* Tiles of `height` rows and `width` vectors, held in registers, from `column` on. They take turns
 * at the `two` lookaheads, which may be NULL. */
INLINE void multiply_tiles(const product *p, lookahead *two, cursor *at, isize left, isize column,
                           const int height, const int width)
{
    const float *b = p->b + column / PANEL * p->panel + column % PANEL;
    const isize panel = p->panel, room = p->columns - column;
    const loop inner = p->depth[0];
    for (; left > 0; left -= height) {
        const float *a[TALLEST];
        isize places[TALLEST];
        floats sums[TALLEST][BROADEST], bias[BROADEST];
        take_rows(p->rows, at, left, height, p->a, a, places);
        UNROLLED for (int v = 0; v < width; v++)
            bias[v] = p->last.bias ? load(p->last.bias + column + v * LANES) : splat(0);
        EACH_SUM(sums[r][v] = bias[v])

        cursor run = {0, 0, 0, 0};
        lookahead soon = two ? two[0] : (lookahead){0, 0};
        for (isize runs = p->depth[1].count * p->depth[2].count; runs; runs--) {
            if (two) add_products(sums, a, run.a, b + run.b, inner, panel, &soon, height, width);
            else add_products(sums, a, run.a, b + run.b, inner, panel, NULL, height, width);
            run.a += p->depth[1].a, run.b += p->depth[1].b;
            if (++run.middle == p->depth[1].count) {
                run.middle = 0;
                run.a += p->depth[2].a - p->depth[1].count * p->depth[1].a;
                run.b += p->depth[2].b - p->depth[1].count * p->depth[1].b;
            }
        }
        if (two) two[0] = two[1], two[1] = soon;

        float *out = p->out + column;
        /* A lone strip's ragged vector may run over into rows that are still to be written. */
        const int overruns = p->adjoining && !column && (left - height) * room >= LANES;
        if (left < height || (room < width * LANES && !overruns)) {
            floats edge[6 * WIDEST]; /* A copy, since indexing `sums` would put it in memory. */
            EACH_SUM(edge[r * width + v] = sums[r][v])
            const epilogue last = p->last;
            ROLLED for (isize r = 0; r < least(left, height); r++)
                UNROLLED for (int v = 0; v < width; v++)
                    finish(&last, edge[r * width + v], p->out, places[r] + column + v * LANES,
                           v + 1 < width ? LANES : room - v * LANES);
            continue;
        }
        if (p->last.addend) {
            const float *addend = p->last.addend + column;
            EACH_SUM(sums[r][v] += load(addend + places[r] + v * LANES))
        }
        if (p->last.then.kind != KEEP) {
            EACH_SUM(sums[r][v] = activate(&p->last.then, sums[r][v]))
        }
        EACH_SUM(store(out + places[r] + v * LANES, sums[r][v]))
    }
}

/* All rows of a strip of columns. Tiles of four rows finish it where that wastes less. */
INLINE void multiply_strip(const product *p, lookahead *two, isize column, const int width)
{
    const int height = HEIGHT(width);
    isize rows = p->rows[0].count * p->rows[1].count * p->rows[2].count;
    isize rest = rows % height;
    if (rest > 4 || LANES == 1) rest = 0;
    else if (height == 6 && rest && rest <= 2 && rows > height) rest += height;
    cursor at = {0, 0, 0, 0};
    multiply_tiles(p, two, &at, rows - rest, column, height, width);
    multiply_tiles(p, two, &at, rest, column, 4, width);
}

KERNEL void multiply_1(const product *p, lookahead *two, isize j) { multiply_strip(p, two, j, 1); }
KERNEL void multiply_2(const product *p, lookahead *two, isize j) { multiply_strip(p, two, j, 2); }
KERNEL void multiply_3(const product *p, lookahead *two, isize j) { multiply_strip(p, two, j, 3); }
#if WIDEST == 4
KERNEL void multiply_4(const product *p, lookahead *two, isize j) { multiply_strip(p, two, j, 4); }
#endif

/* The vectors of the strip at `column`. On any target, a last three are faster as one strip, but
 * `add_products` can cross from one panel to the next only from a panel's start. */
INLINE isize strip_width(const product *p, isize column)
{
    const isize left = parts_of(p->columns - column, LANES);
    return left <= (LANES > 1 && column % PANEL ? 2 : 3) ? left : WIDEST;
}

INLINE void multiply_ahead(const product *p, lookahead *two)
{
    for (isize column = 0, width; column < p->columns; column += width * LANES) {
        width = strip_width(p, column);
        if (width == 1) multiply_1(p, two, column);
        else if (width == 3) multiply_3(p, two, column);
#if WIDEST == 4
        else if (width == 4) multiply_4(p, two, column);
#endif
        else multiply_2(p, two, column);
    }
}

INLINE void multiply(const product *p) { multiply_ahead(p, NULL); }
