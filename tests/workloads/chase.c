// cflags: -O1 -g
// Follows links through more memory than any cache holds, so that one load has nearly all the time. It runs for the
// milliseconds of CPU time in its argument.
#include <stdlib.h>
#include <time.h>

enum { LINKS = 1 << 24 };

static unsigned next[LINKS];
static volatile unsigned sink;

__attribute__((noinline)) static unsigned chase(unsigned at)
{
	unsigned sum = 0;

	for (int i = 0; i < 100000; i++) {
		at = next[at];
		sum += at >> 3;
		sum ^= i;
	}
	sink = sum;
	return at;
}

int main(int argc, char **argv)
{
	long limit = argc > 1 ? atol(argv[1]) : 1000;
	unsigned at = 0;

	// These constants make one cycle of all the links.
	for (unsigned i = 0; i < LINKS; i++)
		next[i] = (i * 1664525u + 1013904223u) % LINKS;
	for (clock_t start = clock(); (clock() - start) / (CLOCKS_PER_SEC / 1000) < limit;)
		at = chase(at); // the call
	return 0;
}
