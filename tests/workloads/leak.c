// cflags: -O1 -g
// Leaks MEGABYTES in pieces of a kilobyte, and allocates, fills and frees CHURN times as much elsewhere. It does that at each gate.
#include "common.h"
#include <malloc.h>
#include <string.h>

static void *volatile kept;

OWN_FRAME static void leak(void)
{
	kept = memset(malloc(1000), 1, 1000);
}

OWN_FRAME static void churn(size_t bytes)
{
	kept = memset(malloc(bytes), 1, bytes);
	free(kept);
}

int main(int count, char **words)
{
	CHECK(count == 3);
	long megabytes = atol(words[1]), times = atol(words[2]);

	// Otherwise glibc learns to keep large blocks for reuse, and their pages are touched only once.
	mallopt(M_MMAP_THRESHOLD, 100000);
	GATE("ready");
	do {
		for (long tenth = 0; tenth < 10 * megabytes; tenth++) {
			for (int piece = 0; piece < 100; piece++)
				leak();
			if (times > 0)
				churn(times * 100000);
		}
		puts("0");
		fflush(stdout);
	} while (getchar() != EOF);
}
