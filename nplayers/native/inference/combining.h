/* Element-wise arithmetic on up to three arrays, which broadcast. */

#include "../vector.h"

/* An axis of the output, which is contiguous, with its steps through the three inputs. Along the
 * innermost, which comes first, each step is 0 or 1. */
typedef struct { isize count, steps[3]; } broadcast_axis;

typedef struct {
    enum { FIRST, SUM, PRODUCT, PRODUCT_SUM, LEAKY, SELECT } operation;
    activation then;
    isize rank;
    broadcast_axis axes[8];
} combination;

INLINE floats operand(const float *from, isize step, isize i, isize count)
{
    return step ? load_some(from + i, count - i) : splat(*from);
}

INLINE void combine_row(const combination *how, const float *a, const float *b, const float *c,
                        float *out, const int operation)
{
    const broadcast_axis row = how->axes[0];
    const activation then = how->then;
    for (isize i = 0; i < row.count; i += LANES) {
        floats value = operand(a, row.steps[0], i, row.count);
        const floats second = operation == FIRST ? value : operand(b, row.steps[1], i, row.count);
        if (operation == SUM) value += second;
        if (operation == PRODUCT) value *= second;
        if (operation == PRODUCT_SUM)
            value = value * second + operand(c, row.steps[2], i, row.count);
        if (operation == LEAKY) value = choose(value > splat(0), value, value * second);
        if (operation == SELECT)
            value = choose(value != splat(0), second, operand(c, row.steps[2], i, row.count));
        store_some(out + i, activate(&then, value), row.count - i);
    }
}

/* An input that the operation does not read repeats the first. */
KERNEL void combine(const combination *how, const float *a, const float *b, const float *c,
                    float *out)
{
    isize place[8] = {0}, i = 0, j = 0, k = 0;
    for (;; out += how->axes[0].count) {
        switch (how->operation) {
        case FIRST: combine_row(how, a + i, b + j, c + k, out, FIRST); break;
        case SUM: combine_row(how, a + i, b + j, c + k, out, SUM); break;
        case PRODUCT: combine_row(how, a + i, b + j, c + k, out, PRODUCT); break;
        case PRODUCT_SUM: combine_row(how, a + i, b + j, c + k, out, PRODUCT_SUM); break;
        case LEAKY: combine_row(how, a + i, b + j, c + k, out, LEAKY); break;
        case SELECT: combine_row(how, a + i, b + j, c + k, out, SELECT); break;
        }
        for (isize at = 1;; at++) {
            if (at == how->rank) return;
            const broadcast_axis *outer = how->axes + at;
            const isize moves = ++place[at] < outer->count ? 1 : 1 - outer->count;
            i += moves * outer->steps[0], j += moves * outer->steps[1];
            k += moves * outer->steps[2];
            if (moves == 1) break;
            place[at] = 0;
        }
    }
}

KERNEL void fill(float *out, isize count, float value)
{
    for (isize i = 0; i < count; i += LANES) store_some(out + i, splat(value), count - i);
}
