/* Convolution of any geometry, as a product of its windows with its weights.
 *
 * The weights are packed as (groups, panels, y.taps, x.taps, channels / groups, PANEL), with
 * zeros after each group's last output. */

#include "product.h"
#include "window.h"

INLINE isize window_floats(const window *w)
{
    return w->y.taps * w->x.taps * (w->channels / w->groups);
}

INLINE isize packed_group(const window *w)
{
    return window_floats(w) * round_up(w->outputs / w->groups, PANEL);
}

/* The nest over a patch's pixels: through its inputs, and through an array with these `steps`. */
INLINE void over_pixels(loop *nest, const window *w, const patch *p, const inputs *in, triple steps)
{
    nest[0] = (loop){p->size.columns, w->x.stride * w->channels, steps.columns};
    nest[1] = (loop){p->size.rows, w->y.stride * in->row, steps.rows};
    nest[2] = (loop){p->size.images, in->image, steps.images};
    merge_loops(nest);
}

/* The nest over one window of one group: through the inputs, and through weights `pitch` apart. */
INLINE void over_window(loop *nest, const window *w, const inputs *in, isize pitch)
{
    const isize channels = w->channels / w->groups;
    nest[0] = (loop){channels, 1, pitch};
    nest[1] = (loop){w->x.taps, w->x.dilation * w->channels, channels * pitch};
    nest[2] = (loop){w->y.taps, w->y.dilation * in->row, w->x.taps * channels * pitch};
    merge_loops(nest);
}

INLINE void convolve_patch(const window *w, isize index, const float *x, const float *packed,
                           const epilogue *last, float *out, float *scratch, lookahead *two)
{
    const patch p = patch_at(w, index);
    const inputs in = patch_inputs(w, &p, x, 0, scratch);
    product m;
    m.columns = w->outputs / w->groups, m.panel = window_floats(w) * PANEL;
    m.adjoining = !last->addend && w->steps.columns == m.columns && p.size.columns == w->x.count
                  && w->steps.rows == w->x.count * m.columns
                  && (p.size.images == 1 || w->steps.images == p.size.rows * w->steps.rows);
    over_pixels(m.rows, w, &p, &in, w->steps);
    over_window(m.depth, w, &in, PANEL);
    for (isize group = 0; group < w->groups; group++) {
        isize place = patch_place(w, &p) + group * m.columns;
        m.a = in.data + group * (w->channels / w->groups);
        m.b = packed + group * packed_group(w);
        m.out = out + place;
        m.last = moved(*last, group * m.columns, place);
        multiply_ahead(&m, two);
    }
}

KERNEL void direct_patch(const window *w, isize index, const float *x, const float *packed,
                         const epilogue *last, float *out, float *scratch)
{
    convolve_patch(w, index, x, packed, last, out, scratch, NULL);
}
