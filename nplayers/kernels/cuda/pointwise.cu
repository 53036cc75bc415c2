// GELU, which is x times the normal distribution's cumulative function, and its gradient.

__device__ real normal_cdf(real x) { return erfc(x * (real)-0.7071067811865476) / 2; }

extern "C" __global__ void gelu(int size, const real *x, real *y) {
    int i = thread_number();
    if (i < size) y[i] = x[i] * normal_cdf(x[i]);
}

extern "C" __global__ void gelu_gradient(int size, const real *x, const real *g, real *to_x) {
    int i = thread_number();
    if (i >= size) return;
    real density = exp(x[i] * x[i] / -2) * (real)0.3989422804014327;
    to_x[i] = g[i] * (normal_cdf(x[i]) + x[i] * density);
}
