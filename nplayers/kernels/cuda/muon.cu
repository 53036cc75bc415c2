// Muon's work before and after its matrix products, for many weights in a launch.

// `share` is 1 - momentum, and `rate` includes the factor for the matrix's shape. A `norm` other
// than 0 is the one to which the weight is scaled.
struct Numbers { real rate, momentum, share, nesterov, kept, norm, eps; };
// `updated` may be `weight`.
struct Matrix {
    const real *weight, *grad;
    real *velocity, *direction, *updated;
    int size, first_block;
};
struct Matrices { Matrix each[32]; };
struct AllNumbers { Numbers each[32]; };
struct Squares { real direction, weight; };

__device__ real next_velocity(const Matrix &m, const Numbers &n, int i) {
    return m.velocity[i] * n.momentum + m.grad[i] * n.share;
}

__device__ real direction_of(const Matrix &m, const Numbers &n, int i, real velocity) {
    return n.nesterov ? m.grad[i] * n.share + velocity * n.momentum : velocity;
}

__device__ real length_of(real squares, real least) {
    real length = sqrt(squares);
    return length < least ? least : length;
}

// Each matrix has `width` threads. `parts` is (matrices, 2, width), and sums to their `Squares`.
extern "C" __global__ void muon_squares(Matrices all, AllNumbers numbers, int width, real *parts) {
    int place = thread_number(), first = take_digit(place, width);
    Matrix m = all.each[place];
    Numbers n = numbers.each[place];
    Squares sums = {0, 0};
    for (int i = first; i < m.size; i += width) {
        real direction = direction_of(m, n, i, next_velocity(m, n, i));
        sums.direction += direction * direction;
        if (n.norm) sums.weight += m.weight[i] * m.weight[i];
    }
    parts[2 * place * width + first] = sums.direction;
    parts[(2 * place + 1) * width + first] = sums.weight;
}

// Call visit(matrix, numbers, squares, index) for this thread's element, if it has one.
template <class Visit>
__device__ void for_element(const Matrices &all, const AllNumbers &numbers, int count,
                            const real *squares, Visit visit) {
    int place = entry_of_block(all, count);
    Matrix m = all.each[place];
    int i = (blockIdx.x - m.first_block) * blockDim.x + threadIdx.x;
    if (i < m.size) visit(m, numbers.each[place], ((const Squares *)squares)[place], i);
}

// Update the momentum, and write the direction, of norm 1.
extern "C" __global__ void muon_direction(Matrices all, AllNumbers numbers, int count,
                                          const real *squares) {
    for_element(all, numbers, count, squares, [](Matrix m, Numbers n, Squares sums, int i) {
        real velocity = m.velocity[i] = next_velocity(m, n, i);
        m.direction[i] = direction_of(m, n, i, velocity) / length_of(sums.direction, n.eps);
    });
}

// By now the direction has been orthogonalized.
extern "C" __global__ void muon_step(Matrices all, AllNumbers numbers, int count,
                                     const real *squares) {
    for_element(all, numbers, count, squares, [](Matrix m, Numbers n, Squares sums, int i) {
        real scale = n.norm ? n.norm / length_of(sums.weight, n.eps) : n.kept;
        m.updated[i] = m.weight[i] * scale - m.direction[i] * n.rate;
    });
}
