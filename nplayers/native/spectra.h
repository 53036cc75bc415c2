/* Spectrograms and log-mel features, by an FFT of any length. Each lane of a vector has a frame of
 * its own, so the arithmetic reads as that of one frame. */

#include "vector.h"

#ifdef ONE_FRAME
#define FRAMES 1
typedef float frames;
#else
#define FRAMES LANES
typedef floats frames;
#endif

typedef struct { frames real, imaginary; } phasor;

typedef struct {
    isize steps, count;         /* Of a signal, and of its frames. */
    isize length, hop, padding; /* In steps. */
    isize reflect, squared;     /* Whether the padding mirrors, and whether powers are wanted. */
    isize bands;                /* 0 for no mel filters and no logarithm. */
    float eps;
    float gain, bias;           /* For each step of the signal, before all else. */
} framing;

/* A frame of even length is taken as half as many complex numbers. */
INLINE isize fft_size(const framing *how) { return how->length / (2 - how->length % 2); }

INLINE phasor phasor_sum(phasor a, phasor b)
{
    return (phasor){a.real + b.real, a.imaginary + b.imaginary};
}

INLINE phasor phasor_difference(phasor a, phasor b)
{
    return (phasor){a.real - b.real, a.imaginary - b.imaginary};
}

INLINE phasor quarter_turned(phasor a) { return (phasor){a.imaginary, -a.real}; }

/* `a` times a root of unity, which is two floats. */
INLINE phasor turned(phasor a, const float *root)
{
    return (phasor){a.real * root[0] - a.imaginary * root[1],
                    a.real * root[1] + a.imaginary * root[0]};
}

/* A butterfly transforms inputs that are `gap` apart into outputs that are `step` apart, and turns
 * output k by the root at k * turn. */
INLINE void butterfly_of_4(const phasor *x, isize gap, phasor *y, isize step, const float *roots,
                           isize turn)
{
    const phasor a = x[0], b = x[gap], c = x[2 * gap], d = x[3 * gap];
    const phasor even = phasor_sum(a, c), odd = phasor_sum(b, d), near = phasor_difference(a, c);
    const phasor far = quarter_turned(phasor_difference(b, d));
    y[0] = phasor_sum(even, odd);
    y[step] = turned(phasor_sum(near, far), roots + turn);
    y[2 * step] = turned(phasor_difference(even, odd), roots + 2 * turn);
    y[3 * step] = turned(phasor_difference(near, far), roots + 3 * turn);
}

INLINE void butterfly_of_2(const phasor *x, isize gap, phasor *y, isize step, const float *roots,
                           isize turn)
{
    const phasor a = x[0], b = x[gap];
    y[0] = phasor_sum(a, b);
    y[step] = turned(phasor_difference(a, b), roots + turn);
}

/* Inputs j and radix - j meet conjugate roots, so their sum and their difference serve outputs k
 * and radix - k. Those overwrite the inputs. The radix's own roots are `spacing` floats apart. */
INLINE void odd_butterfly(isize radix, isize spacing, phasor *x, isize gap, phasor *y, isize step,
                          const float *roots, isize turn)
{
    phasor total = x[0];
    for (isize j = 1; 2 * j < radix; j++) {
        const phasor a = x[j * gap], b = x[(radix - j) * gap];
        x[j * gap] = phasor_sum(a, b), x[(radix - j) * gap] = phasor_difference(a, b);
        total = phasor_sum(total, x[j * gap]);
    }
    y[0] = total;
    for (isize k = 1; 2 * k < radix; k++) {
        phasor near = x[0], far = {(frames){0}, (frames){0}};
        for (isize j = 1, at = k; 2 * j < radix; j++, at += at + k < radix ? k : k - radix) {
            const phasor sum = x[j * gap], difference = x[(radix - j) * gap];
            const float cosine = roots[at * spacing], sine = roots[at * spacing + 1];
            near.real += sum.real * cosine, near.imaginary += sum.imaginary * cosine;
            far.real -= difference.imaginary * sine, far.imaginary += difference.real * sine;
        }
        y[k * step] = turned(phasor_sum(near, far), roots + k * turn);
        y[(radix - k) * step] = turned(phasor_difference(near, far), roots + (radix - k) * turn);
    }
}

/* Stockham's FFT, which goes to and fro between x and y and needs no reordering. It gives the one
 * that holds the result. `roots` is exp(-2 pi i k / length) for each k. */
KERNEL phasor *fft(isize size, isize length, const float *roots, phasor *x, phasor *y)
{
    for (isize left = size, step = 1; left > 1;) {
        isize radix = left % 4 ? 2 : 4;
        while (left % radix) radix++;
        const isize gap = size / radix, spacing = 2 * length / radix, advance = 2 * length / left;
        left /= radix;
        for (isize p = 0, turn = 0; p < left; p++, turn += advance) {
            phasor *from = x + p * step, *to = y + p * step * radix, *const end = from + step;
            if (radix == 4)
                while (from < end) butterfly_of_4(from++, gap, to++, step, roots, turn);
            else if (radix == 2)
                while (from < end) butterfly_of_2(from++, gap, to++, step, roots, turn);
            else
                while (from < end)
                    odd_butterfly(radix, spacing, from++, gap, to++, step, roots, turn);
        }
        phasor *const spare = x;
        x = y, y = spare, step *= radix;
    }
    return x;
}

