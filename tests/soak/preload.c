/* Preloaded into the agent's processes. The test steers it through the file $SOAK_PRELOAD. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static int (*real)(clockid_t, struct timespec *);
static volatile struct { int64_t seconds_ahead, trims; } *wanted;
static int64_t trims;

__attribute__((constructor)) static void start(void) {
    int file = open(getenv("SOAK_PRELOAD"), O_RDONLY);
    wanted = mmap(NULL, sizeof *wanted, PROT_READ, MAP_SHARED, file, 0);
    if (wanted == MAP_FAILED) abort();
    close(file);
    trims = wanted->trims;
    real = dlsym(RTLD_NEXT, "clock_gettime");
}

/* Every process asks for the time often, so this is also where it trims its heap. */
int clock_gettime(clockid_t clock, struct timespec *now) {
    if (!real) start();
    if (trims != wanted->trims) {
        trims = wanted->trims;
        malloc_trim(0);
    }
    int status = real(clock, now);
    if (status == 0 && clock == CLOCK_REALTIME) now->tv_sec += wanted->seconds_ahead;
    return status;
}
