/* The last four or fewer columns of a plain product, which would leave most of a vector empty.
 *
 * Tensor neurons of 6x6 make 36 columns, and those of 3x3x3 make 27. So that the last ones cost only
 * four lanes, a vector holds several steps of the depth for each, which are added up at the end. */

#include "plain.h"

/* Their weights are rearranged on the stack, of which an exported file may use little. */
#define DEEPEST_RAGGED 128
/* The steps of the depth in one vector. */
#define SHARED_STEPS (LANES / 4)

#if LANES >= 8
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (truths){__VA_ARGS__})
#endif

#if LANES == 16
/* The first halves of a and b, in turns. */
INLINE floats interleaved(floats a, floats b)
{
    return SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

/* The sums of neighboring lanes: those of a, and then those of b. */
INLINE floats pair_sums(floats a, floats b)
{
    return SHUFFLE(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30)
         + SHUFFLE(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
}

/* Four columns of neighboring rows, with each column's steps side by side. */
INLINE floats by_column(const float *b, isize step)
{
    return interleaved(interleaved(load(b), load(b + 2 * step)),
                       interleaved(load(b + step), load(b + 3 * step)));
}

/* The totals of the four columns, for each of SHARED_STEPS rows. */
INLINE floats column_totals(const floats *sums)
{
    return pair_sums(pair_sums(sums[0], sums[1]), pair_sums(sums[2], sums[3]));
}
#else
INLINE floats by_column(const float *b, isize step)
{
    return SHUFFLE(load(b), load(b + step), 0, 8, 1, 9, 2, 10, 3, 11);
}

INLINE floats column_totals(const floats *sums)
{
    const floats mixed = SHUFFLE(sums[0], sums[1], 0, 2, 8, 10, 4, 6, 12, 14)
                       + SHUFFLE(sums[0], sums[1], 1, 3, 9, 11, 5, 7, 13, 15);
    return SHUFFLE(mixed, mixed, 0, 1, 4, 5, 2, 3, 6, 7);
}
#endif

/* SHARED_STEPS floats, four times over. */
INLINE floats load_repeated(const float *from)
{
    floats value;
#if LANES == 16 && defined(__AVX512F__)
    __asm__("vbroadcastf32x4 %1, %0" : "=v"(value) : "m"(*(const quad *)from));
#elif LANES == 8 && defined(__AVX__)
    __asm__("vbroadcastsd %1, %0" : "=x"(value) : "m"(*(const float(*)[2])from));
#else
    for (int i = 0; i < LANES; i++) value[i] = from[i % SHARED_STEPS];
#endif
    return value;
}

/* The four columns from `column` on. The depth runs along the rows of a, which come in fours. */
INLINE void four_columns(const product *p, const floats *weights, isize top, isize end,
                         isize column, const int height)
{
    const loop down = p->rows[0];
    const isize last = p->depth[0].count - SHARED_STEPS;
    const float *a[TALLEST];
    float *out = p->out + column;
    UNROLLED for (int r = 0; r < height; r++) a[r] = p->a + r * down.a;
    for (; top < end; top += height) {
        floats sums[TALLEST];
        const floats *next = weights + 1;
        isize i = top * down.a;
        const isize stop = i + last;
        UNROLLED for (int r = 0; r < height; r++) sums[r] = load_repeated(a[r] + stop) * weights[0];
        ROLLED for (; i < stop; i += SHARED_STEPS, next++) {
            __asm__("" : "+r"(i)); /* As in `add_products`. */
            UNROLLED for (int r = 0; r < height; r++) sums[r] += load_repeated(a[r] + i) * *next;
        }
        union { floats whole[TALLEST / SHARED_STEPS]; quad rows[TALLEST]; } totals;
        UNROLLED for (int r = 0; r < height; r += SHARED_STEPS)
            totals.whole[r / SHARED_STEPS] = column_totals(sums + r);
        UNROLLED for (int r = 0; r < height; r++)
            *(quad *)(out + (top + r) * down.b) = totals.rows[r];
    }
}

KERNEL void multiply_four(const product *p, isize column)
{
    const isize rows = p->rows[0].count, step = p->depth[0].b;
    const isize last = p->depth[0].count - SHARED_STEPS;
    const float *b = p->b + column / PANEL * p->panel + column % PANEL;
    floats weights[DEEPEST_RAGGED / SHARED_STEPS], *next = weights;
    /* The first vector ends with the depth. Where that overlaps another one, it is zero. */
    *next++ = by_column(b + last * step, step);
    for (isize k = 0; k < last; k += SHARED_STEPS) *next++ = by_column(b + k * step, step);
    for (isize k = 0; k < round_up(last, SHARED_STEPS) - last; k++)
        UNROLLED for (int j = 0; j < 4; j++) weights[0][j * SHARED_STEPS + k] = 0;
    four_columns(p, weights, 0, rows - rows % TALLEST, column, TALLEST);
    four_columns(p, weights, rows - rows % TALLEST, rows, column, 4);
}
#endif

/* A plain product with no addend, whose depth of at least four runs along the rows of a. It may have
 * any number of columns, and may write on to the end of their last vector. `next` may be NULL. */
INLINE void multiply_ragged(product p, const upcoming *next)
{
    const isize rest = p.columns % LANES;
    const int shares = LANES >= 8 && rest && rest <= 4 && !(p.rows[0].count % 4)
                       && p.depth[0].count <= DEEPEST_RAGGED;
    p.columns = shares ? p.columns - rest : round_up(p.columns, LANES);
    if (next) multiply_fetching(&p, *next);
    else multiply_plain(&p);
#if LANES >= 8
    if (shares) multiply_four(&p, p.columns);
#endif
}
