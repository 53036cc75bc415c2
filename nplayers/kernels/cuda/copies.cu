// Many strided copies in one launch, each into a contiguous array. They move words of 4 bytes.

// The source's axes, innermost first, with their steps in words.
struct Copy {
    unsigned *target;
    const unsigned *source;
    int size, first_block, lengths[6], steps[6];
};
struct Copies { Copy each[56]; };

extern "C" __global__ void copy_each(Copies all, int count) {
    const Copy &copy = all.each[entry_of_block(all, count)];
    int i = (blockIdx.x - copy.first_block) * blockDim.x + threadIdx.x, rest = i, from = 0;
    if (i >= copy.size) return;
    for (int axis = 0; rest; axis++) from += take_digit(rest, copy.lengths[axis]) * copy.steps[axis];
    copy.target[i] = copy.source[from];
}
