/* A GRU or an LSTM in one direction, and its gradients, as in kernels/recurrent.py.
 *
 * A task takes a few samples through all the steps, so threads never wait for each other. A step
 * multiplies rows of [x | 1 | h] by one matrix, which holds both weights and the biases between
 * them. That gives four planes of sums: an LSTM's i, f, g and o; or a GRU's n from x, its r and z,
 * and its n from h. So x feeds the first `gates` planes, and h the last. */

#include "../copying.h"
#include "../gates.h"
#include "../product.h"
#include "team.h"

/* The weights' gradient takes this many rows at a time: more would leave the cache. */
#define RECENT_ROWS 96
/* Each shard of the batch sums a gradient of its own: more suit more threads, and cost memory. */
#define RECURRENT_SHARDS 8
/* A gradient that fades over the steps becomes 0 here, before it is denormal, which is slow. */
#define FADED 1e-27f

typedef struct {
    isize samples, steps, features, hidden, gates, reverse, sequence, x_sample, x_step, x_feature;
} recurrent_sizes;

/* What a pass reads, or the gradients of that. Absent ones are NULL. */
typedef struct { float *x, *h, *c, *weight_ih, *weight_hh, *bias_ih, *bias_hh; } recurrent_arrays;

typedef struct {
    recurrent_sizes n;
    recurrent_arrays in, d;
    float *y, *saved;
    isize group;      /* The samples of a task. */
    isize plane;      /* `hidden`, in whole panels. */
    isize depth;      /* The numbers in a row of [x | 1 | h]. */
    isize row, sums;  /* The floats from one such row to the next, and between rows of sums. */
    isize y_sample;
    float *packed;
    /* Of the backward pass. */
    const float *g;
    float *packed_for_x, *partial;
    isize shards;
} recurrence;

/* Rows an odd number of cache lines apart do not compete for the same places in the cache. */
INLINE isize odd_panels(isize count) { return round_up(count, PANEL) | PANEL; }

static recurrence recurrence_of(recurrence r)
{
    const recurrent_sizes n = r.n;
    /* Larger groups multiply up to a fifth faster, and smaller ones suit more threads. */
    r.group = n.samples <= 8 ? 4 : n.samples <= 16 ? 8 : n.samples <= 24 ? 12 : 16;
    r.plane = round_up(n.hidden, PANEL), r.depth = n.features + 1 + n.hidden;
    r.row = odd_panels(n.features + 1 + r.plane), r.sums = odd_panels(4 * r.plane);
    r.y_sample = ((n.sequence ? n.steps : 1) + (n.gates == 4)) * n.hidden;
    return r;
}

/* The first row of the weights of x, or of h, that feed a plane; negative if there are none. */
INLINE isize rows_of_x(const recurrence *r, isize plane)
{
    return r->n.hidden * (r->n.gates == 4 ? plane : plane == 3 ? -1 : (plane + 2) % 3);
}

INLINE isize rows_of_h(const recurrence *r, isize plane)
{
    return r->n.hidden * (plane - (4 - r->n.gates));
}

/* The planes that are fed by the same part of [x | 1 | h]: one run for an LSTM, three for a GRU. */
typedef struct { isize column, columns, first, count; } plane_run;

INLINE plane_run run_of_planes(const recurrence *r, int run)
{
    if (r->n.gates == 4) return (plane_run){0, run ? 0 : 4 * r->plane, 0, r->depth};
    if (run == 0) return (plane_run){0, r->plane, 0, r->n.features + 1};
    if (run == 1) return (plane_run){r->plane, 2 * r->plane, 0, r->depth};
    return (plane_run){3 * r->plane, r->plane, r->n.features, r->n.hidden + 1};
}

INLINE isize time_of(const recurrence *r, isize turn)
{
    return r->n.reverse ? r->n.steps - 1 - turn : turn;
}

INLINE float *saved_at(const recurrence *r, isize time, isize sample)
{
    return r->saved + (time * r->n.samples + sample) * (r->n.gates + 1) * r->plane;
}

/* The x and the 1 of a row. */
INLINE void start_row(const recurrence *r, isize time, isize sample, float *row)
{
    const float *x = r->in.x + sample * r->n.x_sample + time * r->n.x_step;
    if (r->n.x_feature == 1 && r->n.features > PANEL) copy_floats(row, x, r->n.features);
    else for (isize i = 0; i < r->n.features; i++) row[i] = x[i * r->n.x_feature];
    row[r->n.features] = 1;
}

