/* Convolutions and dense layers on bytes, laid out for a processor with 32-bit registers and little
 * memory. Images are (rows, columns, channels). Sums are unsigned, so that they may wrap. */

#include "bytes.h"

/* Two int16, low and high. */
typedef uint32_t word __attribute__((may_alias));
typedef uint16_t half_word __attribute__((may_alias));

/* A large processor gains little by unrolling these loops, and sanitizers would take minutes. */
#if HAS_VECTORS
#define WHOLLY
#elif defined(__clang__)
#define WHOLLY UNROLLED
#else
#define WHOLLY _Pragma("GCC unroll 128")
#endif

#ifdef HAS_DSP

/* `volatile` keeps the instructions in the order written. GCC would move the loads up, run out of
 * registers and take a third longer. */
#define INSTRUCTION(type, code, ...) \
    __extension__({ type result; __asm__ volatile(code : "=r"(result) : __VA_ARGS__); result; })
#define IS_ZERO(sum) (__builtin_constant_p(sum) && !(sum))

INLINE word fetch(const word *from) { return *(const volatile word *)from; }
INLINE word even_bytes(word x) { return INSTRUCTION(word, "uxtb16 %0, %1", "r"(x)); }
INLINE word odd_bytes(word x) { return INSTRUCTION(word, "uxtb16 %0, %1, ror #8", "r"(x)); }
INLINE word even_signed(word x) { return INSTRUCTION(word, "sxtb16 %0, %1", "r"(x)); }
INLINE word odd_signed(word x) { return INSTRUCTION(word, "sxtb16 %0, %1, ror #8", "r"(x)); }

INLINE uint32_t add_two(uint32_t sum, word a, word b)
{
    if (IS_ZERO(sum)) return INSTRUCTION(uint32_t, "smuad %0, %1, %2", "r"(a), "r"(b));
    return INSTRUCTION(uint32_t, "smlad %0, %1, %2, %3", "r"(a), "r"(b), "r"(sum));
}

#define ADD_ONE(halves) \
    (IS_ZERO(sum) ? INSTRUCTION(uint32_t, "smul" halves " %0, %1, %2", "r"(a), "r"(b)) \
                  : INSTRUCTION(uint32_t, "smla" halves " %0, %1, %2, %3", "r"(a), "r"(b), \
                                "r"(sum)))

INLINE uint32_t add_one(uint32_t sum, word a, int high_a, word b, int high_b)
{
    if (high_a) return high_b ? ADD_ONE("tt") : ADD_ONE("tb");
    return high_b ? ADD_ONE("bt") : ADD_ONE("bb");
}

INLINE int32_t high_product(uint32_t sum, int32_t multiplier, int32_t offset)
{
    return INSTRUCTION(int32_t, "smmla %0, %1, %2, %3", "r"(sum), "r"(multiplier), "r"(offset));
}

INLINE int32_t add_scaled(int32_t value, int32_t multiplier, int32_t byte)
{
    return INSTRUCTION(int32_t, "smlawb %0, %1, %2, %3", "r"(multiplier), "r"(byte), "r"(value));
}

#else

INLINE int32_t half_of(word x, int high) { return (int16_t)(high ? x >> 16 : x); }
INLINE word fetch(const word *from) { return *from; }
INLINE word even_bytes(word x) { return x & 0x00ff00ff; }
INLINE word odd_bytes(word x) { return even_bytes(x >> 8); }
INLINE word even_signed(word x) { return (uint16_t)(int8_t)x | (word)(int8_t)(x >> 16) << 16; }
INLINE word odd_signed(word x) { return even_signed(x >> 8); }

INLINE uint32_t add_one(uint32_t sum, word a, int high_a, word b, int high_b)
{
    return sum + (uint32_t)(half_of(a, high_a) * half_of(b, high_b));
}

INLINE uint32_t add_two(uint32_t sum, word a, word b)
{
    return add_one(add_one(sum, a, 0, b, 0), a, 1, b, 1);
}

