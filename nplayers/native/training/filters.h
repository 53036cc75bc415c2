/* What the convolutions' drivers share: their arguments, and sums of gradients in a fixed order. */

#include "../product.h"
#include "../window.h"
#include "team.h"

/* Weights, or their gradient, as (groups, outputs, channels, y.taps, x.taps) with any steps. */
typedef struct { float *data; isize group, output, channel, row, column; } filters;

typedef struct {
    const window *w;
    const float *x, *g; /* The input, and the gradient for the output. */
    filters weights, gradient;
    epilogue last;
    float *out, *packed;
    float *sums;        /* The gradient's partial sums, one for each shard. */
    isize shards, slices;
} convolution;

/* A copy of the bias that can be read in whole vectors, or NULL for none. */
static float *padded_bias(float *to, const float *bias, isize outputs)
{
    if (!bias) return NULL;
    copy_floats(to, bias, outputs);
    clear_floats(to + outputs, PANEL);
    return to;
}

/* One of the two lookaheads of `multiply_ahead`: for `size` floats from an address on, during so
 * many multiply-adds of `vectors`. */
static lookahead ahead_of(uintptr_t address, isize size, isize vectors)
{
    const isize steps = parts_of(vectors, 2 * 6 * WIDEST);
    return (lookahead){address, (uintptr_t)least(parts_of(4 * size, steps), 64)};
}

/* Each shard sums the gradient over its own run of the `parts` of a batch. More shards keep more
 * threads busy, but each costs `size` floats to clear and to add up. */
static isize count_shards(isize parts, isize size, isize wanted)
{
    isize shards = 16;
    while (shards > 1 && (shards > parts || shards > wanted || shards * size > (1 << 22)))
        shards /= 2;
    return shards;
}

INLINE floats sum_shards(const float *first, isize shards, isize size)
{
    floats total = load(first);
    for (isize shard = 1; shard < shards; shard++) total += load(first + shard * size);
    return total;
}

INLINE floats gather(const float *from, isize step, isize count)
{
    floats value = {0};
    if (count >= LANES) {
        UNROLLED for (int lane = 0; lane < LANES; lane++) value[lane] = from[lane * step];
    } else {
        for (isize lane = 0; lane < count; lane++) value[lane] = from[lane * step];
    }
    return value;
}

INLINE void scatter(float *to, isize step, isize count, floats value)
{
    for (isize lane = 0; lane < least(count, LANES); lane++) to[lane * step] = value[lane];
}
