/* Three of libm's functions without a call or a branch, so that loops over them vectorize. */

#include "vector.h"

/* 2 to the power of a whole number from -126 to 127. */
INLINE float power_of_two(int32_t exponent)
{
    const union { uint32_t bits; float value; } number = {(uint32_t)(exponent + 127) << 23};
    return number.value;
}

/* exp(x) = 2^n exp(r), with |r| <= log(2) / 2, where Taylor's series is within 1e-8. */
INLINE float inline_exp(float x)
{
    const float near = x > -104.0f ? (x < 89.0f ? x : 89.0f) : -104.0f;
    const int32_t n = (int32_t)(near * 1.44269504f + 256.5f) - 256;
    const float r = near - (float)n * 0.693359375f + (float)n * 2.12194440e-4f;
    const float high = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
    const float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * high)));
    const float value = series * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
    return x != x ? x : value;
}

INLINE float inline_tanh(float x)
{
    const float s = x * x, far = 1 - 2 / (inline_exp(2 * x) + 1);
    const float high = 2 / 15.0f + s * (-17 / 315.0f + s * (62 / 2835.0f));
    const float near = x * (1 + s * (-1 / 3.0f + s * high));
    return s < 0.09f ? near : far;
}

/* Within 2e-7: formula 7.1.26 of Abramowitz and Stegun. */
INLINE float inline_erfc(float x)
{
    const float t = 1 / (1 + 0.3275911f * fabsf(x));
    const float high = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    const float tail = t * (0.254829592f + t * (-0.284496736f + t * high)) * inline_exp(-x * x);
    return x < 0 ? 2 - tail : tail;
}
