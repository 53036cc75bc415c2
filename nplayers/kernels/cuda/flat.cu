// Kernels that take an array as a run of numbers: by sample, dropout, and the optimisers' updates.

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

// The finaliser of MurmurHash3.
__device__ unsigned scramble(unsigned word) {
    word = (word ^ word >> 16) * 0x85EBCA6Bu;
    word = (word ^ word >> 13) * 0xC2B2AE35u;
    return word ^ word >> 16;
}

extern "C" __global__ void dropout_factors(int size, unsigned first, unsigned key, unsigned second_key,
                                           unsigned least, double kept, real *factors) {
    int i = thread_number();
    if (i >= size) return;
    unsigned bits = scramble(scramble((first + i) ^ key) ^ second_key);
    factors[i] = bits >= least ? 1 / (real)kept : 0;
}

// One launch updates many parameters. Each takes the blocks from its `first_block` on.
struct Parameter {
    const real *weight, *grad;
    real *state, *second_state, *updated;
    int size, first_block;
};
// A kernel's arguments may take 4 kB.
struct Parameters { Parameter each[80]; };

// Call update(parameter, i) for this thread's element, if it has one.
template <class Update> __device__ void for_element(const Parameters &all, int count, Update update) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (all.each[middle].first_block <= (int)blockIdx.x) low = middle;
        else high = middle;
    }
    Parameter p = all.each[low];
    int i = (blockIdx.x - p.first_block) * blockDim.x + threadIdx.x;
    if (i < p.size) update(p, i);
}

extern "C" __global__ void sgd(Parameters all, int count, real momentum, real share, real from_grad,
                               real from_velocity) {
    for_element(all, count, [&](const Parameter &p, int i) {
        real g = p.grad[i], velocity = p.state[i] = p.state[i] * momentum + g * share;
        p.updated[i] = p.weight[i] - (g * from_grad + velocity * from_velocity);
    });
}

extern "C" __global__ void adam(Parameters all, int count, real beta1, real share1, real beta2,
                                real share2, real rate, real eps) {
    for_element(all, count, [&](const Parameter &p, int i) {
        real g = p.grad[i], mean = p.state[i] = p.state[i] * beta1 + g * share1;
        real square = p.second_state[i] = p.second_state[i] * beta2 + g * g * share2;
        p.updated[i] = p.weight[i] - mean / ((real)sqrt(square) + eps) * rate;
    });
}

extern "C" __global__ void rmsprop(Parameters all, int count, real alpha, real share, real rate,
                                   real eps) {
    for_element(all, count, [&](const Parameter &p, int i) {
        real g = p.grad[i], square = p.state[i] = p.state[i] * alpha + g * g * share;
        p.updated[i] = p.weight[i] - g / ((real)sqrt(square) + eps) * rate;
    });
}
