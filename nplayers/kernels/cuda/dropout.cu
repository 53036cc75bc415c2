// Dropout's mask.

// The finalizer of MurmurHash3.
__device__ unsigned scramble(unsigned word) {
    word = (word ^ word >> 16) * 0x85EBCA6Bu;
    word = (word ^ word >> 13) * 0xC2B2AE35u;
    return word ^ word >> 16;
}

struct Keys { unsigned first, second; };

extern "C" __global__ void dropout_factors(int size, Keys keys, unsigned first, unsigned least,
                                           double kept, real *factors) {
    int i = thread_number();
    if (i >= size) return;
    unsigned bits = scramble(scramble((first + i) ^ keys.first) ^ keys.second);
    factors[i] = bits >= least ? 1 / (real)kept : 0;
}