INLINE int32_t high_product(uint32_t sum, int32_t multiplier, int32_t offset)
{
    return (int32_t)((int64_t)(int32_t)sum * multiplier >> 32) + offset;
}

INLINE int32_t add_scaled(int32_t value, int32_t multiplier, int32_t byte)
{
    return value + (int32_t)((int64_t)multiplier * byte >> 16);
}

#endif

/* The last steps of a layer. With `adds`, each output has a third constant, for its addend. */
typedef struct { int low, high, adds; } ending;

INLINE uint8_t ended(const ending *end, int32_t value, int32_t factor, const uint8_t *addend,
                     isize place)
{
    if (end->adds) value = add_scaled(value, factor, addend[place]);
    return to_byte(value, end->low, end->high);
}

/* A tile is `pixels` windows by `pairs` pairs of outputs. The windows are widened to words and
 * interleaved, so that one pointer serves them all; another runs through the weights, where each
 * tile's are followed by its outputs' constants.
 *
 * Each half of a word of weights holds both outputs' weights. If the layer is `narrow`, which is to
 * say that its sums fit 24 bits, it is 256 * second + first, and multiplying by it as it is gives
 * 256 * the second sum + the first. Otherwise it is two plain bytes. */
typedef struct {
    int pixels, pairs, narrow;
    isize steps, unrolled, outputs, pitch;
    ending end;
    int apart; /* The constants lie in an array of their own, so that layers can share weights. */
} tiling;

INLINE void add_steps(const tiling *t, uint32_t sums[4][2], const word *w, const word *x,
                      isize count)
{
    WHOLLY for (isize step = 0; step < count; step++, w += t->pairs, x += t->pixels) {
        if (t->pixels == 1) {
            const word value = fetch(x);
            WHOLLY for (int pair = 0; pair < t->pairs; pair++) {
                const word both = fetch(w + pair);
                sums[pair][1] = add_two(sums[pair][1], value, t->narrow ? both : odd_signed(both));
                sums[pair][0] = add_two(sums[pair][0], value, even_signed(both));
            }
            continue;
        }
        /* Loads that follow each other take one cycle less. */
        word second = fetch(w), first = 0;
        WHOLLY for (int p = 0; p < 4; p += 2) {
            const word a = fetch(x + p), b = fetch(x + p + 1);
            if (!p) first = even_signed(second), second = t->narrow ? second : odd_signed(second);
            sums[p][0] = add_two(sums[p][0], a, first);
            sums[p][1] = add_two(sums[p][1], a, second);
            sums[p + 1][0] = add_two(sums[p + 1][0], b, first);
            sums[p + 1][1] = add_two(sums[p + 1][1], b, second);
        }
    }
}

