// cflags: -O1 -shared -fPIC
// Overwrites a runtime's structures while nothing but the profiler looks at them. It also serves Java as a native method.

#include <stdint.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// Gives each of the words in turn some wrong values, and spins for `seconds` in all.
void spoil(volatile uintptr_t *words, size_t count, double seconds) {
    static uintptr_t ones[64];
    for (size_t index = 0; index < 64; index++)
        ones[index] = UINTPTR_MAX;
    for (size_t index = 0; index < count; index++) {
        const uintptr_t right = words[index];
        const uintptr_t wrong[] = {0, 8, UINTPTR_MAX, (uintptr_t)words, (uintptr_t)&ones[32], 0x7fff00000000};
        const size_t kinds = sizeof wrong / sizeof *wrong;
        for (size_t kind = 0; kind < kinds; kind++) {
            words[index] = wrong[kind];
            for (const double end = now() + seconds / count / kinds; now() < end;)
                for (volatile int turn = 0; turn < 10000; turn++) {
                }
        }
        words[index] = right;
    }
}
