/* A GRU or an LSTM along one sequence, as in kernels/recurrent.py.
 *
 * A weight lies transposed, in panels: (columns / PANEL, depth, PANEL), where the columns are the
 * gates' units, with zeros after the last. The peepholes can be read a panel past their end. */

#include "../gates.h"
#include "../product.h"

/* The vectors of sums that are in registers at once: fewer would wait for each other. */
#define GATE_STRIP 8

typedef struct {
    enum { GRU, GRU_RESET_FIRST, LSTM } cell;
    int reverse, relu, sequence;
    isize steps, features, hidden, columns;
    isize x_step, x_feature;
    isize block; /* The steps whose inputs are multiplied together. */
} recurrent_layer;

/* With `scales`, one for each column, the weights are int8. */
typedef struct { const void *weights; const float *scales, *bias; isize depth; } gate_matrix;

INLINE floats load_gate_weights(const void *weights, isize place, const int is_int8)
{
    if (!is_int8) return load((const float *)weights + place);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = ((const int8_t *)weights)[place + i];
    return load(lanes);
}

INLINE void sum_strip(const gate_matrix *m, const float *x, isize step, isize column, float *out,
                      const int width, const int is_int8)
{
    const isize panel = m->depth * PANEL;
    isize place = column / PANEL * panel + column % PANEL;
    floats sums[GATE_STRIP];
    UNROLLED for (int v = 0; v < width; v++) sums[v] = splat(0);
    ROLLED for (isize k = m->depth; k; k--, x += step, place += PANEL) {
        const floats value = splat(*x);
        UNROLLED for (int v = 0; v < width; v++) {
            const isize at = place + v * LANES / PANEL * panel + v * LANES % PANEL;
            sums[v] += value * load_gate_weights(m->weights, at, is_int8);
        }
    }
    UNROLLED for (int v = 0; v < width; v++) {
        const isize at = column + v * LANES;
        store(out + at, (is_int8 ? sums[v] * load(m->scales + at) : sums[v]) + load(m->bias + at));
    }
}

/* The sums of the panels that hold the columns from `first` to before `end`. Going `backwards`
 * every other time starts with the weights that are still in the nearest cache. */
INLINE void sum_columns(const gate_matrix *m, const float *x, isize step, isize first, isize end,
                        int backwards, float *out, const int is_int8)
{
    first -= first % PANEL, end = round_up(end, PANEL);
    const isize strips = parts_of(end - first, GATE_STRIP * LANES);
    for (isize turn = 0; turn < strips; turn++) {
        const isize column = first + (backwards ? strips - 1 - turn : turn) * GATE_STRIP * LANES;
        const isize left = least(GATE_STRIP, (end - column) / LANES);
        UNROLLED for (int width = 1; width <= GATE_STRIP; width++)
            if ((width == GATE_STRIP || width * LANES % PANEL == 0) && width == left)
                sum_strip(m, x, step, column, out, width, is_int8);
    }
}

KERNEL void sum_float_columns(const gate_matrix *m, const float *x, isize step, isize first,
                              isize end, int backwards, float *out)
{
    sum_columns(m, x, step, first, end, backwards, out, 0);
}

KERNEL void sum_int8_columns(const gate_matrix *m, const float *x, isize step, isize first,
                             isize end, int backwards, float *out)
{
    sum_columns(m, x, step, first, end, backwards, out, 1);
}

/* The sums of `count` steps' inputs, of which the first to be used is at `x`. */
INLINE void sum_inputs(const recurrent_layer *l, const gate_matrix *m, const float *x, isize count,
                       float *out)
{
    const isize step = l->reverse ? -l->x_step : l->x_step;
    multiply(&(product){.a = x, .b = m->weights, .out = out, .last.bias = m->bias,
                        .rows = {{count, step, l->columns}, ONCE, ONCE},
                        .depth = {{m->depth, l->x_feature, PANEL}, ONCE, ONCE},
                        .columns = l->columns, .panel = m->depth * PANEL});
}

INLINE floats squash(const recurrent_layer *l, floats x)
{
    return l->relu ? rectified(x) : gate_tanh(x);
}

/* In what follows, a vector may reach past a gate's last unit. Those lanes are never used. */
INLINE void lstm_step(const recurrent_layer *l, const float *from_x, const float *from_h,
                      const float *peephole, float *h, float *c)
{
    const isize n = l->hidden;
    for (isize j = 0; j < n; j += LANES) {
        floats i = load(from_x + j) + load(from_h + j);
        floats f = load(from_x + n + j) + load(from_h + n + j);
        const floats g = squash(l, load(from_x + 2 * n + j) + load(from_h + 2 * n + j));
        const floats before = load(c + j);
        if (peephole) i += load(peephole + j) * before, f += load(peephole + n + j) * before;
        store(c + j, gate_sigmoid(i) * g + gate_sigmoid(f) * before);
    }
    for (isize j = 0; j < n; j += LANES) {
        floats o = load(from_x + 3 * n + j) + load(from_h + 3 * n + j);
        if (peephole) o += load(peephole + 2 * n + j) * load(c + j);
        store(h + j, gate_sigmoid(o) * squash(l, load(c + j)));
    }
}