/* A sample's row of `states`, or zeros, as a whole plane. */
static void load_state(const recurrence *r, const float *states, isize sample, float *to)
{
    clear_floats(to, r->plane);
    if (states) copy_floats(to, states + sample * r->n.hidden, r->n.hidden);
}

/* One panel of the matrix. */
static void pack_recurrent_task(const void *job, isize index, float *scratch UNUSED)
{
    const recurrence *r = job;
    const isize features = r->n.features, hidden = r->n.hidden;
    const isize plane = index * PANEL / r->plane, unit = index * PANEL % r->plane;
    const isize count = least(PANEL, hidden - unit);
    const isize of_x = rows_of_x(r, plane), of_h = rows_of_h(r, plane);
    float *panel = r->packed + index * r->depth * PANEL, *bias = panel + features * PANEL;
    clear_floats(panel, r->depth * PANEL);
    if (of_x >= 0)
        copy_matrix((copy_axis){count, features, 1}, (copy_axis){features, 1, PANEL},
                    r->in.weight_ih + (of_x + unit) * features, panel);
    if (of_h >= 0)
        copy_matrix((copy_axis){count, hidden, 1}, (copy_axis){hidden, 1, PANEL},
                    r->in.weight_hh + (of_h + unit) * hidden, bias + PANEL);
    for (isize j = 0; r->in.bias_ih && j < count; j++)
        bias[j] = (of_x < 0 ? 0 : r->in.bias_ih[of_x + unit + j])
                  + (of_h < 0 ? 0 : r->in.bias_hh[of_h + unit + j]);
}

/* The gates first, in loops of their own: one long chain of them would keep the processor idle. */
INLINE void lstm_cells(isize n, const float *sums, float *h, float *c, float *kept)
{
    for (isize j = 0; j < 2 * n; j += LANES) store(kept + j, gate_sigmoid(load(sums + j)));
    for (isize j = 2 * n; j < 3 * n; j += LANES) store(kept + j, gate_tanh(load(sums + j)));
    for (isize j = 3 * n; j < 4 * n; j += LANES) store(kept + j, gate_sigmoid(load(sums + j)));
    for (isize j = 0; j < n; j += LANES) {
        const floats added = load(kept + j) * load(kept + 2 * n + j);
        const floats next = added + load(kept + n + j) * load(c + j);
        store(c + j, next), store(kept + 4 * n + j, next);
        store(h + j, load(kept + 3 * n + j) * gate_tanh(next));
    }
}

INLINE void gru_cells(isize n, const float *sums, float *h, float *kept)
{
    for (isize j = 0; j < 2 * n; j += LANES) store(kept + j, gate_sigmoid(load(sums + n + j)));
    for (isize j = 0; j < n; j += LANES) {
        const floats reset = load(sums + 3 * n + j);
        const floats fresh = gate_tanh(load(sums + j) + load(kept + j) * reset);
        store(kept + 2 * n + j, fresh), store(kept + 3 * n + j, reset);
        store(h + j, fresh + load(kept + n + j) * (load(h + j) - fresh));
    }
}

static void recur_forward_task(const void *job, isize index, float *rows)
{
    const recurrence *r = job;
    const isize first = index * r->group, count = least(r->group, r->n.samples - first);
    const isize hidden = r->n.hidden, plane = r->plane;
    float *const h = rows + r->n.features + 1, *const sums = rows + r->group * r->row;
    float *const c = sums + r->group * r->sums, *const unsaved = c + r->group * plane;
    for (isize s = 0; s < count; s++) {
        load_state(r, r->in.h, first + s, h + s * r->row);
        load_state(r, r->in.c, first + s, c + s * plane);
    }
    for (isize turn = 0; turn < r->n.steps; turn++) {
        const isize time = time_of(r, turn);
        float *const y = r->y + first * r->y_sample + (r->n.sequence ? time * hidden : 0);
        for (isize s = 0; s < count; s++) start_row(r, time, first + s, rows + s * r->row);
        for (int run = 0; run < 3; run++) {
            const plane_run part = run_of_planes(r, run);
            multiply(&(product){.a = rows + part.first, .out = sums + part.column,
                                .b = r->packed + part.column * r->depth + part.first * PANEL,
                                .rows = {{count, r->row, r->sums}, ONCE, ONCE},
                                .depth = {{part.count, 1, PANEL}, ONCE, ONCE},
                                .columns = part.columns, .panel = r->depth * PANEL});
        }
        for (isize s = 0; s < count; s++) {
            float *kept = r->saved ? saved_at(r, time, first + s) : unsaved, *own = h + s * r->row;
            if (r->n.gates == 4) lstm_cells(plane, sums + s * r->sums, own, c + s * plane, kept);
            else gru_cells(plane, sums + s * r->sums, own, kept);
            copy_floats(y + s * r->y_sample, own, hidden);
        }
    }
    for (isize s = 0; r->n.gates == 4 && s < count; s++)
        copy_floats(r->y + (first + s + 1) * r->y_sample - hidden, c + s * plane, hidden);
}

