/* The steps of an int8 program that have no weights. Values are uint8, and sums are int32.
 *
 * Shifting a negative number right must round down, as it does with GCC and Clang. */

#include "../vector.h"

/* The Cortex-M4, M7, M33 and their kin have instructions for two int16 or four bytes at once. */
#if defined(__ARM_FEATURE_SIMD32) && defined(__ARM_FEATURE_DSP) && !defined(__ARM_BIG_ENDIAN)
#define HAS_DSP
#endif

#if defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__)
#define HAS_VECTORS 1
#else
#define HAS_VECTORS 0
#endif

/* Keeps the compiler from deriving more pointers from this one than there are registers for. */
#ifdef HAS_DSP
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))
#else
#define OPAQUE(pointer) (void)0
#endif

INLINE int32_t rescaled(int32_t sum, int32_t multiplier, int32_t offset)
{
    return (int32_t)((int64_t)sum * multiplier >> 24) + offset;
}

/* From a value with 8 bits of fraction. */
INLINE uint8_t to_byte(int32_t value, int low, int high)
{
#ifdef HAS_DSP
    __asm__("usat %0, #8, %1, asr #8" : "=r"(value) : "r"(value));
    if (low > 0) value = value < low ? low : value;
    return (uint8_t)(high < 255 && value > high ? high : value);
#else
    value >>= 8;
    value = value < low ? low : value;
    return (uint8_t)(value > high ? high : value);
#endif
}

INLINE uint32_t four_bytes(const uint8_t *from)
{
#ifdef HAS_DSP
    uint32_t four;
    __builtin_memcpy(&four, from, 4);
    return four;
#else
    return from[0] | (uint32_t)from[1] << 8 | (uint32_t)from[2] << 16 | (uint32_t)from[3] << 24;
#endif
}

/* A small libc moves a byte at a time. OPAQUE also keeps these loops from becoming calls of it. */
KERNEL void copy_run(uint8_t *to, const uint8_t *from, isize count)
{
    for (; count >= 4; count -= 4, to += 4, from += 4) {
        __builtin_memcpy(to, from, 4);
        OPAQUE(to);
    }
    for (; count; count--) {
        *to++ = *from++;
        OPAQUE(to);
    }
}

INLINE void set_run(uint8_t *to, int value, isize count)
{
    const uint32_t four = (uint32_t)value * 0x01010101;
    for (isize i = 0; i < count / 4; i++, to += 4) {
        __builtin_memcpy(to, &four, 4);
        OPAQUE(to);
    }
    for (isize i = 0; i < count % 4; i++) to[i] = (uint8_t)value;
}

/* The axes of an element-wise step, innermost first, with their steps through two inputs and the
 * output. */
typedef struct { isize count, steps[3]; } walk_axis;
typedef struct { isize rank; walk_axis axes[8]; } walk;

INLINE int next_row(const walk *how, isize *place, isize *at)
{
    for (isize axis = 1; axis < how->rank; axis++) {
        const walk_axis *outer = how->axes + axis;
        const isize moves = ++place[axis] < outer->count ? 1 : 1 - outer->count;
        for (int i = 0; i < 3; i++) at[i] += moves * outer->steps[i];
        if (moves == 1) return 1;
        place[axis] = 0;
    }
    return 0;
}

#define ALONG_ROW(step_a, step_b, step_out, statement) \
    for (isize n = 0; n < row.count; n++) { \
        const isize i = first + n * (step_a), j = second + n * (step_b); \
        const isize k = third + n * (step_out); \
        (void)j; \
        statement; \
    }

/* `statement` for each output `k`, whose inputs are `i` and `j`. Contiguous rows are vectorized. */
#define EACH_PLACE(how, statement) \
    const walk_axis row = (how)->axes[0]; \
    isize place[8] = {0}, at[3] = {0}; \
    do { \
        const isize first = at[0], second = at[1], third = at[2]; \
        if (HAS_VECTORS && row.steps[0] == 1 && row.steps[1] == 1 && row.steps[2] == 1) \
            ALONG_ROW(1, 1, 1, statement) \
        else \
            ALONG_ROW(row.steps[0], row.steps[1], row.steps[2], statement) \
    } while (next_row(how, place, at))