INLINE void gru_gates(isize n, const float *from_x, const float *from_h, float *r, float *z)
{
    for (isize j = 0; j < n; j += LANES) {
        store(r + j, gate_sigmoid(load(from_x + j) + load(from_h + j)));
        store(z + j, gate_sigmoid(load(from_x + n + j) + load(from_h + n + j)));
    }
}

/* From the sums of n. Without `r`, the state was reset before its product. */
INLINE void gru_update(const recurrent_layer *l, const float *from_x, const float *from_h,
                       const float *r, const float *z, float *h)
{
    for (isize j = 0; j < l->hidden; j += LANES) {
        const floats reset = r ? load(r + j) * load(from_h + j) : load(from_h + j);
        const floats fresh = squash(l, load(from_x + j) + reset);
        store(h + j, fresh + load(z + j) * (load(h + j) - fresh));
    }
}

/* `memory` has room for three states in whole panels, `block` + 1 rows of sums, and a panel. */
INLINE void recur_with(const recurrent_layer *l, const float *x, const float *state,
                       const gate_matrix *of_x, const gate_matrix *of_h, const float *peephole,
                       float *out, float *memory, const int is_int8)
{
    const isize n = l->hidden, columns = l->columns, pitch = round_up(n, PANEL);
    float *const h = memory, *const c = h + pitch, *const r = c, *const z = c + pitch;
    float *const from_h = z + pitch, *const block = from_h + columns;
    void (*const sum)(const gate_matrix *, const float *, isize, isize, isize, int, float *)
        = is_int8 ? sum_int8_columns : sum_float_columns;
    clear_floats(memory, 3 * pitch + (l->block + 1) * columns + PANEL);
    if (state) copy_floats(h, state, n);
    if (state && l->cell == LSTM) copy_floats(c, state + n, n);
    for (isize turn = 0, row = 0; turn < l->steps; turn++, row = row + 1 < l->block ? row + 1 : 0) {
        const isize time = l->reverse ? l->steps - 1 - turn : turn;
        const float *const from_x = block + row * columns, *const input = x + time * l->x_step;
        if (is_int8) sum(of_x, input, l->x_feature, 0, columns, 0, block);
        else if (!row) sum_inputs(l, of_x, input, least(l->block, l->steps - turn), block);
        sum(of_h, h, 1, 0, l->cell == GRU_RESET_FIRST ? 2 * n : columns, turn % 2, from_h);
        if (l->cell == LSTM) {
            lstm_step(l, from_x, from_h, peephole, h, c);
        } else {
            gru_gates(n, from_x, from_h, r, z);
            if (l->cell == GRU_RESET_FIRST) {
                for (isize j = 0; j < n; j += LANES) store(r + j, load(r + j) * load(h + j));
                sum(of_h, r, 1, 2 * n, columns, 0, from_h);
            }
            gru_update(l, from_x + 2 * n, from_h + 2 * n, l->cell == GRU ? r : NULL, z, h);
        }
        if (l->sequence) copy_floats(out + time * n, h, n);
    }
    if (!l->sequence) copy_floats(out, h, n);
    if (l->cell == LSTM) copy_floats(out + (l->sequence ? l->steps : 1) * n, c, n);
}

KERNEL void recur(const recurrent_layer *l, const float *x, const float *state,
                  const float *weight_ih, const float *weight_hh, const float *bias_ih,
                  const float *bias_hh, const float *peephole, float *out, float *memory)
{
    const gate_matrix of_x = {weight_ih, NULL, bias_ih, l->features};
    const gate_matrix of_h = {weight_hh, NULL, bias_hh, l->hidden};
    recur_with(l, x, state, &of_x, &of_h, peephole, out, memory, 0);
}

/* Its `block` must be 1. */
KERNEL void recur_int8(const recurrent_layer *l, const float *x, const float *state,
                       const int8_t *weight_ih, const int8_t *weight_hh, const float *scales_ih,
                       const float *scales_hh, const float *bias_ih, const float *bias_hh,
                       const float *peephole, float *out, float *memory)
{
    const gate_matrix of_x = {weight_ih, scales_ih, bias_ih, l->features};
    const gate_matrix of_h = {weight_hh, scales_hh, bias_hh, l->hidden};
    recur_with(l, x, state, &of_x, &of_h, peephole, out, memory, 1);
}
