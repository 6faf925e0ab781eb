// cflags: -O1 -g -fno-omit-frame-pointer
// Causes three kinds of event, each in a function of its own and as often as its argument says: a page fault in
// touch_page, a store to the 8 bytes at 0x10000000 in store_watched, and a getppid system call in ask_parent.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define WATCHED ((volatile long *)0x10000000)

__attribute__((noinline)) static void touch_page(volatile char *page)
{
	*page = 1;
}

__attribute__((noinline)) static void store_watched(long value)
{
	*WATCHED = value;
}

__attribute__((noinline)) static void ask_parent(void)
{
	if (getppid() < 0)
		abort();
}

int main(int argc, char **argv)
{
	long times = argc > 1 ? atol(argv[1]) : 1, size = sysconf(_SC_PAGESIZE);
	int access = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_ANONYMOUS;
	char *pages = mmap(NULL, times * size, access, flags, -1, 0);
	void *watched = mmap((void *)WATCHED, size, access, flags | MAP_FIXED_NOREPLACE | MAP_POPULATE, -1, 0);

	if (pages == MAP_FAILED || watched == MAP_FAILED) {
		perror("mmap");
		return 1;
	}
	madvise(pages, times * size, MADV_NOHUGEPAGE);
	for (long i = 0; i < times; i++) {
		touch_page(pages + i * size);
		store_watched(i);
		ask_parent();
	}
	return 0;
}
