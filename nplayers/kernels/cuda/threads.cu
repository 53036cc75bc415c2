// What every kernel needs. `real` is float or double.

// This thread's number in the launch. The last block may have more threads than there is work.
__device__ int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Take the last digit, in base `base`, off a flat index.
__device__ int take_digit(int &index, int base) {
    int rest = (unsigned)index / (unsigned)base, digit = index - rest * base;
    index = rest;
    return digit;
}
