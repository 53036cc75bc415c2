// What every kernel needs. `real` is float or double.

// This thread's number in the launch. The last block may have more threads than there is work.
__device__ int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Take the last digit, in base `base`, off a flat index.
__device__ int take_digit(int &index, int base) {
    int rest = (unsigned)index / (unsigned)base, digit = index - rest * base;
    index = rest;
    return digit;
}

// One launch may serve many arrays, each of which takes the blocks from its `first_block` on.
// This is the place of this block's array among the first `count`.
template <class Table> __device__ int entry_of_block(const Table &table, int count) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (table.each[middle].first_block <= (int)blockIdx.x) low = middle;
        else high = middle;
    }
    return low;
}

// A copy into a contiguous array, in words of 4 bytes. The source's axes go from the innermost.
struct Copy {
    unsigned *target;
    const unsigned *source;
    int size, first_block, lengths[6], steps[6];
};

__device__ void copy_word(const Copy &copy) {
    int i = (blockIdx.x - copy.first_block) * blockDim.x + threadIdx.x, rest = i, from = 0;
    if (i >= copy.size) return;
#pragma unroll
    for (int axis = 0; axis < 6; axis++)
        if (rest) from += take_digit(rest, copy.lengths[axis]) * copy.steps[axis];
    copy.target[i] = copy.source[from];
}