INLINE float signal_at(const void *x, int is_int16, isize at)
{
    return is_int16 ? (float)((const int16_t *)x)[at] : ((const float *)x)[at];
}

/* The steps from `start` on, times the window, into one lane of the FFT's input. */
INLINE void cut_frame(const framing *how, const float *taper, const void *x, int is_int16,
                      isize start, float *lane)
{
    const isize length = how->length, last = how->steps - 1, pitch = FRAMES << length % 2;
    const float gain = how->gain, bias = how->bias;
    if (start >= 0 && start + length - 1 <= last) {
        for (isize i = 0; i < length; i++, lane += pitch)
            *lane = (signal_at(x, is_int16, start + i) * gain + bias) * taper[i];
        return;
    }
    for (isize i = 0, at = start; i < length; i++, at++, lane += pitch) {
        const isize inside = at < 0 ? -at : at > last ? 2 * last - at : at;
        if (inside != at && !how->reflect) *lane = 0;
        else *lane = (signal_at(x, is_int16, inside) * gain + bias) * taper[i];
    }
}

/* Each bin's power. For an even length, z mixes the spectra of the even and of the odd steps. */
INLINE void bin_powers(const framing *how, const float *roots, const phasor *z, frames *powers)
{
    const isize half = how->length / 2;
    if (how->length % 2) {
        for (isize k = 0; k <= half; k++)
            powers[k] = z[k].real * z[k].real + z[k].imaginary * z[k].imaginary;
        return;
    }
    for (isize k = 0; 2 * k <= half; k++) {
        const phasor a = z[k], b = z[k ? half - k : 0], mirrored = {b.real, -b.imaginary};
        const phasor even = phasor_sum(a, mirrored);
        const phasor odd = turned(quarter_turned(phasor_difference(a, mirrored)), roots + 2 * k);
        const phasor low = phasor_sum(even, odd), high = phasor_difference(even, odd);
        powers[k] = 0.25f * (low.real * low.real + low.imaginary * low.imaginary);
        powers[half - k] = 0.25f * (high.real * high.real + high.imaginary * high.imaginary);
    }
}

/* The logarithm of each band, for the first `used` lanes. `spans` is each filter's first bin and
 * its number of `weights`. */
INLINE void log_bands(const framing *how, const int32_t *spans, const float *weights,
                      const frames *powers, isize used, float *out)
{
    for (isize band = 0; band < how->bands; band++, spans += 2, out += how->count) {
        union { frames all; float lanes[FRAMES]; } energy = {(frames){0}};
        for (const frames *bin = powers + spans[0], *end = bin + spans[1]; bin < end; bin++)
            energy.all += *bin * *weights++;
        for (isize lane = 0; lane < used; lane++) out[lane] = logf(energy.lanes[lane] + how->eps);
    }
}

INLINE void one_spectrogram(const framing *how, const float *tables, const int32_t *spans,
                            const void *x, int is_int16, float *scratch, float *out)
{
    const isize size = fft_size(how), bins = how->length / 2 + 1;
    const float *const roots = tables + how->length, *const weights = roots + 2 * how->length;
    phasor *const front = (phasor *)scratch, *const back = front + size;
    for (isize first = 0; first < how->count; first += FRAMES, out += FRAMES) {
        const isize used = least(how->count - first, FRAMES);
        if (how->length % 2 || used < FRAMES) clear_floats(scratch, 2 * size * FRAMES);
        for (isize lane = 0; lane < used; lane++) {
            const isize start = (first + lane) * how->hop - how->padding;
            if (is_int16) cut_frame(how, tables, x, 1, start, scratch + lane);
            else cut_frame(how, tables, x, 0, start, scratch + lane);
        }
        const phasor *const z = fft(size, how->length, roots, front, back);
        float *const powers = (float *)(z == front ? back : front);
        bin_powers(how, roots, z, (frames *)powers);
        if (!how->squared)
            for (isize i = 0; i < bins * FRAMES; i++) powers[i] = sqrtf(powers[i]);
        if (how->bands) {
            log_bands(how, spans, weights, (const frames *)powers, used, out);
            continue;
        }
        for (isize k = 0; k < bins; k++)
            for (isize lane = 0; lane < used; lane++)
                out[k * how->count + lane] = powers[k * FRAMES + lane];
    }
}

/* The signals from `first` to before `end`, of floats or int16, each as (bins or bands, frames).
 * `tables` is the window, the roots of unity and the filters' weights, and `scratch` has room for
 * 2 * fft_size phasors. */
KERNEL void spectrogram(const framing *how, const float *tables, const int32_t *spans,
                        const void *x, int is_int16, isize first, isize end, float *scratch,
                        float *out)
{
    const isize bytes = how->steps * (is_int16 ? 2 : 4);
    const isize outputs = how->count * (how->bands ? how->bands : how->length / 2 + 1);
    for (isize n = first; n < end; n++)
        one_spectrogram(how, tables, spans, (const char *)x + n * bytes, is_int16, scratch,
                        out + n * outputs);
}
