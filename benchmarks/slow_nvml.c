/* Lies before libnvidia-ml.so.1, and makes each call take 1 ms under one lock.
 * driver.py defines REAL_LIBRARY and writes functions.h, with FORWARD(name) for each function. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* In the file SLOW_NVML_TOTALS. The CPU time is that of taking the lock and of sleeping. */
static struct { int64_t held_ns, cpu_ns; } *totals;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *library;

__attribute__((constructor)) static void load(void) {
    int file = open(getenv("SLOW_NVML_TOTALS"), O_RDWR);
    totals = mmap(NULL, sizeof *totals, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    library = dlopen(REAL_LIBRARY, RTLD_NOW | RTLD_DEEPBIND);
    if (totals == MAP_FAILED || !library) abort();
}

static int64_t now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void hold_lock(void) {
    int64_t cpu = now(CLOCK_THREAD_CPUTIME_ID);
    pthread_mutex_lock(&lock);
    int64_t began = now(CLOCK_MONOTONIC);
    usleep(1000);
    totals->held_ns += now(CLOCK_MONOTONIC) - began;
    totals->cpu_ns += now(CLOCK_THREAD_CPUTIME_ID) - cpu;
    pthread_mutex_unlock(&lock);
}

/* The functions that gpuwarden calls take at most six integers or pointers. */
#define FORWARD(name)                                           \
    long name(long a, long b, long c, long d, long e, long f) { \
        static long (*real)(long, long, long, long, long, long); \
        if (!real) real = dlsym(library, #name);                \
        hold_lock();                                            \
        return real(a, b, c, d, e, f);                          \
    }
#include "functions.h"
