// Sums, maxima and minima of a small contiguous array. A thread takes one result.

// The array is (outer, first, middle, second), and is reduced over `first` and `second`.
struct Reduction { int outer, first, middle, second; };

// `sign` is 0 for a sum, 1 for a maximum and -1 for a minimum. A NaN wins.
extern "C" __global__ void reduce_small(Reduction r, int sign, const real *x, real *out) {
    int outer = thread_number(), middle = take_digit(outer, r.middle);
    if (outer >= r.outer) return;
    x += (outer * r.first * r.middle + middle) * r.second;
    real result = sign ? *x : 0;
    for (int a = 0; a < r.first; a++)
        for (int b = 0; b < r.second; b++) {
            real value = x[a * r.middle * r.second + b];
            if (!sign) result += value;
            else if (sign * value > sign * result || value != value) result = value;
        }
    out[thread_number()] = result;
}
