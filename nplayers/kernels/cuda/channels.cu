// Kernels with one number for each channel of a contiguous array (outer, count, inner).
//
// Thread t takes elements t, t + threads, and so on. `threads` is a multiple of count * inner, so
// they are all of one channel, and neighboring threads read neighboring elements.
struct Channels { int size, count, inner, threads; };

// What follows a scale and a shift: a PReLU if it has slopes, else perhaps a clip.
struct Activation { double low, high; int clips, slopes; };

// One thread's activation.
struct Rectifier {
    bool leaks, clips;
    real slope, low, high;
};

__device__ int channel_of(const Channels &c, int thread) { return thread / c.inner % c.count; }

__device__ Rectifier rectifier(const Activation &a, const real *slopes, int channel) {
    real slope = a.slopes ? slopes[channel % a.slopes] : 1;
    return {a.slopes > 0, a.clips > 0, slope, (real)a.low, (real)a.high};
}

__device__ real rectify(const Rectifier &r, real x) {
    if (r.leaks) return x > 0 ? x : r.slope * x;
    return !r.clips ? x : x < r.low ? r.low : x > r.high ? r.high : x;
}

__device__ real rectified_gradient(const Rectifier &r, real x, real g) {
    if (r.leaks) return x <= 0 ? r.slope * g : g;
    return !r.clips || (x > r.low && x < r.high) ? g : 0;
}

// Store a thread's part of its channel's sum number `which`, in (sums, count, threads / count).
__device__ void store_part(const Channels &c, double *parts, int which, double part) {
    int lane = thread_number(), within = take_digit(lane, c.inner);
    int channel = take_digit(lane, c.count);
    long long row = (long long)which * c.count + channel;
    parts[row * (c.threads / c.count) + lane * c.inner + within] = part;
}

// `scales` and `shifts` have so many entries: one, or one for each channel.
extern "C" __global__ void scale_shift(Channels c, const real *x, const real *scale, int scales,
                                       const real *shift, int shifts, Activation a,
                                       const real *slopes, real *y) {
    int t = thread_number(), channel = channel_of(c, t);
    if (t >= c.threads) return;
    real gain = scale[channel % scales], offset = shift[channel % shifts];
    Rectifier r = rectifier(a, slopes, channel);
    for (int i = t; i < c.size; i += c.threads) y[i] = rectify(r, x[i] * gain + offset);
}

// The gradient for x, and parts of that for the slope.
extern "C" __global__ void prelu_gradients(Channels c, const real *x, const real *g, Activation a,
                                           const real *slopes, real *to_x, double *parts) {
    int t = thread_number();
    if (t >= c.threads) return;
    Rectifier r = rectifier(a, slopes, channel_of(c, t));
    double to_slope = 0;
    for (int i = t; i < c.size; i += c.threads) {
        to_x[i] = rectified_gradient(r, x[i], g[i]);
        if (x[i] <= 0) to_slope += g[i] * x[i];
    }
    store_part(c, parts, 0, to_slope);
}

// Parts of the sums of x and of its square.
extern "C" __global__ void moments(Channels c, const real *x, double *parts) {
    int t = thread_number();
    if (t >= c.threads) return;
    double total = 0, squares = 0;
    for (int i = t; i < c.size; i += c.threads) {
        double value = x[i];
        total += value;
        squares += value * value;
    }
    store_part(c, parts, 0, total);
    store_part(c, parts, 1, squares);
}

// With u the gradient before the activation: parts of the sums of u and of u * (x - mean), and of
// the slope's gradient.
extern "C" __global__ void norm_sums(Channels c, const real *x, const real *g, const real *mean,
                                     const real *scale, const real *shift, Activation a,
                                     const real *slopes, double *parts) {
    int t = thread_number(), channel = channel_of(c, t);
    if (t >= c.threads) return;
    real center = mean[channel], gain = scale[channel], offset = shift[channel];
    Rectifier r = rectifier(a, slopes, channel);
    double total = 0, along = 0, to_slope = 0;
    for (int i = t; i < c.size; i += c.threads) {
        real y = x[i] * gain + offset, u = rectified_gradient(r, y, g[i]);
        total += u;
        along += u * (x[i] - center);
        if (r.leaks && y <= 0) to_slope += g[i] * y;
    }
    store_part(c, parts, 0, total);
    store_part(c, parts, 1, along);
    store_part(c, parts, 2, to_slope);
}

// The gradient for x, and in `to_parameters` (3, count) those for the weight, bias and slope.
// `sums` are this process's of `norm_sums`. `total` and `along` are those of the whole batch, of
// `size` values a channel; they are null if the statistics were not the batch's own.
extern "C" __global__ void norm_gradients(Channels c, const real *x, const real *g,
                                          const real *mean, const real *scale, const real *shift,
                                          Activation a, const real *slopes,
                                          const real *inverse_std, const double *sums,
                                          const double *total, const double *along, double size,
                                          real *to_x, real *to_parameters) {
    int t = thread_number(), channel = channel_of(c, t);
    if (t >= c.threads) return;
    if (t < c.count) {
        to_parameters[t] = sums[c.count + t] * inverse_std[t];
        to_parameters[c.count + t] = sums[t];
        to_parameters[2 * c.count + t] = sums[2 * c.count + t];
    }
    real center = mean[channel], gain = scale[channel], offset = shift[channel];
    double inverse = inverse_std[channel];
    real from_mean = total ? total[channel] / size : 0;
    real from_variance = along ? along[channel] / size * inverse * inverse : 0;
    Rectifier r = rectifier(a, slopes, channel);
    for (int i = t; i < c.size; i += c.threads) {
        real u = rectified_gradient(r, x[i] * gain + offset, g[i]);
        to_x[i] = gain * (u - from_mean - (x[i] - center) * from_variance);
    }
}

// From the sums of a batch of `size` values a channel: `norm` (4, count), which is the mean, the
// inverse deviation, the scale and the shift; and the moved running averages. A thread takes a
// channel. A negative momentum weighs all the batches alike.
extern "C" __global__ void track(int count, const double *total, const double *squares, double size,
                                 const real *means, const real *variances, const long long *seen,
                                 double eps, const real *weight, const real *bias, double momentum,
                                 real *norm, real *new_means, real *new_variances,
                                 long long *new_seen) {
    int c = thread_number();
    if (c >= count) return;
    double mean = total[c] / size, variance = squares[c] / size - mean * mean;
    if (variance < 0) variance = 0;
    double inverse_std = 1 / sqrt(variance + eps), scale = weight[c] * inverse_std;
    norm[c] = mean;
    norm[count + c] = inverse_std;
    norm[2 * count + c] = scale;
    norm[3 * count + c] = bias[c] - scale * mean;
    double share = momentum < 0 ? 1 / (*seen + 1.0) : momentum;
    new_means[c] = means[c] + (mean - means[c]) * share;
    new_variances[c] = variances[c] + (variance * (size / (size - 1)) - variances[c]) * share;
    if (c == 0) *new_seen = *seen + 1;
}
