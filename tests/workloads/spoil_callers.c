// cflags: -O1 -shared -fPIC
// Is preloaded into Ruby or PHP, and takes the place of a call that each has. It then spoils the structures of the function
// two frames further out, for as many seconds as SPOIL_SECONDS gives.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "spoil.c"

#define WORDS(address) ((uintptr_t *)(address))

static double part(int parts) {
    return atof(getenv("SPOIL_SECONDS")) / parts;
}

// Ruby's `Process.getsid`.
pid_t getsid(pid_t pid) {
    int (*profile_frames)(int, int, uintptr_t *, int *) = dlsym(RTLD_DEFAULT, "rb_profile_frames");
    uintptr_t entries[3];
    int lines[3];
    profile_frames(0, 3, entries, lines);
    uintptr_t *entry = WORDS(entries[2]), *definition = WORDS(entry[2]), *iseq = WORDS(definition[1]);
    spoil(entry, 5, part(4));
    spoil(definition, 6, part(4));
    spoil(iseq, 3, part(4));
    spoil(WORDS(iseq[2]), 19, part(4));
    return pid;
}

// PHP's `sys_getloadavg`.
int getloadavg(double *loads, int count) {
    unsigned (*version)(void) = dlsym(RTLD_DEFAULT, "php_version_id");
    const uintptr_t *globals = dlsym(RTLD_DEFAULT, "executor_globals");
    uintptr_t *innermost = WORDS(globals[version && version() >= 80500 ? 64 : 61]);
    uintptr_t *frame = WORDS(WORDS(innermost[6])[6]), *function = WORDS(frame[3]);
    // Without the request's time, every walk reads the structures.
    *WORDS((char *)dlsym(RTLD_DEFAULT, "sapi_globals") + 296 + sizeof(struct stat)) = 0;
    spoil(frame, 7, part(3));
    spoil(function, 23, part(3));
    spoil(WORDS(function[1]), 3, part(3));
    for (int index = 0; index < count; index++)
        loads[index] = 0;
    return count;
}
