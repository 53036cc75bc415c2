// The optimizers' updates, and gradient clipping. A kernel's arguments may take 4 kB.

// The `numbers` of updates.py, and then 1 - a and 1 - b, which the host works out in float64.
struct Numbers { real rate, a, b, c, decay, kept, rest_of_a, rest_of_b; };
// A buffer that the optimizer does not keep is null. `updated` may be `weight`.
struct Parameter {
    const real *weight, *grad;
    real *first, *second, *third, *updated;
    int size, first_block;
};
struct Parameters { Parameter each[32]; };
struct AllNumbers { Numbers each[32]; };

// Move this thread's weight by step(parameter, numbers, index, gradient), if it has one.
template <class Step>
__device__ void update(const Parameters &all, const AllNumbers &numbers, int count, Step step) {
    int place = entry_of_block(all, count);
    Parameter p = all.each[place];
    Numbers n = numbers.each[place];
    int i = (blockIdx.x - p.first_block) * blockDim.x + threadIdx.x;
    if (i >= p.size) return;
    real weight = p.weight[i], g = n.decay ? p.grad[i] + weight * n.decay : p.grad[i];
    p.updated[i] = weight * n.kept - step(p, n, i, g) * n.rate;
}

// a is the momentum, b the gradient's share in it, and c whether it is Nesterov's.
extern "C" __global__ void sgd(Parameters all, AllNumbers numbers, int count) {
    update(all, numbers, count, [](const Parameter &p, const Numbers &n, int i, real g) -> real {
        if (!p.first) return g;
        real velocity = p.first[i] = p.first[i] * n.a + g * n.b;
        return n.c ? g + velocity * n.a : velocity;
    });
}

// a and b are the betas, and c is epsilon.
extern "C" __global__ void adam(Parameters all, AllNumbers numbers, int count) {
    update(all, numbers, count, [](const Parameter &p, const Numbers &n, int i, real g) -> real {
        real mean = p.first[i] = p.first[i] * n.a + g * n.rest_of_a;
        real square = p.second[i] = p.second[i] * n.b + g * g * n.rest_of_b;
        if (p.third) square = p.third[i] = p.third[i] > square ? p.third[i] : square;
        return mean / ((real)sqrt(square) + n.c);
    });
}

// a is alpha, b the momentum, and c epsilon.
extern "C" __global__ void rmsprop(Parameters all, AllNumbers numbers, int count) {
    update(all, numbers, count, [](const Parameter &p, const Numbers &n, int i, real g) -> real {
        real square = p.first[i] = p.first[i] * n.a + g * g * n.rest_of_a;
        if (p.second) {
            real mean = p.second[i] = p.second[i] * n.a + g * n.rest_of_a;
            square -= mean * mean;
        }
        real direction = g / ((real)sqrt(square) + n.c);
        return p.third ? p.third[i] = p.third[i] * n.b + direction : direction;
    });
}

struct Gradient {
    const real *given;
    real *clipped;
    int size, first_block;
};
struct Gradients { Gradient each[160]; };

// Call visit(gradient, index) for this thread's elements, of which it has up to `share`.
template <class Visit>
__device__ void for_share(const Gradients &all, int count, int share, Visit visit) {
    Gradient g = all.each[entry_of_block(all, count)];
    int i = (blockIdx.x - g.first_block) * blockDim.x * share + threadIdx.x;
    for (; share-- && i < g.size; i += blockDim.x) visit(g, i);
}

// Each thread's part of the sum of squares.
extern "C" __global__ void square_parts(Gradients all, int count, int share, double *parts) {
    double sum = 0;
    for_share(all, count, share, [&](const Gradient &g, int i) {
        sum += (double)g.given[i] * g.given[i];
    });
    parts[thread_number()] = sum;
}

extern "C" __global__ void clip_gradients(Gradients all, int count, int share, const double *norm,
                                          double most) {
    double ratio = most / (*norm + 1e-6);
    real factor = ratio > 1 ? 1 : ratio;
    for_share(all, count, share, [&](const Gradient &g, int i) {
        g.clipped[i] = g.given[i] * factor;
    });
}
