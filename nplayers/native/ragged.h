/* The last few columns of a plain product, which would fill only a quarter of the widest vector.
 *
 * Tensor neurons of 6x6 make 36 columns. So that their last four cost a quarter of a vector too,
 * the lanes hold four steps of the depth for each column, and are added up at the end. */

#include "plain.h"

/* Their weights are rearranged on the stack, of which an exported file may use little. */
#define DEEPEST_RAGGED 128

#if LANES == 16
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (truths){__VA_ARGS__})
#endif

/* The first halves of a and b, in turns. */
INLINE floats interleaved(floats a, floats b)
{
    return SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

/* The sums of neighbouring lanes: those of a, and then those of b. */
INLINE floats pair_sums(floats a, floats b)
{
    return SHUFFLE(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30)
         + SHUFFLE(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
}

/* Four floats, four times over. */
INLINE floats load_repeated(const float *from)
{
    floats value;
#ifdef __AVX512F__
    __asm__("vbroadcastf32x4 %1, %0" : "=v"(value) : "m"(*(const quad *)from));
#else
    for (int i = 0; i < LANES; i++) value[i] = from[i % 4];
#endif
    return value;
}

/* The four columns from `column` on. The depth runs along the rows of a, and four divides it. */
KERNEL void multiply_four(const product *p, isize column)
{
    const loop down = p->rows[0], depth = p->depth[0];
    const float *b = p->b + column / PANEL * p->panel;
    floats weights[DEEPEST_RAGGED / 4];
    for (isize k = 0; k < depth.count / 4; k++, b += 4 * depth.b)
        weights[k] = interleaved(interleaved(load(b), load(b + 2 * depth.b)),
                                 interleaved(load(b + depth.b), load(b + 3 * depth.b)));
    const float *from = p->a;
    float *out = p->out + column;
    for (isize top = 0; top < down.count; top += TALLEST) {
        const float *a[TALLEST];
        floats sums[TALLEST];
        UNROLLED for (int r = 0; r < TALLEST; r++)
            a[r] = from + least(top + r, down.count - 1) * down.a, sums[r] = splat(0);
        ROLLED for (isize k = 0; k < depth.count / 4; k++)
            UNROLLED for (int r = 0; r < TALLEST; r++)
                sums[r] += load_repeated(a[r] + 4 * k) * weights[k];
        union { floats whole[TALLEST / 4]; quad rows[TALLEST]; } totals;
        UNROLLED for (int r = 0; r < TALLEST; r += 4)
            totals.whole[r / 4] = pair_sums(pair_sums(sums[r], sums[r + 1]),
                                            pair_sums(sums[r + 2], sums[r + 3]));
        UNROLLED for (int r = 0; r < TALLEST; r++)
            if (top + r < down.count) *(quad *)(out + (top + r) * down.b) = totals.rows[r];
    }
}
#endif

/* A plain product with no addend, whose depth runs along the rows of a. It may have any number of
 * columns, and may write on to the end of their last vector. `next` may be NULL. */
INLINE void multiply_ragged(product p, const upcoming *next)
{
    const isize rest = p.columns % LANES, depth = p.depth[0].count;
    const int shares = LANES == 16 && rest && rest <= 4 && !(depth % 4) && depth <= DEEPEST_RAGGED;
    p.columns = shares ? p.columns - rest : round_up(p.columns, LANES);
    if (next) multiply_fetching(&p, *next);
    else multiply_plain(&p);
#if LANES == 16
    if (shares) multiply_four(&p, p.columns);
#endif
}
