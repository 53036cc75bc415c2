// A batch from a set (N, C, depth, height, width) on the device, shifted and mirrored on the way.

struct Samples { int channels, depth, height, width, item_bytes, reflect; };
// A row of the set, how far ahead to read along each axis, and whether to reverse the last.
struct Pick { int row, z, y, x, mirrored; };

// A place along an axis, which beyond the edge is its mirror image, or -1 for zeros.
__device__ int padded(int place, int size, bool reflect) {
    if (place >= 0 && place < size) return place;
    return !reflect ? -1 : place < 0 ? -place : 2 * (size - 1) - place;
}

extern "C" __global__ void take_batch(Samples s, int size, const void *set, const Pick *picks,
                                      void *batch) {
    int i = thread_number(), sample = i;
    if (i >= size) return;
    int x = take_digit(sample, s.width), y = take_digit(sample, s.height);
    int z = take_digit(sample, s.depth), channel = take_digit(sample, s.channels);
    Pick pick = picks[sample];
    z = padded(z + pick.z, s.depth, s.reflect);
    y = padded(y + pick.y, s.height, s.reflect);
    x = padded((pick.mirrored ? s.width - 1 - x : x) + pick.x, s.width, s.reflect);
    long long plane = (long long)pick.row * s.channels + channel;
    long long from = (((plane * s.depth + z) * s.height + y) * s.width + x) * s.item_bytes;
    char *to = (char *)batch + (long long)i * s.item_bytes;
    for (int byte = 0; byte < s.item_bytes; byte++)
        to[byte] = z < 0 || y < 0 || x < 0 ? 0 : ((const char *)set)[from + byte];
}
