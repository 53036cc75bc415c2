/* Threads and memory for one call from Python.
 *
 * A training step is hundreds of kernels, many of them shorter than it takes to wake a sleeping
 * thread. So helpers watch for the next kernel for a moment before they sleep. Tasks never depend
 * on the number of threads, and so neither do results. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "../vector.h"

#define EXPORT __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))
#define MOST_THREADS 64
/* Longer keeps a helper awake across more of Python's work between kernels, and wastes more. */
#define WATCH_NANOSECONDS 2000000

/* What a call may use. Every exported function reserves its memory first, and returns at once if
 * that is short: Python then sees `needed`, and calls again with more. */
typedef struct {
    isize threads;
    float *memory;
    isize size, needed;
    float *scratch;
    isize scratch_each;
} resources;

static float *reserve(resources *c, isize count)
{
    isize start = c->needed;
    c->needed += round_up(count, PANEL);
    return c->needed <= c->size ? c->memory + start : NULL;
}

/* The last reservation of a call: `scratch` floats for each thread. Says whether all is there. */
static int reserved(resources *c, isize scratch)
{
    c->threads = most(least(c->threads, MOST_THREADS), 1);
    c->scratch_each = round_up(scratch, PANEL);
    c->scratch = reserve(c, c->threads * c->scratch_each);
    return c->needed <= c->size;
}

typedef void task_function(const void *job, isize index, float *scratch);

static struct {
    pthread_mutex_t leader, lock;
    pthread_cond_t wake;
    isize helpers, threads;
    const resources *call;
    task_function *work;
    const void *job;
    _Alignas(64) atomic_uint round;
    atomic_int asleep;
    _Alignas(64) atomic_int open, inside;
    struct { _Alignas(64) _Atomic isize next; isize end; } shares[MOST_THREADS];
} team = {.leader = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER,
          .wake = PTHREAD_COND_INITIALIZER};

/* A thread does its own share first, which its cache may hold from the last kernel. */
static void take_tasks(isize thread)
{
    float *scratch = team.call->scratch + thread * team.call->scratch_each;
    for (isize turn = 0; turn < team.threads; turn++) {
        isize share = (thread + turn) % team.threads, index;
        while ((index = team.shares[share].next++) < team.shares[share].end)
            team.work(team.job, index, scratch);
    }
}

/* Wait a moment. Now and then, let any thread that has real work have the core. */
static int idle(unsigned turn)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (turn % 128) return 0;
    sched_yield();
    return 1;
}

static long long nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void await_round(unsigned seen)
{
    long long since = nanoseconds();
    for (unsigned turn = 1; team.round == seen; turn++) {
        if (!idle(turn) || nanoseconds() - since < WATCH_NANOSECONDS) continue;
        pthread_mutex_lock(&team.lock);
        team.asleep++;
        while (team.round == seen) pthread_cond_wait(&team.wake, &team.lock);
        team.asleep--;
        pthread_mutex_unlock(&team.lock);
    }
}

static void *help(void *number)
{
    for (;;) {
        unsigned seen = team.round;
        team.inside++;
        if (team.open && (isize)number < team.threads) take_tasks((isize)number);
        team.inside--;
        await_round(seen);
    }
    return NULL;
}

#ifndef _WIN32
/* A forked child has none of the helpers, and no use for locks that they held. */
static void forget_helpers(void)
{
    memset((void *)&team, 0, sizeof team);
    pthread_mutex_init(&team.leader, NULL);
    pthread_mutex_init(&team.lock, NULL);
    pthread_cond_init(&team.wake, NULL);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_helpers);
}
#endif

/* Run `count` tasks. A caller that finds the team busy with another's works alone. */
static void share(const resources *c, task_function *work, const void *job, isize count)
{
    const isize threads = least(c->threads, count);
    if (threads < 2 || pthread_mutex_trylock(&team.leader)) {
        for (isize index = 0; index < count; index++) work(job, index, c->scratch);
        return;
    }
    for (pthread_t helper; team.helpers + 1 < threads; team.helpers++) {
        if (pthread_create(&helper, NULL, help, (void *)(team.helpers + 1))) break;
        pthread_detach(helper);
    }
    team.call = c, team.work = work, team.job = job, team.threads = threads;
    for (isize thread = 0; thread < threads; thread++) {
        team.shares[thread].next = count * thread / threads;
        team.shares[thread].end = count * (thread + 1) / threads;
    }
    team.open = 1;
    team.round++;
    if (team.asleep) {
        pthread_mutex_lock(&team.lock);
        pthread_cond_broadcast(&team.wake);
        pthread_mutex_unlock(&team.lock);
    }
    take_tasks(0);
    team.open = 0;
    for (unsigned turn = 1; team.inside; turn++) idle(turn);
    pthread_mutex_unlock(&team.leader);
}

/* The floats that a task of a streaming kernel passes over: enough to be worth handing out. */
#define STREAM 16384

/* Before a loop whose arrays do not overlap, so that it is vectorized with no test of that. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* Ask for floats that have left the caches, in their own order: the processor does not foresee the
 * order in which a gradient or a transform reads them. */
INLINE void prefetch(const float *from, isize count)
{
    for (isize i = 0; i < count; i += PANEL) __builtin_prefetch(from + i);
}

#ifdef __AVX__
#define CAN_STREAM 1
#else
#define CAN_STREAM 0
#endif

/* A copy that passes the caches by, to the start of a line. */
INLINE void stream_floats(float *to, const float *from, isize count)
{
    isize i = 0;
#if CAN_STREAM
    typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
    for (; i + 8 <= count; i += 8)
        __asm__("vmovntps %1, %0" : "=m"(*(eight *)(to + i)) : "x"(*(const eight *)(from + i)));
#endif
    if (i < count) copy_floats(to + i, from + i, count - i);
}

/* Such stores are not ordered with others, so a task must end with this. */
INLINE void end_streaming(void)
{
#if CAN_STREAM
    __asm__ volatile("sfence" ::: "memory");
#endif
}
