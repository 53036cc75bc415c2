/* Random numbers that are hashes of a counter, as in `nplayers.kernels.random`. */

#include "../vector.h"

INLINE uint32_t mixed(uint32_t word, uint32_t key)
{
    word ^= key;
    word = (word ^ word >> 16) * 0x85EBCA6Bu;
    word = (word ^ word >> 13) * 0xC2B2AE35u;
    return word ^ word >> 16;
}

INLINE float noise_of(uint32_t word)
{
    const uint32_t sum = (word & 255) + (word >> 8 & 255) + (word >> 16 & 255) + (word >> 24);
    return (float)((int32_t)sum - 510) * (1 / 147.80054f);
}
