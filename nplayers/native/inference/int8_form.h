/* banded.h's quadratic form for one sample, with weights that are stored as int8. Each column of
 * stored blocks has one of the `scales`. */

#include "banded.h"

INLINE float window_term(const int32_t *piece, isize count, const int8_t *weights,
                         const float *window)
{
    float total = 0;
    for (; count; count--, piece += PIECE_COLUMNS) {
        const int8_t *panels = weights + (isize)piece[WEIGHTS] * PANEL;
        float sums[3] = {0};
        for (isize k = piece[FIRST_INPUT]; k < piece[END_INPUT]; k += PANEL, panels += 3 * PANEL)
            for (int i = 0; i < PANEL; i++)
                UNROLLED for (int r = 0; r < 3; r++)
                    sums[r] += panels[r * PANEL + i] * window[k + i];
        UNROLLED for (int r = 0; r < 3; r++) total += sums[r] * window[piece[OWN + r]];
    }
    return total;
}

KERNEL double int8_quadratic(const banded_form *form, const int32_t *pieces, const int8_t *weights,
                             const float *windows, const float *scales)
{
    const block_axis *across = &form->across, *down = &form->down;
    double total = 0;
    for (isize a = 0; a < across->stored; a++)
        for (isize d = 0; d < down->stored; d++, pieces += form->pieces * PIECE_COLUMNS)
            for (isize x = first_tile(across, a); x < first_tile(across, a + 1); x++)
                for (isize y = first_tile(down, d); y < first_tile(down, d + 1); y++) {
                    const float *window = windows + x * across->step + y * down->step;
                    total += (double)scales[a] * window_term(pieces, form->pieces, weights, window);
                }
    return form->scale * total;
}