KERNEL void copy_bytes(const walk *how, const uint8_t *restrict x, uint8_t *restrict out)
{
    EACH_PLACE(how, out[k] = x[i]);
}

/* Adding 1.5 * 2^23 rounds to a whole number, which is then in the lowest bits. NaN gives 0. */
INLINE uint8_t quantized(float value, float scale, int zero)
{
    const float low = (float)-zero, high = (float)(255 - zero);
    uint32_t bits;
    value /= scale;
    value = value > low ? value : low;
    value = (value < high ? value : high) + 12582912.0f;
    memcpy(&bits, &value, sizeof bits);
    return (uint8_t)(bits + (uint32_t)zero);
}

/* These two tell whether they met a NaN, which no byte can stand for. */
KERNEL int quantize(const walk *how, const float *restrict x, uint8_t *restrict out, float scale,
                    int zero)
{
    int lost = 0;
    EACH_PLACE(how, lost |= x[i] != x[i]; out[k] = quantized(x[i], scale, zero));
    return lost;
}

KERNEL int normalize_and_quantize(const walk *how, const float *restrict x, uint8_t *restrict out,
                                  float gain, float bias, float scale, int zero)
{
    int lost = 0;
    EACH_PLACE(how, lost |= x[i] != x[i]; out[k] = quantized(x[i] * gain + bias, scale, zero));
    return lost;
}

KERNEL void dequantize(const walk *how, const uint8_t *restrict x, float *restrict out, float scale,
                       int zero)
{
    EACH_PLACE(how, out[k] = (float)(x[i] - zero) * scale);
}

KERNEL void pixels_to_floats(const walk *how, const uint8_t *restrict x, float *restrict out)
{
    EACH_PLACE(how, out[k] = (float)x[i] / 255.0f);
}

KERNEL void int16_to_floats(const walk *how, const int16_t *restrict x, float *restrict out)
{
    EACH_PLACE(how, out[k] = (float)x[i] / 32768.0f);
}

KERNEL void quantize_int16(const walk *how, const int16_t *restrict x, uint8_t *restrict out,
                           float gain, float bias, float scale, int zero)
{
    EACH_PLACE(how, out[k] = quantized((float)x[i] * gain + bias, scale, zero));
}

KERNEL void look_up(const walk *how, const uint8_t *x, uint8_t *out, const uint8_t *table)
{
    EACH_PLACE(how, out[k] = table[x[i]]);
}

/* (byte * multiplier) >> 16, with no product of more than 32 bits. */
INLINE int32_t term_of(int32_t byte, int32_t multiplier)
{
#ifdef HAS_DSP
    __asm__("smulwb %0, %1, %2" : "=r"(byte) : "r"(multiplier), "r"(byte));
    return byte;
#else
    return byte * (multiplier >> 16) + (byte * (multiplier & 0xffff) >> 16);
#endif
}

/* Each output from a `value` with 8 bits of fraction. The usual limits take one instruction. */
#define EACH_BYTE(how, value) \
    if (!HAS_VECTORS && low == 0 && high == 255) { \
        EACH_PLACE(how, out[k] = to_byte(value, 0, 255)); \
    } else { \
        EACH_PLACE(how, out[k] = to_byte(value, low, high)); \
    }

KERNEL void add_bytes(const walk *how, const uint8_t *a, const uint8_t *b, uint8_t *out,
                      int32_t of_a, int32_t of_b, int32_t offset, int low, int high)
{
    EACH_BYTE(how, term_of(a[i], of_a) + term_of(b[j], of_b) + offset)
}

KERNEL void multiply_bytes(const walk *how, const uint8_t *a, const uint8_t *b, uint8_t *out,
                           int zero_a, int zero_b, int32_t multiplier, int32_t offset, int low,
                           int high)
{
    EACH_BYTE(how, offset + (int32_t)((int64_t)((a[i] - zero_a) * (b[j] - zero_b) * 256) *
                                      multiplier >> 32))
}

/* The `taken` entries at `indices`, along the middle axis of a contiguous (outer, count, inner). */
KERNEL void take_bytes(const int32_t *indices, isize taken, isize outer, isize count, isize inner,
                       const uint8_t *x, uint8_t *out)
{
    for (; outer; outer--, x += count * inner)
        for (isize i = 0; i < taken; i++, out += inner)
            copy_run(out, x + indices[i] * inner, inner);
}

