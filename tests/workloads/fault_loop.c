// cflags: -O1
// Does nothing but take page faults and give the pages back. At each gate it prints the nanoseconds for FAULTS of them.
#include "common.h"

#define PAGES 4096

int main(int count, char **words)
{
	CHECK(count == 2);
	long faults = atol(words[1]);
	volatile char *pages = new_pages(PAGES);

	puts("ready");
	while (fflush(stdout), getchar() != EOF) {
		long start = now_ns();

		for (long done = 0; done < faults; done += PAGES) {
			for (long page = 0; page < PAGES; page++)
				pages[page * 4096] = 1;
			madvise((char *)pages, PAGES * 4096, MADV_DONTNEED);
		}
		printf("%ld\n", now_ns() - start);
	}
}
