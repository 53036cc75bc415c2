// The optimizers' updates.

// One launch updates many parameters. Each takes the blocks from its `first_block` on.
struct Parameter {
    const real *weight, *grad;
    real *state, *second_state, *updated;
    int size, first_block;
};
// A kernel's arguments may take 4 kB.
struct Parameters { Parameter each[80]; };

// Call update(parameter, i) for this thread's element, if it has one.
template <class Update>
__device__ void for_element(const Parameters &all, int count, Update update) {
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

extern "C" __global__ void sgd(Parameters all, int count, real momentum, real fraction, real from_grad,
                               real from_velocity) {
    for_element(all, count, [&](const Parameter &p, int i) {
        real g = p.grad[i], velocity = p.state[i] = p.state[i] * momentum + g * fraction;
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

extern "C" __global__ void rmsprop(Parameters all, int count, real alpha, real fraction, real rate,
                                   real eps) {
    for_element(all, count, [&](const Parameter &p, int i) {
        real g = p.grad[i], square = p.state[i] = p.state[i] * alpha + g * g * fraction;
        p.updated[i] = p.weight[i] - g / ((real)sqrt(square) + eps) * rate;
    });
}
