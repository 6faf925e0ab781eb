// What several workloads share.
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define OWN_FRAME __attribute__((noipa))
#define INLINE static inline __attribute__((always_inline))
#define CHECK(holds) ((holds) ? (void)0 : (perror(#holds), exit(1)))

// Prints a line and waits for a byte on stdin, or its end. A test can so capture exactly what lies between two gates.
#define GATE(...) \
	do { \
		char byte; \
		printf(__VA_ARGS__); \
		putchar('\n'); \
		fflush(stdout); \
		CHECK(read(0, &byte, 1) >= 0); \
	} while (0)

INLINE long now_ns(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

INLINE void spin_ns(long ns)
{
	for (long end = now_ns() + ns; now_ns() < end;)
		;
}

INLINE void pin_to_cpu(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	CHECK(sched_setaffinity(0, sizeof set, &set) == 0);
}

INLINE char *new_pages(long count)
{
	char *pages = mmap(NULL, count * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(pages != MAP_FAILED);
	// One fault must bring one page. A kernel without huge pages refuses this.
	madvise(pages, count * 4096, MADV_NOHUGEPAGE);
	return pages;
}

// Takes exactly one page fault, in the function that uses it.
#define FAULT(page) (*(volatile char *)(page) = 1, madvise(page, 4096, MADV_DONTNEED))

// The same for the `n`th of many, counted from 0, in BATCH pages. Giving a page back stops every emulated arm64 CPU, and
// takes much longer than the fault.
#define BATCH 64
#define NTH_FAULT(pages, n) \
	do { \
		long slot = (n) % BATCH; \
		((volatile char *)(pages))[slot * 4096] = 1; \
		if (slot == BATCH - 1) \
			madvise(pages, BATCH * 4096, MADV_DONTNEED); \
	} while (0)
