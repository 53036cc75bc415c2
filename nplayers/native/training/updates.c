/* The optimisers' updates, each in one pass. `nplayers.autograd.updates` has their formulas. */

#include "team.h"

typedef struct {
    isize size;
    const float *weight, *gradient;
    float *first, *second; /* The optimiser's state. */
    const float *numbers;
    float *out;
} update;

static void sgd_task(const void *job, isize index, float *scratch UNUSED)
{
    const update u = *(const update *)job;
    const float momentum = u.numbers[0], share = u.numbers[1];
    const float from_gradient = u.numbers[2], from_velocity = u.numbers[3];
    const isize end = least((index + 1) * STREAM, u.size);
    INDEPENDENT for (isize i = index * STREAM; i < end; i++) {
        float g = u.gradient[i];
        u.first[i] = momentum * u.first[i] + share * g;
        u.out[i] = u.weight[i] - (from_gradient * g + from_velocity * u.first[i]);
    }
}

static void adam_task(const void *job, isize index, float *scratch UNUSED)
{
    const update u = *(const update *)job;
    const float beta1 = u.numbers[0], share1 = u.numbers[1];
    const float beta2 = u.numbers[2], share2 = u.numbers[3];
    const float rate = u.numbers[4], eps = u.numbers[5];
    const isize end = least((index + 1) * STREAM, u.size);
    INDEPENDENT for (isize i = index * STREAM; i < end; i++) {
        float g = u.gradient[i];
        u.first[i] = beta1 * u.first[i] + share1 * g;
        u.second[i] = beta2 * u.second[i] + share2 * (g * g);
        u.out[i] = u.weight[i] - rate * (u.first[i] / (sqrtf(u.second[i]) + eps));
    }
}

static void rmsprop_task(const void *job, isize index, float *scratch UNUSED)
{
    const update u = *(const update *)job;
    const float alpha = u.numbers[0], share = u.numbers[1], rate = u.numbers[2], eps = u.numbers[3];
    const isize end = least((index + 1) * STREAM, u.size);
    INDEPENDENT for (isize i = index * STREAM; i < end; i++) {
        float g = u.gradient[i];
        u.first[i] = alpha * u.first[i] + share * (g * g);
        u.out[i] = u.weight[i] - rate * (g / (sqrtf(u.first[i]) + eps));
    }
}

#define UPDATE(name)                                                                          \
    EXPORT void name(resources *call, isize size, const float *weight, const float *gradient,      \
                     float *first, float *second, const float *numbers, float *out)           \
    {                                                                                         \
        update u = {size, weight, gradient, first, second, numbers, out};                     \
        if (reserved(call, 0)) share(call, name##_task, &u, parts_of(size, STREAM));          \
    }

UPDATE(sgd)
UPDATE(adam)
UPDATE(rmsprop)