/* All the outputs of one group, for the windows at `windows`. Gives the next group's weights. */
INLINE const word *multiply_windows(const tiling *t, const word *w, const word *windows,
                                    const uint8_t *addend, uint8_t *out, const word *ends)
{
    const isize rounds = t->steps / t->unrolled, rest = t->steps % t->unrolled;
    const int width = 2 * t->pairs, constants = 2 + t->end.adds;
    /* What the sums leave no register for is kept in memory, and read once for each tile. */
    uint8_t *volatile next = out, *const volatile last = out + t->outputs;
    const uint8_t *volatile next_addend = addend;
    const word *const volatile first_window = windows;
    do {
        uint32_t sums[4][2] = {{0}};
        const word *x = first_window;
        if (rounds == 1) {
            add_steps(t, sums, w, x, t->steps);
            w += t->steps * t->pairs;
        } else {
            const word *const volatile end = x + t->steps * t->pixels;
            add_steps(t, sums, w, x, rest);
            w += rest * t->pairs, x += rest * t->pixels;
            ROLLED do {
                add_steps(t, sums, w, x, t->unrolled);
                w += t->unrolled * t->pairs, x += t->unrolled * t->pixels;
                OPAQUE(w);
                OPAQUE(x);
            } while (x != end);
        }
        out = next;
        if (t->end.adds) addend = next_addend, next_addend = addend + width;
        const word *const c = t->apart ? ends : w;
        if (t->apart) ends += width * constants;
        const int passed = t->apart ? 0 : width * constants;
        WHOLLY for (int o = 0; o < width; o++) {
            if (o && t->outputs % width == o && out + o == last) return w + passed;
            const int32_t multiplier = (int32_t)fetch(c + o * constants);
            const int32_t offset = (int32_t)fetch(c + o * constants + 1);
            const int32_t factor = t->end.adds ? (int32_t)fetch(c + o * constants + 2) : 0;
            WHOLLY for (int p = 0; p < t->pixels; p++) {
                const uint32_t *const sum = sums[p + o / 2];
                const uint32_t shifted = o % 2 ? sum[1] - sum[0] : sum[0] << 8;
                const int32_t value = t->narrow ? high_product(shifted, multiplier, offset)
                                                : rescaled((int32_t)sum[o % 2], multiplier, offset);
                out[p * t->pitch + o] = ended(&t->end, value, factor, addend, p * t->pitch + o);
            }
        }
        w += passed, next = out += width;
        OPAQUE(w);
    } while (out != last);
    return w;
}

typedef const word *multiplying(const word *, const word *, const uint8_t *, uint8_t *,
                                const word *);

#define MULTIPLY_WINDOWS(name, constants) \
    KERNEL const word *name(const word *w, const word *x, const uint8_t *addend, uint8_t *out, \
                            const word *ends) \
    { \
        return multiply_windows(constants, w, x, addend, out, ends); \
    }

/* Bytes as words that lie `pitch` apart. Of each four, the first goes with the third. */
INLINE void widen(const uint8_t *from, isize count, word *to, int pitch)
{
    isize i = 0;
    for (; count > 64 && i + 32 <= count; i += 32)
        WHOLLY for (int j = 0; j < 8; j++, to += 2 * pitch) {
            const word four = four_bytes(from + i + 4 * j);
            to[0] = even_bytes(four), to[pitch] = odd_bytes(four);
        }
    from += i, count = count > 64 ? count % 32 : count;
    WHOLLY for (isize j = 0; j < count / 4; j++, from += 4, to += 2 * pitch) {
        const word four = four_bytes(from);
        to[0] = even_bytes(four), to[pitch] = odd_bytes(four);
    }
    if (count % 4) to[0] = from[0] | (count % 4 > 1 ? (word)from[1] << 16 : 0);
    if (count % 4 == 3) to[pitch] = from[2];
}

/* A window is read in runs of `joined` taps of `depth` channels, which are contiguous. */
typedef struct { byte_axis y, x; isize channels, depth, joined, pixels; } gathering;

/* Widen the windows of `count` outputs from `pixel` on. `edge` has room for one run. */
INLINE void gather_windows(const gathering *g, const uint8_t *image, isize pixel, isize count,
                           int zero, word *windows, uint8_t *edge)
{
    const byte_axis y = g->y, x = g->x;
    const isize run = g->joined * g->depth;
    isize top = y.start + (isize)((size_t)pixel / (size_t)x.count) * y.stride;
    isize column = (isize)((size_t)pixel % (size_t)x.count);
    ROLLED for (; count; count--, windows++) {
        const isize left = x.start + column * x.stride;
        word *to = windows;
        const int is_small = x.taps == g->joined && y.taps * run <= 64;
        if (is_small && lies_inside(y, top) && lies_inside(x, left)) {
            const uint8_t *const from = image + (top * x.size + left) * g->channels;
            WHOLLY for (isize i = 0; i < y.taps; i++, to += (run + 1) / 2 * g->pixels)
                widen(from + i * y.dilation * x.size * g->channels, run, to, (int)g->pixels);
        } else {
            ROLLED for (isize i = 0, row = top; i < y.taps; i++, row += y.dilation)
                ROLLED for (isize j = 0; j < x.taps; j += g->joined) {
                    const isize start = left + j * x.dilation;
                    const isize first = most(start, 0), end = least(start + g->joined, x.size);
                    const int seen = !has_padding(y) || (size_t)row < (size_t)y.size;
                    const uint8_t *from = edge;
                    if (seen && (!has_padding(x) || end - first == g->joined)) {
                        from = image + (row * x.size + start) * g->channels;
                    } else {
                        set_run(edge, zero, run);
                        if (seen && first < end)
                            copy_run(edge + (first - start) * g->depth,
                                     image + (row * x.size + first) * g->channels,
                                     (end - first) * g->depth);
                    }
                    widen(from, run, to, (int)g->pixels);
                    to += (run + 1) / 2 * g->pixels;
                }
        }
        if (++column == x.count) column = 0, top += y.stride;
    }
}

