/* The geometry of a window that slides over channels-last images, and patches of its output. */

#include "vector.h"

/* Output i reads the inputs start + i * stride + tap * dilation. Outside `size` lies padding. */
typedef struct { isize size, count, taps, stride, dilation, start; } axis;

/* Sizes or steps over images, their rows and their columns. */
typedef struct { isize images, rows, columns; } triple;

/* From (images, y.size, x.size, channels) to (images, y.count, x.count, outputs). The last three
 * fields are the plan of `nplayers.native.geometry`, whose classes mirror these. */
typedef struct {
    axis y, x;
    isize images, channels, outputs, groups;
    triple steps;  /* Through the output, in floats. */
    triple patch;  /* How much of the output is computed at a time; or Winograd's tile. */
    isize tiles;   /* The same for Winograd's method, in its tiles. */
    isize scratch; /* The floats that one patch needs. */
} window;

typedef struct { triple first, size; } patch;

/* The inputs of a patch with their padding. Pixels are `channels` apart. */
typedef struct { const float *data; isize image, row; } inputs;

INLINE isize count_patches(const window *w)
{
    return parts_of(w->images, w->patch.images) * parts_of(w->y.count, w->patch.rows)
           * parts_of(w->x.count, w->patch.columns);
}

INLINE isize count_tiles(const window *w, int m)
{
    return w->images * parts_of(w->y.count, m) * parts_of(w->x.count, m);
}

INLINE patch patch_at(const window *w, isize index)
{
    isize across = parts_of(w->x.count, w->patch.columns);
    isize down = parts_of(w->y.count, w->patch.rows);
    triple first = {index / across / down * w->patch.images, index / across % down * w->patch.rows,
                    index % across * w->patch.columns};
    triple size = {least(w->patch.images, w->images - first.images),
                   least(w->patch.rows, w->y.count - first.rows),
                   least(w->patch.columns, w->x.count - first.columns)};
    return (patch){first, size};
}

/* Where a patch starts in the output. */
INLINE isize patch_place(const window *w, const patch *p)
{
    return p->first.images * w->steps.images + p->first.rows * w->steps.rows
           + p->first.columns * w->steps.columns;
}

INLINE isize span(const axis *a, isize count)
{
    return (count - 1) * a->stride + (a->taps - 1) * a->dilation + 1;
}

/* The inputs of a patch: in place if they need no padding, else copied into `scratch`. Either
 * way, `slack` floats after the last one can be read. */
KERNEL inputs patch_inputs(const window *w, const patch *p, const float *x, isize slack,
                           float *scratch)
{
    const isize c = w->channels, row = w->x.size * c, image = w->y.size * row;
    const isize top = w->y.start + p->first.rows * w->y.stride;
    const isize left = w->x.start + p->first.columns * w->x.stride;
    const isize height = span(&w->y, p->size.rows), width = span(&w->x, p->size.columns);
    x += p->first.images * image;
    if (!slack && top >= 0 && left >= 0 && top + height <= w->y.size && left + width <= w->x.size)
        return (inputs){x + top * row + left * c, image, row};

    const isize before = least(most(-left, 0), width);
    const isize real = most(least(left + width, w->x.size) - most(left, 0), 0);
    float *to = scratch, *written = scratch;
    for (isize n = 0; n < p->size.images; n++) {
        for (isize y = top; y < top + height; y++, to += width * c) {
            if (y < 0 || y >= w->y.size || !real) continue;
            clear_floats(written, to + before * c - written);
            copy_floats(to + before * c, x + n * image + y * row + most(left, 0) * c, real * c);
            written = to + (before + real) * c;
        }
    }
    clear_floats(written, to + slack - written);
    return (inputs){scratch, height * width * c, width * c};
}

/* The same epilogue, for a result that starts at `channel` and `place`. */
INLINE epilogue moved(epilogue last, isize channel, isize place)
{
    if (last.bias) last.bias += channel;
    if (last.addend) last.addend += place;
    return last;
}
