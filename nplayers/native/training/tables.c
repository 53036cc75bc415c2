/* The categories of a table's cells, and their vectors. See `nplayers.kernels.tables`. */

#include "team.h"

#define KEY_BASE (1 << 24)
enum { NUMBER_SLOT = -1, GAP_SLOT = -2 };

/* The first of `count` sorted keys that is at least `wanted`. */
static isize first_key(const int64_t *keys, isize count, int64_t wanted)
{
    isize first = 0;
    while (count > 0) {
        const isize half = count / 2;
        if (keys[first + half] < wanted) first += half + 1, count -= half + 1;
        else count = half;
    }
    return first;
}

/* From cells (columns, samples) to their slots. */
EXPORT void find_slots(resources *call UNUSED, isize columns, isize count, isize categories,
                       const float *cells, const int64_t *keys, int64_t *slots)
{
    for (isize column = 0, first = 0, end; column < columns; column++, first = end) {
        const int64_t base = (int64_t)column * KEY_BASE;
        end = first + first_key(keys + first, categories - first, base + KEY_BASE);
        for (isize i = column * count; i < (column + 1) * count; i++) {
            const float cell = cells[i];
            slots[i] = first == end && cell == cell ? NUMBER_SLOT : GAP_SLOT;
            if (first == end || !(cell >= 0 && cell < KEY_BASE - 1 && floorf(cell) == cell))
                continue;
            const isize slot = first + first_key(keys + first, end - first, base + (int64_t)cell);
            if (slot < end && keys[slot] == base + (int64_t)cell) slots[i] = slot;
        }
    }
}

/* y is (columns, features, samples), and vectors are (categories, features). */
typedef struct { isize columns, features, samples, categories; } encoding;

/* Add each cell's vector, times its column's gain, to y; or `backward`, from y to the vector. */
EXPORT void add_vectors(resources *call UNUSED, const encoding *e, isize backward,
                        const int64_t *slots, const float *gains, float *y, float *vectors)
{
    for (isize column = 0; column < e->columns; column++) {
        for (isize n = 0; n < e->samples; n++) {
            const int64_t slot = slots[column * e->samples + n];
            if (slot < 0 || slot >= e->categories) continue;
            float *cell = y + column * e->features * e->samples + n;
            float *vector = vectors + slot * e->features;
            for (isize f = 0; f < e->features; f++) {
                if (backward) vector[f] += cell[f * e->samples] * gains[column];
                else cell[f * e->samples] += vector[f] * gains[column];
            }
        }
    }
}
