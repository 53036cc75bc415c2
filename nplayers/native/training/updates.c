/* The optimizers' steps and gradient clipping. `nplayers.autograd.updates` has their formulas.
 *
 * `out` may be the weight itself. */

#include <float.h>

#include "team.h"

/* The averages of a weight without gradient decay into denormal numbers, which slow many CPUs. */
INLINE float flushed(float x) { return fabsf(x) < FLT_MIN ? 0 : x; }

typedef struct {
    isize size;
    const float *weight, *gradient;
    const double *numbers;
    float *first, *second, *third; /* The optimizer's state. What it does not keep is NULL. */
    float *out;
} update;

/* Defines the exported `name` from name_at, which takes the step for one float. The two flags say
 * which parts of the state are there, and each case is compiled to a loop of its own. */
#define UPDATE(name, one, other)                                                                \
    INLINE void name##_loop(const update u, isize index, const int a, const int b)              \
    {                                                                                           \
        const isize end = least((index + 1) * STREAM, u.size);                                  \
        const float decay = (float)u.numbers[4], kept = (float)u.numbers[5];                    \
        const name##_numbers n = name##_numbers_of(u.numbers);                                  \
        INDEPENDENT for (isize i = index * STREAM; i < end; i++) {                              \
            const float w = u.weight[i];                                                        \
            u.out[i] = kept * w - name##_at(u, n, i, u.gradient[i] + decay * w, a, b);          \
        }                                                                                       \
    }                                                                                           \
    static void name##_task(const void *job, isize index, float *scratch UNUSED)                \
    {                                                                                           \
        const update u = *(const update *)job;                                                  \
        if (one) other ? name##_loop(u, index, 1, 1) : name##_loop(u, index, 1, 0);             \
        else other ? name##_loop(u, index, 0, 1) : name##_loop(u, index, 0, 0);                 \
    }                                                                                           \
    EXPORT void name(resources *call, isize size, const float *weight, const float *gradient,   \
                     const double *numbers, float *first, float *second, float *third,          \
                     float *out)                                                                \
    {                                                                                           \
        update u = {size, weight, gradient, numbers, first, second, third, out};                \
        if (reserved(call, 0)) share(call, name##_task, &u, parts_of(size, STREAM));            \
    }

typedef struct { float rate, momentum, fraction, from_gradient, from_velocity; } sgd_numbers;

INLINE sgd_numbers sgd_numbers_of(const double *n)
{
    return (sgd_numbers){n[0], n[1], n[2], n[3] ? n[0] : 0, n[3] ? n[0] * n[1] : n[0]};
}

INLINE float sgd_at(const update u, sgd_numbers n, isize i, float g, int momentum, int none UNUSED)
{
    if (!momentum) return n.rate * g;
    u.first[i] = flushed(n.momentum * u.first[i] + n.fraction * g);
    return n.from_gradient * g + n.from_velocity * u.first[i];
}

UPDATE(sgd, u.first, 0)

typedef struct { float rate, beta1, share1, beta2, share2, eps; } adam_numbers;

INLINE adam_numbers adam_numbers_of(const double *n)
{
    return (adam_numbers){n[0], n[1], 1 - n[1], n[2], 1 - n[2], n[3]};
}

INLINE float adam_at(const update u, adam_numbers n, isize i, float g, int amsgrad, int none UNUSED)
{
    const float mean = u.first[i] = flushed(n.beta1 * u.first[i] + n.share1 * g);
    float square = u.second[i] = flushed(n.beta2 * u.second[i] + n.share2 * (g * g));
    if (amsgrad) square = u.third[i] = flushed(u.third[i] > square ? u.third[i] : square);
    return n.rate * (mean / (sqrtf(square) + n.eps));
}

UPDATE(adam, u.third, 0)

typedef struct { float rate, alpha, share, momentum, eps; } rmsprop_numbers;

INLINE rmsprop_numbers rmsprop_numbers_of(const double *n)
{
    return (rmsprop_numbers){n[0], n[1], 1 - n[1], n[2], n[3]};
}

INLINE float rmsprop_at(const update u, rmsprop_numbers n, isize i, float g, int centered,
                        int momentum)
{
    float square = u.first[i] = flushed(n.alpha * u.first[i] + n.share * (g * g));
    if (centered) {
        const float mean = u.second[i] = flushed(n.alpha * u.second[i] + n.share * g);
        square -= mean * mean;
    }
    float direction = g / (sqrtf(square) + n.eps);
    if (momentum) direction = u.third[i] = flushed(n.momentum * u.third[i] + direction);
    return n.rate * direction;
}

UPDATE(rmsprop, u.second, u.third)

/* out = a·x + b·y, where y is NULL for none. `sums` is for the squares of x. */
typedef struct { isize size; float a, b; const float *x, *y; float *out; double *sums; } mixture;

static void mix_task(const void *job, isize index, float *scratch UNUSED)
{
    const mixture m = *(const mixture *)job;
    const isize first = index * STREAM, end = least(first + STREAM, m.size);
    if (!m.y) INDEPENDENT for (isize i = first; i < end; i++) m.out[i] = m.a * m.x[i];
    else
        INDEPENDENT for (isize i = first; i < end; i++)
            m.out[i] = flushed(m.a * m.x[i] + m.b * m.y[i]);
}

static void mix(const resources *call, isize size, double a, const float *x, double b,
                const float *y, float *out)
{
    mixture m = {size, (float)a, (float)b, x, y, out, NULL};
    share(call, mix_task, &m, parts_of(size, STREAM));
}

/* In float64, since the squares of an exploding gradient overflow float32. */
static void squares_task(const void *job, isize index, float *scratch UNUSED)
{
    const mixture m = *(const mixture *)job;
    const isize end = least((index + 1) * STREAM, m.size);
    double sums[PANEL] = {0}, total = 0;
    isize i = index * STREAM;
    for (; i + PANEL <= end; i += PANEL)
        for (isize j = 0; j < PANEL; j++) sums[j] += (double)m.x[i + j] * m.x[i + j];
    for (; i < end; i++) total += (double)m.x[i] * m.x[i];
    for (isize j = 0; j < PANEL; j++) total += sums[j];
    m.sums[index] = total;
}

/* The reservations of a kernel that calls `squares_of`, or NULL if they are not there. */
static double *reserve_sums(resources *call, isize size)
{
    double *sums = (double *)reserve(call, 2 * parts_of(size, STREAM));
    return reserved(call, 0) ? sums : NULL;
}

static double squares_of(const resources *call, isize size, const float *x, double *sums)
{
    mixture m = {.size = size, .x = x, .sums = sums};
    double total = 0;
    share(call, squares_task, &m, parts_of(size, STREAM));
    for (isize part = 0; part < parts_of(size, STREAM); part++) total += sums[part];
    return total;
}

/* NaN stays NaN. */
static double not_below(double value, double low) { return value < low ? low : value; }

EXPORT void muon_direction(resources *call, isize size, const float *gradient,
                           const double *numbers, const double *eps, float *velocity, float *out)
{
    double *sums = reserve_sums(call, size);
    if (!sums) return;
    const double momentum = numbers[1];
    const float *direction = numbers[3] ? out : velocity;
    mix(call, size, momentum, velocity, 1 - momentum, gradient, velocity);
    if (numbers[3]) mix(call, size, momentum, velocity, 1 - momentum, gradient, out);
    const double norm = not_below(sqrt(squares_of(call, size, direction, sums)), *eps);
    mix(call, size, 1 / norm, direction, 0, NULL, out);
}

/* `fixed` has the rate's factor, the norm to hold or 0, and eps. */
EXPORT void muon_step(resources *call, isize size, const float *weight, const float *step,
                      const double *numbers, const double *fixed, float *out)
{
    double *sums = reserve_sums(call, size), kept = numbers[5];
    if (!sums) return;
    if (fixed[1]) kept = fixed[1] / not_below(sqrt(squares_of(call, size, weight, sums)), fixed[2]);
    mix(call, size, kept, weight, -numbers[0] * fixed[0], step, out);
}

/* totals[0] is the sum of squares of this array and, unless it is the first, of those before it.
 * totals[1] is its root. */
EXPORT void add_squares(resources *call, isize size, const float *x, isize is_first, double *totals)
{
    double *sums = reserve_sums(call, size);
    if (!sums) return;
    totals[0] = (is_first ? 0 : totals[0]) + squares_of(call, size, x, sums);
    totals[1] = sqrt(totals[0]);
}

EXPORT void clip_to_norm(resources *call, isize size, const float *x, const double *totals,
                         const double *max_norm, float *out)
{
    const double factor = *max_norm / (totals[1] + 1e-6);
    if (reserved(call, 0)) mix(call, size, factor > 1 ? 1 : factor, x, 0, NULL, out);
}
