// cflags: -O1
// Touches MEBIBYTES, gives back every other page, and has the kernel compact all memory. It prints how many of its own pages that has moved.
#include "common.h"
#include <fcntl.h>
#include <stdint.h>

OWN_FRAME static void first_touch(volatile char *start, long pages)
{
	for (long page = 0; page < pages; page++)
		start[page * 4096] = 1;
}

static uint64_t *frames_of(const char *start, long pages)
{
	uint64_t *frames = malloc(8 * pages);

	CHECK(frames && pread(open("/proc/self/pagemap", O_RDONLY), frames, 8 * pages, (uintptr_t)start / 4096 * 8) == 8 * pages);
	return frames;
}

static void compact(void)
{
	CHECK(write(open("/proc/sys/vm/compact_memory", O_WRONLY), "1", 1) == 1);
}

int main(int count, char **words)
{
	CHECK(count == 2);
	long pages = atol(words[1]) * 256, moved = 0;
	char *start = new_pages(pages);

	// Compaction fills the highest holes with the lowest pages. With all other pages at the top, those will be ours.
	compact();
	GATE("ready");
	first_touch(start, pages);
	uint64_t *before = frames_of(start, pages);
	for (long page = 1; page < pages; page += 2)
		CHECK(madvise(start + page * 4096, 4096, MADV_DONTNEED) == 0);
	compact();
	uint64_t *after = frames_of(start, pages);
	for (long page = 0; page < pages; page += 2)
		moved += (before[page] ^ after[page]) << 9 != 0;
	free(before);
	free(after);
	GATE("%ld", moved);
}
