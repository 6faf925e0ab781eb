// cflags: -O1 -pthread
// Touches 64 MiB in `first_touch`, and then moves or gives back some of it in the way that SCENE names. 16 MiB are resident before the
// first gate. At the second it prints the process that is to be looked at.
#include "common.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#define MIB (1L << 20)
#define ALL (64 * MIB)
#define HUGE_PAGE (2 * MIB)
#define MADV_COLLAPSE 25
#define MPOL_LOCAL 4
#define MPOL_MF_MOVE 2
#define IS(name) (strcmp(scene, name) == 0)

INLINE void touch(volatile char *start, long bytes)
{
	for (long at = 0; at < bytes; at += 4096)
		start[at]++;
}

OWN_FRAME static void first_touch(char *start, long bytes)
{
	touch(start, bytes);
}

OWN_FRAME static void second_touch(char *start, long bytes)
{
	touch(start, bytes);
}

// The kernel brings these pages in, inside a system call.
OWN_FRAME static void by_the_kernel(void)
{
	struct iovec buffer = { new_pages(ALL / 4 / 4096), ALL / 4 };
	struct io_uring_params settings = { 0 };

	// This pins them too, so that they are of another kind.
	CHECK(syscall(SYS_io_uring_register, syscall(SYS_io_uring_setup, 1, &settings), IORING_REGISTER_BUFFERS, &buffer, 1) == 0);
	CHECK(mmap(NULL, ALL / 4, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0) != MAP_FAILED);
	CHECK(read(open("/dev/zero", O_RDONLY), new_pages(ALL / 4 / 4096), ALL / 4) == ALL / 4);
}

static char *aligned(long bytes, int advice)
{
	char *start = (char *)(((uintptr_t)new_pages((bytes + HUGE_PAGE) / 4096) + HUGE_PAGE) & -HUGE_PAGE);

	CHECK(madvise(start, bytes, advice) == 0);
	return start;
}

static uint64_t frame_of(const char *address)
{
	uint64_t entry;

	CHECK(pread(open("/proc/self/pagemap", O_RDONLY), &entry, 8, (uintptr_t)address / 4096 * 8) == 8);
	return entry & ((1UL << 55) - 1);
}

static void migrate(char *start)
{
	uint64_t before = frame_of(start + ALL / 2);

	// No node is in an empty set, so every page is taken to be misplaced.
	CHECK(syscall(SYS_mbind, start, ALL, MPOL_LOCAL, NULL, 0, MPOL_MF_MOVE) == 0);
	CHECK(frame_of(start + ALL / 2) != before);
}

static void collapse(char *start)
{
	CHECK(madvise(start, ALL, MADV_HUGEPAGE) == 0);
	// It fails for the moment if the kernel is busy with one of the pages.
	for (int tries = 1; madvise(start, ALL, MADV_COLLAPSE) != 0; tries++) {
		CHECK(errno == EAGAIN && tries < 100);
		usleep(10000);
	}
}

// Returns once the child has written to `bytes` at `start`.
static int fork_writer(char *start, long bytes)
{
	int done[2], child;
	char byte;

	CHECK(pipe(done) == 0 && (child = fork()) >= 0);
	if (child == 0) {
		second_touch(start, bytes);
		close(done[1]);
		// Its end is that of the test's pipe.
		_exit(read(0, &byte, 1));
	}
	close(done[1]);
	CHECK(read(done[0], &byte, 1) == 0);
	return child;
}

static void *racer(void *start)
{
	second_touch(start, 2 * ALL);
	return NULL;
}

int main(int count, char **words)
{
	CHECK(count == 2);
	const char *scene = words[1];
	int shown = getpid();

	if (IS("executed")) {
		second_touch(aligned(ALL / 2, MADV_NOHUGEPAGE), ALL / 2);
		GATE("%d", shown);
		return 0;
	}
	char *old = aligned(16 * MIB, MADV_NOHUGEPAGE);
	touch(old, 16 * MIB);
	GATE("ready");
	char *start = aligned(ALL, strncmp(scene, "huge", 4) == 0 ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
	first_touch(start, ALL);
	if (IS("munmap") || IS("huge")) {
		CHECK(munmap(start, ALL / 2) == 0);
	} else if (IS("madvise") || IS("huge-split")) {
		// Or khugepaged would fill the holes again.
		CHECK(madvise(start, ALL, MADV_NOHUGEPAGE) == 0);
		for (long at = 0; at < ALL; at += HUGE_PAGE)
			CHECK(madvise(start + at, HUGE_PAGE / 2, MADV_DONTNEED) == 0);
	} else if (IS("mremap")) {
		start = mremap(start, ALL, 2 * ALL, MREMAP_MAYMOVE | MREMAP_FIXED, aligned(2 * ALL, MADV_NOHUGEPAGE) + 4096);
		CHECK(start != MAP_FAILED && mremap(start, 2 * ALL, ALL / 2, 0) == start);
		second_touch(start, ALL / 2);
	} else if (IS("collapse")) {
		collapse(start);
		CHECK(munmap(start, ALL / 2) == 0);
	} else if (IS("migrate") || IS("huge-migrate")) {
		migrate(start);
		CHECK(munmap(start, ALL / 2) == 0);
	} else if (IS("kernel")) {
		by_the_kernel();
	} else if (IS("race")) {
		pthread_t other;

		CHECK(pthread_create(&other, NULL, racer, start = aligned(2 * ALL, MADV_NOHUGEPAGE)) == 0);
		racer(start);
		CHECK(pthread_join(other, NULL) == 0);
	} else if (IS("old")) {
		CHECK(munmap(old, 16 * MIB) == 0);
	} else if (IS("shared")) {
		second_touch(mmap(NULL, ALL, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), ALL);
	} else if (IS("child-writes")) {
		shown = fork_writer(start, ALL / 2);
	} else if (IS("parent-writes")) {
		shown = fork_writer(start, 0);
		second_touch(start, ALL / 2);
	} else if (IS("exit")) {
		if ((shown = fork()) == 0) {
			second_touch(aligned(ALL / 2, MADV_NOHUGEPAGE), ALL / 2);
			_exit(0);
		}
		CHECK(wait(NULL) == shown);
	} else if (IS("exec")) {
		CHECK(execl(words[0], words[0], "executed", NULL) == 0);
	} else {
		CHECK(IS("keep"));
	}
	GATE("%d", shown);
}
