/* Winograd's convolution of a batch in tiles of 3x3 to 5x5, and its gradient for the weights.
 *
 * That gradient is Gt [sum over tiles of (Bt X B) . (A g At)] G. So one pass can give both a
 * convolution of x and a gradient, from one transform of x. */

#include "../winograd.h"
#include "filters.h"

/* The channels whose weights one task transforms. */
#define FILTER_ROWS 16

/* A row of G is (1, p, p^2) over the product of the point's distances to the others. */
#define ZERO_SCALE (1 / (NEAR_2 * FAR_2))
#define NEAR_SCALE (1 / (2 * NEAR_2 * (NEAR_2 - FAR_2)))
#define FAR_SCALE (1 / (2 * FAR_2 * (FAR_2 - NEAR_2)))
#define PAIR_SCALE(k) \
    (1 / (2 * PAIR_2(k) * (PAIR_2(k) - PAIR_2((k) + 1)) * (PAIR_2(k) - PAIR_2((k) + 2))))
#define PAIRS_ZERO_SCALE (-1 / (PAIR_2(0) * PAIR_2(1) * PAIR_2(2)))

static int tile_side(const window *w) { return (int)w->patch.rows; }
static isize count_planes(const window *w) { return (w->patch.rows + 2) * (w->patch.rows + 2); }

/* G k, for tiles of m outputs. */
INLINE void from_taps(int m, const floats *k, floats *u)
{
    if (m == 5) {
        u[0] = PAIRS_ZERO_SCALE * k[0];
        EACH_PAIR(i) {
            const floats even = k[0] + PAIR_2(i) * k[2];
            u[2 * i + 1] = PAIR_SCALE(i) * (even + PAIR_POINT(i) * k[1]);
            u[2 * i + 2] = PAIR_SCALE(i) * (even - PAIR_POINT(i) * k[1]);
        }
        return;
    }
    floats near_even = k[0] + NEAR_2 * k[2], far_even = k[0] + FAR_2 * k[2];
    u[0] = ZERO_SCALE * k[0], u[5] = k[2], u[6] = splat(0);
    u[1] = NEAR_SCALE * (near_even + NEAR_POINT * k[1]);
    u[2] = NEAR_SCALE * (near_even - NEAR_POINT * k[1]);
    u[3] = FAR_SCALE * (far_even + FAR_POINT * k[1]);
    u[4] = FAR_SCALE * (far_even - FAR_POINT * k[1]);
}

/* Gt u. */
INLINE void to_taps(int m, const floats *u, floats *k)
{
    if (m == 5) {
        k[0] = PAIRS_ZERO_SCALE * u[0], k[1] = k[2] = splat(0);
        EACH_PAIR(i) {
            const floats even = PAIR_SCALE(i) * (u[2 * i + 1] + u[2 * i + 2]);
            k[0] += even, k[2] += PAIR_2(i) * even;
            k[1] += PAIR_SCALE(i) * PAIR_POINT(i) * (u[2 * i + 1] - u[2 * i + 2]);
        }
        return;
    }
    floats near_even = NEAR_SCALE * (u[1] + u[2]), far_even = FAR_SCALE * (u[3] + u[4]);
    k[0] = ZERO_SCALE * u[0] + near_even + far_even;
    k[1] = NEAR_SCALE * NEAR_POINT * (u[1] - u[2]) + FAR_SCALE * FAR_POINT * (u[3] - u[4]);
    k[2] = (m == 4 ? u[5] : splat(0)) + NEAR_2 * near_even + FAR_2 * far_even;
}

static void pack_planes(const void *job, isize index, float *scratch UNUSED)
{
    const convolution *c = job;
    const filters *f = &c->weights;
    const isize channels = c->w->channels, outputs = c->w->outputs, plane = packed_plane(c->w);
    const int m = tile_side(c->w), side = m + 2;
    const isize first = index / parts_of(channels, FILTER_ROWS) * PANEL;
    const isize top = index % parts_of(channels, FILTER_ROWS) * FILTER_ROWS;
    for (isize channel = top; channel < least(top + FILTER_ROWS, channels); channel++) {
        for (isize j = first; j < least(first + PANEL, outputs); j += LANES) {
            const float *taps = f->data + j * f->output + channel * f->channel;
            float *to = c->packed + first * channels + channel * PANEL + j - first;
            floats half[LONGEST_TILE][3], k[3], u[LONGEST_TILE];
            for (int x = 0; x < 3; x++) {
                UNROLLED for (int y = 0; y < 3; y++)
                    k[y] = gather(taps + y * f->row + x * f->column, f->output, outputs - j);
                from_taps(m, k, u);
                UNROLLED for (int i = 0; i < LONGEST_TILE; i++) half[i][x] = u[i];
            }
            for (int i = 0; i < side; i++) {
                from_taps(m, half[i], u);
                UNROLLED for (int x = 0; x < LONGEST_TILE; x++)
                    if (x < side) store(to + (i * side + x) * plane, u[x]);
            }
        }
    }
}

