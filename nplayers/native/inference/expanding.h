/* The weights that a downloaded program computes as it loads: see codegen/expanding.py. */

#include "../vector.h"

#define EXPANDED(bytes) static __attribute__((aligned(64))) struct { float at[(bytes + 3) / 4]; }

/* The stored weights are (blocks, taps, size). The steps are through the result. */
typedef struct { isize blocks, planes, taps, size, plane_step, block_step; } expansion;

/* It adds to a result that starts as zeros. Whole numbers stay exact, being far below 2^24. */
#define EXPAND(name, from, to)                                                                    \
    KERNEL void name(expansion e, const void *stored, const float *scales,                        \
                     const float *transform, void *result)                                        \
    {                                                                                             \
        for (isize block = 0; block < e.blocks; block++, scales += PANEL)                         \
            for (isize step = 0; step < e.planes * e.taps; step++) {                              \
                const isize tap = block * e.taps + step % e.taps;                                 \
                const from *in = (const from *)stored + tap * e.size;                             \
                to *out = (to *)result + block * e.block_step + step / e.taps * e.plane_step;     \
                const float factor = transform[step];                                             \
                for (isize i = 0; factor != 0 && i < e.size; i += PANEL)                          \
                    for (int j = 0; j < PANEL; j++)                                               \
                        out[i + j] = (to)(out[i + j] + factor * (scales[j] * in[i + j]));         \
            }                                                                                     \
    }

EXPAND(expand_float32_to_float32, float, float)
EXPAND(expand_int8_to_float32, int8_t, float)
EXPAND(expand_int8_to_int16, int8_t, int16_t)