typedef void gatherer(const uint8_t *, isize, isize, int, word *, uint8_t *);

#define GATHER_WINDOWS(name, constants) \
    KERNEL void name(const uint8_t *image, isize pixel, isize count, int zero, word *windows, \
                     uint8_t *edge) \
    { \
        gather_windows(constants, image, pixel, count, zero, windows, edge); \
    }

typedef struct {
    gatherer *gather;
    multiplying *multiply;
    isize pixels, tile, groups, depth, outputs, words;
    int zero;
    isize ends; /* The words of one group's constants, if they lie apart. */
} tiled_layer;

/* `scratch` holds a tile's windows, then a tile of outputs if the last is not whole, then a run. */
KERNEL void convolve_tiles(const tiled_layer *layer, const uint8_t *image, const uint32_t *weights,
                           const uint32_t *ends, const uint8_t *addend, uint8_t *out,
                           uint32_t *scratch)
{
    const tiled_layer l = *layer;
    const isize pitch = l.groups * l.outputs;
    uint8_t *const spare = (uint8_t *)(scratch + l.words);
    uint8_t *const edge = spare + (l.pixels % l.tile ? l.tile * pitch : 0);
    for (isize pixel = 0; pixel < l.pixels; pixel += l.tile) {
        const isize count = least(l.pixels - pixel, l.tile);
        uint8_t *const target = count < l.tile ? spare : out + pixel * pitch;
        const uint8_t *added = addend ? addend + pixel * pitch : target;
        if (addend && count < l.tile) copy_run(spare, added, count * pitch), added = spare;
        const word *w = weights;
        for (isize group = 0; group < l.groups; group++) {
            l.gather(image + group * l.depth, pixel, count, l.zero, scratch, edge);
            w = l.multiply(w, scratch, added + group * l.outputs, target + group * l.outputs,
                           ends ? ends + group * l.ends : w);
        }
        if (count < l.tile) copy_run(out + pixel * pitch, spare, count * pitch);
    }
}

/* A depthwise layer goes one channel at a time, through a padded plane of int16 whose rows are
 * `pitch` words apart. So it may write where it reads. Each channel has `copies` outputs. */
typedef struct {
    byte_axis y, x;
    isize channels, copies, pitch, block;
    ending end;
} channel_layer;

#define MOST_TAPS 128