EXPORT void recur_forward(resources *call, const recurrent_sizes *sizes, const recurrent_arrays *in,
                          float *y, float *saved)
{
    recurrence r = recurrence_of((recurrence){.n = *sizes, .in = *in, .y = y, .saved = saved});
    /* Nothing here is summed over samples, so the groups may follow the number of threads. */
    r.group = least(r.group, round_up(parts_of(r.n.samples, most(call->threads, 1)), 4));
    r.packed = reserve(call, 4 * r.plane * r.depth);
    if (!reserved(call, r.group * (r.row + r.sums + r.plane) + 5 * r.plane)) return;
    share(call, pack_recurrent_task, &r, 4 * r.plane / PANEL);
    share(call, recur_forward_task, &r, parts_of(r.n.samples, r.group));
}

/* For the gradients of h and then of x, one panel of a weight's columns, in the planes' order. */
static void pack_transposed_task(const void *job, isize index, float *scratch UNUSED)
{
    const recurrence *r = job;
    const isize hidden = r->n.hidden, gates = r->n.gates;
    const int is_x = index * PANEL >= r->plane;
    const isize columns = is_x ? r->n.features : hidden, column = index * PANEL - is_x * r->plane;
    const isize count = least(PANEL, columns - column);
    float *panel = r->packed + index * gates * hidden * PANEL;
    if (count < PANEL) clear_floats(panel, gates * hidden * PANEL);
    for (isize gate = 0; gate < gates; gate++) {
        const float *rows = is_x ? r->in.weight_ih + rows_of_x(r, gate) * columns
                                 : r->in.weight_hh + gate * hidden * columns;
        copy_matrix((copy_axis){count, 1, 1}, (copy_axis){hidden, columns, PANEL}, rows + column,
                    panel + gate * hidden * PANEL);
    }
}

INLINE floats unless_faded(floats g)
{
    return choose((g < splat(FADED)) & (g > splat(-FADED)), splat(0), g);
}

/* The gradients of one sample's sums. `dh` and `dc` become those of the state before the step, as
 * far as it was not multiplied by the weights. */
INLINE void lstm_cell_gradients(isize n, isize hidden, const float *g, const float *kept,
                                const float *c_before, float *dh, float *dc, float *out)
{
    for (isize j = 0; j < n; j += LANES) {
        const floats i = load(kept + j), f = load(kept + n + j), fresh = load(kept + 2 * n + j);
        const floats o = load(kept + 3 * n + j), squashed = gate_tanh(load(kept + 4 * n + j));
        const floats given = j < hidden ? load_some(g + j, hidden - j) : splat(0);
        const floats gated = unless_faded(load(dh + j) + given) * o;
        const floats to_c = unless_faded(load(dc + j) + gated * (1 - squashed * squashed));
        store(out + j, to_c * i * fresh * (1 - i));
        store(out + n + j, to_c * f * load(c_before + j) * (1 - f));
        store(out + 2 * n + j, to_c * i * (1 - fresh * fresh));
        store(out + 3 * n + j, gated * squashed * (1 - o));
        store(dc + j, to_c * f), store(dh + j, splat(0));
    }
}

