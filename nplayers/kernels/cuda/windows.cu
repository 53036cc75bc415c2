// Sliding windows over channels-last images (N, depth, height, width, C). Images of fewer axes
// have leading axes of size 1.

// Output i reads inputs start + i * stride + tap * dilation. Those outside `size` are padding.
struct Axis { int size, count, taps, stride, dilation, start; };
struct Window { Axis z, y, x; int channels; };
struct Place { int image, z, y, x, channel; };

__device__ int taps_of(const Window &w) { return w.z.taps * w.y.taps * w.x.taps; }

__device__ Place input_at(const Window &w, int index) {
    int channel = take_digit(index, w.channels), x = take_digit(index, w.x.size);
    int y = take_digit(index, w.y.size), z = take_digit(index, w.z.size);
    return {index, z, y, x, channel};
}

__device__ Place output_at(const Window &w, int index) {
    int channel = take_digit(index, w.channels), x = take_digit(index, w.x.count);
    int y = take_digit(index, w.y.count), z = take_digit(index, w.z.count);
    return {index, z, y, x, channel};
}

// The index of the input that one tap of an output reads, or -1 for padding.
__device__ int read_by(const Window &w, Place out, int tap_z, int tap_y, int tap_x) {
    int z = w.z.start + out.z * w.z.stride + tap_z * w.z.dilation;
    int y = w.y.start + out.y * w.y.stride + tap_y * w.y.dilation;
    int x = w.x.start + out.x * w.x.stride + tap_x * w.x.dilation;
    if (z < 0 || z >= w.z.size || y < 0 || y >= w.y.size || x < 0 || x >= w.x.size) return -1;
    return (((out.image * w.z.size + z) * w.y.size + y) * w.x.size + x) * w.channels + out.channel;
}

// Call visit(index, tap) for each input, other than padding, in the window of an output.
template <class Visit> __device__ void for_inputs(const Window &w, Place out, Visit visit) {
    for (int z = 0; z < w.z.taps; z++)
        for (int y = 0; y < w.y.taps; y++)
            for (int x = 0; x < w.x.taps; x++) {
                int index = read_by(w, out, z, y, x);
                if (index >= 0) visit(index, (z * w.y.taps + y) * w.x.taps + x);
            }
}

// Call visit(output, tap) for each output along an axis that reads `input`.
template <class Visit> __device__ void for_readers(const Axis &a, int input, Visit visit) {
    int offset = input - a.start, reach = offset - (a.taps - 1) * a.dilation;
    int output = reach > 0 ? (reach - 1) / a.stride + 1 : 0;
    for (offset -= output * a.stride; output < a.count && offset >= 0; offset -= a.stride, output++)
        if (offset % a.dilation == 0) visit(output, offset / a.dilation);
}

// The same over all axes. Outputs and taps are counted in C order, without their channel.
template <class Visit> __device__ void for_outputs(const Window &w, Place in, Visit visit) {
    for_readers(w.z, in.z, [&](int z, int tap_z) {
        for_readers(w.y, in.y, [&](int y, int tap_y) {
            for_readers(w.x, in.x, [&](int x, int tap_x) {
                visit(((in.image * w.z.count + z) * w.y.count + y) * w.x.count + x,
                      (tap_z * w.y.taps + tap_y) * w.x.taps + tap_x);
            });
        });
    });
}

// im2col: `rows` is (outputs, taps, C).
template <class Item>
__device__ void copy_window(const Window &w, int size, const Item *x, Item *rows) {
    int i = thread_number(), index = i;
    if (i >= size) return;
    int channel = take_digit(index, w.channels), tap_x = take_digit(index, w.x.taps);
    int tap_y = take_digit(index, w.y.taps), tap_z = take_digit(index, w.z.taps);
    int from = read_by(w, output_at(w, index * w.channels + channel), tap_z, tap_y, tap_x);
    rows[i] = from < 0 ? Item{} : x[from];
}

// The same launch makes a `Copy`, which puts the weight into the order of `rows`.
extern "C" __global__ void unfold(Window w, int size, const real *x, real *rows, Copy weight) {
    copy_word(weight);
    copy_window(w, size, x, rows);
}

// An index costs more than a copy, so where it can, a thread moves 16 bytes as one channel.
struct __align__(16) Packed { unsigned words[4]; };

