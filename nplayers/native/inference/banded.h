/* A banded quadratic form: the sum of tile . (block * window) over the tiles of a grid.
 *
 * Windows that have the same block, of one sample or of several, take it four at a time. So it is
 * read from memory once, and each of its vectors serves four multiply-adds. */

#include "../vector.h"

/* Tiles on one axis, whose windows lie `step` apart. The `repeated` one of the `stored` blocks
 * serves all that lack their own. */
typedef struct { isize tiles, stored, repeated, step; } block_axis;

/* A block is `pieces` pieces. Each is three of its rows, without the zeros at their ends. */
typedef struct { block_axis across, down; isize pieces; double scale; } banded_form;

/* A piece is a row of a table, with these columns. Its weights start at panel WEIGHTS, and have a
 * panel of each row in turn. They meet the window from FIRST_INPUT to END_INPUT. OWN is the first
 * of three places in the window: those of the tile's numbers that the rows stand for. */
enum { WEIGHTS, FIRST_INPUT, END_INPUT, OWN, PIECE_COLUMNS = OWN + 3 };

/* A window, its terms so far, and the total that they are for. `terms` is here, in memory, since
 * the sums of a piece need every register. */
typedef struct { const float *window; double *total; floats terms; } window_sum;

/* Short of registers, GCC would load a vector again for each of its uses, at half the speed. */
INLINE floats load_once(const float *from) { return *(const volatile unaligned_floats *)from; }

INLINE void add_windows(const banded_form *form, const int32_t *piece, const float *weights,
                        window_sum *to, const int count)
{
    for (isize left = form->pieces; left; left--, piece += PIECE_COLUMNS) {
        const float *panels = weights + (isize)piece[WEIGHTS] * PANEL;
        floats sums[3][4];
        UNROLLED for (int r = 0; r < 3; r++)
            UNROLLED for (int w = 0; w < count; w++) sums[r][w] = splat(0);
        for (isize k = piece[FIRST_INPUT]; k < piece[END_INPUT]; panels += 2 * PANEL) {
            ROLLED for (const isize end = k + PANEL; k < end; k += LANES, panels += LANES) {
                floats rows[3];
                UNROLLED for (int r = 0; r < 3; r++) rows[r] = load_once(panels + r * PANEL);
                UNROLLED for (int w = 0; w < count; w++) {
                    const floats x = load_once(to[w].window + k);
                    UNROLLED for (int r = 0; r < 3; r++) sums[r][w] += rows[r] * x;
                }
            }
        }
        UNROLLED for (int w = 0; w < count; w++)
            UNROLLED for (int r = 0; r < 3; r++)
                to[w].terms += sums[r][w] * splat(to[w].window[piece[OWN + r]]);
    }
    UNROLLED for (int w = 0; w < count; w++)
        *to[w].total += form->scale * sum_of_lanes(to[w].terms);
}

KERNEL void add_four_windows(const banded_form *form, const int32_t *pieces, const float *weights,
                             window_sum *to)
{
    add_windows(form, pieces, weights, to, 4);
}

/* The first tile that a stored block serves. */
INLINE isize first_tile(const block_axis *axis, isize stored)
{
    return stored > axis->repeated ? stored + axis->tiles - axis->stored : stored;
}

/* Add the form to each sample's total. Their windows lie `pitch` apart. */
KERNEL void add_quadratic(const banded_form *form, const int32_t *pieces, const float *weights,
                          const float *windows, double *totals, isize samples, isize pitch)
{
    const block_axis *across = &form->across, *down = &form->down;
    for (isize a = 0; a < across->stored; a++) {
        for (isize d = 0; d < down->stored; d++, pieces += form->pieces * PIECE_COLUMNS) {
            window_sum waiting[4];
            int count = 0;
            for (isize x = first_tile(across, a); x < first_tile(across, a + 1); x++) {
                for (isize y = first_tile(down, d); y < first_tile(down, d + 1); y++) {
                    const float *window = windows + x * across->step + y * down->step;
                    for (isize n = 0; n < samples; n++) {
                        waiting[count++] = (window_sum){window + n * pitch, totals + n, splat(0)};
                        if (count == 4) add_four_windows(form, pieces, weights, waiting), count = 0;
                    }
                }
            }
            while (count) add_windows(form, pieces, weights, waiting + --count, 1);
        }
    }
}
