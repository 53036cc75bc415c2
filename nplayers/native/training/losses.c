/* Cross-entropy against class labels, with its gradient. */

#include "../exponential.h"
#include "team.h"

typedef struct {
    isize count, classes, ignored;
    double smoothing;
    isize averages; /* Whether all is divided by the labels' total weight. */
} loss_options;

typedef struct {
    loss_options shape;
    const float *logits, *weights;
    const int64_t *labels;
    float *losses, *slopes;
    double *totals; /* One for each task. */
    isize each;
    float factor, all_weights;
} entropy;

/* A label's weight: 0 if it is ignored, and NaN if it is no class. */
static float weight_of(const entropy *e, int64_t label)
{
    if (label == e->shape.ignored) return 0;
    if (label < 0 || label >= e->shape.classes) return NAN;
    return e->weights ? e->weights[label] : 1;
}

/* One row's loss. `slopes` comes with exp(logits - top), and leaves with the gradient. */
static float finish_row(const entropy *e, int64_t label, const float *logits, float top,
                        float *slopes)
{
    const isize classes = e->shape.classes;
    const float weight = weight_of(e, label);
    if (label == e->shape.ignored || weight != weight) {
        clear_floats(slopes, classes);
        return weight;
    }
    /* The row's target is `own` on its label, and `spread` times its weight on every class. */
    const float own = (float)(1 - e->shape.smoothing) * weight;
    const float spread = (float)(e->shape.smoothing / (double)classes);
    double total = 0, smoothed = 0;
    for (isize j = 0; j < classes; j++) total += slopes[j];
    const float log_total = logf((float)total);
    const float scale = (own + spread * e->all_weights) / (float)total * e->factor;
    INDEPENDENT for (isize j = 0; j < classes; j++) slopes[j] *= scale;
    slopes[label] -= own * e->factor;
    for (isize j = 0; spread && j < classes; j++) {
        const float target = spread * (e->weights ? e->weights[j] : 1);
        smoothed += target * (log_total - (logits[j] - top));
        slopes[j] -= target * e->factor;
    }
    return own * (log_total - (logits[label] - top)) + (float)smoothed;
}

static void entropy_task(const void *job, isize task, float *tops)
{
    const entropy *e = job;
    const isize classes = e->shape.classes, first = task * e->each;
    const isize rows = least(e->each, e->shape.count - first);
    const float *logits = e->logits + first * classes;
    float *slopes = e->slopes + first * classes;
    for (isize n = 0; n < rows; n++) {
        const float *row = logits + n * classes;
        float top = row[0];
        for (isize j = 1; j < classes; j++) top = row[j] > top ? row[j] : top;
        INDEPENDENT for (isize j = 0; j < classes; j++) slopes[n * classes + j] = row[j] - top;
        tops[n] = top;
    }
    INDEPENDENT for (isize i = 0; i < rows * classes; i++) slopes[i] = inline_exp(slopes[i]);
    double total = 0;
    for (isize n = 0; n < rows; n++)
        total += e->losses[first + n] = finish_row(e, e->labels[first + n], logits + n * classes,
                                                   tops[n], slopes + n * classes);
    e->totals[task] = total;
}

/* Each row's loss, their sum or mean, and its gradient for the logits. `weights` may be NULL. */
EXPORT void cross_entropy(resources *call, const loss_options *shape, const float *logits,
                          const int64_t *labels, const float *weights, float *losses, float *loss,
                          float *slopes)
{
    entropy e = {*shape, logits, weights, labels, losses, slopes, NULL,
                 parts_of(STREAM / 4, shape->classes), 1, 0};
    const isize tasks = parts_of(shape->count, e.each);
    e.totals = (double *)reserve(call, 2 * tasks);
    if (!reserved(call, e.each)) return;
    double mass = !shape->averages, total = 0;
    for (isize n = 0; shape->averages && n < shape->count; n++) mass += weight_of(&e, labels[n]);
    for (isize j = 0; j < shape->classes; j++) e.all_weights += weights ? weights[j] : 1;
    e.factor = mass ? (float)(1 / mass) : 0;
    share(call, entropy_task, &e, tasks);
    for (isize task = 0; task < tasks; task++) total += e.totals[task];
    *loss = (float)(total / mass);
}