/* A plane of the gradient's sums is (`down` channels, `across` outputs). A last few outputs, which
 * would leave most of a vector empty, follow it the other way round: as (`turned` outputs,
 * channels). Rows come in fours, as a plain product wants them; the spare ones are never read. */
typedef struct { isize down, across, turned, plane; } sums_layout;

static sums_layout layout_of_sums(const window *w)
{
    const isize rest = round_up(w->outputs % LANES, 4), turned = rest <= LANES / 2 ? rest : 0;
    const isize down = round_up(w->channels, 4), across = round_up(w->outputs - turned, LANES);
    const isize size = down * across + turned * round_up(w->channels, LANES);
    return (sums_layout){down, across, turned, round_up(size, 2 * PANEL) + PANEL};
}

static isize sums_floats(const window *w) { return count_planes(w) * layout_of_sums(w).plane; }

/* From one vector of each plane's sums, to the taps of up to `room` filters, `step` apart. */
static void unpack_vector(const convolution *c, const float *from, float *taps, isize step,
                          isize room)
{
    const filters *f = &c->gradient;
    const isize plane = layout_of_sums(c->w).plane;
    const int m = tile_side(c->w), side = m + 2;
    floats half[3][LONGEST_TILE] = {0}, k[3], u[LONGEST_TILE];
    for (int i = 0; i < side; i++) {
        UNROLLED for (int x = 0; x < LONGEST_TILE; x++)
            u[x] = x >= side ? splat(0)
                 : sum_shards(from + (i * side + x) * plane, c->shards, side * side * plane);
        to_taps(m, u, k);
        UNROLLED for (int x = 0; x < 3; x++) half[x][i] = k[x];
    }
    for (int x = 0; x < 3; x++) {
        to_taps(m, half[x], k);
        UNROLLED for (int y = 0; y < 3; y++)
            scatter(taps + y * f->row + x * f->column, step, room, k[y]);
    }
}

static void unpack_planes(const void *job, isize index, float *scratch UNUSED)
{
    const convolution *c = job;
    const filters *f = &c->gradient;
    const isize channels = c->w->channels, top = index * FILTER_ROWS / 4;
    const sums_layout laid = layout_of_sums(c->w);
    for (isize channel = top; channel < least(top + FILTER_ROWS / 4, channels); channel++) {
        float *taps = f->data + channel * f->channel;
        for (isize j = 0; j < laid.across; j += LANES)
            unpack_vector(c, c->sums + channel * laid.across + j, taps + j * f->output, f->output,
                          c->w->outputs - j);
        const float *turned = c->sums + laid.down * laid.across + channel;
        for (isize j = 0; channel % LANES == 0 && laid.across + j < c->w->outputs; j++)
            unpack_vector(c, turned + j * round_up(channels, LANES),
                          taps + (laid.across + j) * f->output, f->channel, channels - channel);
    }
}

static isize all_tiles(const window *w) { return count_tiles(w, tile_side(w)); }
static isize count_blocks(const window *w) { return parts_of(all_tiles(w), w->tiles); }

static isize tiles_in(const window *w, isize block)
{
    return least(w->tiles, all_tiles(w) - block * w->tiles);
}

static tile_counts counts_in(const window *w, isize block)
{
    return counts_between(w, tile_side(w), block * w->tiles, block * w->tiles + tiles_in(w, block));
}

/* A block's transforms of x and of g, one after the other. */
typedef struct { planes x, g; float *end; } transforms;

static transforms transforms_at(const window *w, float *memory)
{
    planes x = planes_at(memory, w->tiles, w->channels);
    planes g = planes_at(memory + count_planes(w) * x.plane, w->tiles, w->outputs);
    return (transforms){x, g, g.data + count_planes(w) * g.plane};
}