INLINE void gru_cell_gradients(isize n, isize hidden, const float *g, const float *kept,
                               const float *h_before, float *dh, float *out)
{
    for (isize j = 0; j < n; j += LANES) {
        const floats r = load(kept + j), z = load(kept + n + j), fresh = load(kept + 2 * n + j);
        const floats given = j < hidden ? load_some(g + j, hidden - j) : splat(0);
        const floats to_h = unless_faded(load(dh + j) + given), to_fresh = to_h * (1 - z);
        const floats to_sum = to_fresh * (1 - fresh * fresh);
        store(out + j, to_sum);
        store(out + n + j, to_sum * r * load(kept + 3 * n + j) * (1 - r));
        store(out + 2 * n + j, to_fresh * z * (load(h_before + j) - fresh));
        store(out + 3 * n + j, to_sum * r);
        store(dh + j, to_h * z);
    }
}

/* The product of the gradients of `gates` planes, and the weights that were packed for them. */
INLINE product back_through(const recurrence *r, const float *d_sums, const float *packed)
{
    const isize hidden = r->n.hidden;
    return (product){.a = d_sums, .b = packed, .panel = r->n.gates * hidden * PANEL,
                     .depth = {{hidden, 1, PANEL}, {r->n.gates, r->plane, hidden * PANEL}, ONCE}};
}

/* Undo one turn of `count` samples. Their rows and the gradients of their sums are left behind. */
static void undo_turn(const recurrence *r, isize turn, isize first, isize count, float *rows,
                      float *d_sums, float *dh, float *dc, const float *first_c)
{
    const isize hidden = r->n.hidden, plane = r->plane, time = time_of(r, turn);
    for (isize s = 0; s < count; s++) {
        const isize sample = first + s, before = time_of(r, turn - 1);
        const float *g = r->g + sample * r->y_sample + time * hidden;
        const float *kept = saved_at(r, time, sample);
        float *h = rows + s * r->row + r->n.features + 1, *out = d_sums + s * r->sums;
        start_row(r, time, sample, rows + s * r->row);
        if (turn) {
            copy_floats(h, r->y + sample * r->y_sample + before * hidden, hidden);
            prefetch(saved_at(r, before, sample), (r->n.gates + 1) * plane);
            prefetch(r->g + sample * r->y_sample + before * hidden, hidden);
        } else {
            load_state(r, r->in.h, sample, h);
        }
        if (r->n.gates == 4) {
            const float *c = turn ? saved_at(r, before, sample) + 4 * plane : first_c + s * plane;
            lstm_cell_gradients(plane, hidden, g, kept, c, dh + s * plane, dc + s * plane, out);
        } else {
            gru_cell_gradients(plane, hidden, g, kept, h, dh + s * plane, out);
        }
    }
    product p = back_through(r, d_sums + (4 - r->n.gates) * plane, r->packed);
    p.rows[0] = (loop){count, r->sums, plane}, p.rows[1] = p.rows[2] = (loop)ONCE;
    p.out = dh, p.last.addend = dh, p.columns = plane;
    multiply(&p);
}

/* What follows from some turns that were just undone, of which `latest` came first. */
static void use_recent_turns(const recurrence *r, isize latest, isize turns, isize first,
                             isize count, const float *rows, const float *d_sums, float *partial)
{
    for (int run = 0; run < 3; run++) {
        const plane_run part = run_of_planes(r, run);
        float *out = partial + part.first * r->sums + part.column;
        multiply(&(product){.a = rows + part.first, .b = d_sums + part.column, .out = out,
                            .rows = {{part.count, 1, r->sums}, ONCE, ONCE},
                            .depth = {{turns * count, r->row, r->sums}, ONCE, ONCE},
                            .columns = part.columns, .panel = PANEL, .last.addend = out});
    }
    if (!r->d.x) return;
    const isize features = r->n.features;
    product p = back_through(r, d_sums, r->packed_for_x);
    p.rows[0] = (loop){count, r->sums, r->n.steps * features};
    p.rows[1] = (loop){turns, count * r->sums, r->n.reverse ? features : -features};
    p.rows[2] = (loop)ONCE;
    p.out = r->d.x + (first * r->n.steps + time_of(r, latest)) * features, p.columns = features;
    multiply(&p);
}

