/* Random changes to a batch of sounds: see `nplayers.kernels.sound`. */

#include "random.h"
#include "team.h"

enum { SHIFT, SPEED, GAIN, TONE, NOISE, CHANGES };
#define ONE_SKIPPED_IN 4
#define NOISE_SPAN 40.0

typedef struct {
    isize channels, steps, first;
    const double *limits;
    const uint32_t *keys;
    const float *x;
    float *out;
} sounds;

INLINE double even_draw(uint32_t word) { return word / 4294967296.0; }
INLINE double signed_draw(uint32_t word) { return 2 * even_draw(word) - 1; }

/* The steps before the zeros at a sound's end, and its root mean square over them. */
static isize sounding_steps(const sounds *s, const float *x, double *loudness)
{
    isize length = 1;
    floats squares = splat(0);
    for (isize c = 0; c < s->channels; c++, x += s->steps) {
        isize end = s->steps;
        while (end > length && x[end - 1] == 0) end--;
        length = end;
        for (isize i = 0; i < end; i += LANES) {
            const floats some = load_some(x + i, end - i);
            squares += some * some;
        }
    }
    *loudness = sqrt((double)sum_of_lanes(squares) / (double)(s->channels * length));
    return length;
}

static void augment_task(const void *job, isize index, float *toned)
{
    const sounds *s = job;
    const isize steps = s->steps, size = s->channels * steps;
    const float *x = s->x + index * size;
    float *out = s->out + index * size;
    const uint32_t first_key = s->keys[0], second_key = s->keys[1];
    uint32_t counter = (uint32_t)(s->first + index) * (uint32_t)(CHANGES + size), draws[CHANGES];
    double limits[CHANGES], loudness;
    for (int i = 0; i < CHANGES; i++) {
        draws[i] = mixed(mixed(counter++, first_key), second_key);
        limits[i] = draws[i] % ONE_SKIPPED_IN ? s->limits[i] : 0;
    }

    const double length = (double)sounding_steps(s, x, &loudness);
    const double rate = exp(limits[SPEED] * signed_draw(draws[SPEED]));
    const double tone = limits[TONE] * signed_draw(draws[TONE]);
    const float gain =
        (float)(pow(10, limits[GAIN] / 20 * signed_draw(draws[GAIN])) / sqrt(1 + tone * tone));
    const float noise =
        (float)(loudness * limits[NOISE] * pow(10, -NOISE_SPAN / 20 * even_draw(draws[NOISE])));
    const double room = (double)steps - length / rate, margin = limits[SHIFT] * length;
    const double earliest = fmin(room, 0) - margin;
    const double start = earliest + (fabs(room) + 2 * margin) * even_draw(draws[SHIFT]);
    const double delay = limits[SHIFT] > 0 ? floor(start) : 0, last = (double)steps + 2;

    for (isize c = 0; c < s->channels; c++, x += steps, out += steps) {
        toned[0] = toned[steps + 2] = toned[steps + 3] = 0;
        toned[1] = x[0], toned[steps + 1] = (float)tone * x[steps - 1];
        INDEPENDENT for (isize i = 1; i < steps; i++) toned[i + 1] = x[i] + (float)tone * x[i - 1];
        INDEPENDENT for (int32_t i = 0; i < (int32_t)steps; i++, counter++) {
            const double exact = (i - delay) * rate + 1, above = exact > 0 ? exact : 0;
            const double place = above < last ? above : last;
            const int32_t below = (int32_t)place;
            const float low = toned[below], rise = toned[below + 1] - low;
            const float hiss = noise * noise_of(mixed(mixed(counter, first_key), second_key));
            out[i] = (low + (float)(place - below) * rise + hiss) * gain;
        }
    }
}

EXPORT void augment_sounds(resources *call, isize count, isize channels, isize steps, isize first,
                           const double *limits, const uint32_t *keys, const float *x, float *out)
{
    sounds s = {channels, steps, first, limits, keys, x, out};
    if (reserved(call, steps + 4)) share(call, augment_task, &s, count);
}