static isize transforms_floats(const window *w)
{
    return count_planes(w) * (planes_at(NULL, w->tiles, w->channels).plane
                              + planes_at(NULL, w->tiles, w->outputs).plane);
}

/* About where a block's pixels are, among the `size` floats of an array. */
static upcoming block_of(const window *w, isize block, const float *array, isize size)
{
    if (block == count_blocks(w)) return (upcoming){NULL, 0};
    const double each = (double)size / (double)all_tiles(w);
    return (upcoming){array + (isize)(each * (double)(block * w->tiles)),
                    (isize)(each * (double)tiles_in(w, block))};
}

static upcoming inputs_of(const convolution *c, isize block)
{
    const window *w = c->w;
    return block_of(w, block, c->x, w->images * w->y.size * w->x.size * w->channels);
}

static upcoming outputs_of(const convolution *c, isize block, const float *array)
{
    return block_of(c->w, block, array, c->w->images * c->w->steps.images);
}

/* What a plane's product fetches, if all planes together fetch these two. */
static upcoming piece_of(const window *w, const upcoming *both, isize plane)
{
    const int pieces = (int)(count_planes(w) + 1) / 2, is_second = plane >= pieces;
    const isize size = both[is_second].size / pieces;
    if (!size) return (upcoming){NULL, 0};
    return (upcoming){both[is_second].start + (plane - is_second * pieces) * size, size};
}

static void multiply_block(const convolution *c, isize block, const planes *in, const planes *out)
{
    const upcoming later = c->g ? outputs_of(c, block, c->g) : inputs_of(c, block + 1);
    const upcoming both[] = {later, outputs_of(c, block, c->out)};
    const tile_counts counts = counts_in(c->w, block);
    for (int plane = 0; plane < count_planes(c->w); plane++) {
        const upcoming next = piece_of(c->w, both, plane);
        multiply_plane(c->w, tile_side(c->w), plane, &counts, in, c->packed, out, &next);
    }
}

/* Transform a block of x and of g, and on the way convolve x if that is wanted. */
INLINE void transform_by(const convolution *c, isize block, const transforms *t, float *scratch,
                         const int m)
{
    const window *w = c->w;
    const isize first = block * w->tiles, end = first + tiles_in(w, block);
    const transforms own = transforms_at(w, scratch);
    const images x = input_images(w, c->x), g = {c->g, w->y.count, w->x.count, w->outputs, 0, 0};
    transform_tiles(w, &x, first, end, &t->x, own.end, m, m + 2);
    if (c->out) {
        multiply_block(c, block, &t->x, &own.g);
        restore_tiles(w, &own.g, first, end, &c->last, c->out, m);
    }
    if (c->g) transform_tiles(w, &g, first, end, &t->g, own.end, m, m);
}

static void transform_block(const convolution *c, isize block, const transforms *t, float *scratch)
{
    if (tile_side(c->w) == 5) transform_by(c, block, t, scratch, 5);
    else if (tile_side(c->w) == 4) transform_by(c, block, t, scratch, 4);
    else transform_by(c, block, t, scratch, 3);
}

/* sums[i, j] is, or gains, the sum over the tiles of a[tile, i] * b[tile, j]. */
INLINE void sum_tiles(const float *a, isize rows, const float *b, isize columns, loop tiles,
                      int adds, float *sums, upcoming next)
{
    const product m = {a, b, sums, {{rows, 1, columns}, ONCE, ONCE}, {tiles, ONCE, ONCE},
                       columns, PANEL, {NULL, adds ? sums : NULL, {KEEP, 0, 0}}, 0};
    multiply_fetching(&m, next);
}

static void sum_plane(const window *w, const tile_counts *counts, const transforms *t, int plane,
                      int adds, float *sums, upcoming next)
{
    const float *x = t->x.data + plane * t->x.plane, *g = t->g.data + plane * t->g.plane;
    const isize tiles = tiles_of_plane(counts, tile_side(w), plane);
    const sums_layout laid = layout_of_sums(w);
    sums += plane * laid.plane;
    sum_tiles(x, laid.down, g, laid.across, (loop){tiles, t->x.pitch, t->g.pitch}, adds, sums,
              next);
    if (laid.turned)
        sum_tiles(g + laid.across, laid.turned, x, round_up(w->channels, LANES),
                  (loop){tiles, t->g.pitch, t->x.pitch}, adds, sums + laid.down * laid.across,
                  (upcoming){NULL, 0});
}

