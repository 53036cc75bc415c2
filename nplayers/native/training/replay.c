/* A recorded list of kernel calls, run without Python. `kernels/replay/player.py` lays it out. */

#include "team.h"

#define MOST_ARGUMENTS 16
/* Python handles Ctrl-C only between calls, so a long list is run in parts of about this long. */
#define PART_NANOSECONDS 20000000

/* A kernel takes only whole numbers and pointers, which every calling convention passes alike, and
 * it never sees the arguments beyond its own. So one type of function serves for all. */
typedef void any_kernel(resources *, isize, isize, isize, isize, isize, isize, isize, isize, isize,
                        isize, isize, isize, isize, isize, isize, isize);

typedef struct { any_kernel *kernel; isize a[MOST_ARGUMENTS]; } recorded_call;

EXPORT void copy_bytes(resources *call UNUSED, isize size, const char *from, char *to)
{
    memcpy(to, from, (size_t)size);
}

/* Run calls from `next` up to `end`, and give the first that has not run. As after any kernel,
 * `needed` above `size` means that this one waits for more memory. */
#ifdef __clang__
__attribute__((no_sanitize("function")))
#endif
EXPORT isize replay(resources *call, const recorded_call *calls, isize next, isize end)
{
    const isize threads = call->threads;
    for (const long long since = nanoseconds(); next < end;) {
        const isize *a = calls[next].a;
        call->needed = 0;
        calls[next].kernel(call, a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10],
                           a[11], a[12], a[13], a[14], a[15]);
        call->threads = threads;
        if (call->needed > call->size) break;
        next++;
        if (nanoseconds() - since > PART_NANOSECONDS) break;
    }
    return next;
}
