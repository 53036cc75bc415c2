// Cross-entropy over rows of logits.

// A thread takes a row.
extern "C" __global__ void label_losses(int samples, int classes, const real *logits,
                                        const long long *labels, real *losses, real *log_odds) {
    int sample = thread_number();
    if (sample >= samples) return;
    const real *row = logits + sample * classes;
    real largest = row[0], total = 0, *out = log_odds + sample * classes;
    for (int i = 1; i < classes; i++) largest = row[i] > largest ? row[i] : largest;
    for (int i = 0; i < classes; i++) total += exp(row[i] - largest);
    real log_total = log(total);
    for (int i = 0; i < classes; i++) out[i] = row[i] - largest - log_total;
    losses[sample] = -out[labels[sample]];
}

extern "C" __global__ void label_gradient(int size, int classes, const real *log_odds,
                                          const long long *labels, const real *on_all,
                                          const real *on_label, real *to_logits) {
    int i = thread_number(), sample = i, column = take_digit(sample, classes);
    if (i >= size) return;
    real gradient = exp(log_odds[i]) * on_all[sample];
    to_logits[i] = column == labels[sample] ? gradient - on_label[sample] : gradient;
}
