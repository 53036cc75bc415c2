// Strided copies into contiguous arrays, many in a launch or one.

struct Copies { Copy each[56]; };

extern "C" __global__ void copy_each(Copies all, int count) {
    copy_word(all.each[entry_of_block(all, count)]);
}

extern "C" __global__ void copy_small(Copy copy) { copy_word(copy); }
