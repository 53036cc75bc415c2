/* banded.h's quadratic form for one sample in little RAM: one strip of windows exists at a time. */

#include "banded.h"

/* A grid of (rows, channels, rest, columns) with its steps, and the strips that are cut from it. A
 * strip starts `beside` columns before its tiles, which are `wide`. */
typedef struct {
    isize rows, channels, rest, columns, steps[4];
    isize height, span, wide, beside;
} strip_plan;

INLINE void gather_strip(const strip_plan *p, const float *grid, isize across, float *to)
{
    const isize left = across * p->wide - p->beside;
    const isize first = most(-left, 0), end = least(p->span, p->columns - left);
    clear_floats(to, p->height * p->channels * p->rest * p->span);
    for (isize y = 0; y < p->rows; y++)
        for (isize c = 0; c < p->channels; c++)
            for (isize r = 0; r < p->rest; r++, to += p->span) {
                const float *line = grid + y * p->steps[0] + c * p->steps[1] + r * p->steps[2];
                for (isize i = first; i < end; i++) to[i] = line[(left + i) * p->steps[3]];
            }
}

/* The weights are floats, or with `bytes` int8. */
INLINE float window_term(const int32_t *piece, isize count, const void *weights,
                         const float *window, const int bytes)
{
    float total = 0;
    for (; count; count--, piece += PIECE_COLUMNS) {
        const float *panels = (const float *)weights + (bytes ? 0 : (isize)piece[WEIGHTS] * PANEL);
        const int8_t *whole = (const int8_t *)weights + (isize)piece[WEIGHTS] * PANEL;
        float sums[3] = {0};
        for (isize k = piece[FIRST_INPUT]; k < piece[END_INPUT]; k += PANEL) {
            UNROLLED for (int i = 0; i < PANEL; i++)
                UNROLLED for (int r = 0; r < 3; r++)
                    sums[r] += window[k + i]
                               * (bytes ? whole[r * PANEL + i] : panels[r * PANEL + i]);
            if (bytes) whole += 3 * PANEL;
            else panels += 3 * PANEL;
        }
        UNROLLED for (int r = 0; r < 3; r++) total += sums[r] * window[piece[OWN + r]];
    }
    return total;
}

/* The stored block that serves a tile. */
INLINE isize block_of(const block_axis *axis, isize tile)
{
    return most(tile - (axis->tiles - axis->stored), least(tile, axis->repeated));
}

/* With `scales`, one for each column of stored blocks, the weights are int8. */
INLINE double by_strips(const banded_form *form, const strip_plan *plan, const int32_t *pieces,
                        const void *weights, const float *grid, float *strip, const float *scales,
                        const int bytes)
{
    double total = 0;
    for (isize x = 0; x < form->across.tiles; x++) {
        const isize a = block_of(&form->across, x);
        double sum = 0;
        gather_strip(plan, grid, x, strip);
        for (isize y = 0; y < form->down.tiles; y++) {
            const isize block = a * form->down.stored + block_of(&form->down, y);
            sum += window_term(pieces + block * form->pieces * PIECE_COLUMNS, form->pieces, weights,
                               strip + y * form->down.step, bytes);
        }
        total += bytes ? scales[a] * sum : sum;
    }
    return form->scale * total;
}

KERNEL double float_quadratic(const banded_form *form, const strip_plan *plan,
                              const int32_t *pieces, const float *weights, const float *grid,
                              float *strip)
{
    return by_strips(form, plan, pieces, weights, grid, strip, NULL, 0);
}

KERNEL double int8_quadratic(const banded_form *form, const strip_plan *plan, const int32_t *pieces,
                             const int8_t *weights, const float *grid, float *strip,
                             const float *scales)
{
    return by_strips(form, plan, pieces, weights, grid, strip, scales, 1);
}