/* `count` neighboring outputs. `w` has each tap with the next one in its row, times 256. */
INLINE void filter_block(const channel_layer *l, const word *plane, const word *w, const int32_t *c,
                         const uint8_t *addend, uint8_t *out, const isize count)
{
    const isize taps = l->x.taps, outputs = l->channels * l->copies;
    uint32_t sums[8] = {0};
    WHOLLY for (isize i = 0; i < l->y.taps; i++)
        WHOLLY for (isize j = 0; j < count; j++)
            WHOLLY for (isize tap = 0; tap < taps; tap++) {
                const isize at = j * l->x.stride + tap * l->x.dilation;
                const word *const from = plane + i * l->y.dilation * l->pitch + at / 2;
                const int is_last = tap == taps - 1, high = is_last && tap;
                const word both = w[i * taps + tap - high];
                if (l->x.dilation > 1 || (at % 2 ? !tap : is_last))
                    sums[j] = add_one(sums[j], *from, (int)(at % 2), both, high);
                else if (at % 2 == 0)
                    sums[j] = add_two(sums[j], *from, both);
            }
    const int32_t multiplier = c[0], offset = c[1], factor = l->end.adds ? c[2] : 0;
    WHOLLY for (isize j = 0; j < count; j++)
        out[j * outputs] =
            ended(&l->end, high_product(sums[j], multiplier, offset), factor, addend, j * outputs);
}

INLINE void filter_channel(const channel_layer *l, const word *plane, const int8_t *weights,
                           const int32_t *constants, const uint8_t *addend, uint8_t *out)
{
    const isize taps = l->x.taps, outputs = l->channels * l->copies, rest = l->x.count % l->block;
    const isize blocks = l->x.count / l->block, stride = l->block * l->x.stride / 2;
    word w[MOST_TAPS];
    WHOLLY for (isize i = 0; i < l->y.taps * taps; i++)
        w[i] = (word)(uint8_t)weights[i] << 8 |
               (i % taps < taps - 1 ? (word)(uint8_t)weights[i + 1] << 24 : 0);
    ROLLED for (isize row = 0; row < l->y.count; row++) {
        const word *from = plane + row * l->y.stride * l->pitch;
        ROLLED for (isize block = 0; block < blocks; block++, from += stride) {
            filter_block(l, from, w, constants, addend, out, l->block);
            out += l->block * outputs, addend += l->end.adds * l->block * outputs;
        }
        if (rest) filter_block(l, from, w, constants, addend, out, rest);
        out += rest * outputs, addend += l->end.adds * rest * outputs;
    }
}

INLINE void fill_plane(const channel_layer *l, const uint8_t *image, word *plane)
{
    const byte_axis y = l->y, x = l->x;
    const isize top = most(y.start, 0), bottom = least(y.start + extent_of(y), y.size);
    const isize left = most(x.start, 0), width = least(x.start + extent_of(x), x.size) - left;
    ROLLED for (isize row = top; row < bottom && width > 0; row++) {
        const uint8_t *from = image + (row * x.size + left) * l->channels;
        half_word *to = (half_word *)(plane + (row - y.start) * l->pitch) + left - x.start;
        ROLLED for (isize done = 0; done + 12 <= width; done += 12) {
            WHOLLY for (isize i = 0; i < 12; i++) to[done + i] = from[(done + i) * l->channels];
        }
        WHOLLY for (isize i = width - width % 12; i < width; i++) to[i] = from[i * l->channels];
    }
}

/* The filter is a function of its own, so that all the registers are free for it. */
#define FILTER_CHANNELS(name, l) \
    KERNEL void name##_one(const word *plane, const int8_t *weights, const int32_t *constants, \
                           const uint8_t *addend, uint8_t *out) \
    { \
        filter_channel(l, plane, weights, constants, addend, out); \
    } \
    KERNEL void name(const uint8_t *image, const int8_t *weights, const int32_t *constants, \
                     int zero, const uint8_t *addend, uint8_t *out, uint32_t *plane) \
    { \
        for (isize i = 0; i < extent_of((l)->y) * (l)->pitch; i++) \
            ((word *)plane)[i] = (word)zero * 0x10001; \
        ROLLED for (isize o = 0; o < (l)->channels * (l)->copies; o++) { \
            if (o % (l)->copies == 0) fill_plane(l, image + o / (l)->copies, plane); \
            name##_one(plane, weights + o * (l)->y.taps * (l)->x.taps, \
                       constants + o * (2 + (l)->end.adds), (l)->end.adds ? addend + o : out, \
                       out + o); \
        } \
    }
