/* The two functions of a recurrent cell's gates, on vectors. NaN passes through both. */

#include "vector.h"

/* tanh as a ratio of polynomials, fitted for the least relative error: 4e-7 with rounding.
 * It takes a third of the time of one through exp, and is exactly 1 from 9 on. */
INLINE floats gate_tanh(floats value)
{
    const floats x = at_most(at_least(value, splat(-9)), splat(9)), s = x * x;
    const floats above = 3.49898753e-3f + s * (2.06611221e-5f + s * 1.34196245e-8f);
    const floats below = 2.58901734e-2f + s * (3.29102448e-4f + s * 7.80464916e-7f);
    return x * (1.0f + s * (0.133839726f + s * above)) / (1.0f + s * (0.467172951f + s * below));
}

INLINE floats gate_sigmoid(floats value) { return 0.5f + 0.5f * gate_tanh(0.5f * value); }
