// cflags: -O1 -fno-omit-frame-pointer
// Usage: jit ROOT [NAME]
// Runs generated code at 0x10000000 as PID 1 of new namespaces, with ROOT as its root. Given a NAME, it first mounts
// a /tmp of its own and writes a perf map there. With -DIN_MEMFD=SHARING the code is in a memfd that is mapped so.
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spin.h"

// Sets up a frame, counts its argument down to zero, and returns.
#ifdef __x86_64__
static const unsigned char code[] = { 0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3 };
#else
static const unsigned code[] = { 0xa9bf7bfd, 0x910003fd, 0xf1000400, 0x54ffffe1, 0xa8c17bfd, 0xd65f03c0 };
#endif

static void write_map(const void *start, const char *name)
{
	FILE *map = mount("none", "/tmp", "tmpfs", 0, NULL) ? NULL : fopen("/tmp/perf-1.map", "w");

	if (!map)
		err(1, "/tmp/perf-1.map");
	fprintf(map, "%lx %zx %s\n", (unsigned long)start, sizeof(code), name);
	fclose(map);
}

int main(int argc, char **argv)
{
	int status = 1, protection = PROT_READ | PROT_WRITE | PROT_EXEC;
	char *start;

	if (argc < 2 || unshare(CLONE_NEWPID | CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL))
		err(1, "new namespaces");
	if (fork()) {
		wait(&status);
		return status != 0;
	}
#ifdef IN_MEMFD
	int file = memfd_create("code", 0);

	if (ftruncate(file, 4096))
		err(1, "memfd");
	start = mmap((void *)0x10000000, sizeof(code), protection, IN_MEMFD | MAP_FIXED, file, 0);
#else
	start = mmap((void *)0x10000000, sizeof(code), protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
#endif
	if (start == MAP_FAILED || chroot(argv[1]))
		err(1, "mmap or chroot");
	memcpy(start, code, sizeof(code));
	__builtin___clear_cache(start, start + sizeof(code));
	if (argc > 2)
		write_map(start, argv[2]);
	FOR_MS(500)
		((void (*)(long))start)(5000000);
	return 0;
}