/* With small weights, each shard sums a block's gradient while its transforms are in the cache. */
static void winograd_shard(const void *job, isize shard, float *scratch)
{
    const convolution *c = job;
    const isize blocks = count_blocks(c->w), first = blocks * shard / c->shards;
    const transforms t = transforms_at(c->w, scratch);
    for (isize block = first; block < blocks * (shard + 1) / c->shards; block++) {
        transform_block(c, block, &t, scratch);
        if (!c->g) continue;
        const upcoming later = c->out ? (upcoming){NULL, 0} : outputs_of(c, block + 1, c->g);
        const upcoming both[] = {later, inputs_of(c, block + 1)};
        float *sums = c->sums + shard * sums_floats(c->w);
        const tile_counts counts = counts_in(c->w, block);
        for (int plane = 0; plane < count_planes(c->w); plane++)
            sum_plane(c->w, &counts, &t, plane, block > first, sums, piece_of(c->w, both, plane));
    }
}

/* With large ones, all transforms are kept, after the sums, and then each plane is a task. */
static transforms kept_transforms(const convolution *c, isize block)
{
    return transforms_at(c->w, c->sums + sums_floats(c->w) + block * transforms_floats(c->w));
}

static void winograd_keep(const void *job, isize block, float *scratch)
{
    const transforms t = kept_transforms(job, block);
    transform_block(job, block, &t, scratch);
}

static void winograd_plane(const void *job, isize plane, float *scratch UNUSED)
{
    const convolution *c = job;
    for (isize block = 0; block < count_blocks(c->w); block++) {
        const transforms t = kept_transforms(c, block);
        const tile_counts counts = counts_in(c->w, block);
        const planes later = kept_transforms(c, block + 1 < count_blocks(c->w) ? block + 1 : 0).g;
        sum_plane(c->w, &counts, &t, (int)plane, block > 0, c->sums,
                  (upcoming){later.data + plane * later.plane, later.plane});
    }
}

/* Convolve x into `out`, and write the `gradient` for an output gradient g. Either may be NULL. */
static void run_winograd(resources *call, const window *w, const float *x, const filters *weights,
                         const float *bias, float *out, const float *g, const filters *gradient)
{
    const isize blocks = count_blocks(w), size = sums_floats(w);
    const isize kept = blocks * transforms_floats(w);
    const int keeps = g && kept < 12 * size;
    convolution c = {.w = w, .x = x, .g = g, .out = out, .shards = blocks};
    if (g) {
        const isize shards = most(count_shards(blocks, size, kept / size / 4), least(blocks, 8));
        c.shards = keeps ? 1 : shards;
        c.sums = reserve(call, c.shards * size + (keeps ? kept : 0));
    }
    if (out) c.packed = reserve(call, count_planes(w) * packed_plane(w));
    float *padded = reserve(call, w->outputs + PANEL);
    if (!reserved(call, w->scratch)) return;

    if (out) {
        c.weights = *weights, c.last.bias = padded_bias(padded, bias, w->outputs);
        share(call, pack_planes, &c,
              parts_of(w->outputs, PANEL) * parts_of(w->channels, FILTER_ROWS));
    }
    if (keeps) {
        share(call, winograd_keep, &c, blocks);
        share(call, winograd_plane, &c, count_planes(w));
    } else {
        share(call, winograd_shard, &c, c.shards);
    }
    if (g) {
        c.gradient = *gradient;
        share(call, unpack_planes, &c, parts_of(w->channels, FILTER_ROWS / 4));
    }
}

EXPORT void winograd(resources *call, const window *w, const float *x, const filters *weights,
                     const float *bias, float *out)
{
    run_winograd(call, w, x, weights, bias, out, NULL, NULL);
}

EXPORT void winograd_gradient(resources *call, const window *w, const float *x, const float *g,
                              const filters *gradient)
{
    run_winograd(call, w, x, NULL, NULL, NULL, g, gradient);
}

EXPORT void winograd_with_gradient(resources *call, const window *w, const float *x,
                                   const filters *weights, float *out, const float *g,
                                   const filters *gradient)
{
    run_winograd(call, w, x, weights, NULL, out, g, gradient);
}
