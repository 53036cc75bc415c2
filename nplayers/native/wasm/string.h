/* What the exported kernels take from <string.h>. With -mbulk-memory, each is one instruction. */

#define memcpy __builtin_memcpy
#define memmove __builtin_memmove
#define memset __builtin_memset