/* Output i reads the inputs `start + i * stride + tap * dilation`. Outside `size` lies padding. */
typedef struct { isize size, count, taps, stride, dilation, start; } byte_axis;

INLINE isize span_of(byte_axis a) { return (a.taps - 1) * a.dilation + 1; }
INLINE isize extent_of(byte_axis a) { return (a.count - 1) * a.stride + span_of(a); }
INLINE int has_padding(byte_axis a) { return a.start < 0 || a.start + extent_of(a) > a.size; }

INLINE int lies_inside(byte_axis a, isize first)
{
    return !has_padding(a) || (first >= 0 && first + span_of(a) <= a.size);
}

/* How many taps of output `i` read the input, the first of which is at `*first`. */
INLINE isize taps_inside(byte_axis a, isize i, isize *first)
{
    isize from = a.start + i * a.stride, taps = a.taps;
    if (has_padding(a)) {
        for (; taps && from < 0; taps--) from += a.dilation;
        while (taps && from + (taps - 1) * a.dilation >= a.size) taps--;
    }
    *first = taps ? from : 0;
    return taps;
}

/* The maximum of each window or, with `sums`, its rescaled sum, where padding counts as `zero`. */
typedef struct {
    byte_axis y, x;
    isize channels;
    int32_t sums, zero, multiplier, offset, low, high;
} byte_pooling;

/* The channels that are pooled together: a vector's, or as many as there are registers for. */
#if HAS_VECTORS
#define POOLED 16
#define EACH_POOLED ROLLED for (int c = 0; c < width; c++)
#define FEW_TAPS
#else
#define POOLED 4
#define EACH_POOLED UNROLLED for (int c = 0; c < width; c++)
#define FEW_TAPS _Pragma("GCC unroll 2")
#endif

INLINE void pool_channels(const byte_pooling *p, const uint8_t *x, isize rows, isize columns,
                          uint8_t *out, const int width)
{
    const isize across = p->x.dilation * p->channels;
    const isize down = p->y.dilation * p->x.size * p->channels;
    const int32_t border = (int32_t)(p->y.taps * p->x.taps - rows * columns) * p->zero;
    int32_t total[POOLED] = {0};
    uint8_t peak[POOLED] = {0};
#ifdef HAS_DSP
    if (!p->sums && width == 4) {
        uint32_t peaks = 0, excess;
        FEW_TAPS for (isize i = 0; i < rows; i++)
            FEW_TAPS for (isize j = 0; j < columns; j++, peaks += excess)
                __asm__("uqsub8 %0, %1, %2"
                        : "=r"(excess)
                        : "r"(four_bytes(x + i * down + j * across)), "r"(peaks));
        __builtin_memcpy(out, &peaks, 4);
        return;
    }
#endif
    FEW_TAPS for (isize i = 0; i < rows; i++)
        FEW_TAPS for (isize j = 0; j < columns; j++) {
            const uint8_t *const from = x + i * down + j * across;
            EACH_POOLED {
                if (p->sums) total[c] += from[c];
                else peak[c] = from[c] > peak[c] ? from[c] : peak[c];
            }
        }
    EACH_POOLED {
        const int32_t value = rescaled(total[c] + border, p->multiplier, p->offset);
        out[c] = p->sums ? to_byte(value, p->low, p->high) : peak[c];
    }
}

INLINE void pool_bytes(const byte_pooling *p, const uint8_t *x, uint8_t *out)
{
    const int rest = (int)(p->channels % POOLED);
    ROLLED for (isize i = 0; i < p->y.count; i++) {
        isize top, left;
        const isize rows = taps_inside(p->y, i, &top);
        ROLLED for (isize j = 0; j < p->x.count; j++, out += rest) {
            const isize columns = taps_inside(p->x, j, &left);
            const uint8_t *from = x + (top * p->x.size + left) * p->channels;
            ROLLED for (isize c = 0; c < p->channels / POOLED; c++, from += POOLED, out += POOLED)
                pool_channels(p, from, rows, columns, out, POOLED);
            if (rest) pool_channels(p, from, rows, columns, out, rest);
        }
    }
}

#define POOL_BYTES(name, constants) \
    KERNEL void name(const uint8_t *x, uint8_t *out) { pool_bytes(constants, x, out); }
