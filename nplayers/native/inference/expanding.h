/* The weights that a downloaded program computes as it loads, from smaller ones that it stores. */

#include "../vector.h"

#define EXPANDED(bytes) static __attribute__((aligned(64))) struct { float at[(bytes + 3) / 4]; }

/* A matrix of (rows, depth) times each of `count` stored matrices of (depth, columns). Whole
 * numbers stay exact, since all sums of them are far below 2^24. */
#define EXPAND(name, from, to)                                                               \
    KERNEL void name(const float *transform, const void *stored, void *expanded, isize rows, \
                     isize count, isize depth, isize columns)                                \
    {                                                                                        \
        to *out = expanded;                                                                  \
        for (const from *in = stored; count; count--, in += depth * columns)                 \
            for (isize r = 0; r < rows; r++, out += columns)                                 \
                for (isize k = 0; k < depth; k++) {                                          \
                    const float factor = transform[r * depth + k];                           \
                    for (isize i = 0; factor != 0 && i < columns; i++)                       \
                        out[i] = (to)(out[i] + factor * in[k * columns + i]);                \
                }                                                                            \
    }

EXPAND(expand_float32_to_float32, float, float)
EXPAND(expand_int8_to_float32, int8_t, float)
EXPAND(expand_int8_to_int16, int8_t, int16_t)
