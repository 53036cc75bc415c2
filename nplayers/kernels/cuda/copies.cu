// Strided copies into contiguous arrays, many in a launch or one. They move words of 4 bytes.

// The source's axes, innermost first, with their steps in words.
struct Copy {
    unsigned *target;
    const unsigned *source;
    int size, first_block, lengths[6], steps[6];
};
struct Copies { Copy each[56]; };

__device__ void copy_word(const Copy &copy) {
    int i = (blockIdx.x - copy.first_block) * blockDim.x + threadIdx.x, rest = i, from = 0;
    if (i >= copy.size) return;
#pragma unroll
    for (int axis = 0; axis < 6; axis++)
        if (rest) from += take_digit(rest, copy.lengths[axis]) * copy.steps[axis];
    copy.target[i] = copy.source[from];
}

extern "C" __global__ void copy_each(Copies all, int count) {
    copy_word(all.each[entry_of_block(all, count)]);
}

extern "C" __global__ void copy_small(Copy copy) { copy_word(copy); }