extern "C" __global__ void unfold_packed(Window w, int size, const real *x, real *rows,
                                         Copy weight) {
    copy_word(weight);
    copy_window(w, size, (const Packed *)x, (Packed *)rows);
}

// col2im, the transpose of `unfold`: each input collects its copies.
extern "C" __global__ void fold(Window w, int size, const real *rows, real *x) {
    int i = thread_number(), taps = taps_of(w);
    if (i >= size) return;
    Place in = input_at(w, i);
    real sum = 0;
    for_outputs(w, in, [&](int output, int tap) {
        sum += rows[(output * taps + tap) * w.channels + in.channel];
    });
    x[i] = sum;
}

// A depthwise convolution, whose weight is (C, taps). `bias` may be null.
extern "C" __global__ void depthwise(Window w, int size, const real *x, const real *weight,
                                     const real *bias, real *y) {
    int i = thread_number();
    if (i >= size) return;
    Place out = output_at(w, i);
    weight += out.channel * taps_of(w);
    real sum = bias ? bias[out.channel] : 0;
    for_inputs(w, out, [&](int input, int tap) { sum += x[input] * weight[tap]; });
    y[i] = sum;
}

extern "C" __global__ void depthwise_transpose(Window w, int size, const real *g,
                                               const real *weight, real *to_x) {
    int i = thread_number();
    if (i >= size) return;
    Place in = input_at(w, i);
    weight += in.channel * taps_of(w);
    real sum = 0;
    for_outputs(w, in, [&](int output, int tap) {
        sum += g[output * w.channels + in.channel] * weight[tap];
    });
    to_x[i] = sum;
}

// The gradient of its weight, in `parts` (C, taps, count). Part p is that of the pixels p,
// p + count, and so on, of a `g` of `size` elements.
extern "C" __global__ void depthwise_parts(Window w, int size, const real *x, const real *g,
                                           int count, real *parts) {
    int part = thread_number(), channel = take_digit(part, w.channels);
    int tap = take_digit(part, taps_of(w)), tap_z = tap;
    if (part >= count) return;
    int tap_x = take_digit(tap_z, w.x.taps), tap_y = take_digit(tap_z, w.y.taps);
    real sum = 0;
    for (int i = part * w.channels + channel; i < size; i += count * w.channels) {
        int input = read_by(w, output_at(w, i), tap_z, tap_y, tap_x);
        if (input >= 0) sum += x[input] * g[i];
    }
    parts[(channel * taps_of(w) + tap) * count + part] = sum;
}

// `divisors` has a number for each output of one image and channel.
__device__ real divisor_of(const Window &w, const real *divisors, int output) {
    return divisors[output % (w.z.count * w.y.count * w.x.count)];
}

extern "C" __global__ void average(Window w, int size, const real *x, const real *divisors,
                                   real *y) {
    int i = thread_number();
    if (i >= size) return;
    real sum = 0;
    for_inputs(w, output_at(w, i), [&](int input, int) { sum += x[input]; });
    y[i] = sum / divisor_of(w, divisors, i / w.channels);
}

extern "C" __global__ void average_transpose(Window w, int size, const real *g,
                                             const real *divisors, real *to_x) {
    int i = thread_number();
    if (i >= size) return;
    Place in = input_at(w, i);
    real sum = 0;
    for_outputs(w, in, [&](int output, int) {
        sum += g[output * w.channels + in.channel] / divisor_of(w, divisors, output);
    });
    to_x[i] = sum;
}

// The index of the first of a window's largest values, or of its last NaN; -1 for padding alone.
__device__ int winner(const Window &w, const real *x, int output) {
    int best = -1;
    for_inputs(w, output_at(w, output), [&](int input, int) {
        if (best < 0 || x[input] > x[best] || x[input] != x[input]) best = input;
    });
    return best;
}

extern "C" __global__ void maximum(Window w, int size, const real *x, double of_padding, real *y) {
    int i = thread_number();
    if (i >= size) return;
    int best = winner(w, x, i);
    y[i] = best < 0 ? (real)of_padding : x[best];
}

extern "C" __global__ void maximum_gradient(Window w, int size, const real *x, const real *g,
                                            real *to_x) {
    int i = thread_number();
    if (i >= size) return;
    Place in = input_at(w, i);
    real sum = 0;
    for_outputs(w, in, [&](int output, int) {
        output = output * w.channels + in.channel;
        if (winner(w, x, output) == i) sum += g[output];
    });
    to_x[i] = sum;
}
