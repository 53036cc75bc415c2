// Cross-entropy over rows of logits.

// What the losses are divided by: their labels' total weight for a mean, or else 1.
struct Mass { double value; };

// A thread takes a row. `weights` has a factor for each class; it and `to_logits` may be null.
extern "C" __global__ void cross_entropy(int samples, int classes, const real *logits,
                                         const long long *labels, long long ignored,
                                         const real *weights, double smoothing, Mass mass,
                                         real *losses, real *to_logits) {
    int sample = thread_number();
    if (sample >= samples) return;
    const real *row = logits + sample * classes;
    long long label = labels[sample];
    bool counts = label != ignored;
    real largest = row[0], total = 0;
    for (int i = 1; i < classes; i++) largest = row[i] > largest ? row[i] : largest;
    for (int i = 0; i < classes; i++) total += exp(row[i] - largest);
    real log_total = log(total), spread = smoothing / classes, own = 0, loss = 0, whole = 0;
    if (counts) {
        whole = own = (real)(1 - smoothing) * (weights ? weights[label] : 1);
        loss = -own * (row[label] - largest - log_total);
        for (int i = 0; spread && i < classes; i++) {
            real target = weights ? spread * weights[i] : spread;
            loss -= target * (row[i] - largest - log_total);
            whole += target;
        }
    }
    losses[sample] = loss / (real)mass.value;
    real factor = mass.value ? 1 / mass.value : 0;
    for (int i = 0; to_logits && i < classes; i++) {
        real target = (weights ? spread * weights[i] : spread) + (i == label ? own : 0);
        real odds = exp(row[i] - largest - log_total);
        to_logits[sample * classes + i] = counts ? (odds * whole - target) * factor : 0;
    }
}
