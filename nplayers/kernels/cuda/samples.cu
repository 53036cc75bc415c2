// Norms and inner products of samples.

// Parts (lanes, samples) of the inner product of each row of `a` with that of `b`.
extern "C" __global__ void dot_parts(int samples, int width, int lanes, const real *a,
                                     const real *b, double *parts) {
    int sample = thread_number(), lane = take_digit(sample, lanes);
    if (sample >= samples) return;
    double sum = 0;
    for (int i = sample * width + lane; i < (sample + 1) * width; i += lanes)
        sum += (double)a[i] * b[i];
    parts[lane * samples + sample] = sum;
}

// The sum of each sample's parts, or its square root.
extern "C" __global__ void sum_parts(int samples, int lanes, int root, const double *parts,
                                     double *out) {
    int sample = thread_number();
    if (sample >= samples) return;
    double sum = 0;
    for (int lane = 0; lane < lanes; lane++) sum += parts[lane * samples + sample];
    out[sample] = root ? sqrt(sum) : sum;
}