static void recur_backward_task(const void *job, isize shard, float *rows)
{
    const recurrence *r = job;
    const isize hidden = r->n.hidden, plane = r->plane, each = r->group * plane;
    float *const d_sums = rows + RECENT_ROWS * r->row, *const dh = d_sums + RECENT_ROWS * r->sums;
    float *const dc = dh + each, *const first_c = dc + each;
    float *const partial = r->partial + shard * r->depth * r->sums;
    clear_floats(partial, r->depth * r->sums);
    clear_floats(rows, RECENT_ROWS * r->row);
    for (isize first = shard * r->group; first < r->n.samples; first += r->shards * r->group) {
        const isize count = least(r->group, r->n.samples - first);
        clear_floats(dh, 2 * each);
        for (isize s = 0; r->n.gates == 4 && s < count; s++) {
            copy_floats(dc + s * plane, r->g + (first + s + 1) * r->y_sample - hidden, hidden);
            load_state(r, r->in.c, first + s, first_c + s * plane);
        }
        for (isize latest = r->n.steps - 1, turns; latest >= 0; latest -= turns) {
            turns = least(RECENT_ROWS / count, latest + 1);
            for (isize k = 0; k < turns; k++)
                undo_turn(r, latest - k, first, count, rows + k * count * r->row,
                          d_sums + k * count * r->sums, dh, dc, first_c);
            use_recent_turns(r, latest, turns, first, count, rows, d_sums, partial);
        }
        for (isize s = 0; s < count; s++) {
            if (r->d.h) copy_floats(r->d.h + (first + s) * hidden, dh + s * plane, hidden);
            if (r->d.c) copy_floats(r->d.c + (first + s) * hidden, dc + s * plane, hidden);
        }
    }
}

/* The shards' sum for one panel of the matrix, as the gradients of what it was packed from. */
static void unpack_recurrent_task(const void *job, isize index, float *panel)
{
    const recurrence *r = job;
    const isize features = r->n.features, hidden = r->n.hidden;
    const isize plane = index * PANEL / r->plane, unit = index * PANEL % r->plane;
    const isize count = least(PANEL, hidden - unit);
    const isize of_x = rows_of_x(r, plane), of_h = rows_of_h(r, plane);
    const float *bias = panel + features * PANEL;
    clear_floats(panel, r->depth * PANEL);
    for (isize shard = 0; shard < r->shards; shard++)
        for (isize k = 0; k < r->depth; k++) {
            const float *part = r->partial + (shard * r->depth + k) * r->sums + index * PANEL;
            INDEPENDENT for (isize j = 0; j < PANEL; j++) panel[k * PANEL + j] += part[j];
        }
    if (of_x >= 0) {
        copy_matrix((copy_axis){features, PANEL, 1}, (copy_axis){count, 1, features}, panel,
                    r->d.weight_ih + (of_x + unit) * features);
        if (r->d.bias_ih) copy_floats(r->d.bias_ih + of_x + unit, bias, count);
    }
    if (of_h >= 0) {
        copy_matrix((copy_axis){hidden, PANEL, 1}, (copy_axis){count, 1, hidden}, bias + PANEL,
                    r->d.weight_hh + (of_h + unit) * hidden);
        if (r->d.bias_hh) copy_floats(r->d.bias_hh + of_h + unit, bias, count);
    }
}

EXPORT void recur_backward(resources *call, const recurrent_sizes *sizes,
                           const recurrent_arrays *in, float *y, float *saved, const float *g,
                           const recurrent_arrays *d)
{
    recurrence r = recurrence_of(
        (recurrence){.n = *sizes, .in = *in, .d = *d, .y = y, .saved = saved, .g = g});
    const isize columns = r.plane + (d->x ? round_up(r.n.features, PANEL) : 0);
    const isize recent = RECENT_ROWS * (r.row + r.sums) + 3 * r.group * r.plane;
    r.shards = least(parts_of(r.n.samples, r.group), RECURRENT_SHARDS);
    r.packed = reserve(call, columns * r.n.gates * r.n.hidden);
    r.partial = reserve(call, r.shards * r.depth * r.sums);
    if (!reserved(call, recent)) return;
    r.packed_for_x = r.packed + r.plane * r.n.gates * r.n.hidden;
    share(call, pack_transposed_task, &r, columns / PANEL);
    share(call, recur_backward_task, &r, r.shards);
    share(call, unpack_recurrent_task, &r, 4 * r.plane / PANEL);
}
