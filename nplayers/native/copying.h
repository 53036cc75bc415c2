/* Copies between arrays of any steps: transposes, slices, and parts of a larger array. */

#include "vector.h"

#define MOST_AXES 8

/* An axis with its steps through the source and the target. */
typedef struct { isize count, from, to; } copy_axis;

/* The two innermost axes, `columns` and then `rows`, come first. Together they are a matrix. */
typedef struct { isize rank; copy_axis axes[MOST_AXES]; } copy_plan;

/* Four columns, each of which is contiguous in the source, to rows of the target. */
INLINE void transpose_strip(const float *from, isize step, float *to, isize pitch, isize rows)
{
    isize r = 0;
    for (; r + 4 <= rows; r += 4) {
        const quad a = *(const quad *)(from + r), b = *(const quad *)(from + step + r);
        const quad c = *(const quad *)(from + 2 * step + r);
        const quad d = *(const quad *)(from + 3 * step + r);
        const quad ab0 = {a[0], b[0], a[1], b[1]}, ab2 = {a[2], b[2], a[3], b[3]};
        const quad cd0 = {c[0], d[0], c[1], d[1]}, cd2 = {c[2], d[2], c[3], d[3]};
        *(quad *)(to + r * pitch) = (quad){ab0[0], ab0[1], cd0[0], cd0[1]};
        *(quad *)(to + (r + 1) * pitch) = (quad){ab0[2], ab0[3], cd0[2], cd0[3]};
        *(quad *)(to + (r + 2) * pitch) = (quad){ab2[0], ab2[1], cd2[0], cd2[1]};
        *(quad *)(to + (r + 3) * pitch) = (quad){ab2[2], ab2[3], cd2[2], cd2[3]};
    }
    for (; r < rows; r++)
        for (int c = 0; c < 4; c++) to[r * pitch + c] = from[c * step + r];
}

/* Rows of `half` to twice as many numbers, each as two ends that may overlap: no inner loop. */
INLINE void copy_ends(isize count, copy_axis rows, const float *from, float *to, const int half)
{
    for (isize r = 0; r < rows.count; r++, from += rows.from, to += rows.to) {
        copy_floats(to, from, half);
        copy_floats(to + count - half, from + count - half, half);
    }
}

INLINE void copy_matrix(copy_axis columns, copy_axis rows, const float *from, float *to)
{
    if (columns.from == 1 && columns.to == 1 && columns.count >= 4) {
        if (columns.count <= 8) copy_ends(columns.count, rows, from, to, 4);
        else if (columns.count <= 16) copy_ends(columns.count, rows, from, to, 8);
        else if (columns.count <= 32) copy_ends(columns.count, rows, from, to, 16);
        else if (columns.count <= 64) copy_ends(columns.count, rows, from, to, 32);
        else
            for (isize r = 0; r < rows.count; r++)
                copy_floats(to + r * rows.to, from + r * rows.from, columns.count);
        return;
    }
    /* Few rows at a time, if they are so far apart that they would push each other from
     * the cache. */
    const isize block = rows.to >= 256 ? 8 : 64;
    for (isize top = 0; top < rows.count; top += block) {
        const isize high = least(block, rows.count - top);
        const float *source = from + top * rows.from;
        float *target = to + top * rows.to;
        const isize transposed = rows.from == 1 && columns.to == 1 ? columns.count / 4 * 4 : 0;
        for (isize c = 0; c < transposed; c += 4)
            transpose_strip(source + c * columns.from, columns.from, target + c, rows.to, high);
        for (isize c = transposed; c < columns.count; c++)
            for (isize r = 0; r < high; r++)
                target[r * rows.to + c * columns.to] = source[r * rows.from + c * columns.from];
    }
}

INLINE isize count_matrices(const copy_plan *plan)
{
    isize count = 1;
    for (isize i = 2; i < plan->rank; i++) count *= plan->axes[i].count;
    return count;
}

KERNEL void copy_matrices(const copy_plan *plan, isize first, isize end, const float *from,
                          float *to)
{
    for (isize matrix = first; matrix < end; matrix++) {
        isize source = 0, target = 0, rest = matrix;
        for (isize i = 2; i < plan->rank; rest /= plan->axes[i++].count) {
            source += rest % plan->axes[i].count * plan->axes[i].from;
            target += rest % plan->axes[i].count * plan->axes[i].to;
        }
        copy_matrix(plan->axes[0], plan->axes[1], from + source, to + target);
    }
}
